//! The agent: a source gives the desired state, and the engine puts it into the kernel.

pub mod cli;
pub mod commands;
pub mod dataplane;
pub mod engine;
pub mod health;
mod heap;
pub mod homes;
pub mod http;
pub mod inspect;
pub mod logging;
pub mod metrics;
pub mod netlink;
pub mod source;
