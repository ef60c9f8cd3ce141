//! A pair whose hosts keep snapshots.

use anyhow::{Result, ensure};
use ulb_testbed::wait_for;
use ulb_verbs::snapshot::SnapshotFile;

use super::{BOTH, Crowd, Pair};
use crate::site::{Site, agent};

in_variants!([v4_generic]: both_hosts_lose_power_and_a_peers_copy_beats_the_disks);

/// Waits until a host's disk has these servers for the client on this port.
fn wait_until_saved(pair: &Pair, index: usize, port: u16, wanted: &[String]) -> Result<()> {
    wait_for("the snapshot", || {
        let file = SnapshotFile::parse(std::fs::read(pair.site.file(&format!("{index}/associations")))?)?;
        let saved = Vec::from_iter(
            file.entries(None, None)?.filter(|it| it.client.port() == port).map(|it| it.backend),
        );
        ensure!(saved == wanted, "it has {saved:?}");
        Ok(())
    })
}

fn both_hosts_lose_power_and_a_peers_copy_beats_the_disks(site: &Site) -> Result<()> {
    let mut pair = Pair::started(site)?;
    let leader = pair.wait_for_leader(&BOTH)?;
    let (standby, crowd) = (1 - leader, Crowd::start(site, pair.vip())?);
    let ask = |pair: &Pair, verb: String| pair.members[leader].host.run(&mut agent(&verb)?);
    let [a, b] = [0, 1].map(|server| [site.servers[server].address.to_string()]);
    let client = site.client_of(pair.vip())?;
    let (address, port) = (client.address(), client.address().port());
    assert_eq!(client.server()?, "a");
    wait_until_saved(&pair, standby, port, &a)?;

    pair.cut_power(standby)?;
    ask(&pair, format!("forget --client {address}"))?;
    assert_eq!(client.server()?, "b");
    pair.restore_power(standby)?;
    BOTH.into_iter().try_for_each(|index| wait_until_saved(&pair, index, port, &b))?;

    ask(&pair, format!("forget --client {address}"))?;
    BOTH.into_iter().try_for_each(|index| wait_until_saved(&pair, index, port, &[]))?;
    BOTH.into_iter().try_for_each(|index| pair.cut_power(index))?;
    pair.restore_power(standby)?;
    pair.wait_for_leader(&[standby])?;
    crowd.check_unmoved("a power cut of both").map(drop)
}
