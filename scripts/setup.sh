#!/usr/bin/env bash
# Installs what ulb's builds and tests need, and nothing that is already there.
#
#   scripts/setup.sh [clippy] [build] [musl] [test] [hosts] [cluster] [oldest] [helm] [delivery] [lint]
#                    [monitoring] [protocols] [routers] [kernels] [arm64] [images] [fuzz] [bench]
#
# System packages come from apt, which takes root on Debian; elsewhere they are only named.
# All else goes into .tools/.
set -euo pipefail

root=$(cd "$(dirname "$0")/.." && pwd)
tools=$root/.tools
PATH=$tools/bin:$PATH:/usr/sbin:/sbin

LLVM=22
BPF_LINKER=0.13.0
KUBERNETES=1.34.3
# Of the oldest minor version that the chart admits.
OLDEST_KUBERNETES=1.31.4
HELM=4.2
OLDEST_HELM=3.14
ARGO_CD=3.4.3
# One that has no PreDelete hooks.
OLDEST_ARGO_CD=2.12.3
MBEDTLS=3.6
RATTLER=0.30.0

say() { echo "setup: $*" >&2; }
die() { say "$@"; exit 1; }
has() { command -v "$1" >/dev/null || [[ $1 == /* && -e $1 ]]; }

# system PACKAGE:PROOF... installs each Debian package whose proof, a command or a path, is missing.
system() {
    local pair packages=() proofs=()
    for pair in "$@"; do
        has "${pair#*:}" || { packages+=("${pair%%:*}"); proofs+=("${pair#*:}"); }
    done
    ((${#packages[@]})) || return 0
    if ! has apt-get || ((EUID != 0)); then
        say "missing: ${proofs[*]}"
        die "on Debian, run: sudo apt-get install ${packages[*]} (elsewhere, install their equivalents)"
    fi
    say "installing ${packages[*]}"
    apt_install "${packages[@]}"
}

# Debian starts and enables a server when it installs one. The lab runs its own copies.
apt_install() (
    policy=/usr/sbin/policy-rc.d
    if [[ ! -e $policy ]]; then
        trap 'rm -f "$policy"' EXIT
        printf '#!/bin/sh\nexit 101\n' >"$policy"
        chmod +x "$policy"
    fi
    export DEBIAN_FRONTEND=noninteractive
    apt=(apt-get -qq -o DPkg::Lock::Timeout=300)
    "${apt[@]}" update || say "some package lists could not be updated; trying with the others"
    "${apt[@]}" install -y --no-remove --no-install-recommends "$@" </dev/null >/dev/null
    has systemctl || return 0
    for package in "$@"; do
        case $package in
            etcd-server) systemctl --quiet disable etcd || true ;;
            nginx-light) systemctl --quiet disable nginx || true ;;
            bird2) systemctl --quiet disable bird || true ;;
            containerd | coturn | frr | gobgpd | prometheus | redis-server) systemctl --quiet disable "$package" || true ;;
            unbound) systemctl --quiet disable unbound unbound-resolvconf || true ;;
        esac
    done
)

# pypi PROOF REQUIREMENT... installs into the virtual environment, unless PROOF matches a path in it.
pypi() {
    compgen -G "$tools/venv/$1" >/dev/null && return
    shift
    if [[ ! -x $tools/venv/bin/pip ]]; then
        python3 -c 'import ensurepip' 2>/dev/null || system python3-venv:/usr/share/doc/python3-venv
        python3 -m venv "$tools/venv"
    fi
    say "installing $*"
    "$tools/venv/bin/pip" install --quiet "$@"
}

rattler() { pypi "lib/*/site-packages/py_rattler-$RATTLER.dist-info" "py-rattler==$RATTLER"; }

# conda FOLDER SPEC... fills .tools/FOLDER from conda-forge, and links its programs into .tools/bin.
# A folder named *-oldest holds a second version of some, and gets no links.
conda() {
    local prefix=$tools/$1 program
    shift
    [[ -f $prefix/.specs && $(<"$prefix/.specs") == "$*" ]] && return
    rattler
    say "installing $*"
    rm -rf "$prefix"
    "$tools/venv/bin/python" "$root/scripts/conda_install.py" "$prefix" "$@"
    for program in "$prefix"/bin/*; do
        [[ ! -x $program || $prefix == *-oldest ]] || ln -sfr "$program" "$tools/bin/"
    done
    echo "$*" >"$prefix/.specs"
}

# The BPF target has no prebuilt `core`, and its source must be of exactly the compiler's version.
rust_src() {
    local sysroot version library=lib/rustlib/src/rust/library
    sysroot=$(rustc --print sysroot)
    version=$(rustc --version | cut -d' ' -f2)
    if [[ ! -d $sysroot/$library ]]; then
        compgen -G "$tools/rust-src/conda-meta/rust-src-$version-*.json" >/dev/null && return
        if ! { has rustup && timeout 120 rustup component add rust-src >/dev/null 2>&1; }; then
            conda rust-src "rust-src==$version"
            return
        fi
    fi
    [[ $(readlink "$tools/rust-src") == "$sysroot" ]] && return
    rm -rf "$tools/rust-src"
    ln -s "$sysroot" "$tools/rust-src"
}

bpf_linker() {
    [[ $("$tools/bin/bpf-linker" --version 2>/dev/null) == *"$BPF_LINKER"* ]] && return
    local prefix=${LLVM_PREFIX:-/usr/lib/llvm-$LLVM}
    [[ -d $prefix ]] || has apt-get || say "if LLVM $LLVM is not in $prefix, set LLVM_PREFIX"
    system "llvm-$LLVM-dev:$prefix/include/llvm-c"
    say "building bpf-linker $BPF_LINKER (about a minute)"
    PATH=$prefix/bin:$PATH LLVM_PREFIX=$prefix RUSTC_WORKSPACE_WRAPPER='' \
        cargo install --quiet --force --root "$tools" bpf-linker --version "$BPF_LINKER" \
        --locked --no-default-features --features "llvm-$LLVM"
}

compiler() {
    has cargo || die "Rust is missing: install it with rustup, from https://rustup.rs"
    system build-essential:cc
}

group_clippy() {
    compiler
    { cargo fmt --version && cargo clippy --version; } >/dev/null 2>&1 ||
        rustup component add rustfmt clippy || die "install Rust's rustfmt and clippy components"
}

group_build() {
    compiler
    rust_src
    bpf_linker
}

# For scripts/cargo-musl.sh.
group_musl() {
    local machine target
    group_build
    for machine in x86_64 aarch64; do
        target=$machine-unknown-linux-musl
        [[ -d $(rustc --print target-libdir --target "$target") ]] || rustup target add "$target" ||
            die "install Rust's standard library for $target"
    done
    case $(uname -m) in
        x86_64) system gcc-aarch64-linux-gnu:aarch64-linux-gnu-gcc libc6-dev-arm64-cross:/usr/aarch64-linux-gnu/include ;;
        *) system gcc-x86-64-linux-gnu:x86_64-linux-gnu-gcc libc6-dev-amd64-cross:/usr/x86_64-linux-gnu/include ;;
    esac
}

group_images() { system skopeo:skopeo buildah:buildah; }

group_hosts() {
    system iproute2:ip util-linux:unshare mount:mount procps:sysctl ethtool:ethtool bpftool:bpftool \
        nftables:nft
}

group_helm() { conda helm "kubernetes-helm=$HELM"; }

group_cluster() {
    group_hosts
    group_helm
    system etcd-server:etcd containerd:containerd runc:runc containernetworking-plugins:/usr/lib/cni/bridge \
        iptables:iptables conntrack:conntrack openssl:openssl jq:jq
    conda kubernetes kubernetes-{server,node,client}"==$KUBERNETES"
}

group_oldest() { conda kubernetes-oldest kubernetes-{server,node}"==$OLDEST_KUBERNETES"; }

# Other ways to install the chart. Argo CD's command line holds its servers too.
group_delivery() {
    system redis-server:redis-server git:git
    conda helm-oldest "kubernetes-helm=$OLDEST_HELM"
    conda argocd "argocd-cli==$ARGO_CD"
    conda argocd-oldest "argocd-cli==$OLDEST_ARGO_CD"
}

group_lint() {
    group_clippy
    group_helm
    system shellcheck:shellcheck
    rattler # mypy reads its types
    pypi bin/ruff ruff
    pypi bin/mypy mypy
    ln -sf ../venv/bin/ruff ../venv/bin/mypy "$tools/bin/"
}

group_monitoring() { system prometheus:prometheus prometheus:promtool; }

# Debian's Mbed TLS is built without connection ids.
group_protocols() {
    system dnsmasq-base:dnsmasq dnsperf:dnsperf libcoap3-bin:coap-server-notls stun-server:stund \
        bind9-dnsutils:dig conntrack:conntrack unbound:unbound coturn:turnserver \
        wireguard-go:wireguard-go wireguard-tools:wg
    conda mbedtls "mbedtls=$MBEDTLS"
}

group_routers() { system frr:/usr/lib/frr/bgpd bird2:bird gobgpd:gobgpd; }

# All that `make test` needs.
group_test() {
    system python3:python3
    group_cluster
    group_monitoring
    group_protocols
    group_routers
}

# unpack FOLDER PACKAGE... puts the files of Debian packages into an empty .tools/FOLDER, and installs nothing.
unpack() (
    folder=$tools/$1
    shift
    say "unpacking $1"
    rm -rf "$folder"
    mkdir -p "$folder"
    cd "$folder"
    apt-get -qq -o APT::Sandbox::User=root download "$@"
    for archive in *.deb; do dpkg-deb --extract "$archive" . && rm "$archive"; done
)

# kernel VERSION METAPACKAGE [FOLDER]
kernel() {
    local folder=$tools/${3:-kernels}/$1 package
    [[ ! -e $folder/vmlinuz ]] || return 0
    package=$(apt-cache depends "$2" | sed -n "s/.*Depends: \(linux-image-$1\..*\)/\1/p")
    [[ $package ]] || die "apt's $2 is not Linux $1, as it is on Debian 12"
    unpack "${3:-kernels}/$1" "$package"
    depmod --basedir "$folder" "${package#linux-image-}"
    mv "$folder"/boot/vmlinuz-* "$folder/vmlinuz"
}

group_kernels() {
    has apt-get || die "the kernels and QEMU come from Debian 12's packages: run this there"
    group_hosts
    system kmod:depmod xz-utils:xz cpio:cpio iptables:iptables
    # Installed, these could displace another version of QEMU or BusyBox.
    if [[ ! -e $tools/qemu/.unpacked ]]; then
        local packages=(busybox-static qemu-system-{x86,common,data} seabios)
        apt-get -qq update || say "some package lists could not be updated; trying with the others"
        mapfile -t -O "${#packages[@]}" packages < <(
            apt-get --simulate install --no-install-recommends qemu-system-x86 | awk '/^Inst lib/ {print $2}'
        )
        unpack qemu "${packages[@]}"
        touch "$tools/qemu/.unpacked"
    fi
    kernel 6.1 linux-image-amd64
    kernel 6.12 linux-image-6.12-amd64
}

# Prints what apt would install for some packages: with_dependencies PACKAGE...
with_dependencies() { apt-get --simulate install --no-install-recommends "$@" | awk '/^Inst / {print $2}'; }

# An emulator, and a small Debian for it with a kernel.
group_arm64() (
    has apt-get || die "the kernel and QEMU come from Debian 12's packages: run this there"
    group_musl
    system kmod:depmod xz-utils:xz cpio:cpio
    if [[ ! -e $tools/qemu-arm64/.unpacked ]]; then
        apt-get -qq update || say "some package lists could not be updated; trying with the others"
        mapfile -t libraries < <(with_dependencies qemu-system-arm | grep ^lib)
        unpack qemu-arm64 qemu-system-{arm,common} "${libraries[@]}"
        touch "$tools/qemu-arm64/.unpacked"
    fi
    [[ ! -e $tools/arm64/kernels/6.1/vmlinuz || ! -e $tools/arm64/kernels/6.12/vmlinuz ]] || return 0
    # With lists of its own, apt reads another architecture and leaves this machine's as they are.
    state=$(mktemp -d)
    trap 'rm -rf "$state"' EXIT
    mkdir -p "$state/lists/partial"
    touch "$state/status"
    export APT_CONFIG=$state/config
    cat >"$APT_CONFIG" <<CONFIG
APT { Architecture "arm64"; Architectures { "arm64"; }; Sandbox::User "root"; };
Dir { State::Lists "$state/lists"; State::status "$state/status"; Cache "$state"; };
CONFIG
    apt-get -qq update || say "some package lists could not be updated; trying with the others"
    mapfile -t packages < <(with_dependencies bash dash busybox-static iproute2 kmod)
    unpack arm64 "${packages[@]}"
    mkdir -p "$tools"/arm64/{proc,sys,dev,run}
    kernel 6.1 linux-image-arm64 arm64/kernels
    kernel 6.12 linux-image-6.12-arm64 arm64/kernels
)

group_fuzz() {
    group_build
    system "libfuzzer-$LLVM-dev:${LLVM_PREFIX:-/usr/lib/llvm-$LLVM}/lib/libFuzzer.a"
}

group_bench() {
    group_cluster
    group_routers
    system hping3:hping3 nginx-light:nginx libnginx-mod-stream:/usr/lib/nginx/modules/ngx_stream_module.so
}

(($#)) || set -- build cluster lint
for group in "$@"; do
    declare -F "group_$group" >/dev/null ||
        die "no group '$group'; choose from: $(compgen -A function group_ | sed 's/^group_//' | xargs)"
done
mkdir -p "$tools/bin"
exec 9>"$tools/.lock"
flock 9
for group in "$@"; do "group_$group"; done
