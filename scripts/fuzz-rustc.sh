#!/usr/bin/env bash
# Stands between cargo and rustc for fuzz.sh: it has our crates report their coverage to libFuzzer.
set -euo pipefail

coverage=(-Cpasses=sancov-module -Cllvm-args=-sanitizer-coverage-{level=4,inline-8bit-counters,pc-table,trace-compares})
case ${CARGO_CRATE_NAME:-} in
    fuzz)
        library=${LLVM_PREFIX:-/usr/lib/llvm-22}/lib/libFuzzer.a
        exec "$@" "${coverage[@]}" --cfg fuzzing -Clink-arg={"$library",-lstdc++}
        ;;
    ulb_*) exec "$@" "${coverage[@]}" ;;
    *) exec "$@" ;;
esac
