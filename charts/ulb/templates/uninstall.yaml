{{- /*
`helm template` prints hooks like any other object, and applying this one would uninstall ulb. Only a
real install or upgrade can look an object up, so only those get the hook.
*/ -}}
{{- $uninstall := .Values.uninstall }}
{{- $live := and (or $uninstall.hook $uninstall.renderJob) (lookup "v1" "Namespace" "" "kube-system") }}
{{- if or $live $uninstall.renderJob }}
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "ulb.metadata" (list . "ulb-uninstall") | nindent 2 }}
  {{- if $live }}
  annotations:
    helm.sh/hook: pre-delete
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
    helm.sh/hook-output-log-policy: hook-succeeded,hook-failed
  {{- end }}
spec:
  backoffLimit: 2
  activeDeadlineSeconds: {{ add $uninstall.timeoutSeconds 120 }}
  ttlSecondsAfterFinished: 600
  template:
    metadata:
      labels: {{- include "ulb.selector" "uninstall" | nindent 8 }}
    spec:
      serviceAccountName: ulb-operator
      restartPolicy: Never
      {{- include "ulb.placement" (list . .Values.operator) | nindent 6 }}
      containers:
        - name: uninstall
          args: [uninstall, --timeout={{ int $uninstall.timeoutSeconds }}, --log-format={{ .Values.logFormat }}]
          {{- include "ulb.operatorContainer" . | nindent 10 }}
      volumes:
        - name: settings
          configMap: {name: ulb-operator}
{{- end }}
