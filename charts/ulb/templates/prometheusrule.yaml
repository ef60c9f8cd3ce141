{{- with .Values.prometheusRule }}
{{- if .enabled }}
{{- $rules := ($.Files.Get "files/alerts.yaml" | fromYaml).groups | first | pluck "rules" | first }}
{{- $names := list }}
{{- $kept := list }}
{{- range $rules }}
{{- $names = append $names .alert }}
{{- if not (has .alert $.Values.prometheusRule.without) }}{{ $kept = append $kept . }}{{ end }}
{{- end }}
{{- range .without }}
{{- if not (has . $names) }}{{ fail (printf "prometheusRule.without: %q is none of %s" . (join ", " $names)) }}{{ end }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: ulb
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- merge (dict) (.labels | default dict) (include "ulb.labels" $ | fromYaml) | toYaml | nindent 4 }}
spec:
  groups:
    - name: ulb
      rules: {{- toYaml $kept | nindent 8 }}
{{- end }}
{{- end }}
