//! Which changes of status are worth an Event.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use ulb_crds::{UdpBalancerStatus, condition};

use super::status::{NOT_ACCEPTED, NOT_ANNOUNCED, PENDING};

/// Each new fault, once, and becoming Ready.
pub fn newsworthy<'a>(old: &UdpBalancerStatus, new: &'a UdpBalancerStatus) -> Vec<&'a Condition> {
    let is_news = |now: &&Condition| {
        let before = old.conditions.iter().find(|before| before.type_ == now.type_);
        let same_reason = before.is_some_and(|before| before.reason == now.reason);
        if now.status == "True" {
            return now.type_ == condition::READY && !same_reason;
        }
        let repeats_another = now.type_ == condition::READY
            && new.conditions.iter().any(|other| other.type_ != now.type_ && other.reason == now.reason);
        // Programmed's message changes with each node that reports.
        let same_message =
            now.type_ == condition::PROGRAMMED || before.is_some_and(|b| b.message == now.message);
        !(repeats_another
            || [PENDING, NOT_ACCEPTED, NOT_ANNOUNCED].contains(&&*now.reason)
            || (same_reason && same_message))
    };
    new.conditions.iter().filter(is_news).collect()
}
