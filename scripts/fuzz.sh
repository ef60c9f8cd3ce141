#!/usr/bin/env bash
# Fuzzes each parser that is named, or all, for $FUZZ_SECONDS. Inputs that it finds stay in target/fuzz.
set -euo pipefail
cd "$(dirname "$0")/.."
target=${CARGO_TARGET_DIR:-target}
(($#)) || set -- bfd bgp ini manifests import replication snapshot

# A wrapper reaches only the workspace's own crates, so the tests' build of the dependencies is reused.
RUSTC_WORKSPACE_WRAPPER=$PWD/scripts/fuzz-rustc.sh cargo build --workspace --locked --example fuzz
mkdir -p "$target/fuzz"
cp "$target/debug/examples/fuzz" "$target/fuzz/fuzzer"

for parser in "$@"; do
    corpus=$target/fuzz/$parser
    mkdir -p "$corpus"
    seeds=node-agent/fuzz/seeds/$parser
    [[ ! -d $seeds ]] || cp "$seeds"/* "$corpus/"
    [[ $parser != manifests ]] || cp deploy/examples/*.yaml "$corpus/"
    if ! ULB_FUZZ=$parser RUST_LIB_BACKTRACE=0 "$target/fuzz/fuzzer" -max_total_time="${FUZZ_SECONDS:-60}" \
        -max_len=4096 -timeout=20 -artifact_prefix="$corpus-" "$corpus" >"$corpus.log" 2>&1; then
        tail -n 40 "$corpus.log" >&2
        echo "fuzz: $parser FAILED. To repeat it: ULB_FUZZ=$parser $target/fuzz/fuzzer FILE" >&2
        exit 1
    fi
    echo "fuzz: $parser: $(grep -E '^#[0-9]+\s+DONE' "$corpus.log")"
done
