image:
  # The name in the archive that `make dist` builds. Push it to a registry of yours, and name that here.
  repository: localhost/ulb
  # Empty is the chart's appVersion.
  tag: ""
  # Such as sha256:…; it overrides the tag.
  digest: ""
  pullPolicy: IfNotPresent
# Such as [{name: my-registry}].
imagePullSecrets: []

# error, warn, info, debug or trace.
logLevel: info
# text or json.
logFormat: text

# Create the ResourceQuota that GKE demands of pods with the system-*-critical priority classes: true,
# false, or auto for GKE alone.
priorityQuota: auto

crds:
  # Install and upgrade the UdpBalancer, AddressPool and BgpPeer definitions with the chart.
  enabled: true
  # Leave the definitions, and so every balancer, pool and peer, in place at an uninstall, and when Argo CD or Flux
  # prunes.
  keep: true

services:
  # Serve the Services of type LoadBalancer that have no loadBalancerClass, beside those of ulb.dev/ulb.
  # Nothing else may serve them then.
  claimUnclassed: false

# What each namespace may use, beside the addresses of the pools that are open to it.
# While this is empty, only administrators can make balancers. Once it is
# set, what it does not grant is refused, and the `edit` and `admin` roles can make balancers.
grants: {}
#  team-a:
#    addresses: [203.0.113.0/28]       # VIPs
#    staticBackends: [10.20.0.0/24]    # static backends, and endpoints that are no pod
#    serverInitiated: [100.64.0.0/10]  # the clients to which its backends may speak first
#    redirectDelivery: true            # delivery: Redirect, which skips ingress NetworkPolicy

reserved:
  # Ranges that may hold no VIP, beside the nodes' podCIDRs and the Service ranges, which the operator
  # finds itself. List the pod ranges of a CNI with its own address management here.
  # These ranges count as inside the cluster, so no backend may speak first to them.
  ranges: []
  # UDP ports that no balancer may take on a node's own address, beside agent.handOffPort.
  nodePorts:
    - 68            # DHCP
    - 546           # DHCPv6
    - 4789          # VXLAN
    - 6081          # Geneve
    - 8472          # VXLAN, on Linux's port
    - 30000-32767   # NodePort Services
    - 32768-60999   # ephemeral ports, and the CNIs' WireGuard

agent:
  # The interfaces that clients' packets arrive on. Empty chooses them from the routes.
  interfaces: []
  # auto, native, generic, or off to work from TC alone.
  xdpMode: auto
  # The table's capacity on each node, for each address family.
  maxAssociations: 1048576
  # From 1024 up: tables start with this capacity, and a running agent grows them to maxAssociations. 0 starts the
  # association tables at full size. Above 131072, the reply records' table still starts at 7/16 of it, and grows.
  initialAssociations: 0
  # A folder on each node, such as /var/lib/ulb, in which the associations outlast a power cut. Empty saves none.
  stateDir: ""
  # The port on which nodes hand packets to each other (UDP), and agents talk (TCP). Host firewalls must admit both.
  handOffPort: 4799
  # The TCP port of each node that serves health checks and metrics.
  httpPort: 9478
  # The kernel routing table that gets the host routes of `announce.mode: Route`.
  routeTable: 119
  # How long a backend that has stopped serving keeps its clients.
  notServingGraceSeconds: 10
  # Series for each backend.
  backendMetrics: true
  # Mount bpffs on nodes that lack it, from a privileged init container.
  mountBpffs: true
  # Backends must run on nodes with an agent. To limit where clients enter, use a balancer's
  # ingressNodeSelector instead.
  nodeSelector:
    kubernetes.io/os: linux
  tolerations:
    - operator: Exists
  # Empty leaves out the nodes of Fargate and virtual-kubelet, which can run no agent.
  affinity: {}
  priorityClassName: system-node-critical
  # Forwarding goes on while an agent restarts.
  maxUnavailable: 25%
  podAnnotations: {}
  podLabels: {}
  # The kernel charges the tables to the pod, so a memory limit must leave room for them.
  resources:
    requests: {cpu: 50m, memory: 288Mi}
  securityContext:
    runAsUser: 0
    allowPrivilegeEscalation: false
    readOnlyRootFilesystem: true
    capabilities:
      drop: [ALL]
      add: [BPF, NET_ADMIN, NET_RAW, PERFMON]
    seccompProfile: {type: RuntimeDefault}
    # The runtimes' default AppArmor and SELinux policies forbid pinning under /sys/fs/bpf.
    appArmorProfile: {type: Unconfined}
    seLinuxOptions: {type: spc_t}

operator:
  # One leads, and the others stand by. Traffic does not depend on any of them.
  replicas: 1
  # Made only when there are several replicas.
  podDisruptionBudget:
    enabled: true
    maxUnavailable: 1
  nodeSelector:
    kubernetes.io/os: linux
  tolerations: []
  # Empty spreads the replicas over nodes where it can.
  affinity: {}
  priorityClassName: system-cluster-critical
  podAnnotations: {}
  podLabels: {}
  resources:
    requests: {cpu: 10m, memory: 64Mi}
  securityContext:
    runAsNonRoot: true
    runAsUser: 65532
    runAsGroup: 65532
    allowPrivilegeEscalation: false
    readOnlyRootFilesystem: true
    capabilities:
      drop: [ALL]
    seccompProfile: {type: RuntimeDefault}

uninstall:
  # Clean every node before Helm, Flux or Argo CD 3.3 and later removes the release.
  hook: true
  # Render the same Job as a plain manifest, for installs made with `helm template`. Applying it
  # uninstalls ulb, so render it alone: --show-only templates/uninstall.yaml.
  renderJob: false
  # How long to wait for nodes that don't answer.
  timeoutSeconds: 60

serviceMonitor:
  # Needs the Prometheus Operator's definitions.
  enabled: false
  # What your Prometheus selects monitors by.
  labels: {}
  # Empty is Prometheus's own interval.
  interval: ""

prometheusRule:
  # The alerts in files/alerts.yaml. Needs the Prometheus Operator's definitions.
  enabled: false
  # What your Prometheus selects rules by.
  labels: {}
  # Alerts to leave out, such as [UlbTableNearlyFull].
  without: []

dashboard:
  # files/dashboard.json in a ConfigMap, for Grafana's sidecar to load.
  enabled: false
  # Empty is the release's.
  namespace: ""
  labels:
    grafana_dashboard: "1"
  # Such as {grafana_folder: Network}.
  annotations: {}
