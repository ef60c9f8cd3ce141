{{- with .Values.dashboard }}
{{- if .enabled }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: ulb-dashboard
  namespace: {{ .namespace | default $.Release.Namespace | quote }}
  labels: {{- merge (dict) (.labels | default dict) (include "ulb.labels" $ | fromYaml) | toYaml | nindent 4 }}
  {{- with .annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
data:
  ulb.json: | {{- $.Files.Get "files/dashboard.json" | trim | nindent 4 }}
{{- end }}
{{- end }}
