//! `announce.mode: Route`, with BIRD on each node.

use std::process::Command;

use anyhow::{Result, ensure};
use ulb_testbed::cluster::{Fleet, Node, router_example};
use ulb_testbed::router::{Daemon, Router};
use ulb_testbed::{Signal, program};

use super::agents::keeping_all_routes;
use super::membership::{drain, join, serve_without_last};
use super::{ALL, FLEET, LAST, OTHERS, behind, start_pods, wait_until_settled};

#[test]
#[ignore = "slow: make test-slow"]
fn with_bird_on_each_node_a_join_a_drain_and_a_roll_lose_nothing_and_cleanup_withdraws() -> Result<()> {
    behind(&[Daemon::Frr], |tenant, edge| {
        let cluster = &tenant.cluster;
        // A busy machine would trip BFD at the example's interval.
        let config = router_example("bird-node.conf")?.replace("100 ms", "1000 ms");
        let start = |node: &Node| Router::start_with_text(node, Daemon::Bird, &config);
        let _birds = cluster.nodes.iter().map(start).collect::<Result<Vec<_>>>()?;
        serve_without_last(tenant, edge, "Route", &start_pods(tenant)?)?;

        let fleet = join(tenant, edge, "Route", Fleet::start(tenant, FLEET)?)?;
        let fleet = drain(tenant, edge, fleet, || Ok(()))?;
        keeping_all_routes(tenant, edge, || cluster.roll_agents())?;
        let fleet = fleet.check_undisturbed("a rollout")?;

        let routes = || cluster.nodes[LAST].sh("ip route show table all proto 119");
        let stopped = cluster.hold_agent_down(LAST, Signal::SIGTERM)?;
        ensure!(routes()?.lines().count() == tenant.vips.len(), "the routes went with the agent");
        cluster.nodes[LAST].run(Command::new(program("ulb-agent")?).arg("cleanup"))?;
        assert_eq!(routes()?, "");
        edge.wait_for_nodes(&tenant.vips, &OTHERS)?;
        drop(stopped);
        wait_until_settled(tenant, edge, &ALL)?;
        fleet.check_unmoved("a cleanup").map(drop)
    })
}
