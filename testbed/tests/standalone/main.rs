//! `ulb-agent standalone` on namespace hosts, with the real kernel programs.

#![forbid(unsafe_code)]

/// Makes a test of each function for each named [`site::Variant`].
macro_rules! in_variants {
    ($variants:tt: $($test:ident),+ $(,)?) => {
        $(in_variants!(@one $test $variants);)+
    };
    (@one $test:ident [$($variant:ident),+]) => {
        mod $test {
            $(#[test]
            fn $variant() -> anyhow::Result<()> {
                super::$test(&crate::site::Site::new(crate::site::Variant::$variant())?)
            })+
        }
    };
}

mod announcing;
mod bgp;
mod client_rate;
mod doctor;
mod forwarding;
mod growing;
mod large_files;
mod learned_ids;
mod level;
mod lifecycle;
mod limits;
mod logs;
mod manifests;
mod many_cpus;
mod metrics;
mod networks;
mod own_ports;
mod pair;
mod recipes;
mod reloads;
mod resizing;
mod route_mode;
mod site;
mod snapshots;
mod snat;
mod transfer;
mod verbs;
