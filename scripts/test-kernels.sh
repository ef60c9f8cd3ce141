#!/usr/bin/env bash
# Runs the packet and standalone tests in a virtual machine for each of $KERNELS, and passes its
# arguments on to them. The machine has no network, and sees this one's files read-only.
# With MACHINE=aarch64 it runs the packet tests, built as a release is, on the small Debian in .tools/arm64.
set -euo pipefail
cd "$(dirname "$0")/.."
PATH=$PATH:/usr/sbin:/sbin
PASSED='test-kernels: passed'

if [[ ${MACHINE:=x86_64} == aarch64 ]]; then
    unpacked=$PWD/.tools/qemu-arm64 guest=$PWD/.tools/arm64 console=ttyAMA0
    kernels=$guest/kernels busybox=$guest/bin/busybox modprobe=/sbin/modprobe
    build=(scripts/cargo-musl.sh aarch64 test) names=(packets)
else
    unpacked=$PWD/.tools/qemu guest='' console=ttyS0
    kernels=$PWD/.tools/kernels busybox=$unpacked/bin/busybox modprobe=$(command -v modprobe)
    build=(cargo test --workspace --locked) names=(packets standalone)
fi
# These tests run other projects' servers and routers, which `setup.sh kernels` does not install.
left_out=(recipes:: bgp:: pair::routed a_router_spreads reaches_bird a_dtls_session a_wireguard_client)
echo "test-kernels: leaving out the tests that match ${left_out[*]}"
host=$(uname -m)-linux-gnu
libraries=$unpacked/usr/lib/$host

built=$("${build[@]}" --no-run --message-format json-render-diagnostics "${names[@]/#/--test=}")
mapfile -t tests < <(sed -nE 's|.*"executable":"([^"]*/deps/[^"]*)".*|\1|p' <<<"$built")
((${#tests[@]} == ${#names[@]})) || { echo "test-kernels: cargo named ${#tests[@]} test programs" >&2; exit 1; }

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

# pack KERNEL_FOLDER TEST_ARGUMENT... writes an initial file system, in which kernel-init.sh runs the tests.
pack() (
    kernel=$1
    shift
    root=$(mktemp -d -p "$scratch")
    mkdir "$root"/{bin,host,modules,run}
    cp "$busybox" "$root/bin/"
    folder=$PWD
    # Another root has none of this machine's files.
    if [[ $guest ]]; then
        cp "${tests[0]}" "$root/run/"
        tests=("/run/${tests[0]##*/}") folder=/
    fi
    cp scripts/kernel-init.sh "$root/init"
    number=10
    while read -r verb module _; do
        number=$((number + 1))
        [[ $verb != insmod ]] || xz --decompress --force --stdout "$module" >"$root/modules/$number.ko"
    done < <(modprobe --dirname "$kernel" --set-version "$(ls "$kernel/lib/modules")" --show-depends \
        --all virtio_pci 9pnet_virtio 9p | awk '!seen[$0]++')
    printf '#!/bin/sh\nexec %q --dirname %q "$@"\n' "$modprobe" "${kernel#"$guest"}" >"$root/run/modprobe"
    chmod +x "$root/run/modprobe"
    {
        printf 'export PATH=%q TMPDIR=/run\ncd %q\nfailed=\n' "$PATH:/bin" "$folder"
        for test in "${tests[@]}"; do
            printf '%q ' "$test" --include-ignored "${left_out[@]/#/--skip=}" --color never --test-threads "$(nproc)" "$@"
            echo '|| failed=yes'
        done
        echo "[[ \$failed ]] || echo '$PASSED'"
    } >"$root/run/tests"
    cd "$root"
    find . | cpio --quiet -o -H newc
)

# Inside a virtual machine, /dev/kvm may be there and still boot nothing.
accelerator=(-accel tcg -cpu qemu64)
if [[ -w /dev/kvm ]] && grep -qwE 'vmx|svm' /proc/cpuinfo; then accelerator=(-accel kvm -cpu host); fi
# A model without pointer authentication, which is slow to emulate.
[[ $MACHINE != aarch64 ]] || accelerator=(-machine virt -accel tcg -cpu cortex-a72)

failed=()
for version in ${KERNELS:-6.1 6.12}; do
    kernel=$kernels/$version
    [[ -e $kernel/vmlinuz ]] || { echo "test-kernels: there is no $kernel: see scripts/setup.sh" >&2; exit 1; }
    skip=()
    [[ $version != 6.1 ]] || skip=(--skip since_linux_6_3_)
    pack "$kernel" "${skip[@]}" "$@" >"$scratch/initrd"
    LD_LIBRARY_PATH=$libraries:$unpacked/lib/$host QEMU_MODULE_DIR=$libraries/qemu \
        "$unpacked/usr/bin/qemu-system-$MACHINE" -L "$unpacked/usr/share/seabios" -L "$unpacked/usr/share/qemu" \
        "${accelerator[@]}" -smp "$(nproc)" -m 4G -nodefaults -no-reboot -display none \
        -serial stdio -kernel "$kernel/vmlinuz" -initrd "$scratch/initrd" \
        -append "console=$console quiet loglevel=3 panic=-1 no_timer_check mitigations=off init_on_alloc=0" \
        -virtfs "local,path=$guest/,mount_tag=host,security_model=none,readonly=on,multidevs=remap" \
        </dev/null | tee "$scratch/console"
    grep -q "^$PASSED" "$scratch/console" || failed+=("$version")
done

if ((${#failed[@]})); then
    echo "test-kernels: FAILED on Linux ${failed[*]}" >&2
    exit 1
fi
