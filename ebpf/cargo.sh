#!/usr/bin/env bash
# Runs cargo on the kernel programs, for the BPF target: ebpf/cargo.sh build, ebpf/cargo.sh clippy.
set -euo pipefail

root=$(cd "$(dirname "$0")/.." && pwd)
tools=${ULB_TOOLS:-$root/.tools}
cd "$root/ebpf/programs"
command=${1:?usage: ebpf/cargo.sh COMMAND [ARGS...]}
shift
[[ $command == fmt ]] && exec cargo fmt "$@"

export PATH=$tools/bin:$PATH
if ! command -v bpf-linker >/dev/null; then
  echo "bpf-linker is missing: run scripts/setup.sh build, or see https://github.com/aya-rs/bpf-linker" >&2
  exit 1
fi
if [[ ! -d $(rustc --print sysroot)/lib/rustlib/src/rust/library ]]; then
  # The one way to name a rust-src that lies outside the toolchain.
  export __CARGO_TESTS_ONLY_SRC_ROOT=$tools/rust-src/lib/rustlib/src/rust/library
  if [[ ! -d $__CARGO_TESTS_ONLY_SRC_ROOT ]]; then
    echo "rust-src is missing: run scripts/setup.sh build, or rustup component add rust-src" >&2
    exit 1
  fi
fi

# A build script inherits the outer build's flags, profiles and wrappers, which are not meant for BPF.
unset CARGO_ENCODED_RUSTFLAGS RUSTC_WORKSPACE_WRAPPER CARGO_BUILD_TARGET "${!CARGO_PROFILE_@}"
# An incremental build yields other code, which the verifier may refuse.
export CARGO_INCREMENTAL=0
# The target has no prebuilt core, and building one takes unstable features.
export RUSTC_BOOTSTRAP=1
# v3 has compare-and-swap. Headers are unaligned, which amd64 and arm64 kernels allow.
export RUSTFLAGS="-Ctarget-cpu=v3 -Clink-arg=--btf -Clink-arg=--cpu-features=+allows-misaligned-mem-access"
# Else a struct is copied or cleared by a call to a loop over its bytes.
for function in memcpy memmove memset; do RUSTFLAGS+=" -Clink-arg=--llvm-args=--max-store-$function=64"; done
exec cargo "$command" --release --locked --target bpfel-unknown-none -Zbuild-std=core "$@"
