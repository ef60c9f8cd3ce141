# Media servers that each have 1,000 ports of one address. See docs/recipes.md.
apiVersion: ulb.dev/v1alpha1
kind: UdpBalancer
metadata:
  name: rtp
spec:
  addresses: [203.0.113.28, "2001:db8::28"]
  ports:
    - {port: 10000, endPort: 19999, portsPerBackend: 1000}
  serverInitiated: {to: [0.0.0.0/0, "::/0"]} # A server may send media before it has had any.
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
kind: StatefulSet
metadata:
  name: rtp
spec:
  replicas: 2
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: rtp}
  template:
    metadata:
      labels: {app: rtp}
    spec:
      containers:
        - name: server
          image: localhost/ulb-echo:0.1.0 # Put your server here, and have it advertise the balancer's addresses.
          args: [$(FIRST_PORT), $(LAST_PORT)]
          env:
            - name: SERVER_ID # ulb takes a pod's ordinal for its server id.
              valueFrom: {fieldRef: {fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']"}}
            - {name: FIRST_PORT, value: 1$(SERVER_ID)000}
            - {name: LAST_PORT, value: 1$(SERVER_ID)999}
