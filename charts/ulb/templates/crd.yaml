{{- if .Values.crds.enabled }}
{{- range list "addresspools" "bgppeers" "udpbalancers" }}
{{- $crd := $.Files.Get (printf "files/%s.yaml" .) | fromYaml }}
{{- $_ := set $crd.metadata "labels" (include "ulb.labels" $ | fromYaml) }}
{{- if $.Values.crds.keep }}
{{- $_ := set $crd.metadata "annotations" (dict
  "helm.sh/resource-policy" "keep"
  "argocd.argoproj.io/sync-options" "Prune=false"
  "kustomize.toolkit.fluxcd.io/prune" "disabled") }}
{{- end }}
---
{{ toYaml $crd }}
{{- end }}
{{- end }}
