use clap::CommandFactory;

use super::*;
use crate::logging::PacketLevel;

fn standalone(flags: &str) -> Result<Standalone, String> {
    let words = ["ulb-agent", "standalone"].into_iter().chain(flags.split_whitespace());
    match Cli::try_parse_from(expand_sbulb_flags(words)).map_err(|error| error.to_string())?.command {
        Command::Standalone(standalone) => Ok(standalone),
        _ => panic!("another command"),
    }
}

#[test]
fn the_flags_are_consistent() {
    Cli::command().debug_assert();
}

#[test]
fn sbulbs_flags_read_alike_in_each_spelling() {
    for flags in [
        "eth0 -vs 10.0.0.1 -rs 10.0.0.4 10.0.0.2 -p 5683 5684 -l INFO -ma 99 -mp 1 -mrs 1 -d 4",
        "-p5683 -p5684 -rs 10.0.0.4 10.0.0.2 -vs=10.0.0.1 -ma=99 -linfo eth0",
        "eth0 --virtual_server 10.0.0.1 --real_server 10.0.0.4 10.0.0.2 --port 5683 5684 --loglevel INFO
         --max_associations 99 --max_ports 1 --max_realservers 1 --debug 0",
        "eth0 --virtual 10.0.0.1 --real 10.0.0.4 10.0.0.2 --port 5683 5684 --logl INFO --max-associations 99",
    ] {
        let given = standalone(flags).unwrap();
        assert_eq!(given.interfaces, ["eth0"]);
        assert_eq!(given.virtual_server, Some([10, 0, 0, 1].into()));
        assert_eq!(given.real_servers, [[10, 0, 0, 4], [10, 0, 0, 2]].map(std::net::IpAddr::from));
        assert_eq!(given.ports, [5683, 5684]);
        assert_eq!((given.packet_level, given.max_associations), (PacketLevel::Info, 99));
    }
}

#[test]
fn the_defaults_are_sbulbs() {
    let given = standalone("eth0 -vs fd00::1 -cfg ulb.ini -p 5683").unwrap();
    assert_eq!(given.config_file, Some("ulb.ini".into()));
    assert_eq!((given.packet_level, given.max_associations), (PacketLevel::Error, 1_048_576));
    assert_eq!(given.http_port, None);
}

#[test]
fn commas_part_several_interfaces() {
    assert_eq!(standalone("eth0,eth1 -f a.yaml").unwrap().interfaces, ["eth0", "eth1"]);
}

#[test]
fn an_incomplete_or_contradictory_command_line_is_refused() {
    for (flags, words) in [
        ("eth0", "--virtual_server"),
        ("-f a.yaml", "<INTERFACE>"),
        ("eth0 -rs 10.0.0.2 -p 1", "--virtual_server"),
        ("eth0 -vs 10.0.0.1 -p 1", "--real_server"),
        ("eth0 -vs 10.0.0.1 -rs 10.0.0.2", "--port"),
        ("eth0 -vs 10.0.0.1 -rs 10.0.0.2 -cfg a.ini -p 1", "cannot be used with"),
        ("eth0 -f a.yaml -vs 10.0.0.1 -cfg a.ini -p 1", "cannot be used with"),
        ("eth0 -f a.yaml -cfg a.ini", "cannot be used with"),
        ("eth0 -f a.yaml -p 1", "cannot be used with"),
        ("eth0 -vs 10.0.0.1 -cfg a.ini -p 0", "1..=65535"),
        ("eth0 -f a.yaml -ma 0", "1..=33554432"),
        ("eth0 -f a.yaml -d 5", "0..=4"),
        ("eth0 -f a.yaml -l LOUD", "CRITICAL, ERROR, WARNING, INFO, DEBUG, TRACE"),
    ] {
        let error = standalone(flags).err().unwrap_or_else(|| panic!("{flags} was accepted"));
        assert!(error.split("Usage:").next().unwrap().contains(words), "{flags}: {error}");
    }
}

#[test]
fn only_whole_flags_of_the_standalone_command_are_expanded() {
    for line in ["ulb-agent run -vs", "ulb-agent standalone -vsx a-vs -- -vs"] {
        assert_eq!(expand_sbulb_flags(line.split(' ')), Vec::from_iter(line.split(' ')));
    }
}
