//! One step of an agent: the election, and then replication.

use std::sync::Arc;

use ulb_core::desired::Roles;
use ulb_core::election::Readiness;
use ulb_core::peer::Protocol;
use ulb_core::replication::{Entry, MergeEffects, ReplicatedGroups};

use crate::kernel::Client;
use crate::world::{ANNOUNCED, Node, Simulation, VIP};

impl Simulation {
    pub fn run_agent(&mut self, index: usize) {
        let (now, tick) = (self.now, self.tick());
        let Node { agent: Some(agent), slowness, .. } = &mut self.nodes[index] else { return };
        if now - agent.decided < *slowness {
            return agent.election.tick(now);
        }
        agent.decided = now;
        let is_reconfigured = std::mem::take(&mut agent.is_behind);
        if is_reconfigured {
            let config = self.config_at(index);
            self.agent(index).election.configure(&config);
        }
        let Node { agent: Some(agent), kernel, link_down, is_broken, last_tick, .. } = &mut self.nodes[index]
        else {
            return;
        };
        let was_contested = !agent.election.result().contested.is_empty();
        let readiness = match () {
            () if *link_down => Readiness::LinkDown,
            () if *is_broken => Readiness::Broken,
            () if agent.election.result().informed => Readiness::Programmed,
            () => Readiness::Pending,
        };
        agent
            .election
            .set_readiness(self.config.balancers.keys().map(|uid| (uid.clone(), readiness)).collect(), now);
        let changed = agent.election.step(now) || is_reconfigured;
        let result = agent.election.result();
        if !result.informed {
            return;
        }
        *last_tick = Some(now);
        let had_vip =
            kernel.roles.replace(Arc::clone(&result.roles)).is_some_and(|it| it.announced.contains(&VIP));
        if result.roles.announced.contains(&VIP) && (!had_vip || was_contested && result.contested.is_empty())
        {
            self.announcer = Some(index);
        }
        if changed {
            let roles: Arc<Roles> = Arc::clone(&result.roles);
            let extra = result.extra_ingress.clone();
            let config = extra.apply_to(&Arc::new(self.config_at(index)));
            self.agent(index).groups = ReplicatedGroups::new(&config, &roles);
            self.nodes[index].is_ingress =
                config.balancers.get(ANNOUNCED).is_none_or(|it| it.vips[0].ingress);
        }

        let Node { agent: Some(agent), kernel, .. } = &mut self.nodes[index] else { return };
        let Ok(reports) =
            agent.replicator.report(std::mem::take(&mut kernel.reports), &*kernel, &agent.groups);
        let Ok(effects) = agent.replicator.retry((&*kernel, &agent.groups, tick));
        self.broadcast(index, reports);
        self.react(index, effects);
    }

    pub fn receive(&mut self, index: usize, entries: &[Entry], protocol: Protocol) {
        let tick = self.tick();
        let Node { agent: Some(agent), kernel, .. } = &mut self.nodes[index] else { return };
        let entries: Vec<_> =
            entries.iter().map(|it| it.received_in(protocol, &agent.groups, tick)).collect();
        let Ok(effects) = agent.replicator.receive(&entries, (&*kernel, &agent.groups, tick));
        self.react(index, effects);
    }

    fn react(&mut self, index: usize, effects: MergeEffects) {
        self.broadcast(index, effects.winners);
        self.nodes[index].kernel.ended.extend(effects.ended.iter().map(|entry| entry.association));
        if effects.catch_up_again {
            self.streams.retain(|(_, follower), _| *follower != index);
        }
    }

    pub fn move_client(&mut self, index: usize, client: Client, backend: u64) {
        let (tick, old) = (self.tick(), self.nodes[index].kernel.get(client).unwrap());
        let agent = self.agent(index);
        let entries = agent.replicator.move_client(old, backend, tick, &agent.groups);
        self.broadcast(index, entries.into());
        self.receive(index, &entries, Protocol::V3);
    }

    pub fn forget(&mut self, index: usize, client: Client) {
        let (tick, removed) = (self.tick(), self.nodes[index].kernel.table.borrow_mut().remove(&client));
        let entries = removed.map(|it| self.agent(index).replicator.forget(it, tick)).into_iter().collect();
        self.broadcast(index, entries);
    }
}
