# QUIC connections that outlast a NAT rebinding, with servers whose ids are random. See docs/recipes.md.
apiVersion: ulb.dev/v1alpha1
kind: UdpBalancer
metadata:
  name: quic-learned
spec:
  addresses: [203.0.113.17, "2001:db8::17"]
  ports:
    - {port: 443, backendPort: 4433}
  connectionId:
    quic: {length: 8}
  backends:
    service: {name: quic-learned}
---
apiVersion: v1
kind: Service
metadata:
  name: quic-learned
spec:
  ipFamilyPolicy: PreferDualStack
  selector: {app: quic-learned}
  ports:
    - {name: quic, port: 4433, protocol: UDP}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: quic-learned
spec:
  replicas: 3
  selector:
    matchLabels: {app: quic-learned}
  template:
    metadata:
      labels: {app: quic-learned}
    spec:
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: DoNotSchedule
          labelSelector:
            matchLabels: {app: quic-learned}
      containers:
        - name: server
          image: localhost/ulb-servers:0.1.0 # The tests build this one. Put your server here.
          command: [/ulb-quic, $(POD), "4433"]
          env:
            - name: POD
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
