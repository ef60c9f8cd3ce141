# Each kind of health check, on a single host: ulb-agent standalone eth0 -f standalone-health-checks.yaml
apiVersion: ulb.dev/v1alpha1
kind: UdpBalancer
metadata: {name: coap}
spec:
  addresses: [10.0.0.1]
  ports: [{port: 5683}]
  healthCheck: {protocol: CoapPing, interval: 1s, failureThreshold: 2}
  backends:
    static: [{address: 10.0.0.11}, {address: 10.0.0.12}, {address: 10.0.0.13}]
---
apiVersion: ulb.dev/v1alpha1
kind: UdpBalancer
metadata: {name: dns}
spec:
  addresses: [10.0.0.1]
  ports: [{port: 53, backendPort: 5353}]
  healthCheck: {protocol: Dns, interval: 1s, failureThreshold: 2}
  backends:
    static: [{address: 10.0.0.11}, {address: 10.0.0.12}, {address: 10.0.0.13}]
---
apiVersion: ulb.dev/v1alpha1
kind: UdpBalancer
metadata: {name: stun}
spec:
  addresses: [10.0.0.1]
  ports: [{port: 3478}]
  healthCheck: {protocol: Stun, interval: 1s, failureThreshold: 2}
  backends:
    static: [{address: 10.0.0.11}, {address: 10.0.0.12}, {address: 10.0.0.13}]
---
apiVersion: ulb.dev/v1alpha1
kind: UdpBalancer
metadata: {name: game}
spec:
  addresses: [10.0.0.1]
  ports: [{port: 27015}]
  healthCheck:
    protocol: Custom
    port: 27016
    send: '\xff\xffstatus' # In single quotes, so that YAML leaves the escapes to ulb.
    expect: running
    interval: 1s
    failureThreshold: 2
  backends:
    static: [{address: 10.0.0.11}, {address: 10.0.0.12}, {address: 10.0.0.13}]
