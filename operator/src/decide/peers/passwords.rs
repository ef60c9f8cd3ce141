//! Copies the peers' passwords from their users' Secrets into the one that agents may read.

use std::collections::BTreeMap;

use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use ulb_crds::config::PASSWORD_SECRET;
use ulb_crds::{FaultReason, SecretRef};

use super::stored_configs;
use crate::decide::config::owned_metadata;
use crate::decide::fault::Fault;
use crate::decide::inputs::Inputs;
use crate::decide::plan::Plan;
use crate::world::{Key, Password, PasswordSecret, World};

pub fn read(secret: &SecretRef, Inputs { world, namespace, .. }: Inputs<'_>) -> Result<Password, Fault> {
    let (name, key) = (Key::new(namespace, &secret.name), SecretRef::KEY);
    let message = match world.password_secrets.get(&name) {
        None => format!("Secret {name} does not exist. Create it there, with the key {key}."),
        Some(PasswordSecret(None)) => format!("Secret {name} has no key {key}. Put the password under it."),
        Some(PasswordSecret(Some(value))) => match SecretRef::password(&value.0) {
            Ok(password) => return Ok(Password(password.into())),
            Err(problem) => {
                format!("The {key} in Secret {name} {problem}. Change it, here and on the router.")
            }
        },
    };
    Err(Fault::new(FaultReason::NoPassword, message))
}

/// A new leader has no `last` plan, and learns from the agents' Secret what runs.
pub fn previous(peer: &str, last: Option<&Plan>, world: &World) -> Option<Password> {
    let planned = last.and_then(|last| last.peers.passwords.get(peer));
    planned.or_else(|| world.agent_passwords.only()?.by_peer.get(peer)).cloned()
}

/// What the agents' Secret should become, unless it is that already. It has the stored one's resource version, if
/// there is one.
pub fn secret_change(plan: &Plan, Inputs { world, namespace, owner, .. }: Inputs<'_>) -> Option<Secret> {
    let stored = world.agent_passwords.only();
    // A password stays until the agents have been told that they don't need it.
    let is_needed = |peer: &str| {
        stored_configs(world, namespace).and_then(|all| all.get(peer)).is_some_and(|it| it.has_password)
    };
    let mut wanted: BTreeMap<_, _> =
        stored.iter().flat_map(|it| &it.by_peer).filter(|(peer, _)| is_needed(peer)).collect();
    wanted.extend(&plan.peers.passwords);
    let is_current = match stored.filter(|stored| stored.owners.contains(owner)) {
        Some(stored) => stored.by_peer.iter().eq(wanted.iter().map(|(&peer, &password)| (peer, password))),
        None => wanted.is_empty(),
    };
    let mut metadata = owned_metadata(PASSWORD_SECRET, owner);
    metadata.resource_version = stored.map(|stored| stored.resource_version.clone());
    let data = wanted.into_iter().map(|(peer, password)| (peer.clone(), ByteString(password.0.clone())));
    (!is_current).then(|| Secret { metadata, data: Some(data.collect()), ..Secret::default() })
}
