apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: ulb-view
  labels:
    {{- include "ulb.labels" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  - apiGroups: [ulb.dev]
    resources: [udpbalancers, addresspools, bgppeers]
    verbs: [get, list, watch]
  # The other kinds of balancer, for `kubectl ulb`.
  - apiGroups: [""]
    resources: [services]
    verbs: [get, list]
  - apiGroups: [gateway.networking.k8s.io]
    resources: [gatewayclasses, gateways, udproutes]
    verbs: [get, list]
---
# A balancer can claim an address and send past egress policy, so a namespace's editors get this role
# only once grants limit them.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: ulb-edit
  labels:
    {{- include "ulb.labels" . | nindent 4 }}
    {{- if .Values.grants }}
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
    {{- end }}
rules:
  - apiGroups: [ulb.dev]
    resources: [udpbalancers]
    verbs: [get, list, watch, create, update, patch, delete, deletecollection]
---
# With ulb-view, what `kubectl ulb` needs. It reaches every namespace's balancers: it is for administrators.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "ulb.metadata" (list . "ulb-inspect") | nindent 2 }}
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list]
  - apiGroups: [""]
    resources: [pods/exec]
    verbs: [get, create]
  # Why an agent has no pod.
  - apiGroups: [""]
    resources: [events]
    verbs: [list]
  - apiGroups: [apps]
    resources: [daemonsets]
    resourceNames: [ulb-agent]
    verbs: [get]
