//! A set of the maps' 16-bit ids, as bits.

#[derive(Default)]
pub struct IdSet(Vec<u64>);

impl IdSet {
    pub fn contains(&self, id: u16) -> bool {
        self.0.get(usize::from(id / 64)).is_some_and(|word| word >> (id % 64) & 1 == 1)
    }

    pub fn count(&self) -> usize {
        self.0.iter().map(|word| word.count_ones() as usize).sum()
    }
}

impl FromIterator<u16> for IdSet {
    fn from_iter<I: IntoIterator<Item = u16>>(ids: I) -> Self {
        let mut words = Vec::new();
        ids.into_iter().for_each(|id| {
            let word = usize::from(id / 64);
            if word >= words.len() {
                words.resize(word + 1, 0);
            }
            words[word] |= 1 << (id % 64);
        });
        Self(words)
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn it_holds_each_id_once_and_no_other() {
        let set = super::IdSet::from_iter([64, 0, u16::MAX, 63, 64]);
        assert!((0..=u16::MAX).filter(|id| set.contains(*id)).eq([0, 63, 64, u16::MAX]));
        assert_eq!(set.count(), 4);
    }
}
