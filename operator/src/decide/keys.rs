//! Keeps the hand-off keys usable, and leaves their rotation to the administrator.

use crate::world::KeySecret;

pub type HandOffKey = [u8; 16];

#[derive(Clone, Copy, PartialEq)]
pub struct Keys {
    pub current: HandOffKey,
    pub other: Option<HandOffKey>,
}

impl Keys {
    /// What the Secret should hold: whatever is sound in it, else what it held before, else `fresh`.
    pub fn wanted(secret: Option<&KeySecret>, before: Option<Self>, fresh: HandOffKey) -> Self {
        let before = before.unwrap_or(Self { current: fresh, other: None });
        let Some(secret) = secret else { return before };
        let sound = |bytes: &Vec<u8>| bytes.as_slice().try_into().ok();
        Self {
            current: secret.current.as_ref().and_then(sound).unwrap_or(before.current),
            other: secret.other.as_ref().and_then(|bytes| sound(bytes).or(before.other)),
        }
    }

    pub fn are_in(&self, secret: &KeySecret) -> bool {
        secret.current.as_deref() == Some(&self.current[..])
            && secret.other.as_deref() == self.other.as_ref().map(|key| &key[..])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BEFORE: Keys = Keys { current: [1; 16], other: Some([2; 16]) };
    const FRESH: HandOffKey = [9; 16];

    fn secret(current: &[u8], other: Option<&[u8]>) -> KeySecret {
        KeySecret { resource_version: "1".into(), current: Some(current.into()), other: other.map(Into::into) }
    }

    #[test]
    fn a_first_start_makes_a_key() {
        assert!(Keys::wanted(None, None, FRESH) == Keys { current: FRESH, other: None });
    }

    #[test]
    fn a_deleted_or_damaged_secret_gets_its_keys_back() {
        assert!(Keys::wanted(None, Some(BEFORE), FRESH) == BEFORE);
        let damaged = secret(b"short", Some(b"short"));
        assert!(Keys::wanted(Some(&damaged), Some(BEFORE), FRESH) == BEFORE);
        assert!(!BEFORE.are_in(&damaged));
    }

    #[test]
    fn each_step_of_a_rotation_is_left_alone() {
        for step in [secret(&[1; 16], Some(&[3; 16])), secret(&[3; 16], Some(&[1; 16])), secret(&[3; 16], None)] {
            assert!(Keys::wanted(Some(&step), Some(BEFORE), FRESH).are_in(&step));
        }
    }
}
