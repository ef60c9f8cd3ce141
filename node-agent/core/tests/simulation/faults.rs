//! The faults, and that the cluster recovers from each pair of them.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use ulb_core::desired::{Balancer, Vip};

use crate::world::{ANNOUNCED, ROUTED, ROUTED_VIP, Simulation, VIP, balancer, name};

/// Another host has this address from the start.
pub const MISTYPED: IpAddr = IpAddr::V4(std::net::Ipv4Addr::new(203, 0, 113, 99));

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    Crash,
    Restart,
    PowerCut,
    LinkFlip,
    Cordon,
    Partition,
    Healing,
    Selector,
    LostPins,
    Overload,
    Burst,
    ModeChange,
    MistypedAddress,
    /// Another host starts to answer for the VIP.
    Rival,
    Forget,
}

impl Fault {
    const ALL: [Self; 15] = [
        Self::Crash,
        Self::Restart,
        Self::PowerCut,
        Self::LinkFlip,
        Self::Cordon,
        Self::Partition,
        Self::Healing,
        Self::Selector,
        Self::LostPins,
        Self::Overload,
        Self::Burst,
        Self::ModeChange,
        Self::MistypedAddress,
        Self::Rival,
        Self::Forget,
    ];
}

impl Simulation {
    pub fn inject(&mut self, fault: Fault, node: usize) {
        println!("at tick {}: {fault:?} of node {node}", self.tick());
        let size = self.nodes.len();
        match fault {
            Fault::Crash => self.nodes[node].agent = None,
            Fault::Restart => self.start_agent(node),
            Fault::PowerCut => self.cut_power(node),
            Fault::LinkFlip => self.nodes[node].link_down ^= true,
            Fault::Cordon => self.set_leaving([node]),
            Fault::Partition => (0..size).for_each(|node| self.nodes[node].side = self.roll(2)),
            Fault::Healing => self.nodes.iter_mut().for_each(|node| node.side = 0),
            Fault::Selector => {
                self.select((0..size).filter(|it| *it == node || self.happens(50)).collect::<Vec<_>>())
            }
            Fault::LostPins => {
                self.cut_power(node);
                self.nodes[node].unpowered = false;
            }
            Fault::Overload => self.nodes[node].slowness = Duration::from_millis(2000 + self.roll(2000)),
            Fault::Burst => self.add_balancers(4),
            Fault::ModeChange => self.edit(|balancer| balancer.announce ^= true),
            Fault::MistypedAddress => self.edit(|balancer| {
                balancer.vips = [VIP, MISTYPED].map(|address| Vip { address, ingress: true }).into();
            }),
            Fault::Rival => _ = self.taken.insert(VIP),
            Fault::Forget if self.nodes[node].agent.is_none() => {}
            Fault::Forget => {
                let clients = self.nodes[node].kernel.backends().into_keys();
                clients.step_by(4).for_each(|client| self.forget(node, client));
            }
        }
    }

    pub fn inject_any_fault(&mut self) {
        // Among many nodes, few matter.
        let has_part = |node: &usize| {
            self.nodes[*node]
                .agent
                .as_ref()
                .is_none_or(|it| !it.election.result().status.candidacies.is_empty())
        };
        let (first, size) = (self.any_node(), self.nodes.len());
        let node = (first..size).chain(0..first).find(has_part).filter(|_| size > 20).unwrap_or(first);
        // Several faults end an agent, so restarts get a larger share.
        let fault = Fault::ALL.get(self.roll(Fault::ALL.len() as u64 + 2) as usize);
        self.inject(fault.copied().unwrap_or(Fault::Restart), node);
    }

    pub fn mend_all(&mut self) {
        self.set_leaving([]);
        self.edit(|balancer| balancer.announce = true);
        self.taken.remove(&VIP);
        for index in 0..self.nodes.len() {
            let node = &mut self.nodes[index];
            (node.side, node.link_down, node.slowness) = (0, false, Duration::ZERO);
            if node.agent.is_none() {
                self.start_agent(index);
            }
        }
    }

    /// Edits the announced balancer.
    pub fn edit(&mut self, change: impl FnOnce(&mut Balancer)) {
        self.reconfigure(|config| change(Arc::make_mut(config.balancers.get_mut(ANNOUNCED).unwrap())));
    }

    /// Each has an announced address of its own.
    pub fn add_balancers(&mut self, count: usize) {
        self.reconfigure(|config| {
            for number in config.balancers.len()..config.balancers.len() + count {
                let address = IpAddr::from([198, 18, (number >> 8) as u8, number as u8]);
                config.balancers.extend([balancer(&number.to_string(), &[address], true)]);
            }
        });
    }

    pub fn assert_each_address_has_one_announcer(&self) {
        let announced = self.config.balancers.values().filter(|balancer| balancer.announce);
        for address in announced.flat_map(|balancer| &balancer.vips).map(|vip| vip.address) {
            assert_eq!(self.announcers(address).len(), usize::from(address != MISTYPED), "of {address}");
        }
    }
}

#[test]
fn the_cluster_recovers_from_each_pair_of_faults_and_never_takes_another_hosts_address() {
    let pairs = Fault::ALL.into_iter().flat_map(|first| Fault::ALL.map(|second| [first, second]));
    for (seed, pair) in (0..).zip(pairs) {
        let mut world = Simulation::new(3, seed);
        world.run(1.5);
        for fault in pair {
            // Most faults matter most to the announcer.
            let node = world.announcer.filter(|_| world.happens(70)).unwrap_or_else(|| world.any_node());
            world.inject(fault, node);
            world.run(world.roll(40) as f64 / 10.0);
        }
        world.mend_all();
        world.assert_converges();
        let ingress = &world.config.balancers[ROUTED].ingress_nodes;
        let selected = (0..3).filter(|node| ingress.as_ref().is_none_or(|all| all.contains(&name(*node))));
        assert_eq!(world.next_hops(ROUTED_VIP), Vec::from_iter(selected));
    }
}
