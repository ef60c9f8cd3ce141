#!/usr/bin/env bash
# Builds ulb's programs for this machine's architecture, statically linked: build-static.sh FOLDER
set -euo pipefail

folder=$(realpath -m "${1:?usage: $0 FOLDER}")
cd "$(dirname "$0")/.."
programs=(ulb-agent ulb-operator kubectl-ulb)

# Naming the target keeps the flags from procedural macros, which can't be static.
target=$(rustc --print host-tuple)
RUSTFLAGS="-Ctarget-feature=+crt-static --remap-path-prefix=${CARGO_HOME:-$HOME/.cargo}=cargo" \
    cargo build --release --locked --target "$target" --workspace --exclude ulb-testbed "${programs[@]/#/--bin=}"

for program in "${programs[@]}"; do
    install -D "${CARGO_TARGET_DIR:-target}/$target/release/$program" "$folder/$program"
done
