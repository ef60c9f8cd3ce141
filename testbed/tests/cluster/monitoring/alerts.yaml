# For `promtool test rules`. Each case has series that must fire, beside series that must not.
rule_files: [../../../../charts/ulb/files/alerts.yaml]
tests:
  - name: no backends
    interval: 1m
    input_series:
      - {series: 'ulb_backends{namespace="a", balancer="dead", family="ipv4", state="ready", node="n1"}', values: 0x9}
      - {series: 'ulb_backends{namespace="a", balancer="dead", family="ipv4", state="ready", node="n2"}', values: 0x9}
      - {series: 'ulb_backends{namespace="a", balancer="dead", family="ipv6", state="ready", node="n1"}', values: 2x9}
      - {series: 'ulb_backends{namespace="a", balancer="well", family="ipv4", state="ready", node="n1"}', values: 1x9}
      - {series: 'ulb_backends{namespace="a", balancer="well", family="ipv4", state="draining", node="n1"}', values: 0x9}
      - {series: 'ulb_backends{namespace="a", balancer="blip", family="ipv4", state="ready", node="n1"}', values: 1 1 0 0}
    alert_rule_test:
      - eval_time: 3m
        alertname: UlbNoBackends
        exp_alerts:
          - exp_labels: {severity: critical, namespace: a, balancer: dead, family: ipv4}
            exp_annotations:
              summary: A balancer has no ready backend.
              description: No ipv4 backend is ready. See `kubectl ulb status -n a dead`.

  - name: only ready backends of weight 0, but not none at all, which has its own alert
    interval: 1m
    input_series:
      - {series: 'ulb_backends{namespace="a", balancer="drained", family="ipv4", state="ready", node="n1"}', values: 2x9}
      - {series: 'ulb_backends_weighted{namespace="a", balancer="drained", family="ipv4", node="n1"}', values: 0x9}
      - {series: 'ulb_backends{namespace="a", balancer="well", family="ipv4", state="ready", node="n1"}', values: 2x9}
      - {series: 'ulb_backends_weighted{namespace="a", balancer="well", family="ipv4", node="n1"}', values: 1x9}
      - {series: 'ulb_backends{namespace="a", balancer="dead", family="ipv4", state="ready", node="n1"}', values: 0x9}
      - {series: 'ulb_backends_weighted{namespace="a", balancer="dead", family="ipv4", node="n1"}', values: 0x9}
      - {series: 'ulb_backends{namespace="a", balancer="blip", family="ipv4", state="ready", node="n1"}', values: 1x9}
      - {series: 'ulb_backends_weighted{namespace="a", balancer="blip", family="ipv4", node="n1"}', values: 1 1 0 0}
    alert_rule_test:
      - eval_time: 3m
        alertname: UlbNoWeightedBackends
        exp_alerts:
          - exp_labels: {severity: critical, namespace: a, balancer: drained, family: ipv4}
            exp_annotations:
              summary: A balancer's ready backends take no new clients.
              description: >-
                Each ready ipv4 backend has the weight 0, or its Service has. See `kubectl ulb status -n a drained`.

  - name: failing backends
    interval: 1m
    input_series:
      - {series: 'ulb_backends_failing{namespace="a", balancer="ill", family="ipv4", node="n1"}', values: 2x9}
      - {series: 'ulb_backends_failing{namespace="a", balancer="ill", family="ipv4", node="n2"}', values: 2x9}
      - {series: 'ulb_backends_failing{namespace="a", balancer="well", family="ipv4", node="n1"}', values: 0x9}
      - {series: 'ulb_backends_failing{namespace="a", balancer="blip", family="ipv4", node="n1"}', values: 0x4 1 1}
    alert_rule_test:
      - eval_time: 6m
        alertname: UlbBackendsFailing
        exp_alerts:
          - exp_labels: {severity: warning, namespace: a, balancer: ill, family: ipv4}
            exp_annotations:
              summary: Backends fail their health check.
              description: "Failing ipv4 backends: 2. See `kubectl ulb status -n a ill`."

  - name: a table that two balancers fill together
    interval: 1m
    input_series:
      - {series: 'ulb_association_capacity{instance="i1", node="n1", family="ipv4"}', values: 1000x20}
      - {series: 'ulb_association_capacity{instance="i1", node="n1", family="ipv6"}', values: 1000x20}
      - {series: 'ulb_association_capacity{instance="i2", node="n2", family="ipv4"}', values: 1000x20}
      - {series: 'ulb_associations{instance="i1", node="n1", family="ipv4", balancer="x"}', values: 500x20}
      - {series: 'ulb_associations{instance="i1", node="n1", family="ipv4", balancer="y"}', values: 450x20}
      - {series: 'ulb_associations{instance="i1", node="n1", family="ipv6", balancer="x"}', values: 500x20}
      - {series: 'ulb_associations{instance="i2", node="n2", family="ipv4", balancer="x"}', values: 900x20}
    alert_rule_test:
      - {eval_time: 9m, alertname: UlbTableNearlyFull, exp_alerts: []}
      - eval_time: 11m
        alertname: UlbTableNearlyFull
        exp_alerts:
          - exp_labels: {severity: warning, instance: i1, node: n1, family: ipv4}
            exp_annotations:
              summary: A node's association table is nearly full.
              description: >-
                The ipv4 table of n1 is at 95% of its capacity. Beyond that, the longest idle clients
                may lose their backend. Raise agent.maxAssociations.

  - name: a skew that lasts, but not a slight one or one that new clients mend
    interval: 1m
    input_series:
      - {series: 'ulb_association_skew{namespace="a", balancer="stuck", family="ipv4", node="n1"}', values: 4x40}
      - {series: 'ulb_association_skew{namespace="a", balancer="stuck", family="ipv4", node="n2"}', values: 1x40}
      - {series: 'ulb_association_skew{namespace="a", balancer="stuck", family="ipv6", node="n1"}', values: 1.4x40}
      - {series: 'ulb_association_skew{namespace="a", balancer="mends", family="ipv4", node="n1"}', values: 2-0.02x40}
    alert_rule_test:
      - {eval_time: 29m, alertname: UlbBackendsSkewed, exp_alerts: []}
      - eval_time: 31m
        alertname: UlbBackendsSkewed
        exp_alerts:
          - exp_labels: {severity: warning, namespace: a, balancer: stuck, family: ipv4}
            exp_annotations:
              summary: One backend keeps far more than its share of the clients.
              description: >-
                It has 4 times its share of the ipv4 associations. If clients can stand a move, run
                `kubectl ulb rebalance -n a stuck`, or set affinity.rebalance. If not, set algorithm: LeastAssociations.

  - name: steady drops, but not strangers, a trickle or one burst
    interval: 1m
    input_series:
      - {series: 'ulb_dropped_packets_total{namespace="a", balancer="x", reason="no_route"}', values: 0+120x20}
      - {series: 'ulb_dropped_packets_total{namespace="a", balancer="x", reason="source_range"}', values: 0+9000x20}
      - {series: 'ulb_dropped_packets_total{namespace="a", balancer="x", reason="client_rate"}', values: 0+9000x20}
      - {series: 'ulb_dropped_packets_total{reason="unclaimed"}', values: 0+9000x20}
      - {series: 'ulb_dropped_packets_total{namespace="a", balancer="x", reason="malformed"}', values: 0+30x20}
      - {series: 'ulb_dropped_packets_total{namespace="a", balancer="x", reason="no_backend"}', values: 0x12 9000x7}
      - {series: 'ulb_dropped_packets_total{reason="hand_off_bad_tag"}', values: 0+180x20}
    alert_rule_test:
      - eval_time: 16m
        alertname: UlbDroppingPackets
        exp_alerts:
          - exp_labels: {severity: warning, namespace: a, balancer: x, reason: no_route}
            exp_annotations:
              summary: ulb keeps dropping packets.
              description: 2 packets a second are dropped as no_route. See `kubectl ulb trace -n a x --drops`.
          - exp_labels: {severity: warning, reason: hand_off_bad_tag}
            exp_annotations:
              summary: ulb keeps dropping packets.
              description: 3 packets a second are dropped as hand_off_bad_tag.

  - name: a failing agent and a dead one, but not one that restarts
    interval: 1m
    input_series:
      - {series: 'ulb_node_programmed{job="ulb-agent", instance="i1", node="failing"}', values: 0x9}
      - {series: 'up{job="ulb-agent", instance="i1", node="failing"}', values: 1x9}
      - {series: 'up{job="ulb-agent", instance="i2", node="dead"}', values: 0x9}
      - {series: 'ulb_node_programmed{job="ulb-agent", instance="i3", node="restarts"}', values: 1x3 stale _ 0 1}
      - {series: 'up{job="ulb-agent", instance="i3", node="restarts"}', values: 1x3 0 0 1 1}
      - {series: 'up{job="other", instance="i4"}', values: 0x9}
    promql_expr_test:
      - eval_time: 6m
        expr: count by (alertname, node) (ALERTS{alertstate="firing"})
        exp_samples:
          - {labels: '{alertname="UlbNodeNotProgrammed", node="failing"}', value: 1}
          - {labels: '{alertname="UlbNodeNotProgrammed", node="dead"}', value: 1}

  - name: a balancer that the operator or an agent finds not programmed
    interval: 1m
    input_series:
      - {series: 'ulb_operator_balancer_nodes_not_programmed{namespace="a", balancer="x"}', values: 2x9}
      - {series: 'ulb_balancer_programmed{namespace="a", balancer="x", node="n1"}', values: 0x9}
      - {series: 'ulb_balancer_programmed{namespace="a", balancer="y", node="n1"}', values: 0x9}
      - {series: 'ulb_operator_balancer_nodes_not_programmed{namespace="a", balancer="well"}', values: 0x9}
      - {series: 'ulb_balancer_programmed{namespace="a", balancer="well", node="n1"}', values: 1x9}
    promql_expr_test:
      - eval_time: 6m
        expr: count by (alertname, balancer) (ALERTS{alertstate="firing"})
        exp_samples:
          - {labels: '{alertname="UlbBalancerNotProgrammed", balancer="x"}', value: 1}
          - {labels: '{alertname="UlbBalancerNotProgrammed", balancer="y"}', value: 1}

  - name: a Service that waits for an address, but not a route that runs without backends
    interval: 1m
    input_series:
      - {series: 'ulb_operator_balancer_ready{namespace="a", balancer="service/waits"}', values: 0x20}
      - {series: 'ulb_operator_balancer_ready{namespace="a", balancer="service/waited"}', values: 0x5 1x14}
      - {series: 'ulb_operator_balancer_ready{namespace="a", balancer="udproute/runs"}', values: 0x20}
      - {series: 'ulb_balancer_programmed{namespace="a", balancer="udproute/runs", node="n1"}', values: 1x20}
    alert_rule_test:
      - eval_time: 11m
        alertname: UlbBalancerNotServed
        exp_alerts:
          - exp_labels: {severity: warning, namespace: a, balancer: service/waits}
            exp_annotations:
              summary: A balancer is refused, or waits for an address.
              description: No node serves it. See `kubectl ulb status -n a service/waits`.

  - name: a limit that is nearly reached, a lasting split and a lasting lag, but not a failover or routes from several nodes
    interval: 1m
    input_series:
      - {series: 'ulb_associations{balancer="tight", node="n1"}', values: 95x20}
      - {series: 'ulb_association_limit{balancer="tight", node="n1"}', values: 100x20}
      - {series: 'ulb_associations{balancer="roomy", node="n1"}', values: 50x20}
      - {series: 'ulb_associations{balancer="roomy", node="n2"}', values: 50x20}
      - {series: 'ulb_association_limit{balancer="roomy", node="n1"}', values: 100x20}
      - {series: 'ulb_association_limit{balancer="roomy", node="n2"}', values: 100x20}
      - {series: 'ulb_snat_ports{balancer="tight", node="n1"}', values: 81x20}
      - {series: 'ulb_snat_ports{balancer="roomy", node="n1"}', values: 79x20}
      - {series: 'ulb_snat_port_limit{balancer="tight", node="n1"}', values: 100x20}
      - {series: 'ulb_snat_port_limit{balancer="roomy", node="n1"}', values: 100x20}
      - {series: 'ulb_announcing{balancer="split", node="n1"}', values: 1x20}
      - {series: 'ulb_announcing{balancer="split", node="n2"}', values: 1x20}
      - {series: 'ulb_announcing{balancer="moves", node="n1"}', values: 1x11 0x8}
      - {series: 'ulb_announcing{balancer="moves", node="n2"}', values: 0x10 1x9}
      - {series: 'ulb_announcing{balancer="routed", node="n1"}', values: 1x20}
      - {series: 'ulb_announcing{balancer="routed", node="n2"}', values: 1x20}
      - {series: 'ulb_balancer_routes{balancer="routed", node="n1"}', values: 2x20}
      - {series: 'ulb_balancer_routes{balancer="routed", node="n2"}', values: 2x20}
      - {series: 'ulb_peers{node="lonely", state="missing"}', values: 2x20}
      - {series: 'ulb_peers{node="n1", state="in_step"}', values: 2x20}
      - {series: 'ulb_peers{node="n1", state="catching_up"}', values: 0x9 1x10}
    promql_expr_test:
      - eval_time: 11m
        expr: count by (alertname, balancer, node) (ALERTS{alertstate="firing"})
        exp_samples:
          - {labels: '{alertname="UlbNearAssociationLimit", balancer="tight"}', value: 1}
          - {labels: '{alertname="UlbSnatPortsRunningOut", balancer="tight"}', value: 1}
          - {labels: '{alertname="UlbSeveralAnnouncers", balancer="split"}', value: 1}
          - {labels: '{alertname="UlbPeersOutOfStep", node="lonely"}', value: 1}

  - name: a BGP session that stays down, and BFD that is down by itself, but not a router's restart
    interval: 1m
    input_series:
      - {series: 'ulb_bgp_session_up{node="n1", peer="tor", address="10.0.0.1"}', values: 0x9}
      - {series: 'ulb_bfd_session_up{node="n1", peer="tor", address="10.0.0.1"}', values: 0x9}
      - {series: 'ulb_bgp_session_up{node="n1", peer="tor", address="10.0.1.1"}', values: 1x9}
      - {series: 'ulb_bfd_session_up{node="n1", peer="tor", address="10.0.1.1"}', values: 1x9}
      - {series: 'ulb_bgp_session_up{node="n2", peer="tor", address="10.0.0.1"}', values: 1x9}
      - {series: 'ulb_bfd_session_up{node="n2", peer="tor", address="10.0.0.1"}', values: 0x9}
      - {series: 'ulb_bgp_session_up{node="n3", peer="restarts", address="10.0.2.1"}', values: 1x3 0x3}
      - {series: 'ulb_bgp_session_up{instance="host:9478", peer="gateway"}', values: 0x9}
    alert_rule_test:
      - eval_time: 6m
        alertname: UlbBgpSessionDown
        exp_alerts:
          - exp_labels: {severity: warning, node: n1, peer: tor, address: 10.0.0.1}
            exp_annotations:
              summary: A node has no BGP session with a router.
              description: n1 announces no route to the BgpPeer tor at 10.0.0.1. See `kubectl ulb bgp`.
          - exp_labels: {severity: warning, instance: "host:9478", peer: gateway}
            exp_annotations:
              summary: A node has no BGP session with a router.
              description: host:9478 announces no route to the BgpPeer gateway. See `kubectl ulb bgp`.
      - eval_time: 6m
        alertname: UlbBfdSessionDown
        exp_alerts:
          - exp_labels: {severity: warning, node: n2, peer: tor, address: 10.0.0.1}
            exp_annotations:
              summary: A BGP session runs without its BFD.
              description: >-
                If n2 dies, the BgpPeer tor keeps sending it packets until the hold time has passed. See `kubectl ulb bgp`.

  - name: snapshots that keep failing, but not one failure
    interval: 1m
    input_series:
      - {series: 'ulb_snapshot_errors_total{node="full"}', values: 0+15x9}
      - {series: 'ulb_snapshot_errors_total{node="once"}', values: 0 1x9}
    promql_expr_test:
      - eval_time: 7m
        expr: count by (alertname, node) (ALERTS{alertstate="firing"})
        exp_samples:
          - {labels: '{alertname="UlbSnapshotsFailing", node="full"}', value: 1}
