{{ include "ulb.account" (list . "ulb-agent") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: ulb-agent
  labels: {{- include "ulb.labels" . | nindent 4 }}
rules:
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
  # What the kubelet last said of them. It asks only for those of its own node.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "ulb.metadata" (list . "ulb-agent") | nindent 2 }}
rules:
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [ulb-bgp, ulb-hand-off]
    verbs: [get, list, watch]
  # Its report.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [list, watch, create, patch]
