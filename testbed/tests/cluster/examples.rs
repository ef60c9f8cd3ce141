//! Every file in `deploy/examples/`, whether or not another test runs it.

use std::process::Command;

use anyhow::Result;
use ulb_testbed::cluster::shared;
use ulb_testbed::{checkout, program};

#[test]
fn the_api_server_takes_every_example_and_the_agent_those_for_a_single_host() -> Result<()> {
    shared(|tenant| {
        let (folder, cluster) = (checkout().join("deploy/examples"), &tenant.cluster);
        let mut apply = cluster.command("kubectl");
        apply.args(["apply", "--dry-run=server", "--recursive", "--namespace", &tenant.namespace]);
        let applied = cluster.control.run(apply.arg("--filename").arg(&folder))?;
        assert!(applied.contains("udpbalancer.ulb.dev/echo"), "{applied}");

        let mut checked = 0;
        for file in std::fs::read_dir(folder)? {
            let file = file?.path();
            if file.is_file() && std::fs::read_to_string(&file)?.contains("ulb-agent standalone") {
                let mut check = Command::new(program("ulb-agent")?);
                cluster.control.run(check.args(["standalone", "eth0", "--check", "-f"]).arg(file))?;
                checked += 1;
            }
        }
        assert_ne!(checked, 0);
        Ok(())
    })
}
