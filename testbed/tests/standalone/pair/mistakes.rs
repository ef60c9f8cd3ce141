//! Hosts whose files or keys differ.

use anyhow::{Result, ensure};
use serde_json::json;
use ulb_testbed::{Signal, wait_for};

use super::{BOTH, Crowd, KEY, Pair};
use crate::site::{Site, agent};

in_variants!([v4_generic]: both_hosts_report_a_wrong_key_and_then_files_that_differ, a_key_is_changed_without_a_loss);

const NEXT_KEY: &str = "the-second-key-of-this-pair\n";

fn wait_until_both_say(pair: &Pair, words: &str) -> Result<()> {
    BOTH.into_iter().try_for_each(|index| {
        pair.agent(index).wait_for_log(words)?;
        wait_for("doctor to say so too", || {
            let said = String::from_utf8(pair.members[index].host.output(&mut agent("doctor")?)?.stdout)?;
            ensure!(said.contains(words), "it says {said}");
            Ok(())
        })
    })
}

fn both_hosts_report_a_wrong_key_and_then_files_that_differ(site: &Site) -> Result<()> {
    let mut pair = Pair::new(site)?;
    pair.write_key(1, NEXT_KEY)?;
    pair.start(&BOTH)?;
    wait_until_both_say(&pair, "give both the same --key-file")?;

    pair.stop(1, Signal::SIGTERM)?;
    pair.write_key(1, &KEY.replace('\n', "\r\n"))?;
    pair.start(&[1])?;
    pair.wait_until_in_step()?;
    let mut edited = pair.balancer();
    edited["spec"]["backends"]["static"][0]["weight"] = json!(2);
    pair.write(0, std::slice::from_ref(&edited))?;
    wait_until_both_say(&pair, "has another spec for default/echo")?;
    assert_eq!(BOTH.map(|index| pair.metric(index, "ulb_peer_config_differs").ok()), [Some(1.0); 2]);

    pair.write(1, &[edited])?;
    wait_until_both_say(&pair, "has the same config")?;
    assert_eq!(BOTH.map(|index| pair.metric(index, "ulb_peer_config_differs").ok()), [Some(0.0); 2]);
    ensure!(BOTH.iter().all(|index| !pair.agent(*index).log().contains("key-of-this")), "a key is in a log");
    Ok(())
}

fn a_key_is_changed_without_a_loss(site: &Site) -> Result<()> {
    let mut pair = Pair::started(site)?;
    pair.wait_for_leader(&BOTH)?;
    let crowd = Crowd::start(site, pair.vip())?;
    pair.wait_until_in_step()?;
    for keys in [[KEY, NEXT_KEY].concat(), [NEXT_KEY, KEY].concat(), NEXT_KEY.into()] {
        for index in BOTH {
            pair.write_key(index, &keys)?;
            pair.stop(index, Signal::SIGTERM)?;
            pair.start(&[index])?;
            pair.wait_until_in_step()?;
        }
    }
    crowd.check_undisturbed("a rotation").map(drop)
}
