//! `announce.mode: Bgp`, against FRR, BIRD and GoBGP, and against a mock that misbehaves.

/// Makes a test of each function for each named daemon.
macro_rules! with_daemons {
    ($daemons:tt: $($test:ident),+ $(,)?) => {
        $(with_daemons!(@one $test $daemons);)+
    };
    (@one $test:ident [$($name:ident = $daemon:ident),+]) => {
        mod $test {
            $(#[test]
            fn $name() -> anyhow::Result<()> {
                super::$test(&crate::bgp::scene::site()?, ulb_testbed::router::Daemon::$daemon)
            })+
        }
    };
}

mod bfd;
mod misbehaving;
mod mock;
mod refusals;
mod restarts;
pub mod scene;
mod sessions;
