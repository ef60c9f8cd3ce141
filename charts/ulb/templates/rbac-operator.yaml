{{ include "ulb.account" (list . "ulb-operator") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: ulb-operator
  labels: {{- include "ulb.labels" . | nindent 4 }}
rules:
  - apiGroups: [ulb.dev]
    resources: [addresspools, bgppeers, udpbalancers]
    verbs: [list, watch]
  - apiGroups: [ulb.dev]
    resources: [addresspools/status, bgppeers/status, udpbalancers/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [namespaces, nodes, services]
    verbs: [list, watch]
  # The addresses and conditions of the Services that ulb serves.
  - apiGroups: [""]
    resources: [services/status]
    verbs: [patch]
  # Their server ids and weights. It asks only for their metadata.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
  - apiGroups: [networking.k8s.io]
    resources: [servicecidrs]
    verbs: [list, watch]
  - apiGroups: [gateway.networking.k8s.io]
    resources: [gatewayclasses, gateways, referencegrants, udproutes]
    verbs: [list, watch]
  - apiGroups: [gateway.networking.k8s.io]
    resources: [gatewayclasses/status, gateways/status, udproutes/status]
    verbs: [patch]
  # Whether the cluster has those kinds, and in which versions.
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    resourceNames:
      - gatewayclasses.gateway.networking.k8s.io
      - gateways.gateway.networking.k8s.io
      - referencegrants.gateway.networking.k8s.io
      - udproutes.gateway.networking.k8s.io
    verbs: [list, watch]
  - apiGroups: [events.k8s.io]
    resources: [events]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "ulb.metadata" (list . "ulb-operator") | nindent 2 }}
rules:
  # The agents' config, and the ledger of pool addresses.
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [list, watch, create, patch, delete]
  # RBAC can't limit `create` to a name, and each BgpPeer may name any Secret here for its password.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [list, watch, create]
  # The agents' copies of those passwords, and the hand-off key.
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [ulb-bgp, ulb-hand-off]
    verbs: [patch]
  - apiGroups: [apps]
    resources: [daemonsets]
    resourceNames: [ulb-agent]
    verbs: [list, watch, create, patch, delete]
  # It owns all that the operator makes, so that an uninstall leaves none of it.
  - apiGroups: [""]
    resources: [serviceaccounts]
    resourceNames: [ulb-agent]
    verbs: [list, watch]
  # The pods that clean a node.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch, create, delete]
  # Why the agents' pods are not created.
  - apiGroups: [""]
    resources: [events]
    verbs: [list, watch]
  # The agents' reports, and the leader's lease.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [list, watch, create, delete]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [ulb-operator]
    verbs: [get, patch]
  # An uninstall first stops the operator, which would bring the agents back.
  - apiGroups: [apps]
    resources: [deployments]
    resourceNames: [ulb-operator]
    verbs: [delete]
