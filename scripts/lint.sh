#!/usr/bin/env bash
# Runs every check, the quick ones first, and names those that fail. `make lint` installs the tools.
set -euo pipefail
cd "$(dirname "$0")/.."
PATH=$PWD/.tools/bin:$PATH

failed=()
check() {
    local command="$*"
    echo "lint: ${command:0:100}" >&2
    "$@" || failed+=("${command:0:100}")
}

sources() { git ls-files --cached --others --exclude-standard -- "$@"; }
mapfile -t shell < <(sources '*.sh' .ci/run)
mapfile -t python < <(sources '*.py')

check cargo fmt --all --check
check ebpf/cargo.sh fmt --check
check shellcheck "${shell[@]}"
check ruff format --no-cache --line-length 110 --check "${python[@]}"
check ruff check --no-cache --line-length 110 "${python[@]}"
check mypy --strict --cache-dir .tools/mypy-cache "${python[@]}"
check helm lint --strict charts/ulb
check ebpf/cargo.sh clippy -- -D warnings
if [[ ${RUSTC_WORKSPACE_WRAPPER-} == */clippy-rustc.sh ]]; then
    check cargo build --workspace --all-targets --locked
else
    check cargo clippy --workspace --all-targets --locked -- -D warnings
fi
check deploy/generate.sh --check
# The agent's build script has just made the object.
check python3 scripts/check_bpf_stack.py "${LLVM_PREFIX:-/usr/lib/llvm-22}/bin/llvm-objdump" \
    ebpf/programs/target/bpfel-unknown-none/release/ulb-programs

if ((${#failed[@]})); then
    printf 'lint: FAILED: %s\n' "${failed[@]}" >&2
    exit 1
fi
