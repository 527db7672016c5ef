//! Whether two results differ by more than chance. Each test gives a two-sided p-value.

use crate::statistics::Z_95;

/// So many of so many.
#[derive(Clone, Copy, Default)]
pub struct Proportion {
    pub hits: f64,
    pub total: f64,
}

impl Proportion {
    /// The share and the ends of its 95% interval, which is Wilson's as in the views.
    pub fn estimate(self) -> Option<[f64; 3]> {
        let (Self { hits, total }, square) = (self, Z_95 * Z_95);
        let spread = Z_95 * (hits * (total - hits) / total + square / 4.0).sqrt();
        let [low, high] = [-spread, spread].map(|offset| (hits + square / 2.0 + offset) / (total + square));
        (total > 0.0).then_some([
            hits / total,
            if hits == 0.0 { 0.0 } else { low },
            if hits == total { 1.0 } else { high },
        ])
    }
}

/// Stirling's series, once the argument is large enough for it.
fn ln_gamma(mut x: f64) -> f64 {
    let mut product = 1.0;
    while x < 16.0 {
        (product, x) = (product * x, x + 1.0);
    }
    let series = (1.0 / 12.0 - (1.0 / 360.0 - 1.0 / (1260.0 * x * x)) / (x * x)) / x;
    (x - 0.5) * x.ln() - x + 0.5 * std::f64::consts::TAU.ln() + series - f64::ln(product)
}

fn ln_choose(all: f64, some: f64) -> f64 {
    ln_gamma(all + 1.0) - ln_gamma(some + 1.0) - ln_gamma(all - some + 1.0)
}

/// The regularised incomplete beta function, by its hypergeometric series on the side where that converges quickly.
fn incomplete_beta(x: f64, a: f64, b: f64) -> f64 {
    if x <= 0.0 || x >= 1.0 {
        return x.clamp(0.0, 1.0);
    }
    let is_turned = x > (a + 1.0) / (a + b + 2.0);
    let (x, a, b) = if is_turned { (1.0 - x, b, a) } else { (x, a, b) };
    let (mut term, mut sum, mut step) = (1.0, 1.0, 0.0);
    while term > 1e-15 * sum {
        term *= x * (a + b + step) / (a + 1.0 + step);
        (sum, step) = (sum + term, step + 1.0);
    }
    let tail = (a * x.ln() + b * (-x).ln_1p() + ln_gamma(a + b) - ln_gamma(a + 1.0) - ln_gamma(b)).exp() * sum;
    if is_turned { 1.0 - tail } else { tail }
}

/// Fisher's exact test, with the smaller tail doubled.
pub fn fisher_exact_test(one: Proportion, other: Proportion) -> f64 {
    let (low, high) = if one.hits * other.total <= other.hits * one.total { (one, other) } else { (other, one) };
    let (hits, mut kept, mut tail) = (low.hits + high.hits, low.hits, 0.0);
    while kept >= (hits - high.total).max(0.0) {
        let ways = ln_choose(low.total, kept) + ln_choose(high.total, hits - kept);
        let chance = (ways - ln_choose(low.total + high.total, hits)).exp();
        (tail, kept) = (tail + chance, kept - 1.0);
        if chance <= 1e-15 * tail {
            break;
        }
    }
    (2.0 * tail).min(1.0)
}

/// For shares that are each multiplied by a weight. It takes the hits as Poisson counts, which errs on the side of
/// finding no difference.
pub fn weighted_poisson_test((one, weight): (Proportion, f64), (other, other_weight): (Proportion, f64)) -> f64 {
    let (exposure, other_exposure) = (one.total / weight, other.total / other_weight);
    let expected = exposure / (exposure + other_exposure);
    let at_least =
        |hits: f64, rest: f64, chance| if hits == 0.0 { 1.0 } else { incomplete_beta(chance, hits, rest + 1.0) };
    (2.0 * at_least(one.hits, other.hits, expected).min(at_least(other.hits, one.hits, 1.0 - expected))).min(1.0)
}

pub fn mean(values: &[f64]) -> Option<f64> {
    (!values.is_empty()).then(|| values.iter().sum::<f64>() / values.len() as f64)
}

/// The mean of repeated runs and the ends of its 95% interval, by Student's distribution.
pub fn estimate_mean(values: &[f64]) -> Option<[f64; 3]> {
    let (mean, freedom) = (mean(values).filter(|_| values.len() > 1)?, values.len() as f64 - 1.0);
    let error = (values.iter().map(|value| (value - mean).powi(2)).sum::<f64>() / freedom / (freedom + 1.0)).sqrt();
    let (mut low, mut high) = (1.0, 13f64);
    while high - low > 1e-9 {
        let t = (low + high) / 2.0;
        *if incomplete_beta(freedom / (freedom + t * t), freedom / 2.0, 0.5) > 0.05 { &mut low } else { &mut high } = t;
    }
    Some([mean, mean - high * error, mean + high * error])
}

/// Welch's test. It needs two values on each side, and three where none of them varies.
pub fn welch_t_test(one: &[f64], other: &[f64]) -> Option<f64> {
    let describe = |values: &[f64]| {
        let (mean, freedom) = (mean(values).filter(|_| values.len() > 1)?, values.len() as f64 - 1.0);
        let variance = values.iter().map(|value| (value - mean).powi(2)).sum::<f64>() / freedom;
        Some((mean, variance / (freedom + 1.0), freedom))
    };
    let ((first, first_error, first_freedom), (second, second_error, second_freedom)) =
        (describe(one)?, describe(other)?);
    let error = first_error + second_error;
    if error == 0.0 {
        return (one.len().min(other.len()) > 2).then_some(f64::from(first == second));
    }
    let freedom = error.powi(2) / (first_error.powi(2) / first_freedom + second_error.powi(2) / second_freedom);
    Some(incomplete_beta(freedom / (freedom + (first - second).powi(2) / error), freedom / 2.0, 0.5))
}

/// Holm's correction: whatever is then below 5% can all be claimed together.
pub fn holm_correction(values: &[f64]) -> Vec<f64> {
    let mut order: Vec<_> = (0..values.len()).collect();
    order.sort_by(|&one, &other| values[one].total_cmp(&values[other]));
    let (mut corrected, mut least) = (vec![1.0; values.len()], 0f64);
    for (rank, index) in order.into_iter().enumerate() {
        least = least.max((values.len() - rank) as f64 * values[index]).min(1.0);
        corrected[index] = least;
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

    #[test]
    fn holms_correction_keeps_the_order() {
        assert_eq!(holm_correction(&[0.25, 0.0625, 0.1875, 0.75]), [0.5625, 0.25, 0.5625, 0.75]);
    }
}
