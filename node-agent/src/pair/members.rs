//! Who the hosts are, and the key that they share.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::Read;
use std::net::{IpAddr, UdpSocket};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use nix::ifaddrs::getifaddrs;
use ring::digest::{SHA256, digest};
use ulb_core::desired::{Cluster, HandOffKeys};
use ulb_crds::is_unicast;
use ulb_layout::MAX_HOMES;

use crate::source::file::text;

const SHORTEST_KEY: usize = 16;
const LARGEST_KEY_FILE: u64 = 4096;
const MAKE_A_KEY: &str = "make one with `openssl rand -base64 32`, and copy it to each host";

/// Each host is named by its address. `peers` may list this host too, so that all can have one command line.
pub fn cluster(peers: &[IpAddr], key_file: &Path) -> Result<Cluster> {
    let keys = read_key(key_file).with_context(|| format!("--key-file {}", key_file.display()))?;
    let (own, all) = members(peers, source_toward).context("--peer")?;
    let nodes = all.into_iter().map(|address| (address.to_string(), vec![address])).collect();
    let (inside, leaving, without_agent) = Default::default();
    Ok(Cluster { this_node: own.to_string(), nodes, keys, inside, leaving, without_agent, has_pods: false })
}

/// This host's address, and every host's.
fn members(
    peers: &[IpAddr],
    source_toward: impl Fn(IpAddr) -> Result<IpAddr>,
) -> Result<(IpAddr, BTreeSet<IpAddr>)> {
    let mut all = BTreeSet::from_iter(peers.iter().map(IpAddr::to_canonical));
    for peer in &all {
        ensure!(is_unicast(*peer), "{peer} must be a unicast address, and neither loopback nor link-local");
        ensure!(all.iter().all(|it| it.is_ipv4() == peer.is_ipv4()), "give addresses of one family");
    }
    let sources = all.iter().map(|peer| source_toward(*peer)).collect::<Result<BTreeSet<_>>>()?;
    let listed = Vec::from_iter(sources.intersection(&all).copied());
    let own = match (&listed[..], &Vec::from_iter(sources)[..]) {
        ([own], _) | ([], [own]) => *own,
        ([], _) => {
            bail!("this host reaches its peers from several addresses: list the one that they know it by too")
        }
        (several, _) => bail!("{several:?} are all this host's: list only the one that its peers know it by"),
    };
    all.insert(own);
    ensure!(all.len() > 1, "{own} is this host: list the other one too");
    ensure!(all.len() <= MAX_HOMES, "there may be at most {MAX_HOMES} hosts");
    Ok((own, all))
}

/// An address of this host is its own source. Nothing is sent.
fn source_toward(peer: IpAddr) -> Result<IpAddr> {
    let socket = UdpSocket::bind(if peer.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" })?;
    socket.connect((peer, 1)).with_context(|| format!("this host needs a route to {peer}"))?;
    // Toward a secondary IPv4 address, the kernel would pick the primary one.
    let mut own = getifaddrs()?.filter_map(|it| Some(it.address?.as_sockaddr_in()?.ip()));
    Ok(if own.any(|own| own == peer) { peer } else { socket.local_addr()?.ip() })
}

fn read_key(path: &Path) -> Result<HandOffKeys> {
    let mut bytes = Vec::new();
    let length = File::open(path)?.take(LARGEST_KEY_FILE + 1).read_to_end(&mut bytes)?;
    ensure!(length as u64 <= LARGEST_KEY_FILE, "it is too large for a key: {MAKE_A_KEY}");
    keys(&bytes)
}

/// A second line is a key that is accepted too, as during a rotation.
fn keys(file: &[u8]) -> Result<HandOffKeys> {
    let text = text::decode(file);
    let derive = |line: &str| {
        let is_a_key = line.len() >= SHORTEST_KEY && !line.contains(char::REPLACEMENT_CHARACTER);
        ensure!(is_a_key, "a key is a line of text with at least {SHORTEST_KEY} characters: {MAKE_A_KEY}");
        Ok(*digest(&SHA256, line.as_bytes()).as_ref().first_chunk().expect("the digest has 32 bytes"))
    };
    let lines = text.lines().map(str::trim).filter(|line| !line.is_empty());
    match lines.map(derive).collect::<Result<Vec<_>>>()?[..] {
        [current] => Ok(HandOffKeys { current, other: None }),
        [current, other] => Ok(HandOffKeys { current, other: Some(other) }),
        _ => bail!("it must have one key, or two during a rotation: {MAKE_A_KEY}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const KEY: &str = "correct-horse-battery";

    #[test]
    fn a_key_is_the_same_however_it_was_saved_and_in_every_release() {
        let utf16 = format!("\u{feff}{KEY}\r\n").encode_utf16().flat_map(u16::to_le_bytes).collect();
        for file in [KEY.into(), format!("\u{feff} {KEY} \r\n\r\n").into_bytes(), utf16] {
            let HandOffKeys { current, other: None } = keys(&file).unwrap() else { panic!("two keys") };
            assert_eq!(data_encoding::HEXLOWER.encode(&current), "62249369389075490555a758353aec61");
        }
        for file in [&b""[..], b"sesame", &[0xf8; 32], format!("{KEY}\n").repeat(3).as_bytes()] {
            let refusal = keys(file).unwrap_err().to_string();
            assert!(refusal.ends_with(MAKE_A_KEY) && !refusal.contains("sesame"), "{refusal}");
        }
    }

    /// This host is the first of each subnet.
    fn own_among(peers: &[[u8; 4]]) -> Result<String> {
        let source =
            |peer: IpAddr| Ok(format!("{}1", peer.to_string().trim_end_matches(char::is_numeric)).parse()?);
        let (own, all) = members(&Vec::from_iter(peers.iter().map(|it| IpAddr::from(*it))), source)?;
        Ok(format!("{own} of {}", all.len()))
    }

    #[test]
    fn a_host_finds_its_own_address_whether_or_not_it_is_listed() {
        let ([own, near], [other_own, far]) =
            ([[10, 0, 0, 1], [10, 0, 0, 2]], [[10, 0, 1, 1], [10, 0, 1, 2]]);
        assert_eq!(own_among(&[near]).unwrap(), "10.0.0.1 of 2");
        assert_eq!(own_among(&[far, own, near, near]).unwrap(), "10.0.0.1 of 3");
        for (peers, words) in [
            (&[own][..], "list the other one"),
            (&[near, far], "from several addresses"),
            (&[own, other_own, near], "are all this host's"),
            (&[[127, 0, 0, 2]], "unicast"),
        ] {
            assert!(own_among(peers).unwrap_err().to_string().contains(words), "{peers:?}");
        }
    }
}
