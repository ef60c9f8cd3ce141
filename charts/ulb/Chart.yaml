apiVersion: v2
name: ulb
description: A UDP load balancer that keeps each client on its server, and forwards in XDP
type: application
version: 0.1.0
appVersion: 0.1.0
# The resource's validation rules use CEL's IP and CIDR functions.
kubeVersion: ">=1.31.0-0"
keywords: [udp, load-balancer, xdp, ebpf]
annotations:
  artifacthub.io/license: Apache-2.0 OR MIT
