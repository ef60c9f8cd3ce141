# For a single host, not a cluster: ulb-agent standalone eth0 -f standalone.yaml
apiVersion: ulb.dev/v1alpha1
kind: UdpBalancer
metadata: {name: coap}
spec:
  addresses: [10.0.0.1, "fd00::1"]
  ports: [{port: 5683}]
  algorithm: RoundRobin
  backends:
    static:
      - address: 10.0.0.11
      - address: 10.0.0.12
      - address: fd00::11
      - address: fd00::12
