{{/* The agents' DaemonSet. The operator applies it, and mends it. */}}
{{- define "ulb.agentDaemonSet" -}}
{{- $agent := .Values.agent -}}
metadata: {{- include "ulb.metadata" (list . "ulb-agent") | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "ulb.selector" "agent" | nindent 6 }}
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxUnavailable: {{ $agent.maxUnavailable | toJson }}
  template:
    metadata:
      labels:
        {{- include "ulb.selector" "agent" | nindent 8 }}
        {{- with $agent.podLabels }}{{ toYaml . | nindent 8 }}{{ end }}
      annotations:
        {{- merge (dict "kubectl.kubernetes.io/default-container" "agent") ($agent.podAnnotations | default dict) | toYaml | nindent 8 }}
    spec:
      serviceAccountName: ulb-agent
      hostNetwork: true
      terminationGracePeriodSeconds: 10
      {{- include "ulb.placement" (list . $agent) | nindent 6 }}
      affinity:
        {{- if $agent.affinity }}
        {{- toYaml $agent.affinity | nindent 8 }}
        {{- else }}
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - {key: eks.amazonaws.com/compute-type, operator: NotIn, values: [fargate]}
                  - {key: type, operator: NotIn, values: [virtual-kubelet]}
        {{- end }}
      {{- if $agent.mountBpffs }}
      initContainers:
        - name: mount-bpffs
          {{- include "ulb.image" . | nindent 10 }}
          command: [/ulb-agent]
          args: [mount-bpffs, /sys/fs/bpf]
          resources: {{- toYaml $agent.resources | nindent 12 }}
          securityContext: {privileged: true, runAsUser: 0, readOnlyRootFilesystem: true}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: bpffs, mountPath: /sys/fs/bpf, mountPropagation: Bidirectional}
      {{- end }}
      containers:
        - name: agent
          {{- include "ulb.image" . | nindent 10 }}
          command: [/ulb-agent]
          args:
            - run
            {{- range $agent.interfaces }}
            - {{ print "--interface=" . | quote }}
            {{- end }}
            {{- /* YAML reads a bare off as false. */}}
            - --xdp-mode={{ $agent.xdpMode | default "off" }}
            - --max-associations={{ int64 $agent.maxAssociations }}
            {{- with int64 $agent.initialAssociations }}
            {{- if or (lt . 1024) (gt . (int64 $agent.maxAssociations)) }}
            {{- fail (printf "agent.initialAssociations: %d must be from 1024 to agent.maxAssociations, or 0 for tables of full size" .) }}
            {{- end }}
            - --initial-associations={{ . }}
            {{- end }}
            - --hand-off-port={{ int $agent.handOffPort }}
            {{- /* An upgrade with --reuse-values has none. */}}
            - --route-table={{ int64 ($agent.routeTable | default 119) }}
            - --not-serving-grace={{ int $agent.notServingGraceSeconds }}
            - --http-port={{ int $agent.httpPort }}
            {{- if not $agent.backendMetrics }}
            - --no-backend-metrics
            {{- end }}
            - --log-level={{ .Values.logLevel }}
            - --log-format={{ .Values.logFormat }}
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: POD_NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            {{- if $agent.stateDir }}
            - {name: ULB_STATE_DIR, value: /var/lib/ulb}
            {{- end }}
          ports:
            - {name: http, containerPort: {{ int $agent.httpPort }}, protocol: TCP}
          {{- include "ulb.probes" . | nindent 10 }}
          resources: {{- toYaml $agent.resources | nindent 12 }}
          securityContext: {{- toYaml $agent.securityContext | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: bpffs, mountPath: /sys/fs/bpf}
            {{- if $agent.stateDir }}
            - {name: state, mountPath: /var/lib/ulb}
            {{- end }}
      volumes:
        - name: bpffs
          hostPath: {path: /sys/fs/bpf, type: Directory}
        {{- with $agent.stateDir }}
        - name: state
          hostPath: {path: {{ quote . }}, type: DirectoryOrCreate}
        {{- end }}
{{- end }}
