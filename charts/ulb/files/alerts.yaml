# Prometheus can also load this file as it is, by `rule_files`.
groups:
  - name: ulb
    rules:
      - alert: UlbNoBackends
        expr: max by (namespace, balancer, family) (ulb_backends{state="ready"}) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: A balancer has no ready backend.
          description: >-
            No {{ $labels.family }} backend is ready.
            See `kubectl ulb status -n {{ $labels.namespace }} {{ $labels.balancer }}`.

      - alert: UlbNoWeightedBackends
        expr: >-
          max by (namespace, balancer, family) (ulb_backends_weighted) == 0
          and max by (namespace, balancer, family) (ulb_backends{state="ready"}) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: A balancer's ready backends take no new clients.
          description: >-
            Each ready {{ $labels.family }} backend has the weight 0, or its Service has.
            See `kubectl ulb status -n {{ $labels.namespace }} {{ $labels.balancer }}`.

      - alert: UlbBackendsFailing
        expr: max by (namespace, balancer, family) (ulb_backends_failing) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Backends fail their health check.
          description: >-
            Failing {{ $labels.family }} backends: {{ $value }}.
            See `kubectl ulb status -n {{ $labels.namespace }} {{ $labels.balancer }}`.

      - alert: UlbTableNearlyFull
        expr: >-
          sum by (instance, node, family) (ulb_associations)
          / max by (instance, node, family) (ulb_association_capacity) > 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A node's association table is nearly full.
          description: >-
            The {{ $labels.family }} table of {{ or $labels.node $labels.instance }} is at
            {{ $value | humanizePercentage }} of its capacity. Beyond that, the longest idle clients
            may lose their backend. Raise agent.maxAssociations.

      - alert: UlbNearAssociationLimit
        expr: max by (namespace, balancer, family) (ulb_associations / ulb_association_limit) > 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A balancer is near its limit on associations.
          description: >-
            It has {{ $value | humanizePercentage }} of its limits.perNode.associations in {{ $labels.family }}.
            Beyond that, its longest idle clients may lose their backend.

      - alert: UlbBackendsSkewed
        expr: max by (namespace, balancer, family) (ulb_association_skew) > 1.5
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: One backend keeps far more than its share of the clients.
          description: >-
            It has {{ $value | humanize }} times its share of the {{ $labels.family }} associations.
            If clients can stand a move, run `kubectl ulb rebalance -n {{ $labels.namespace }} {{ $labels.balancer }}`,
            or set affinity.rebalance. If not, set algorithm: LeastAssociations.

      - alert: UlbSnatPortsRunningOut
        expr: max by (namespace, balancer, family) (ulb_snat_ports / ulb_snat_port_limit) > 0.8
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: A balancer is running out of SNAT ports.
          description: >-
            A node has handed out {{ $value | humanizePercentage }} of its {{ $labels.family }} ports for one backend.
            Beyond that, new clients are dropped. Add snat.addresses, or set affinity.idleTimeout.

      - alert: UlbDroppingPackets
        # Turning away strangers is what sourceRanges and limits.perClient are for, and any public address gets scanned.
        expr: >-
          sum by (namespace, balancer, reason)
          (rate(ulb_dropped_packets_total{reason!~"source_range|client_rate|unclaimed|no_snat_mapping"}[5m])) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: ulb keeps dropping packets.
          description: >-
            {{ $value | humanize }} packets a second are dropped as {{ $labels.reason }}.
            {{- with $labels.balancer }} See `kubectl ulb trace -n {{ $labels.namespace }} {{ . }} --drops`.{{ end }}

      - alert: UlbNodeNotProgrammed
        expr: min by (instance, node) (ulb_node_programmed or up{job="ulb-agent"} == 0) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: A node's agent is down, or can't program the kernel.
          description: >-
            {{ or $labels.node $labels.instance }} follows no change, and may not forward.
            See `kubectl ulb doctor`.

      - alert: UlbBalancerNotProgrammed
        # The operator also knows of nodes that have no agent at all, and a single host has no operator.
        expr: >-
          max by (namespace, balancer) (ulb_operator_balancer_nodes_not_programmed) > 0
          or count by (namespace, balancer) (ulb_balancer_programmed == 0)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Some nodes lack a balancer's current config.
          description: >-
            It is not programmed on {{ $value }} of the nodes.
            See `kubectl ulb status -n {{ $labels.namespace }} {{ $labels.balancer }}`.

      - alert: UlbBalancerNotServed
        # The agents have no series for a balancer that the operator has not given them.
        expr: >-
          max by (namespace, balancer) (ulb_operator_balancer_ready) == 0
          unless on (namespace, balancer) ulb_balancer_programmed
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A balancer is refused, or waits for an address.
          description: >-
            No node serves it. See `kubectl ulb status -n {{ $labels.namespace }} {{ $labels.balancer }}`.

      - alert: UlbSeveralAnnouncers
        # Every ingress node announces a balancer that has routes.
        expr: sum by (namespace, balancer) (ulb_announcing unless ulb_balancer_routes) > 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Several nodes answer for one balancer's addresses.
          description: >-
            {{ $value }} nodes announce it, so they can't reach each other.
            Check that firewalls admit the hand-off port in TCP too.

      - alert: UlbPeersOutOfStep
        expr: sum by (instance, node) (ulb_peers{state!="in_step"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A node gets no copies of some other nodes' associations.
          description: >-
            {{ or $labels.node $labels.instance }} is not in step with {{ $value }} of its peers, so a failover
            may move clients. See ulb_peer_refusals_total, and whether every node is up.

      - alert: UlbBgpSessionDown
        expr: min by (instance, node, peer, address) (ulb_bgp_session_up) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A node has no BGP session with a router.
          description: >-
            {{ or $labels.node $labels.instance }} announces no route to the BgpPeer {{ $labels.peer }}
            {{- with $labels.address }} at {{ . }}{{ end }}. See `kubectl ulb bgp`.

      - alert: UlbBfdSessionDown
        expr: >-
          min by (instance, node, peer, address) (ulb_bfd_session_up == 0 and ulb_bgp_session_up == 1)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A BGP session runs without its BFD.
          description: >-
            If {{ or $labels.node $labels.instance }} dies, the BgpPeer {{ $labels.peer }} keeps sending it packets
            until the hold time has passed. See `kubectl ulb bgp`.

      - alert: UlbSnapshotsFailing
        expr: sum by (instance, node) (rate(ulb_snapshot_errors_total[3m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: An agent can't save its associations.
          description: >-
            After a power cut, {{ or $labels.node $labels.instance }} would have only an old snapshot. The agent's log
            says why.
