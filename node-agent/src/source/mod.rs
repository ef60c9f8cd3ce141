//! Where this host's config comes from: Kubernetes, or a file.

mod config;
pub mod file;
pub mod kubernetes;
mod routing;
