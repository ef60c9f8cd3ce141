//! Tests that share one cluster, and run at once. `ulb_testbed::cluster` says how to write one.

mod spreading;
