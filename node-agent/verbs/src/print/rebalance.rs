//! The answer to `rebalance`.

use super::from_node::FromNode;
use crate::answers::{LevelledBackend, Rebalanced};
use crate::text;

/// Such as "150 clients, at 10 a second, in about 15 s".
pub fn plan(answer: &Rebalanced) -> String {
    let (clients, rate) = (text::counted(answer.planned, "client"), answer.clients_per_second);
    format!("{clients}, at {rate} a second, in about {} s", answer.planned.div_ceil(rate.max(1).into()))
}

pub fn text(FromNode { answer, .. }: &FromNode<Rebalanced>) -> String {
    let row = |LevelledBackend { name, address, before, target }: &LevelledBackend| {
        [name.clone(), address.to_string(), before.to_string(), target.to_string()]
    };
    let outcome = match answer.moved {
        _ if answer.backends.is_empty() => "No ready backend takes new clients, so nobody can move.\n".into(),
        _ if answer.planned == 0 => "The backends are level.\n".into(),
        Some(moved) => format!("Moved {}.\n", text::counted(moved, "client")),
        None => format!("Would move {}.\n", plan(answer)),
    };
    text::table(["BACKEND", "ADDRESS", "BEFORE", "TARGET"], answer.backends.iter().map(row)) + &outcome
}
