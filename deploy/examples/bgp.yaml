# Every node announces the address of the Service of echo.yaml to its default gateway, by BGP. The router hashes clients
# over the nodes.
apiVersion: ulb.dev/v1alpha1
kind: BgpPeer
metadata:
  name: tor
spec:
  gateway: {}   # or, for one router: address: 10.0.0.1
  asn: 64512
  localAsn: 64513
  bfd: {interval: 100ms, multiplier: 3}
  # For TCP MD5, first run: kubectl --namespace ulb-system create secret generic tor --from-file=password=FILE
  # passwordSecret: {name: tor}
---
apiVersion: ulb.dev/v1alpha1
kind: AddressPool
metadata:
  name: routed
spec:
  ranges: [198.51.100.0/28, "2001:db8:100::/124"]
  autoAssign: false
  announce:
    mode: Bgp
    bgp: {peers: [tor], communities: ["64512:100"]}
---
apiVersion: v1
kind: Service
metadata:
  name: echo-routed
  annotations: {ulb.dev/pool: routed}
spec:
  type: LoadBalancer
  loadBalancerClass: ulb.dev/ulb
  ipFamilyPolicy: PreferDualStack
  selector: {app: echo}
  ports:
    - {name: echo, port: 5683, targetPort: echo, protocol: UDP}
