//! More hosts than a pair.

use anyhow::Result;

use super::{Crowd, Pair};
use crate::site::Site;

in_variants!([v4_native]: no_client_moves_while_one_of_three_hosts_is_left);

fn no_client_moves_while_one_of_three_hosts_is_left(site: &Site) -> Result<()> {
    let (mut hosts, mut alive) = (Pair::of(site, 3)?, vec![0, 1, 2]);
    hosts.start(&alive)?;
    hosts.wait_until_these_are_in_step(&alive)?;
    let (mut leader, mut crowds) = (hosts.wait_for_leader(&alive)?, Vec::new());
    while alive.len() > 1 {
        crowds.push(Crowd::start(site, hosts.vip())?);
        hosts.wait_until_these_are_in_step(&alive)?;
        hosts.cut_power(leader)?;
        alive.retain(|index| *index != leader);
        leader = hosts.wait_for_leader(&alive)?;
        let unmoved = crowds.into_iter().map(|crowd| Ok(crowd.check_unmoved("a power cut")?.0));
        crowds = unmoved.collect::<Result<_>>()?;
    }
    Ok(())
}
