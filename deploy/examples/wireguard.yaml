# WireGuard tunnels that go on when a client's address changes. See docs/recipes.md.
# All pods share one key and one list of peers:
#   kubectl create secret generic wireguard --from-file=wg0.conf
apiVersion: ulb.dev/v1alpha1
kind: UdpBalancer
metadata:
  name: wireguard
spec:
  addresses: [203.0.113.18, "2001:db8::18"]
  ports:
    - port: 51820
  connectionId:
    wireGuard: {}
  backends:
    service: {name: wireguard}
---
apiVersion: v1
kind: Service
metadata:
  name: wireguard
spec:
  ipFamilyPolicy: PreferDualStack
  selector: {app: wireguard}
  ports:
    - {name: wireguard, port: 51820, protocol: UDP}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: wireguard
spec:
  replicas: 3
  selector:
    matchLabels: {app: wireguard}
  template:
    metadata:
      labels: {app: wireguard}
    spec:
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: DoNotSchedule
          labelSelector:
            matchLabels: {app: wireguard}
      containers:
        - name: wireguard
          image: localhost/ulb-servers:0.1.0 # The tests build this one. Yours needs wireguard-go, wg, ip and sh.
          command: [/wireguard-go, --foreground, wg0]
          lifecycle:
            postStart:
              exec:
                command:
                  - /sh
                  - -ec
                  - |
                    PATH=/:$PATH
                    until wg setconf wg0 /etc/wireguard/wg0.conf; do sleep 0.2; done
                    ip address add 10.99.0.1/24 dev wg0
                    ip link set wg0 mtu 1280 up
          securityContext:
            runAsUser: 0
            capabilities: {add: [NET_ADMIN]}
          volumeMounts:
            - {name: config, mountPath: /etc/wireguard, readOnly: true}
            - {name: tun, mountPath: /dev/net/tun}
        - name: app # What clients reach through the tunnel, at 10.99.0.1.
          image: localhost/ulb-servers:0.1.0
          command: [/ulb-echo, "7000"]
      volumes:
        - name: config
          secret: {secretName: wireguard, defaultMode: 256}
        - name: tun
          hostPath: {path: /dev/net/tun, type: CharDevice}
