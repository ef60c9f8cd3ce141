//! What should be, given what is. Nothing here does I/O.

mod backends;
mod claims;
pub mod cleanup;
pub mod config_files;
pub mod daemon_set;
pub mod events;
pub mod fleet;
mod guards;
mod health;
pub mod keys;
pub mod plan;
mod pods;
mod resolve;
pub mod status;
#[cfg(test)]
mod tests;
mod vni;

use std::fmt::Display;

/// Why something is not as it should be: a condition's reason, and a message with the remedy.
#[derive(Clone, Debug, PartialEq)]
pub struct Fault {
    pub reason: &'static str,
    pub message: String,
}

impl Fault {
    fn new(reason: &'static str, message: impl Into<String>) -> Self {
        Self { reason, message: message.into() }
    }
}

/// The first few items, and how many more there are.
fn some_of(items: impl IntoIterator<Item: Display>, separator: &str) -> String {
    const SHOWN: usize = 3;
    let mut items = items.into_iter();
    let shown: Vec<_> = items.by_ref().take(SHOWN).map(|item| item.to_string()).collect();
    match items.count() {
        0 => shown.join(separator),
        more => format!("{}{separator}+{more}", shown.join(separator)),
    }
}
