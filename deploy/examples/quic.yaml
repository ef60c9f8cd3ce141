# QUIC connections that outlast a NAT rebinding or a migration. See docs/recipes.md.
apiVersion: ulb.dev/v1alpha1
kind: UdpBalancer
metadata:
  name: quic
spec:
  addresses: [203.0.113.22, "2001:db8::22"]
  ports:
    - {port: 443, backendPort: 4433}
  connectionId:
    quicLb: {configId: 0, serverIdLength: 3, nonceLength: 4}
  backends:
    service: {name: quic}
---
apiVersion: v1
kind: Service
metadata:
  name: quic
spec:
  ipFamilyPolicy: PreferDualStack
  selector: {app: quic}
  ports:
    - {name: quic, port: 4433, protocol: UDP}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: quic
spec:
  replicas: 2
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: quic}
  template:
    metadata:
      labels: {app: quic}
    spec:
      containers:
        - name: server
          image: localhost/ulb-servers:0.1.0 # The tests build this one. Put your server here.
          command: [/ulb-quic, $(POD), "4433", $(SERVER_ID)]
          env:
            - name: POD
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: SERVER_ID # ulb takes a pod's ordinal for its server id, so the server must too.
              valueFrom: {fieldRef: {fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']"}}
