//! The agent: a source gives the desired state, and the engine puts it into the kernel.

pub mod dataplane;
pub mod engine;
pub mod http;
pub mod netlink;
pub mod source;
