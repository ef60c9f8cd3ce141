#!/bin/sh
# PID 1 of the host named $1. When it exits, the kernel ends every process of the host.
set -eu

echo "$1" >/proc/sys/kernel/hostname
mount -t sysfs sysfs /sys
mount -t bpf bpf /sys/fs/bpf

# A new namespace inherits some of these from the machine.
sysctl -qew net.ipv4.ip_forward=0 \
    net.ipv4.conf.all.rp_filter=0 net.ipv4.conf.default.rp_filter=0 \
    net.ipv6.conf.all.accept_dad=0 net.ipv6.conf.default.accept_dad=0 \
    net.bridge.bridge-nf-call-iptables=0 net.bridge.bridge-nf-call-ip6tables=0
ip link set lo up

# /proc is still the machine's, so this is the id that the owner knows us by.
read -r pid _ </proc/self/stat
echo "$pid"

# The shell reaps orphans while it waits for the owner to go.
cat >/dev/null
exit 0
