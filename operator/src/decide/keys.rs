//! Keeps the hand-off keys usable, and rotates them so that no node signs with a key that another lacks.

use ulb_crds::report::keys_digest;

use super::fleet::Fleet;
use crate::world::{KeySecret, World};

pub type HandOffKey = [u8; 16];

/// It is not `Debug`, so that no log can show it.
#[derive(Clone, Copy, PartialEq)]
pub struct Keys {
    pub current: HandOffKey,
    pub other: Option<HandOffKey>,
    pub rotation: Option<Rotation>,
}

/// How far a rotation has come. The Secret holds it, so that a new leader carries on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rotation {
    Requested,
    /// `other` is the new key.
    Accepting,
    /// `current` is the new key.
    Signing,
}

impl Rotation {
    pub fn name(self) -> &'static str {
        match self {
            Self::Requested => "requested",
            Self::Accepting => "accepting",
            Self::Signing => "signing",
        }
    }

    /// Whatever else an administrator writes asks for a rotation.
    fn of(secret: &KeySecret) -> Option<Self> {
        let name = secret.rotation.as_deref()?;
        let under_way = [Self::Accepting, Self::Signing].into_iter().find(|step| step.name() == name);
        Some(under_way.unwrap_or(Self::Requested))
    }
}

impl Keys {
    /// Whatever is sound in the Secret, else what it held before, else `fresh`.
    pub fn mended(secret: Option<&KeySecret>, before: Option<Self>, fresh: HandOffKey) -> Self {
        let before = before.unwrap_or(Self { current: fresh, other: None, rotation: None });
        let Some(secret) = secret else { return before };
        let sound = |bytes: &Vec<u8>| bytes.as_slice().try_into().ok();
        Self {
            current: secret.current.as_ref().and_then(sound).unwrap_or(before.current),
            other: secret.other.as_ref().and_then(|bytes| sound(bytes).or(before.other)),
            rotation: Rotation::of(secret),
        }
    }

    pub fn are_in(&self, secret: &KeySecret) -> bool {
        secret.current.as_deref() == Some(&self.current[..])
            && secret.other.as_deref() == self.other.as_ref().map(|key| &key[..])
    }

    /// A rotation's next step, once every Ready node has programmed this one.
    pub fn next_step(self, world: &World, fleet: &Fleet, fresh: HandOffKey) -> Option<Self> {
        let next = match (self.rotation?, self.other) {
            (Rotation::Requested, _) | (Rotation::Accepting, None) => {
                Self { other: Some(fresh), rotation: Some(Rotation::Accepting), ..self }
            }
            (Rotation::Accepting, Some(new)) => {
                Self { current: new, other: Some(self.current), rotation: Some(Rotation::Signing) }
            }
            (Rotation::Signing, _) => Self { other: None, rotation: None, ..self },
        };
        let (reports, digest) = (world.reports_by_node(), keys_digest(self.current, self.other));
        let has_them = |node| reports.get(node).is_some_and(|report| report.keys.as_ref() == Some(&digest));
        fleet.ready().all(has_them).then_some(next)
    }
}
