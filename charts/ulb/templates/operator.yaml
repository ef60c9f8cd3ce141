{{- $operator := .Values.operator -}}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "ulb.metadata" (list . "ulb-operator") | nindent 2 }}
spec:
  replicas: {{ int $operator.replicas }}
  selector:
    matchLabels: {{- include "ulb.selector" "operator" | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "ulb.selector" "operator" | nindent 8 }}
        {{- with $operator.podLabels }}{{ toYaml . | nindent 8 }}{{ end }}
      annotations:
        # The operator reads its settings once.
        ulb.dev/settings-checksum: {{ include "ulb.settings" . | sha256sum | quote }}
        {{- with $operator.podAnnotations }}{{ toYaml . | nindent 8 }}{{ end }}
    spec:
      serviceAccountName: ulb-operator
      terminationGracePeriodSeconds: 10
      {{- include "ulb.placement" (list . $operator) | nindent 6 }}
      affinity:
        {{- if $operator.affinity }}
        {{- toYaml $operator.affinity | nindent 8 }}
        {{- else }}
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels: {{- include "ulb.selector" "operator" | nindent 20 }}
        {{- end }}
      containers:
        - name: operator
          args: [run, --log-level={{ .Values.logLevel }}, --log-format={{ .Values.logFormat }}]
          {{- include "ulb.operatorContainer" . | nindent 10 }}
          ports:
            - {name: http, containerPort: 8080, protocol: TCP}
          {{- include "ulb.probes" . | nindent 10 }}
      volumes:
        - name: settings
          configMap: {name: ulb-operator}
{{- if and $operator.podDisruptionBudget.enabled (gt (int $operator.replicas) 1) }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "ulb.metadata" (list . "ulb-operator") | nindent 2 }}
spec:
  maxUnavailable: {{ $operator.podDisruptionBudget.maxUnavailable | toJson }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "ulb.selector" "operator" | nindent 6 }}
{{- end }}
