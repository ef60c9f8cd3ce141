//! A pair whose hosts copy each other's learned ids.

use anyhow::{Result, ensure};
use ulb_testbed::recipes::learned::Protocol;
use ulb_testbed::recipes::learned::wireguard::Keys;
use ulb_testbed::wait_for;

use super::{BOTH, Pair};
use crate::site::{Site, agent};

in_variants!([v6_generic]: a_wireguard_client_moves_after_a_rekey_and_a_failover);

/// Waits until both hosts list the same clients with the same ids, which are this many.
fn wait_for_copies(pair: &Pair, count: usize) -> Result<()> {
    wait_for("both hosts to have the ids", || {
        let [one, other] = BOTH.map(|index| {
            let listed = pair.members[index].host.run(&mut agent("associations")?)?;
            let ids = listed.lines().filter_map(|line| line.split_once(", with the ids "));
            let mut ids = Vec::from_iter(ids.flat_map(|(_, ids)| ids.split(", ")).map(str::to_owned));
            ids.sort();
            anyhow::Ok(ids)
        });
        let (one, other) = (one?, other?);
        ensure!(one == other && one.len() >= count, "they have {one:?} and {other:?}");
        Ok(())
    })
}

fn a_wireguard_client_moves_after_a_rekey_and_a_failover(site: &Site) -> Result<()> {
    let (keys, mut pair) = (Keys::generate(&site.outside)?, Pair::new(site)?);
    let (wireguard, vip) = (Protocol::WireGuard(&keys), pair.vip().ip());
    let _servers = site.servers.iter().map(|it| wireguard.serve(&it.host)).collect::<Result<Vec<_>>>()?;
    let balancer = wireguard.balancer(vip, site.servers.iter().map(|it| it.address))?;
    BOTH.into_iter().try_for_each(|index| pair.write(index, std::slice::from_ref(&balancer)))?;
    pair.start(&BOTH)?;
    pair.wait_until_in_step()?;
    let leader = pair.wait_for_leader(&BOTH)?;
    let mut session = wireguard.connect(&site.outside, site.either("10.1.0.2", "fd01::2"), vip)?;
    session.shake_hands_again()?;
    wait_for_copies(&pair, 2)?;

    pair.cut_power(leader)?;
    pair.wait_for_leader(&[1 - leader])?;
    (0..2).try_for_each(|_| session.change_port())?;
    // The host that returns gets the ids by a catch-up.
    std::fs::remove_dir_all(site.file(&leader.to_string()))?;
    pair.restore_power(leader)?;
    wait_for_copies(&pair, 4)
}
