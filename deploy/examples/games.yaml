# 10,000 ports, on all of which a client reaches one pod. See docs/recipes.md.
apiVersion: ulb.dev/v1alpha1
kind: UdpBalancer
metadata:
  name: games
spec:
  addresses: [203.0.113.24, "2001:db8::24"]
  ports:
    - {port: 10000, endPort: 19999}
  affinity: {by: Address}
  backends:
    service: {name: games}
---
apiVersion: v1
kind: Service
metadata:
  name: games
spec:
  ipFamilyPolicy: PreferDualStack
  selector: {app: games}
  ports:
    - {name: games, port: 10000, protocol: UDP} # Any one UDP port will do.
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: games
spec:
  replicas: 2
  selector:
    matchLabels: {app: games}
  template:
    metadata:
      labels: {app: games}
    spec:
      containers:
        - name: server
          image: localhost/ulb-echo:0.1.0
          args: ["10000"]
