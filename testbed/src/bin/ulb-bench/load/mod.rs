//! Traffic that is generated and counted, and what it costs to forward.

mod assembler;
mod bpf;
mod cost;
mod driver;
mod generator;
mod rate;
mod receiver;
mod sink;

pub use cost::{Comparison, Cost, Route, compare};
pub use driver::{Drivers, Scene};
pub use generator::{BATCH, Flow, Generator};
pub use rate::highest_rate;
pub use receiver::Receiver;
pub use sink::{Hook, Sink, SocketSink};
