//! The size of the errors in a run's numbers.

/// How far the numbers of a run's outputs are from the golden run's. An error that is not finite, as that of a NaN is,
/// counts as the largest finite number, which every format of results can hold.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct NumericErrorSize {
    /// The largest difference between a number and the golden one.
    pub absolute: f64,
    /// The largest such difference as a share of the golden number.
    pub relative: f64,
    /// How many numbers differ at all.
    pub count: u64,
}

impl NumericErrorSize {
    /// Adds one number of a faulted run, with the golden number in its place.
    pub fn add(&mut self, actual: f64, golden: f64) {
        if actual != golden && !(actual.is_nan() && golden.is_nan()) {
            let error = (actual - golden).abs();
            self.add_error(error, golden);
        }
    }

    /// Adds the `error` of a number that differs from `golden`.
    pub fn add_error(&mut self, error: f64, golden: f64) {
        let finite = |error: f64| if error.is_finite() { error } else { f64::MAX };
        self.merge(Self { absolute: finite(error), relative: finite(error / golden.abs()), count: 1 });
    }

    pub fn merge(&mut self, other: Self) {
        self.absolute = self.absolute.max(other.absolute);
        self.relative = self.relative.max(other.relative);
        self.count += other.count;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn size_of_errors(pairs: &[(f64, f64)]) -> (f64, f64, u64) {
        let mut size = NumericErrorSize::default();
        pairs.iter().for_each(|&(actual, golden)| size.add(actual, golden));
        (size.absolute, size.relative, size.count)
    }

    #[test]
    fn the_largest_errors_can_belong_to_different_numbers() {
        assert_eq!(size_of_errors(&[(110.0, 100.0), (3.0, 2.0), (5.0, 5.0)]), (10.0, 0.5, 2));
    }

    #[test]
    fn only_a_new_nan_or_infinity_is_an_error_and_it_is_the_largest() {
        assert_eq!(size_of_errors(&[(f64::NAN, f64::NAN), (f64::INFINITY, f64::INFINITY), (-0.0, 0.0)]), (0.0, 0.0, 0));
        for pair in [(f64::NAN, 1.0), (1.0, f64::NAN), (f64::INFINITY, 1.0), (1.0, f64::INFINITY)] {
            assert_eq!(size_of_errors(&[pair]), (f64::MAX, f64::MAX, 1));
        }
        assert_eq!(size_of_errors(&[(0.5, 0.0)]), (0.5, f64::MAX, 1));
    }
}
