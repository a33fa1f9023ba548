//! Statistics of samples. Percentiles are by nearest rank.

/// The most outliers that are kept for drawing.
const OUTLIERS: usize = 40;

/// What a series of samples comes to.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Statistics {
    /// How many samples there are.
    pub samples: usize,
    /// The smallest.
    pub min: u64,
    /// The middle one; of two, the lower.
    pub median: u64,
    /// The average, rounded down. Unlike the median, it includes work that is done in batches.
    pub mean: u64,
    /// The smallest that 99% of them do not exceed.
    pub p99: u64,
    pub(crate) quartiles: (u64, u64),
    /// The farthest samples within 1.5 interquartile ranges of the quartiles.
    pub(crate) whiskers: (u64, u64),
    /// Samples beyond the whiskers, thinned out evenly.
    pub(crate) outliers: Vec<u64>,
}

impl Statistics {
    /// `None` if there are no samples.
    pub(crate) fn of(mut samples: Vec<u64>) -> Option<Self> {
        samples.sort_unstable();
        let min = *samples.first()?;
        let rank = |percent: usize| samples[(samples.len() * percent).div_ceil(100) - 1];
        let (lower, upper) = (rank(25), rank(75));
        let reach = (upper - lower).saturating_add((upper - lower) / 2);
        let first = samples.partition_point(|&sample| sample < lower.saturating_sub(reach));
        let end = samples.partition_point(|&sample| sample <= upper.saturating_add(reach));
        let beyond = samples[..first].iter().chain(&samples[end..]);
        let stride = (samples.len() - (end - first)).div_ceil(OUTLIERS).max(1);
        let sum: u128 = samples.iter().map(|&sample| u128::from(sample)).sum();
        Some(Self {
            samples: samples.len(),
            min,
            median: rank(50),
            mean: (sum / samples.len() as u128) as u64,
            p99: rank(99),
            quartiles: (lower, upper),
            whiskers: (samples[first], samples[end - 1]),
            outliers: beyond.step_by(stride).copied().collect(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_and_whiskers_follow_their_definitions() {
        let samples = (1..=199).rev().chain([5000]).collect();
        let all = Statistics::of(samples).unwrap();
        assert_eq!((all.min, all.median, all.p99), (1, 100, 198));
        assert_eq!((all.quartiles, all.whiskers), ((50, 150), (1, 199)));
        assert_eq!((all.mean, all.outliers), (124, vec![5000]));
    }

    #[test]
    fn the_extremes_do_not_overflow() {
        assert_eq!(Statistics::of(Vec::new()), None);
        assert_eq!(Statistics::of(vec![7]).unwrap().p99, 7);
        let wide = Statistics::of(vec![u64::MAX, 0]).unwrap();
        assert_eq!(wide.whiskers, (0, u64::MAX));
    }
}
