//! Test hosts in namespaces, and a real Kubernetes cluster made of them. All of it needs root.
//!
//! ```no_run
//! use ulb_testbed::{Client, EchoServer, Lab};
//!
//! # fn main() -> anyhow::Result<()> {
//! let lab = Lab::new()?;
//! let (client, server) = (lab.host("client")?, lab.host("server")?);
//! let lan = lab.switch("lan")?;
//! lan.connect(&client, "eth0", &["10.0.0.1/24", "fd00::1/64"])?;
//! lan.connect(&server, "eth0", &["10.0.0.2/24", "fd00::2/64"])?;
//!
//! let _echo = EchoServer::start(&server, "one", 5683)?;
//! let answer = Client::connect(&client, "10.0.0.2:5683".parse()?)?.ask()?;
//! assert_eq!(answer.server, "one");
//! # Ok(()) }
//! ```
//!
//! An assertion about forwarding sends each datagram once, as [`Client::ask`] does, so that a lost packet
//! fails the test. A test first waits for what forwarding depends on. If only packets can show that, it
//! calls [`Client::wait_until_answered`] on other clients than those that it asserts on.
//!
//! Nothing outlives the process that made it, however that process ends. Namespaces have no names,
//! so labs can't collide, and each is held by a process that exits when a pipe from its owner closes.

#![deny(unsafe_code)]

mod capture;
mod client;
pub mod cluster;
pub mod crowd;
pub mod echo;
mod foreign_tc;
mod foreign_xdp;
pub mod frames;
mod host;
mod http;
mod lab;
mod link;
mod mapping;
mod metrics;
pub mod paths;
mod pinned;
mod ports;
mod process;
pub mod recipes;
pub mod router;
mod second_network;
mod speaker;
mod tether;
mod traffic;
mod usage;
mod wait;
mod workspace;

pub use capture::{Capture, Datagram};
pub use client::{ANSWER_TIMEOUT, Client, Clients};
pub use echo::{Answer, EchoServer};
pub use foreign_tc::ForeignTc;
pub use foreign_xdp::XdpRemoval;
pub use host::{Host, Undo};
pub use lab::Lab;
pub use link::{Interface, Switch};
pub use process::{Process, Signal};
pub use second_network::SecondNetwork;
pub use speaker::Speaker;
pub use traffic::{History, Traffic};
pub use usage::Usage;
pub use wait::{DEADLINE, wait_for, wait_for_within, wait_until};
pub use workspace::{checkout, program};
