#!/usr/bin/env bash
# Installs ulb outside the checkout in the README's two ways, and runs the demo on each.
# `make test-dist` builds what it needs: test-dist.sh ULB_LAB [package] [clone]
set -euo pipefail

lab=$(realpath "${1:?usage: $0 ULB_LAB [package] [clone]}")
shift
root=$(cd "$(dirname "$0")/.." && pwd)
version=$(sed -n 's/^version = "\(.*\)"/\1/p' "$root/Cargo.toml")
programs=(ulb-agent ulb-operator kubectl-ulb)

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

die() { echo "test-dist: $*" >&2; exit 1; }

check_versions() {
    local program
    for program in "${programs[@]}"; do
        [[ $("$1/$program" --version) == *" $version" ]] || die "$1/$program is not version $version"
    done
}

test_package() {
    local program
    cp -r "$root/dist" "$work/package"
    cd "$work/package"
    sha256sum --check --strict SHA256SUMS
    mkdir bin
    tar --extract --file ulb-*.tar.gz --strip-components 1 -C bin --wildcards "${programs[@]/#/*/}"
    check_versions bin
    for program in "${programs[@]}"; do
        # The folder holds no library and no loader.
        chroot bin "/$program" --version || die "$program is not static"
    done
    "$lab" demo --image ulb-*.image.tar --chart ulb-*.tgz
}

# This sees only what is committed.
test_clone() {
    local crate
    git clone --quiet "file://$root" "$work/clone"
    cd "$work/clone"
    # To save time, the tools and compiled dependencies are the checkout's, and nothing is optimised.
    ln -s "$root/.tools" .tools
    mkdir -p target/debug
    cp -a "$(dirname "$lab")"/{.fingerprint,build,deps} target/debug
    for crate in node-agent operator node-agent/kubectl; do
        cargo install --locked --path "$crate" --root "$work/installed" --debug --target-dir target
    done
    check_versions "$work/installed/bin"
    deploy/image.sh "localhost/ulb:$version" "$work/image.tar" "$work/installed/bin"/ulb-{agent,operator}
    "$lab" demo --image "$work/image.tar" --chart charts/ulb
}

(($#)) || set -- package clone
for way in "$@"; do
    declare -F "test_$way" >/dev/null || die "no way '$way'; choose package or clone"
    echo "test-dist: from the $way"
    "test_$way"
done
echo "test-dist: passed"
