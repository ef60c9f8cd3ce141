//! `rebalance`. Every node is asked, and only the balancer's first home takes part.

use anyhow::{Context, Result, bail, ensure};
use ulb_core::level::Target;
use ulb_verbs::Rebalance;
use ulb_verbs::answers::{LevelledBackend, Rebalanced};
use ulb_verbs::wire::Record;

use super::reply::Reply;
use super::subject::{Subject, full_name};
use crate::engine::Rebalancer;

pub fn run(rebalancer: &Rebalancer, subject: &Subject, verb: &Rebalance, reply: &mut Reply) -> Result<()> {
    let (placed, name) = (&subject.placed, full_name(&subject.placed.balancer));
    ensure!(placed.makes_associations(), "{name} has affinity.by None, so it has no clients to move");
    let clients_per_second =
        verb.clients_per_second.or(placed.balancer.rebalance_rate).unwrap_or(Rebalance::USUAL_RATE);
    ensure!(
        Rebalance::RATES.contains(&clients_per_second.into()),
        "the rate must be in {:?}",
        Rebalance::RATES
    );
    if !rebalancer.is_in_charge_of(placed)? {
        return Ok(());
    }
    let claim = (!verb.dry_run).then(|| {
        rebalancer.claim(&placed.balancer.uid).with_context(|| {
            format!(
                "the clients of {name} are being moved already: `rebalance --dry-run` shows how many are left"
            )
        })
    });
    let claim = claim.transpose()?;
    let targets = rebalancer.targets(placed)?;
    let row = |target: &Target| {
        let backend = subject.backend(target.backend)?;
        let (name, address) = (backend.name.clone(), backend.address);
        Some(LevelledBackend { name, address, before: target.has.into(), target: target.should_have.into() })
    };
    let mut answer = Rebalanced {
        planned: targets.values().flatten().map(|target| u64::from(target.excess())).sum(),
        moved: None,
        clients_per_second,
        backends: targets.values().flatten().filter_map(row).collect(),
    };
    if let Some(claim) = claim {
        reply.send(&Record::Rebalancing(answer.clone()))?;
        reply.flush()?;
        let outcome = claim.run((placed, targets), clients_per_second, |_| !reply.is_abandoned())?;
        let moved = outcome.moved;
        if !outcome.is_done {
            let changed = if rebalancer.is_in_charge_of(placed)? { "backends" } else { "homes" };
            bail!("the {changed} of {name} changed after {moved} moves: run `rebalance` again");
        }
        answer.moved = Some(moved);
    }
    reply.send(&Record::Rebalanced(answer))
}
