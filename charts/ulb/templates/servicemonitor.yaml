{{- if .Values.serviceMonitor.enabled }}
{{- range $component, $port := dict "agent" .Values.agent.httpPort "operator" 8080 }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "ulb.metadata" (list $ (printf "ulb-%s-metrics" $component)) | nindent 2 }}
    app.kubernetes.io/component: {{ $component }}
spec:
  clusterIP: None
  # A pod that is not ready has the metrics that say why.
  publishNotReadyAddresses: true
  selector: {{- include "ulb.selector" $component | nindent 4 }}
  ports:
    - {name: http, port: {{ int $port }}, targetPort: http}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: ulb-{{ $component }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- merge (dict) ($.Values.serviceMonitor.labels | default dict) (include "ulb.labels" $ | fromYaml) | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "ulb.selector" $component | nindent 6 }}
  endpoints:
    - port: http
      path: /metrics
      # A series' namespace is its balancer's, not the pod's.
      honorLabels: true
      {{- with $.Values.serviceMonitor.interval }}
      interval: {{ . }}
      {{- end }}
      relabelings:
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: node}
        - {action: replace, replacement: ulb-{{ $component }}, targetLabel: job}
{{- end }}
{{- end }}
