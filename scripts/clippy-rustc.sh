#!/bin/sh
# As RUSTC_WORKSPACE_WRAPPER, this lints each crate while it compiles it. `cargo clippy` would go
# through every dependency a second time.
exec clippy-driver "$@" --deny warnings
