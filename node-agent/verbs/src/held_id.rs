//! A learned id, as lists and exports show it.

use anyhow::{Result, ensure};
use data_encoding::HEXLOWER;
use serde::{Deserialize, Serialize};
use ulb_layout::learned_ids::{HELD, LearnedId, LearnedIds};

use crate::Hex;
use crate::text::plain;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct HeldId {
    /// In hex. An id of more than eight bytes is shown as a digest of eight.
    pub id: String,
    /// It already led to another backend when this client showed it, and so leads no other sender to this one.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub contested: bool,
}

impl HeldId {
    /// `length` is that of the balancer's ids.
    pub fn new(id: LearnedId, contested: bool, length: u8) -> Self {
        Self { id: HEXLOWER.encode(&id.word().to_le_bytes()[..length.min(8).into()]), contested }
    }

    pub fn list(ids: LearnedIds, length: u8) -> Vec<Self> {
        ids.iter().map(|(id, contested)| Self::new(id, contested, length)).collect()
    }

    /// The reverse of [`Self::list`].
    pub fn collect(list: &[Self]) -> LearnedIds {
        LearnedIds::of(list.iter().filter_map(|held| Some((held.parse()?, held.contested))))
    }

    pub(crate) fn check(list: &[Self]) -> Result<()> {
        ensure!(
            list.len() <= HELD,
            "an association holds at most {HELD} learned ids: keep the latest, which come first"
        );
        for held in list {
            ensure!(
                held.parse().is_some(),
                "{:?} is no learned id: give 1 to 8 bytes in hex",
                plain(&held.id)
            );
        }
        Ok(())
    }

    fn parse(&self) -> Option<LearnedId> {
        let (Hex(bytes), mut word) = (self.id.parse().ok()?, [0; 8]);
        word.get_mut(..bytes.len())?.copy_from_slice(&bytes);
        LearnedId::new(u64::from_le_bytes(word))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn list(ids: &[&str]) -> Vec<HeldId> {
        ids.iter().map(|id| HeldId { id: id.to_string(), contested: id.starts_with('c') }).collect()
    }

    #[test]
    fn a_list_reads_back_as_it_was_shown() {
        let shown = list(&["01020304", "c0ffee00", "00000000"]);
        assert_eq!(HeldId::list(HeldId::collect(&shown), 4), shown);
    }

    #[test]
    fn a_bad_list_is_refused_with_the_remedy() {
        let error = |ids| HeldId::check(&list(ids)).unwrap_err().to_string();
        for bad in [&[""], &["xyz"], &["010203040506070809"]] {
            assert!(error(bad).contains("1 to 8 bytes in hex"));
        }
        assert!(error(&["01", "02", "03", "04"]).contains("at most 3"));
    }
}
