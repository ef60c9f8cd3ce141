//! A single host announces the addresses that are not its own.

use anyhow::{Result, ensure};
use ulb_testbed::{Signal, wait_for};

use crate::site::{PORT, Site, agent};

in_variants!([v4_native, v6_generic]: an_address_is_announced_when_taken_and_answered_for_until_cleanup);

fn an_address_is_announced_when_taken_and_answered_for_until_cleanup(site: &Site) -> Result<()> {
    let (vip, mac) = (site.on_lan(50), site.balancer.interface("eth0").mac()?);
    let is_in_group =
        || anyhow::Ok(site.balancer.sh("ip maddress show dev eth0")?.contains("ff02::1:ff00:50"));
    // The gateway sends nothing, so only an announcement can put this right.
    site.outside.sh(&format!("ip neighbour add {vip} lladdr 02:00:00:00:00:01 dev eth0 nud stale"))?;
    let mut running = site.start(&format!("eth0 -vs {vip} -rs {} -p {PORT}", site.addresses("a", "")))?;
    wait_for("the gateway to hear of the address", || {
        ensure!(site.outside.mac_of(vip)? == mac, "{}", running.log());
        ensure!(is_in_group()? == site.variant.ipv6, "{}", running.log());
        Ok(())
    })?;

    running.stop(Signal::SIGKILL)?;
    site.outside.sh("ip neighbour flush dev eth0")?;
    assert_eq!(site.client_of((vip, PORT).into())?.ask()?.server, "a");
    assert_eq!(is_in_group()?, site.variant.ipv6);

    site.balancer.run(&mut agent("cleanup")?)?;
    assert!(!is_in_group()? && !site.balancer.sh("ip address")?.contains("ff02::"));
    Ok(())
}
