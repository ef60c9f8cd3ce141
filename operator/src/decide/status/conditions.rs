//! A balancer's status as conditions.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use k8s_openapi::jiff::Timestamp;
use ulb_crds::condition;
use ulb_crds::gateway::Reason;
use ulb_crds::health::ALL_PASS;

use super::evaluate::BalancerStatus;
use crate::decide::attach::Objection;
use crate::decide::fault::Fault;

/// Makes the conditions of one resource.
pub struct Conditions<'a> {
    /// Those that it has now. One whose status stays keeps its time.
    pub old: &'a [Condition],
    pub generation: Option<i64>,
    pub now: Timestamp,
}

impl Conditions<'_> {
    pub fn of_balancer(&self, status: &BalancerStatus<'_>) -> Vec<Condition> {
        let served = format!("Clients are served.{}", status.routes_out());
        let always = [
            (condition::ACCEPTED, &status.refusal, "The spec is valid, allowed, and in no conflict."),
            (condition::BACKENDS_AVAILABLE, &status.backend_fault, "Every port has a backend."),
            (
                condition::PROGRAMMED,
                &status.unprogrammed,
                "Every Ready node with an agent has this generation.",
            ),
            (condition::READY, &status.unready, &served),
        ];
        let healthy =
            status.health.as_ref().map(|health| (condition::BACKENDS_HEALTHY, &health.fault, ALL_PASS));
        let assigned = status
            .assignment
            .map(|it| (condition::ADDRESSES_ASSIGNED, &it.shortage, "The addresses come from a pool."));
        let while_false = [
            (condition::ADDRESSES_IN_POOL, status.assignment.map_or(&None, |it| &it.outside)),
            (condition::NODES_FIT, &status.node_obstacles),
            (condition::REPLIES_TRANSLATED, &status.untranslated),
            (condition::ADDRESSES_UNIQUE, &status.rival),
            (condition::PEERS_FOUND, &status.missing_peers),
            (condition::CONNECTION_IDS_SPREAD, &status.id_skew),
            (condition::PORTS_ASSIGNED, &status.unassigned_ports),
            (condition::TCP_SERVED, &status.unserved_tcp),
        ];
        let faults = while_false
            .into_iter()
            .filter(|(_, fault)| fault.is_some())
            .map(|(type_, fault)| (type_, fault, ""));
        let all = always.into_iter().chain(healthy).chain(assigned).chain(faults);
        all.map(|(type_, fault, message_if_true)| self.one(type_, fault.as_ref(), message_if_true)).collect()
    }

    pub fn one(&self, type_: &str, fault: Option<&Fault>, message_if_true: &str) -> Condition {
        match fault {
            Some(fault) => self.make(type_, "False", fault.reason.name(), &fault.message),
            None => self.make(type_, "True", type_, message_if_true),
        }
    }

    /// Like [`Self::one`], for a condition of the Gateway API.
    pub fn unless(&self, type_: &str, objection: Option<&Objection>, message_if_true: &str) -> Condition {
        match objection {
            Some(objection) => self.make(type_, "False", objection.reason.name(), &objection.message),
            None => self.one(type_, None, message_if_true),
        }
    }

    /// What the Gateway API has in a condition that no controller has judged.
    pub fn uninstalled(&self, type_: &str) -> Condition {
        self.make(type_, "Unknown", Reason::Pending.name(), "ulb is not installed.")
    }

    pub fn with_others(&self, own: Vec<Condition>, own_types: &[&str]) -> Vec<Condition> {
        with_others(self.old, own, own_types)
    }

    pub fn make(&self, type_: &str, status: &str, reason: &str, message: &str) -> Condition {
        let unchanged = self.old.iter().find(|old| old.type_ == type_ && old.status == status);
        Condition {
            type_: type_.into(),
            status: status.into(),
            reason: reason.into(),
            message: message.into(),
            observed_generation: self.generation,
            last_transition_time: unchanged.map_or(Time(self.now), |old| old.last_transition_time.clone()),
        }
    }
}

/// Adds the `old` conditions that other controllers wrote. Keeping the order spares a write after one has added its own.
pub fn with_others(old: &[Condition], own: Vec<Condition>, own_types: &[&str]) -> Vec<Condition> {
    let others = old.iter().filter(|it| !own_types.contains(&&*it.type_)).cloned();
    let mut all = Vec::from_iter(own.into_iter().chain(others));
    all.sort_by_key(|new| old.iter().position(|it| it.type_ == new.type_).unwrap_or(usize::MAX));
    all
}
