//! Sets runs or variants side by side, and finds their statistically significant differences from a baseline.
//!
//! Each measure of each variant is tested against the baseline's. All of the p-values are then corrected together by
//! Holm's method, so the 5% significance level holds for the comparison as a whole.

mod campaign_gate;
mod campaigns;
mod comparison;
mod figures;
mod large_regressions;
mod render;
mod service_gate;
mod services;

pub use comparison::RunComparison;
pub use figures::ComparisonGateFindings;
pub(crate) use figures::ComparisonTableCaption;
