//! One host has the VIP, and the other takes it over.

use anyhow::Result;
use ulb_testbed::{Signal, wait_until};

use super::{BOTH, Crowd, Pair, add_default_routes};
use crate::site::{Site, agent, quick_health_check, silence};

in_variants!([v4_native, v6_generic]: no_client_moves_through_a_stop_a_power_cut_and_a_return);
in_variants!([v4_generic]: no_client_moves_through_a_lost_link_or_a_partition, a_single_host_becomes_a_pair_and_one_again, the_pair_takes_a_vip_over_from_keepalived, a_server_that_fails_its_health_check_is_ejected);

fn no_client_moves_through_a_stop_a_power_cut_and_a_return(site: &Site) -> Result<()> {
    let mut pair = Pair::started(site)?;
    let first = pair.wait_for_leader(&BOTH)?;
    let (second, crowd) = (1 - first, Crowd::start(site, pair.vip())?);
    pair.wait_until_in_step()?;

    pair.stop(first, Signal::SIGTERM)?;
    pair.wait_for_leader(&[second])?;
    pair.start(&[first])?;
    pair.wait_until_in_step()?;
    assert_eq!(pair.wait_for_leader(&BOTH)?, second);
    let crowd = crowd.check_undisturbed("a restart")?;

    pair.cut_power(second)?;
    pair.wait_for_leader(&[first])?;
    let (crowd, _) = crowd.check_unmoved("a power cut")?;
    let newcomers = Crowd::start(site, pair.vip())?;
    pair.restore_power(second)?;
    pair.wait_until_in_step()?;
    let crowd = crowd.check_undisturbed("a return")?;

    pair.cut_power(first)?;
    pair.wait_for_leader(&[second])?;
    crowd.check_unmoved("the other's power cut").and(newcomers.check_unmoved("that")).map(drop)
}

fn no_client_moves_through_a_lost_link_or_a_partition(site: &Site) -> Result<()> {
    let pair = Pair::started(site)?;
    let first = pair.wait_for_leader(&BOTH)?;
    let (second, crowd) = (1 - first, Crowd::start(site, pair.vip())?);
    pair.wait_until_in_step()?;

    pair.members[first].port.set("down")?;
    pair.wait_for_leader(&[second])?;
    let (crowd, _) = crowd.check_unmoved("a lost link")?;
    pair.members[first].port.set("up")?;
    add_default_routes(&pair.members[first].host)?;
    pair.wait_until_in_step()?;
    assert_eq!(pair.wait_for_leader(&BOTH)?, second);
    let crowd = crowd.check_undisturbed("the link's return")?;

    pair.set_partitioned(true)?;
    wait_until("the standby to announce too", || Ok(pair.metric(first, "ulb_announcing")? == 1.0))?;
    pair.wait_for_leader(&[first])?;
    let (crowd, newcomers) = (crowd.check_undisturbed("a partition")?, Crowd::start(site, pair.vip())?);
    pair.set_partitioned(false)?;
    pair.wait_until_in_step()?;
    pair.wait_for_leader(&BOTH)?;
    crowd.check_undisturbed("its healing").and(newcomers.check_undisturbed("that")).map(drop)
}

fn a_single_host_becomes_a_pair_and_one_again(site: &Site) -> Result<()> {
    let mut pair = Pair::new(site)?;
    let alone = || site.command("eth0 -f 0.json --http-port 9478 --max-associations 4096");
    let mut single = site.start_on(&pair.members[0].host, &mut alone()?)?;
    let crowd = Crowd::start(site, pair.vip())?;

    single.stop(Signal::SIGTERM)?;
    pair.start(&BOTH)?;
    pair.wait_until_in_step()?;
    pair.wait_for_leader(&BOTH)?;
    let crowd = crowd.check_undisturbed("the pairing")?;

    pair.stop(1, Signal::SIGTERM)?;
    pair.wait_for_leader(&[0])?;
    pair.members[1].host.run(&mut agent("cleanup")?)?;
    pair.stop(0, Signal::SIGTERM)?;
    let _single = site.start_on(&pair.members[0].host, &mut alone()?)?;
    crowd.check_undisturbed("the parting")?;
    Crowd::start(site, pair.vip()).map(drop)
}

/// Keepalived's master has the VIP on its interface. That may be either host.
fn the_pair_takes_a_vip_over_from_keepalived(site: &Site) -> Result<()> {
    for master in BOTH {
        let mut pair = Pair::new(site)?;
        let (host, vip) = (pair.members[master].host.clone(), pair.vip().ip());
        host.sh(&format!("ip address add {vip}/32 dev eth0"))?;
        for host in site.servers.iter().map(|it| &it.host).chain([&site.outside]) {
            host.sh(&format!("ip neighbour flush to {vip}"))?;
        }
        pair.start(&BOTH)?;
        pair.wait_until_in_step()?;
        let crowd = Crowd::start(site, pair.vip())?;
        pair.wait_until_in_step()?;
        host.sh(&format!("ip address delete {vip}/32 dev eth0"))?;
        pair.wait_for_leader(&BOTH)?;
        crowd.check_undisturbed("keepalived's end")?;
        BOTH.into_iter().try_for_each(|index| pair.cut_power(index))?;
    }
    Ok(())
}

fn a_server_that_fails_its_health_check_is_ejected(site: &Site) -> Result<()> {
    let mut pair = Pair::new(site)?;
    let mut checked = pair.balancer();
    checked["spec"]["healthCheck"] = quick_health_check();
    BOTH.into_iter().try_for_each(|index| pair.write(index, std::slice::from_ref(&checked)))?;
    pair.start(&BOTH)?;
    pair.wait_for_leader(&BOTH)?;
    let client = site.client_of(pair.vip())?;
    assert_eq!(client.server()?, "a");
    let _silence = silence(&site.servers[0].host)?;
    wait_until("both hosts to eject it", || {
        Ok(BOTH.map(|index| pair.metric(index, "ulb_backends").ok()) == [Some(2.0); 2])
    })?;
    assert_ne!(client.server()?, "a");
    Ok(())
}
