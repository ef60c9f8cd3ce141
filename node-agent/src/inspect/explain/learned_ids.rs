//! Where the id in a request leads, for a balancer that learns ids.

use std::net::SocketAddr;

use anyhow::Result;
use ulb_layout::connection_id::IdFormat;
use ulb_layout::table::Key;
use ulb_layout::{BackendId, Frontend, Port};
use ulb_verbs::{Explain, HeldId};

use super::payload;
use crate::engine::Inspector;

#[derive(Clone, Debug, Default, PartialEq)]
pub enum IdLookup {
    /// The request gave no bytes, or the balancer learns no ids.
    #[default]
    NotGiven,
    NotFound,
    /// No association holds it.
    Unknown(HeldId),
    /// The sender's own association holds it.
    Own(HeldId, BackendId),
    /// It leads to this client's association.
    HeldBy(HeldId, BackendId, SocketAddr),
}

impl IdLookup {
    pub fn of(
        inspector: &Inspector,
        (verb, format): (&Explain, Option<IdFormat>),
        frontend: &Frontend,
        client: SocketAddr,
    ) -> Result<Self> {
        let Some(format) = format.filter(|format| format.is_learned()) else { return Ok(Self::NotGiven) };
        let Some((start, length)) = payload::start(verb, format)? else { return Ok(Self::NotGiven) };
        // The request may end with the id, as no real packet does.
        let padding = format.length.min(16).next_multiple_of(8) - format.length.min(16);
        let Some(id) = format.learned_id(&(&start, length + u32::from(padding))) else {
            return Ok(Self::NotFound);
        };
        let key = Key::association(frontend.group, client.ip().into(), Port::new(client.port()));
        if let Some(own) = inspector.association(frontend.group, client)?
            && inspector.backend(frontend.group, own.backend())?.is_some()
            && let Some((_, contested)) =
                inspector.learned_ids(&key, own)?.iter().find(|(held, _)| *held == id)
        {
            return Ok(Self::Own(HeldId::new(id, contested, format.length), own.backend()));
        }
        let shown = HeldId::new(id, false, format.length);
        Ok(match inspector.holder_of(frontend, id)? {
            Some(holder) => Self::HeldBy(shown, holder.value.backend(), holder.client.into()),
            None => Self::Unknown(shown),
        })
    }

    pub fn backend(&self) -> Option<BackendId> {
        match self {
            Self::Own(_, backend) | Self::HeldBy(_, backend, _) => Some(*backend),
            Self::NotGiven | Self::NotFound | Self::Unknown(_) => None,
        }
    }

    /// `backend` is the name of [`Self::backend`].
    pub fn sentence(&self, backend: &str) -> String {
        match self {
            Self::NotGiven => payload::NOT_GIVEN.into(),
            Self::NotFound => payload::NOT_FOUND.into(),
            Self::Unknown(held) => format!("No association holds its id {}.", held.id),
            Self::Own(held, _) if held.contested => {
                format!(
                    "Its association holds its id {}, but another backend's client had that first.",
                    held.id
                )
            }
            Self::Own(held, _) => format!("Its association holds its id {}.", held.id),
            Self::HeldBy(held, _, client) => {
                format!("Its id {} was learned from {client}, a client of {backend}.", held.id)
            }
        }
    }
}
