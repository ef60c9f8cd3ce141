/// Measurements of one quantity.
#[derive(Clone, Default)]
pub struct Samples(Vec<f64>);

impl Samples {
    pub fn push(&mut self, sample: f64) {
        self.0.push(sample);
    }

    /// Uses the nearest rank, so the result is one of the samples. With no samples it is NaN.
    pub fn percentile(&self, percent: usize) -> f64 {
        let mut sorted = self.0.clone();
        sorted.sort_by(f64::total_cmp);
        let rank = (sorted.len() * percent).div_ceil(100);
        sorted.get(rank.saturating_sub(1)).copied().unwrap_or(f64::NAN)
    }

    pub fn median(&self) -> f64 {
        self.percentile(50)
    }

    /// By how much each sample exceeds the other's of the same round.
    pub fn beyond(&self, other: &Self) -> Self {
        Self(self.0.iter().zip(&other.0).map(|(ours, theirs)| (ours - theirs).max(0.0)).collect())
    }

    /// The median ratio of samples from the same round, which noise hits alike.
    pub fn paired_ratio(&self, other: &Self) -> f64 {
        Self(self.0.iter().zip(&other.0).map(|(ours, theirs)| ours / theirs).collect()).median()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn p99_is_the_worst_sample_until_there_are_a_hundred() {
        let up_to = |count: u32| Samples((1..=count).rev().map(f64::from).collect());
        assert_eq!(up_to(50).percentile(99), 50.0);
        assert_eq!(up_to(100).percentile(99), 99.0);
        assert_eq!(up_to(5).median(), 3.0);
        assert!(up_to(0).median().is_nan());
    }

    #[test]
    fn a_slow_round_leaves_a_paired_ratio_alone() {
        assert_eq!(Samples(vec![1.0, 9.0, 3.0]).paired_ratio(&Samples(vec![2.0, 18.0, 4.0])), 0.5);
    }
}
