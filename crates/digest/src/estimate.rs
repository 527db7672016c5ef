//! Measured values with their confidence intervals.

use results::significance::Proportion;

/// A measured value with the ends of its 95% confidence interval.
#[derive(Clone, Copy, Default)]
pub struct EstimateWithInterval {
    pub value: f64,
    pub low: f64,
    pub high: f64,
}

impl EstimateWithInterval {
    /// Estimates a share with Wilson's score interval, as the `summary` view does. There is none if the total is 0.
    pub fn of_proportion(proportion: Proportion) -> Option<Self> {
        proportion.estimate().map(Self::from)
    }

    /// Applies an increasing function to the value and to both ends of the interval.
    pub fn map(self, function: impl Fn(f64) -> f64) -> Self {
        Self { value: function(self.value), low: function(self.low), high: function(self.high) }
    }
}

impl From<[f64; 3]> for EstimateWithInterval {
    fn from([value, low, high]: [f64; 3]) -> Self {
        Self { value, low, high }
    }
}
