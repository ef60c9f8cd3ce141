//! Those of `doctor`'s findings that lose packets, kept current for the node's report.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::Result;
use ipnet::IpNet;
use tokio::sync::watch;
use tokio::task::spawn_blocking;
use tracing::warn;
use ulb_crds::report::BalancerObstacle;
use ulb_verbs::answers::{Check, Finding, Level};

use super::agent::Agent;
use super::doctor::{self, BalancerFinding, Examination};

const EVERY: Duration = Duration::from_secs(10);
/// A node with a very large firewall is examined less often.
const REST_PER_WORK: u32 = 200;
/// One slow examination on a busy node must not hold back the next for long.
const LONGEST_REST: Duration = Duration::from_secs(60);

/// These bound the report's size. What they leave out shows once the rest is mended.
const MOST_FINDINGS: usize = 12;
const MOST_BALANCERS: usize = 256;
const MOST_SEGMENTS: usize = 64;

#[derive(Clone, Default)]
pub struct Obstacles {
    /// Those that concern all pods, by the name of the check.
    pub of_pods: BTreeMap<String, String>,
    pub of_balancers: Vec<BalancerObstacle>,
    /// See [`ulb_crds::report::NodeReport::segments`].
    pub segments: Option<BTreeMap<IpNet, bool>>,
}

pub async fn follow_obstacles(agent: Agent, obstacles: watch::Sender<Obstacles>) -> Result<()> {
    // Before that, the uplinks are not known. The engine outlives this task.
    let _ = agent.programmed.clone().wait_for(Option::is_some).await;
    loop {
        let (started, agent) = (Instant::now(), agent.clone());
        let examined = spawn_blocking(move || doctor::examine_for_report(&agent)).await;
        match examined.map_err(Into::into).flatten() {
            Ok(examination) => drop(obstacles.send_if_modified(|known| known.update(examination))),
            Err(error) => warn!("can't examine the node: {error:#}"),
        }
        tokio::time::sleep((started.elapsed() * REST_PER_WORK).clamp(EVERY, LONGEST_REST)).await;
    }
}

impl Obstacles {
    /// Returns whether anything has changed.
    fn update(&mut self, Examination { of_host, of_balancers, segments }: Examination) -> bool {
        let obstacle = |BalancerFinding { finding, vnis }| BalancerObstacle {
            check: finding.check,
            message: format!("{}. Remedy: {}", finding.message, finding.remedy.unwrap_or_default()),
            vnis: vnis.into_iter().take(MOST_BALANCERS).collect(),
        };
        let of_balancers: Vec<_> = of_balancers.into_iter().take(MOST_FINDINGS).map(obstacle).collect();
        for new in
            of_balancers.iter().filter(|new| self.of_balancers.iter().all(|it| it.message != new.message))
        {
            warn!(check = new.check, "{}", new.message);
        }
        let segments = (segments.len() <= MOST_SEGMENTS).then_some(segments);
        let has_changed = (&of_balancers, &segments) != (&self.of_balancers, &self.segments);
        (self.of_balancers, self.segments) = (of_balancers, segments);
        update(&mut self.of_pods, of_host) || has_changed
    }
}

/// An obstacle keeps its first message, because the numbers in it would change the report each time.
fn update(known: &mut BTreeMap<String, String>, findings: Vec<Finding>) -> bool {
    let is_obstacle = |finding: &Finding| match finding.check.parse() {
        Ok(Check::IpForwarding | Check::Conntrack) => finding.level == Level::Fault,
        Ok(Check::RpFilter | Check::ForwardPolicy | Check::Masquerade) => finding.level != Level::Ok,
        Ok(Check::ForeignTc) => finding.level != Level::Ok,
        _ => false,
    };
    let now: BTreeMap<_, _> = (findings.into_iter().filter(is_obstacle))
        .map(|Finding { check, message, .. }| (check.clone(), known.get(&check).cloned().unwrap_or(message)))
        .collect();
    for (check, message) in now.iter().filter(|(check, _)| !known.contains_key(*check)) {
        warn!(check, "{message}");
    }
    now != std::mem::replace(known, now.clone())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tc_program_ahead_of_ulbs_is_an_obstacle_while_it_lasts_and_calico_is_none() {
        let mut known = BTreeMap::new();
        let found = vec![Check::ForeignXdp.warning("Calico", ""), Check::ForeignTc.warning("ahead", "")];
        assert!(update(&mut known, found));
        assert_eq!(known, [("foreign-tc".into(), "ahead".into())].into());
        assert!(update(&mut known, vec![Check::ForeignTc.ok("first")]) && known.is_empty());
    }
}
