//! Which changes of a resource's conditions are worth an Event.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use ulb_crds::{FaultReason, condition};

use crate::decide::event::{Event, EventType};

/// One Event for each new fault, and one for becoming Ready.
pub fn of_changes<Id: Clone>(id: &Id, uid: &str, old: &[Condition], new: &[Condition]) -> Vec<Event<Id>> {
    let event = |condition: &Condition| Event {
        regarding: id.clone(),
        uid: uid.to_owned(),
        type_: if condition.status == "True" { EventType::Normal } else { EventType::Warning },
        reason: condition.reason.clone(),
        message: condition.message.clone(),
    };
    new.iter().filter(|condition| deserves_event(condition, old, new)).map(event).collect()
}

fn deserves_event(current: &Condition, old: &[Condition], new: &[Condition]) -> bool {
    let before = old.iter().find(|before| before.type_ == current.type_);
    let same_reason = before.is_some_and(|before| before.reason == current.reason);
    if current.status == "True" {
        return current.type_ == condition::READY && !same_reason;
    }
    let repeats_another = current.type_ == condition::READY
        && new.iter().any(|other| other.type_ != current.type_ && other.reason == current.reason);
    // Programmed's message changes with each node that reports.
    let same_message = current.type_ == condition::PROGRAMMED
        || before.is_some_and(|before| before.message == current.message);
    !(repeats_another
        || [FaultReason::Pending, FaultReason::NotAccepted, FaultReason::NotAnnounced]
            .map(FaultReason::name)
            .contains(&&*current.reason)
        || (same_reason && same_message))
}
