# DTLS sessions that go on when a device's address changes. See docs/recipes.md.
apiVersion: ulb.dev/v1alpha1
kind: UdpBalancer
metadata:
  name: dtls
spec:
  addresses: [203.0.113.21, "2001:db8::21"]
  ports:
    - port: 5684
  connectionId:
    dtls: {length: 6, serverIdLength: 1}
  backends:
    service: {name: dtls}
---
apiVersion: v1
kind: Service
metadata:
  name: dtls
spec:
  ipFamilyPolicy: PreferDualStack
  selector: {app: dtls}
  ports:
    - {name: dtls, port: 5684, protocol: UDP}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: dtls
spec:
  replicas: 2
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: dtls}
  template:
    metadata:
      labels: {app: dtls}
    spec:
      containers:
        - name: server
          image: localhost/ulb-servers:0.1.0 # The tests build this one. Put your server here.
          command: [/ulb-dtls, server, $(POD), "5684", $(SERVER_ID)]
          env:
            - name: POD
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: SERVER_ID # ulb takes a pod's ordinal for its server id, so the server must too.
              valueFrom: {fieldRef: {fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']"}}
