//! Statistical tests of whether two results differ by more than chance. Each test gives a two-sided p-value.

use crate::statistics::Z_95;
use statrs::distribution::{ContinuousCDF, StudentsT};
use statrs::function::beta::beta_reg;
use statrs::function::erf::erfc;
use statrs::function::gamma::ln_gamma;

/// A binomial proportion: the number of trials that had some outcome, out of all trials.
#[derive(Clone, Copy, Default)]
pub struct Proportion {
    pub hits: f64,
    pub total: f64,
}

impl Proportion {
    /// Returns the proportion and the low and high ends of its 95% Wilson interval, or `None` without any trials.
    pub fn estimate(self) -> Option<[f64; 3]> {
        let Self { hits, total } = self;
        let z_squared = Z_95 * Z_95;
        let spread = Z_95 * (hits * (total - hits) / total + z_squared / 4.0).sqrt();
        let [low, high] = [-spread, spread].map(|offset| (hits + z_squared / 2.0 + offset) / (total + z_squared));
        (total > 0.0).then_some([
            hits / total,
            if hits == 0.0 { 0.0 } else { low },
            if hits == total { 1.0 } else { high },
        ])
    }
}

/// The logarithm of the binomial coefficient.
fn ln_choose(all: f64, some: f64) -> f64 {
    ln_gamma(all + 1.0) - ln_gamma(some + 1.0) - ln_gamma(all - some + 1.0)
}

/// Fisher's exact test of whether two proportions differ. The two-sided p-value is the smaller tail, doubled.
pub fn fisher_exact_test(one: Proportion, other: Proportion) -> f64 {
    /// The share of the tail below which a term cannot change the sum.
    const NEGLIGIBLE: f64 = 1e-15;
    let (low, high) = if one.hits * other.total <= other.hits * one.total { (one, other) } else { (other, one) };
    let hits = low.hits + high.hits;
    let ln_all_tables = ln_choose(low.total + high.total, hits);
    let mut low_hits = low.hits;
    let mut tail = 0.0;
    while low_hits >= (hits - high.total).max(0.0) {
        let ln_tables = ln_choose(low.total, low_hits) + ln_choose(high.total, hits - low_hits);
        let probability = (ln_tables - ln_all_tables).exp();
        tail += probability;
        low_hits -= 1.0;
        if probability <= NEGLIGIBLE * tail {
            break;
        }
    }
    (2.0 * tail).min(1.0)
}

/// The probability of at least `successes` in `successes + failures` trials that each succeed with `probability`.
fn binomial_tail(successes: f64, failures: f64, probability: f64) -> f64 {
    /// Beyond this count `beta_reg` stops iterating before it converges, and the normal approximation is closer.
    const LARGE_COUNT: f64 = 50_000.0;
    if successes == 0.0 {
        return 1.0;
    }
    if successes.min(failures) < LARGE_COUNT {
        return beta_reg(successes, failures + 1.0, probability);
    }
    let expected = (successes + failures) * probability;
    let deviations = (successes - 0.5 - expected) / (expected * (1.0 - probability)).sqrt();
    erfc(deviations / std::f64::consts::SQRT_2) / 2.0
}

/// Tests whether two proportions differ once each is multiplied by its weight. The hits are taken as Poisson counts,
/// which errs on the side of finding no difference.
pub fn weighted_poisson_test((one, weight): (Proportion, f64), (other, other_weight): (Proportion, f64)) -> f64 {
    let exposure = one.total / weight;
    let other_exposure = other.total / other_weight;
    let expected_share = exposure / (exposure + other_exposure);
    // Without any exposure there is no evidence either way.
    if !(0.0..=1.0).contains(&expected_share) {
        return 1.0;
    }
    let tail = f64::min(
        binomial_tail(one.hits, other.hits, expected_share),
        binomial_tail(other.hits, one.hits, 1.0 - expected_share),
    );
    (2.0 * tail).min(1.0)
}

/// The arithmetic mean, or `None` if there are no values.
pub fn mean(values: &[f64]) -> Option<f64> {
    (!values.is_empty()).then(|| values.iter().sum::<f64>() / values.len() as f64)
}

/// The mean of a sample of at least two values, with what Student's distribution needs to know about it.
struct SampleMean {
    mean: f64,
    /// The square of the mean's standard error.
    squared_error: f64,
    degrees_of_freedom: f64,
}

impl SampleMean {
    fn of(values: &[f64]) -> Option<Self> {
        let mean = mean(values).filter(|_| values.len() > 1)?;
        let count = values.len() as f64;
        let variance = values.iter().map(|value| (value - mean).powi(2)).sum::<f64>() / (count - 1.0);
        Some(Self { mean, squared_error: variance / count, degrees_of_freedom: count - 1.0 })
    }
}

/// Student's standard t distribution, or `None` if infinite measurements have made the degrees of freedom NaN.
fn students_t(degrees_of_freedom: f64) -> Option<StudentsT> {
    StudentsT::new(0.0, 1.0, degrees_of_freedom).ok()
}

/// Returns the mean of repeated runs and the low and high ends of its 95% interval, by Student's t distribution.
/// It needs at least two values.
pub fn estimate_mean(values: &[f64]) -> Option<[f64; 3]> {
    let SampleMean { mean, squared_error, degrees_of_freedom } = SampleMean::of(values)?;
    let margin = students_t(degrees_of_freedom)?.inverse_cdf(0.975) * squared_error.sqrt();
    Some([mean, mean - margin, mean + margin])
}

/// Welch's t-test of whether two means differ. It needs two values on each side, or three if no value varies.
pub fn welch_t_test(one: &[f64], other: &[f64]) -> Option<f64> {
    let (first, second) = (SampleMean::of(one)?, SampleMean::of(other)?);
    let squared_error = first.squared_error + second.squared_error;
    if squared_error == 0.0 {
        return (one.len().min(other.len()) > 2).then_some(f64::from(first.mean == second.mean));
    }
    let term = |sample: &SampleMean| sample.squared_error.powi(2) / sample.degrees_of_freedom;
    let degrees_of_freedom = squared_error.powi(2) / (term(&first) + term(&second));
    let t = (first.mean - second.mean).abs() / squared_error.sqrt();
    Some(2.0 * students_t(degrees_of_freedom)?.sf(t))
}

/// Applies Holm's correction for multiple comparisons. All corrected p-values below 5% can be claimed together.
pub fn holm_correction(p_values: &[f64]) -> Vec<f64> {
    let mut order: Vec<_> = (0..p_values.len()).collect();
    order.sort_by(|&one, &other| p_values[one].total_cmp(&p_values[other]));
    let mut corrected = vec![1.0; p_values.len()];
    let mut running_maximum = 0f64;
    for (rank, index) in order.into_iter().enumerate() {
        running_maximum = running_maximum.max((p_values.len() - rank) as f64 * p_values[index]).min(1.0);
        corrected[index] = running_maximum;
    }
    corrected
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    fn share(hits: u32, total: u32) -> Proportion {
        Proportion { hits: hits.into(), total: total.into() }
    }

    fn choose(all: u32, some: u32) -> f64 {
        (0..some).map(|index| (f64::from(all) - f64::from(index)).max(0.0) / f64::from(index + 1)).product()
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn fishers_test_counts_the_tables_that_are_as_extreme(a in 0..30u32, b in 1..30u32, c in 0..30u32, d in 1..30u32) {
            let chance = |kept| choose(a + b, kept) * choose(c + d, a + c - kept) / choose(a + b + c + d, a + c);
            let tail = f64::min((0..=a).map(chance).sum(), (a..=a + c).map(chance).sum());
            prop_assert!((fisher_exact_test(share(a, a + b), share(c, c + d)) / (2.0 * tail).min(1.0) - 1.0).abs() < 1e-7);
        }

        #[test]
        fn weighted_hits_split_as_a_binomial_does(a in 0..40u32, b in 0..40u32, weight in 0.2..5.0) {
            let first = 1.0 / (1.0 + weight);
            let chance = |k: u32| choose(a + b, k) * f64::powi(first, k as i32) * f64::powi(1.0 - first, (a + b - k) as i32);
            let tail = f64::min((0..=a).map(chance).sum(), (a..=a + b).map(chance).sum());
            let found = weighted_poisson_test((share(a, 100), weight), (share(b, 100), 1.0));
            prop_assert!((found / (2.0 * tail).min(1.0) - 1.0).abs() < 1e-7);
        }
    }

    /// With two degrees of freedom, Student's distribution has a closed form.
    #[test]
    fn welchs_test_follows_students_distribution() {
        let t = 3.0 / 2f64.sqrt();
        assert!((welch_t_test(&[0.0, 2.0], &[3.0, 5.0]).unwrap() - (1.0 - t / (2.0 + t * t).sqrt())).abs() < 1e-9);
        assert_eq!([welch_t_test(&[1.0], &[2.0, 3.0]), welch_t_test(&[1.0; 2], &[2.0; 2])], [None, None]);
        assert_eq!([welch_t_test(&[1.0; 3], &[1.0; 3]), welch_t_test(&[1.0; 3], &[2.0; 3])], [Some(1.0), Some(0.0)]);
    }

    #[test]
    fn the_interval_of_three_runs_is_that_of_the_tables() {
        let [mean, low, high] = estimate_mean(&[1.0, 2.0, 3.0]).unwrap();
        assert!(mean == 2.0 && (high - low - 2.0 * 4.3027 / 3f64.sqrt()).abs() < 1e-3);
    }

    #[test]
    fn a_hundred_million_faults_are_no_trouble() {
        let p = fisher_exact_test(share(50_000_000, 100_000_000), share(50_013_859, 100_000_000));
        assert!((p - 0.05).abs() < 0.001, "{p}");
    }

    /// A difference of 1.96 standard deviations has a p-value of 5%, however large the counts are.
    #[test]
    fn large_weighted_counts_follow_the_normal_distribution() {
        for hits in [10_000u32, 49_000, 51_000, 1_000_000, 50_000_000] {
            let more = hits + (1.96 * (2.0 * f64::from(hits)).sqrt()) as u32;
            let test = |other| weighted_poisson_test((share(hits, 100_000_000), 1.0), (share(other, 100_000_000), 1.0));
            assert!((test(more) - 0.05).abs() < 0.003, "{hits}: {}", test(more));
            assert!(test(hits) > 0.99, "{hits}: {}", test(hits));
        }
    }

    #[test]
    fn degenerate_input_shows_no_difference_and_does_not_panic() {
        assert_eq!(weighted_poisson_test((share(0, 0), 1.0), (share(0, 0), 1.0)), 1.0);
        assert_eq!(weighted_poisson_test((share(1, 2), 0.0), (share(1, 2), 0.0)), 1.0);
        assert_eq!(welch_t_test(&[1.0, f64::INFINITY], &[1.0, 2.0]), None);
    }

    #[test]
    fn holms_correction_keeps_the_order() {
        assert_eq!(holm_correction(&[0.25, 0.0625, 0.1875, 0.75]), [0.5625, 0.25, 0.5625, 0.75]);
    }
}
