# DTLS sessions that go on when a device's address changes, with servers whose ids are random. See docs/recipes.md.
apiVersion: ulb.dev/v1alpha1
kind: UdpBalancer
metadata:
  name: dtls-learned
spec:
  addresses: [203.0.113.16, "2001:db8::16"]
  ports:
    - port: 5684
  connectionId:
    dtls: {length: 6}
  backends:
    service: {name: dtls-learned}
---
apiVersion: v1
kind: Service
metadata:
  name: dtls-learned
spec:
  ipFamilyPolicy: PreferDualStack
  selector: {app: dtls-learned}
  ports:
    - {name: dtls, port: 5684, protocol: UDP}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: dtls-learned
spec:
  replicas: 3
  selector:
    matchLabels: {app: dtls-learned}
  template:
    metadata:
      labels: {app: dtls-learned}
    spec:
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: DoNotSchedule
          labelSelector:
            matchLabels: {app: dtls-learned}
      containers:
        - name: server
          image: localhost/ulb-servers:0.1.0 # The tests build this one. Put your server here.
          command: [/ulb-dtls, server, $(POD), "5684"]
          env:
            - name: POD
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
