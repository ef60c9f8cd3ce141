# A canary that gets a tenth of the new clients: its weight is 2, of 9 + 9 + 2. See docs/recipes.md.
apiVersion: ulb.dev/v1alpha1
kind: UdpBalancer
metadata:
  name: canary
spec:
  addresses: [203.0.113.25, "2001:db8::25"]
  ports:
    - port: 5683
  backends:
    service: {name: game}
---
apiVersion: v1
kind: Service
metadata:
  name: game
spec:
  ipFamilyPolicy: PreferDualStack
  selector: {app: game}
  ports:
    - {name: game, port: 5683, protocol: UDP}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: stable
spec:
  replicas: 2
  selector:
    matchLabels: {app: game, track: stable}
  template:
    metadata:
      labels: {app: game, track: stable}
      annotations: {ulb.dev/weight: "9"}
    spec:
      containers:
        - name: server
          image: localhost/ulb-echo:0.1.0
          args: ["5683"]
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: canary
spec:
  replicas: 1
  selector:
    matchLabels: {app: game, track: canary}
  template:
    metadata:
      labels: {app: game, track: canary}
      annotations: {ulb.dev/weight: "2"}
    spec:
      containers:
        - name: server
          image: localhost/ulb-echo:0.1.0
          args: ["5683"]
