//! The agent's Prometheus metrics. Each scrape builds its series afresh from what is placed, so none
//! outlives its balancer or backend. A scrape reads counters, and never the association table.

mod exporter;
mod own_ports;
mod routes;
mod series;
mod totals;

pub use self::exporter::Exporter;
pub use self::series::MetricsInputs;
