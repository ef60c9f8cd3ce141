#!/bin/bash
# Writes keys, tokens and kubeconfigs into $LAB.
# Takes API_SERVER, NODES (names) and ADDRESSES (those of the API server).
set -euo pipefail
cd "$LAB"

new_key=(-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 365)
names=DNS:kubernetes.default.svc
for address in $ADDRESSES; do names+=,IP:$address; done

openssl req -x509 "${new_key[@]}" -keyout ca.key -out ca.crt -subj /CN=ulb-lab
# One certificate serves the API server and the kubelets, and admits the first to the second.
openssl req -x509 "${new_key[@]}" -keyout server.key -out server.crt -subj /CN=api-server \
    -CA ca.crt -CAkey ca.key -addext basicConstraints=critical,CA:FALSE -addext "subjectAltName=$names"
openssl ecparam -name prime256v1 -genkey -noout -out service-accounts.key

# kubeconfig FILE USER GROUP
kubeconfig() {
    local token
    token=$(openssl rand -hex 16)
    echo "$token,$2,$2,$3" >>tokens.csv
    cat >"$1.kubeconfig" <<YAML
apiVersion: v1
kind: Config
current-context: lab
contexts: [{name: lab, context: {cluster: lab, user: lab}}]
clusters: [{name: lab, cluster: {server: "$API_SERVER", certificate-authority: "$LAB/ca.crt"}}]
users: [{name: lab, user: {token: "$token"}}]
YAML
}

kubeconfig admin admin system:masters
kubeconfig controller-manager system:kube-controller-manager lab
kubeconfig scheduler system:kube-scheduler lab
kubeconfig kube-proxy system:kube-proxy lab
for node in $NODES; do kubeconfig "$node" "system:node:$node" system:nodes; done
