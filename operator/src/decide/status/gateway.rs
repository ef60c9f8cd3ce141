//! The status writer for Gateways. Other controllers' conditions stay as they are.

use std::net::IpAddr;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use k8s_openapi::jiff::Timestamp;
use serde_json::{Value, json};
use ulb_crds::FaultReason;
use ulb_crds::condition::{ADDRESSES_ASSIGNED, ADDRESSES_IN_POOL, ADDRESSES_UNIQUE, PEERS_FOUND};
use ulb_crds::gateway::condition::{ACCEPTED, CONFLICTED, PROGRAMMED, RESOLVED_REFS};
use ulb_crds::gateway::{Gateway, GatewayStatus, ListenerStatus, Reason, RouteKind};

use super::conditions::Conditions;
use super::evaluate::BalancerStatus;
use super::events;
use super::patch::StatusPatch;
use crate::decide::attach::{JudgedGateway, JudgedListener, Objection};
use crate::decide::fault::{Fault, some_of};
use crate::world::{BalancerId, GatewayObject};

/// The conditions that ulb adds to the API's.
const EXTRA: [&str; 4] = [ADDRESSES_ASSIGNED, ADDRESSES_IN_POOL, ADDRESSES_UNIQUE, PEERS_FOUND];
const OWN: [&str; 6] = [ACCEPTED, PROGRAMMED, EXTRA[0], EXTRA[1], EXTRA[2], EXTRA[3]];

/// Returns `None` if the Gateway already has this status.
pub fn patch(
    id: &BalancerId,
    gateway: &GatewayObject<Gateway>,
    judged: &JudgedGateway,
    status: &BalancerStatus<'_>,
    now: Timestamp,
) -> Option<StatusPatch> {
    let conditions = conditions_of(gateway, now);
    let addresses = addresses(status, &gateway.status);
    // The nodes are right to have no route out while no UDPRoute has a backend, and the routes' own statuses say that.
    let is_idle = |fault: &&Fault| fault.reason == FaultReason::NoBackends;
    let unprogrammed =
        status.unready.as_ref().filter(|it| !is_idle(it)).map(|fault| unprogrammed(fault, judged));
    let mut own = vec![
        accepted(judged, &conditions),
        conditions.unless(
            PROGRAMMED,
            unprogrammed.as_ref(),
            &format!("Every Ready node with an agent has its addresses.{}", status.routes_out()),
        ),
    ];
    own.extend(conditions.of_balancer(status).into_iter().filter(|it| EXTRA.contains(&&*it.type_)));
    // This condition vouches for the addresses in the status, so it comes and goes with them.
    let is_held = |address| status.assignment.is_some_and(|held| held.addresses.contains(address));
    own.retain(|it| it.type_ != ADDRESSES_ASSIGNED || !addresses.is_empty() && addresses.iter().all(is_held));

    let is_news = |it: &&Condition| it.type_ != PROGRAMMED || judged.refusal.is_none();
    let news = Vec::from_iter(own.iter().filter(is_news).cloned());
    let events = events::of_changes(id, &gateway.uid, conditions.old, &news);
    let listener = |listener: &JudgedListener| {
        let old = gateway.status.listeners.iter().find(|old| old.name == listener.name);
        let conditions = Conditions { old: old.map_or(&[], |old| &old.conditions), ..conditions };
        listener_status(listener, unprogrammed.is_none(), &conditions)
    };
    let wanted = GatewayStatus {
        addresses: addresses.into_iter().map(Into::into).collect(),
        listeners: judged.listeners.iter().map(listener).collect(),
        conditions: conditions.with_others(own, &OWN),
    };
    (wanted != gateway.status).then(|| StatusPatch { body: gateway.status_patch(wanted), events })
}

/// Takes ulb's extra conditions off a Gateway that has gone to another controller, which writes the rest.
pub fn withdraw(gateway: &GatewayObject<Gateway>, now: Timestamp) -> Option<StatusPatch> {
    let kept = conditions_of(gateway, now).with_others(Vec::new(), &EXTRA);
    (kept != gateway.status.conditions)
        .then(|| StatusPatch { body: gateway.status_patch(json!({"conditions": kept})), events: Vec::new() })
}

/// The addresses stay, and so does the condition by which a later install knows them for its own.
pub fn at_uninstall(gateway: &GatewayObject<Gateway>, now: Timestamp) -> Value {
    let conditions = conditions_of(gateway, now);
    let assigned = conditions.old.iter().filter(|it| it.type_ == ADDRESSES_ASSIGNED).cloned();
    let own = [ACCEPTED, PROGRAMMED].map(|type_| conditions.uninstalled(type_)).into_iter().chain(assigned);
    gateway
        .status_patch(json!({"conditions": conditions.with_others(own.collect(), &OWN), "listeners": null}))
}

fn conditions_of(gateway: &GatewayObject<Gateway>, now: Timestamp) -> Conditions<'_> {
    Conditions { old: &gateway.status.conditions, generation: Some(gateway.generation), now }
}

/// A Gateway that does not run goes on showing those that it holds of a pool.
fn addresses(status: &BalancerStatus<'_>, old: &GatewayStatus) -> Vec<IpAddr> {
    if status.is_running {
        return status.addresses.to_vec();
    }
    let mut kept = old.ip_addresses();
    kept.retain(|address| status.assignment.is_some_and(|held| held.addresses.contains(address)));
    kept
}

fn accepted(judged: &JudgedGateway, conditions: &Conditions<'_>) -> Condition {
    let refused =
        Vec::from_iter(judged.listeners.iter().filter(|it| it.refusal.is_some()).map(|it| &it.name));
    if judged.refusal.is_some() || refused.is_empty() {
        return conditions.unless(ACCEPTED, judged.refusal.as_ref(), "The spec is valid.");
    }
    let message = format!(
        "These listeners are refused, and the others served: {}. See status.listeners.",
        some_of(refused, ", ")
    );
    conditions.make(ACCEPTED, "True", Reason::ListenersNotValid.name(), &message)
}

fn unprogrammed(fault: &Fault, judged: &JudgedGateway) -> Objection {
    use FaultReason::*;
    let reason = match fault.reason {
        _ if judged.refusal.is_some() => Reason::Invalid,
        AddressInUse | Conflict | Invalid | NotGranted | OutsidePool | ReservedAddress => {
            Reason::AddressNotUsable
        }
        NoPool | PoolFull => Reason::AddressNotAssigned,
        AgentsTooOld | Failed | NoIngressNodes | NoNodes | NoPeers | RoutesHeldBack | SessionDown
        | TooManyBalancers => Reason::NoResources,
        _ => Reason::Pending,
    };
    Objection::new(reason, &fault.message)
}

fn listener_status(
    listener: &JudgedListener,
    is_gateway_programmed: bool,
    conditions: &Conditions<'_>,
) -> ListenerStatus {
    let JudgedListener { refusal, invalid_kinds, takes_udp_routes, .. } = listener;
    let unprogrammed = match refusal.as_ref().or(invalid_kinds.as_ref().filter(|_| !takes_udp_routes)) {
        Some(cause) => Some(Objection::new(Reason::Invalid, &cause.message)),
        None if is_gateway_programmed => None,
        None => Some(Objection::new(Reason::Pending, "The Gateway is not programmed: see its conditions.")),
    };
    let own = vec![
        conditions.unless(ACCEPTED, refusal.as_ref(), "The listener is valid."),
        conditions.unless(PROGRAMMED, unprogrammed.as_ref(), "The oldest attached route gets its packets."),
        conditions.unless(RESOLVED_REFS, invalid_kinds.as_ref(), "It names no kind of route that ulb lacks."),
        match refusal.as_ref().filter(|it| it.reason == Reason::ProtocolConflict) {
            Some(conflict) => conditions.make(CONFLICTED, "True", conflict.reason.name(), &conflict.message),
            None => conditions.make(
                CONFLICTED,
                "False",
                Reason::NoConflicts.name(),
                "No other listener has its UDP port.",
            ),
        },
    ];
    ListenerStatus {
        name: listener.name.clone(),
        supported_kinds: Vec::from_iter(takes_udp_routes.then(RouteKind::udp_route)),
        attached_routes: listener.routes.len(),
        conditions: conditions.with_others(own, &[ACCEPTED, PROGRAMMED, RESOLVED_REFS, CONFLICTED]),
    }
}
