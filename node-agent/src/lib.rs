//! The agent: a source gives the desired state, and the engine puts it into the kernel.

pub mod netlink;
