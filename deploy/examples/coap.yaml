# CoAP: an observer keeps its server, and a server that hangs gets no new clients. See docs/recipes.md.
apiVersion: ulb.dev/v1alpha1
kind: UdpBalancer
metadata:
  name: coap
spec:
  addresses: [203.0.113.26, "2001:db8::26"]
  ports:
    - port: 5683
  healthCheck: {protocol: CoapPing, interval: 1s}
  backends:
    service: {name: coap}
---
apiVersion: v1
kind: Service
metadata:
  name: coap
spec:
  ipFamilyPolicy: PreferDualStack
  selector: {app: coap}
  ports:
    - {name: coap, port: 5683, protocol: UDP}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: coap
spec:
  replicas: 2
  selector:
    matchLabels: {app: coap}
  template:
    metadata:
      labels: {app: coap}
    spec:
      containers:
        - name: server
          image: localhost/ulb-servers:0.1.0 # The tests build this one. Put your server here.
          command: [/coap-server-notls, -d, "1"]
