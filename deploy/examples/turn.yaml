# Unmodified coturn on three pods, each with 1,000 relay ports of one address. See docs/recipes.md.
apiVersion: ulb.dev/v1alpha1
kind: UdpBalancer
metadata:
  name: turn
spec:
  addresses: [203.0.113.29, "2001:db8::29"]
  ports:
    - {name: turn, port: 3478}
    - {name: relay, port: 20000, endPort: 29999, portsPerBackend: 1000}
  serverInitiated: {to: [0.0.0.0/0, "::/0"]} # A client may send to a peer that has not written yet.
  healthCheck: {protocol: Stun}
  backends:
    service: {name: turn}
---
apiVersion: v1
kind: Service
metadata:
  name: turn
spec:
  ipFamilyPolicy: PreferDualStack
  selector: {app: turn}
  ports:
    - {name: turn, port: 3478, protocol: UDP}
---
apiVersion: v1
kind: Secret
metadata:
  name: turn
stringData:
  user: demo:change-this-password
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: turn
spec:
  replicas: 3
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: turn}
  template:
    metadata:
      labels: {app: turn}
    spec:
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: DoNotSchedule
          labelSelector:
            matchLabels: {app: turn}
      containers:
        - name: coturn
          image: localhost/ulb-coturn:0.1.0 # The tests build this from Debian's package. Any with sh and turnserver will do.
          env:
            - {name: VIP4, value: 203.0.113.29}
            - {name: VIP6, value: "2001:db8::29"}
            - name: POD_IPS
              valueFrom: {fieldRef: {fieldPath: status.podIPs}}
            - name: SERVER_ID # ulb takes a pod's ordinal for its server id.
              valueFrom: {fieldRef: {fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']"}}
            - name: TURN_USER
              valueFrom: {secretKeyRef: {name: turn, key: user}}
          command:
            - sh
            - -c
            - |
              IFS=,
              for ip in $POD_IPS; do
                case $ip in *:*) vip=$VIP6 ;; *) vip=$VIP4 ;; esac
                # Without the first mapping, coturn would take every other pod's relay for one of its own.
                set -- "$@" --listening-ip=$ip --relay-ip=$ip --external-ip=$vip/$vip --external-ip=$vip/$ip
              done
              first=$((20000 + SERVER_ID * 1000))
              exec turnserver -n --log-file=stdout --no-cli --no-tcp --no-tls --no-dtls --no-tcp-relay \
                --min-port=$first --max-port=$((first + 999)) \
                --realm=example.org --lt-cred-mech --user="$TURN_USER" --no-multicast-peers \
                --denied-peer-ip=10.0.0.0-10.255.255.255 --denied-peer-ip=100.64.0.0-100.127.255.255 \
                --denied-peer-ip=169.254.0.0-169.254.255.255 --denied-peer-ip=172.16.0.0-172.31.255.255 \
                --denied-peer-ip=192.168.0.0-192.168.255.255 --denied-peer-ip=fc00::-feff:: "$@"
