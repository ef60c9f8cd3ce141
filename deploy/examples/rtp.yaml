# 10,000 media ports. All of a client's streams reach one pod. See docs/recipes.md.
apiVersion: ulb.dev/v1alpha1
kind: UdpBalancer
metadata:
  name: rtp
spec:
  addresses: [203.0.113.24, "2001:db8::24"]
  ports:
    - {port: 10000, endPort: 19999}
  affinity: {by: Address}
  backends:
    service: {name: rtp}
---
apiVersion: v1
kind: Service
metadata:
  name: rtp
spec:
  ipFamilyPolicy: PreferDualStack
  selector: {app: rtp}
  ports:
    - {name: rtp, port: 10000, protocol: UDP} # Any one UDP port will do.
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: rtp
spec:
  replicas: 2
  selector:
    matchLabels: {app: rtp}
  template:
    metadata:
      labels: {app: rtp}
    spec:
      containers:
        - name: server
          image: localhost/ulb-echo:0.1.0
          args: ["10000"]
