//! The flags of `ulb-agent standalone`, which include all of sbulb's.

use std::ffi::{OsStr, OsString};
use std::net::IpAddr;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::PathBuf;

use clap::{ArgGroup, Args, value_parser};

use super::shared::{DEFAULT_ASSOCIATIONS, DataplaneFlags, HAND_OFF_PORT, capacity, port};
use crate::logging::{LogFormat, PacketLevel};

const SBULB: &str = "sbulb's flags, in place of --file";
const PAIR: &str = "A pair of hosts, or more";
const USAGE: &str = "ulb-agent standalone <INTERFACE> -f <FILE> [OPTIONS]
       ulb-agent standalone <INTERFACE> -vs <IP> <-rs <IP>...|-cfg <FILE>> -p <PORT>... [OPTIONS]";
const EPILOGUE: &str = "Forwarding goes on after the agent ends. `ulb-agent cleanup` stops it.";

#[derive(Args)]
#[command(override_usage = USAGE, after_help = EPILOGUE, infer_long_args = true)]
#[command(group = ArgGroup::new("source").required(true).args(["file", "virtual_server"]))]
#[command(group = ArgGroup::new("servers").args(["real_servers", "config_file"]).conflicts_with("file"))]
pub struct Standalone {
    /// The interface that clients' packets arrive on, or several with commas between.
    #[arg(value_name = "INTERFACE", required_unless_present = "check", num_args = 1, value_delimiter = ',')]
    pub interfaces: Vec<String>,
    /// UdpBalancer manifests with static backends, in YAML or JSON. Reloaded when it changes.
    #[arg(short, long)]
    pub file: Option<PathBuf>,
    /// Validate the config and exit, without touching the host.
    #[arg(long)]
    pub check: bool,
    /// Which packets to log, rate-limited. Each level adds to the one before.
    #[arg(short = 'l', long = "loglevel", value_name = "LEVEL", default_value = "ERROR", ignore_case = true)]
    pub packet_level: PacketLevel,
    /// How log lines are written.
    #[arg(long, value_name = "FORMAT", default_value = "text")]
    pub log_format: LogFormat,
    /// (-ma) How many associations each address family has room for.
    #[arg(long, alias = "max_associations", value_name = "N")]
    #[arg(default_value_t = DEFAULT_ASSOCIATIONS, value_parser = capacity())]
    pub max_associations: u32,
    #[command(flatten)]
    pub dataplane: DataplaneFlags,
    /// How long a server that fails its health check keeps its clients.
    #[arg(long, value_name = "SECONDS", default_value_t = 10)]
    pub not_serving_grace: u32,
    /// Announce an address even if another host answers for it.
    #[arg(long)]
    pub announce_force: bool,
    /// Serve health checks and metrics on this TCP port. [default: none]
    #[arg(long, value_name = "PORT", value_parser = port())]
    pub http_port: Option<u16>,
    /// Leave out the metrics that have a series for each backend.
    #[arg(long)]
    pub no_backend_metrics: bool,

    /// Another host that shares the VIPs and the associations. Repeat it for several. This host may be among them.
    #[arg(long = "peer", value_name = "IP", requires = "key_file", value_delimiter = ',', help_heading = PAIR)]
    pub peers: Vec<IpAddr>,
    /// A file with the secret that the hosts share.
    #[arg(long, value_name = "FILE", requires = "peers", help_heading = PAIR)]
    pub key_file: Option<PathBuf>,
    /// The port on which the hosts hand packets to each other (UDP), and their agents talk (TCP).
    #[arg(long, value_name = "PORT", default_value_t = HAND_OFF_PORT, value_parser = port(), help_heading = PAIR)]
    pub hand_off_port: u16,

    /// (-vs) The VIP, which also sets the address family.
    #[arg(long = "virtual_server", value_name = "IP", requires_all = ["servers", "ports"], help_heading = SBULB)]
    pub virtual_server: Option<IpAddr>,
    /// (-rs) The servers, in the order of the round robin.
    #[arg(long = "real_server", value_name = "IP", num_args = 1.., help_heading = SBULB)]
    pub real_servers: Vec<IpAddr>,
    /// (-cfg) An ini file that lists the servers under [Real Servers]. Reloaded when it changes.
    #[arg(long = "config_file", value_name = "FILE", help_heading = SBULB)]
    pub config_file: Option<PathBuf>,
    /// The UDP ports to balance.
    #[arg(short, long = "port", value_name = "PORT", num_args = 1.., value_parser = port())]
    #[arg(conflicts_with = "file", help_heading = SBULB)]
    pub ports: Vec<u16>,
    /// (-mp) Accepted, and not needed.
    #[arg(long = "max_ports", value_name = "N", help_heading = SBULB)]
    _max_ports: Option<u32>,
    /// (-mrs) Accepted, and not needed.
    #[arg(long = "max_realservers", value_name = "N", help_heading = SBULB)]
    _max_real_servers: Option<u32>,
    /// Accepted, and not needed.
    #[arg(short = 'd', long = "debug", value_name = "0..4", value_parser = value_parser!(u8).range(0..=4))]
    #[arg(help_heading = SBULB)]
    _debug: Option<u8>,
}

const LONG_FORMS: [(&str, &str); 6] = [
    ("-vs", "--virtual_server"),
    ("-rs", "--real_server"),
    ("-cfg", "--config_file"),
    ("-ma", "--max_associations"),
    ("-mp", "--max_ports"),
    ("-mrs", "--max_realservers"),
];

/// Spells out sbulb's short flags of several letters, which clap would take for a run of single ones.
pub fn expand_sbulb_flags(arguments: impl IntoIterator<Item = impl Into<OsString>>) -> Vec<OsString> {
    let mut arguments: Vec<OsString> = arguments.into_iter().map(Into::into).collect();
    if let [_program, command, rest @ ..] = arguments.as_mut_slice()
        && command == "standalone"
    {
        for argument in rest.iter_mut().take_while(|argument| *argument != "--") {
            if let Some(long) = long_form(argument) {
                *argument = long;
            }
        }
    }
    arguments
}

fn long_form(argument: &OsStr) -> Option<OsString> {
    LONG_FORMS.into_iter().find_map(|(short, long)| {
        let value = argument.as_bytes().strip_prefix(short.as_bytes())?;
        matches!(value, [] | [b'=', ..]).then(|| OsString::from_vec([long.as_bytes(), value].concat()))
    })
}
