//! A backend's number for each of a balancer's ports.
//!
//! The config names a port of the EndpointSlices, and after an edit of the Service the two change at
//! different moments. While they disagree, the last numbers stay.

use std::time::{Duration, Instant};

use ulb_crds::config::PortTarget;
use ulb_crds::endpoints::Endpoint;

/// How long an endpoint's slice may lag behind another slice that agrees with the config.
pub const SLICE_PATIENCE: Duration = Duration::from_secs(10);
/// How long a port runs on that the Service lacks. One `kubectl apply` may be about to change the balancer too.
pub const SERVICE_PATIENCE: Duration = Duration::from_secs(1);

/// One of the balancer's ports in one Service, and how long an endpoint that lacks it keeps its last number.
pub struct WantedPort<'a> {
    port: u16,
    target: &'a PortTarget,
    /// `None` is without end.
    patience: Option<Duration>,
}

impl<'a> WantedPort<'a> {
    pub fn new<'b>(
        port: u16,
        target: &'a PortTarget,
        mut listed: impl Iterator<Item = &'b Endpoint>,
    ) -> Self {
        let patience = if *target == PortTarget::missing() {
            Some(SERVICE_PATIENCE)
        } else {
            listed.any(|endpoint| endpoint.port_for(target).is_some()).then_some(SLICE_PATIENCE)
        };
        Self { port, target, patience }
    }
}

#[derive(Default)]
pub struct TargetPorts {
    /// The balancer's port, and the backend's.
    numbers: Vec<(u16, u16)>,
    /// Whether one of them is a number that the endpoint no longer has.
    is_outdated: bool,
    /// When a number that the endpoint no longer has is given up.
    deadline: Option<Instant>,
}

impl TargetPorts {
    /// Of the Services that list the endpoint, the first that has a port gives its number. Weights play no part,
    /// so that a change of them moves no client to another port.
    pub fn follow<'a, 'b: 'a>(
        &self,
        listings: impl Iterator<Item = (&'a Endpoint, &'a [WantedPort<'b>])> + Clone,
        now: Instant,
    ) -> Self {
        let wanted = listings.clone().next().map_or(&[][..], |(_, wanted)| wanted);
        let mut next = Self { numbers: Vec::with_capacity(wanted.len()), ..Self::default() };
        for (index, WantedPort { port, patience, .. }) in wanted.iter().enumerate() {
            let listed = listings.clone().find_map(|(it, wanted)| it.port_for(wanted.get(index)?.target));
            let number = listed.or_else(|| {
                let last = self.get(*port)?;
                next.is_outdated = true;
                let Some(patience) = patience else { return Some(last) };
                let deadline = Some(self.deadline.unwrap_or(now + *patience)).filter(|end| now < *end)?;
                next.deadline = Some(deadline);
                Some(last)
            });
            next.numbers.extend(number.map(|number| (*port, number)));
        }
        next
    }

    pub fn get(&self, port: u16) -> Option<u16> {
        self.numbers.iter().find(|(own, _)| *own == port).map(|(_, number)| *number)
    }

    pub fn is_empty(&self) -> bool {
        self.numbers.is_empty()
    }

    pub fn is_outdated(&self) -> bool {
        self.is_outdated
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.deadline
    }
}
