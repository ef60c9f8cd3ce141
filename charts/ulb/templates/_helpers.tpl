{{/* A node has one XDP hook, so a cluster has one release, and its objects have fixed names. */}}

{{- define "ulb.labels" -}}
app.kubernetes.io/name: ulb
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
{{- end }}

{{/* Takes a component's name. */}}
{{- define "ulb.selector" -}}
app.kubernetes.io/name: ulb
app.kubernetes.io/component: {{ . }}
{{- end }}

{{/* Takes the root and an object's name. */}}
{{- define "ulb.metadata" -}}
{{- $root := first . -}}
name: {{ last . }}
namespace: {{ $root.Release.Namespace | quote }}
labels: {{- include "ulb.labels" $root | nindent 2 }}
{{- end }}

{{- define "ulb.image" -}}
{{- with .Values.image -}}
{{- $version := .digest | empty | ternary (printf ":%s" (.tag | default $.Chart.AppVersion)) (printf "@%s" .digest) -}}
image: {{ print .repository $version | quote }}
imagePullPolicy: {{ .pullPolicy }}
{{- end }}
{{- end }}

{{/* Where a pod runs. Takes the root and the component's values. */}}
{{- define "ulb.placement" -}}
{{- $root := first . -}}
enableServiceLinks: false
{{- with $root.Values.imagePullSecrets }}
imagePullSecrets: {{- toYaml . | nindent 2 }}
{{- end }}
{{- range $field, $value := pick (last .) "nodeSelector" "tolerations" "priorityClassName" }}
{{- if $value }}
{{ dict $field $value | toYaml }}
{{- end }}
{{- end }}
{{- end }}

{{- define "ulb.probes" -}}
startupProbe:
  httpGet: {path: /healthz, port: http}
  periodSeconds: 1
  timeoutSeconds: 5
  failureThreshold: 120
livenessProbe:
  httpGet: {path: /healthz, port: http}
  timeoutSeconds: 5
  failureThreshold: 6
readinessProbe:
  httpGet: {path: /readyz, port: http}
  periodSeconds: 2
  timeoutSeconds: 5
{{- end }}

{{/* The operator's container, less its arguments. The uninstall Job runs it too. */}}
{{- define "ulb.operatorContainer" -}}
{{ include "ulb.image" . }}
command: [/ulb-operator]
env:
  - name: POD_NAME
    valueFrom: {fieldRef: {fieldPath: metadata.name}}
  - name: POD_NAMESPACE
    valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
resources: {{- toYaml .Values.operator.resources | nindent 2 }}
securityContext: {{- toYaml .Values.operator.securityContext | nindent 2 }}
terminationMessagePolicy: FallbackToLogsOnError
volumeMounts:
  - {name: settings, mountPath: /etc/ulb, readOnly: true}
{{- end }}

{{/* A ServiceAccount, bound to the Role and the ClusterRole of its name. Takes the root and that name. */}}
{{- define "ulb.account" -}}
{{- $root := first . -}}
{{- $name := last . -}}
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "ulb.metadata" . | nindent 2 }}
{{- range $kind := list "Role" "ClusterRole" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  name: {{ $name }}
  {{- if eq $kind "Role" }}
  namespace: {{ $root.Release.Namespace | quote }}
  {{- end }}
  labels: {{- include "ulb.labels" $root | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ $root.Release.Namespace | quote }}}
{{- end }}
{{- end }}
