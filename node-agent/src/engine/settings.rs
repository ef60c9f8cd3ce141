//! How the engine is set up.

use std::path::PathBuf;

use ulb_core::room::Demand;

use super::xdp::XdpChoice;
use crate::dataplane::Sizes;

#[derive(Clone, Debug)]
pub struct EngineSettings {
    /// Where clients' packets arrive. With none, the routes decide.
    pub interfaces: Vec<String>,
    pub xdp_mode: XdpChoice,
    pub pin_dir: PathBuf,
    pub sizes: Sizes,
    /// What the first config asks of the maps, if that is known already.
    pub demand: Option<Demand>,
    /// `None` on a single host.
    pub hand_off_port: Option<u16>,
}
