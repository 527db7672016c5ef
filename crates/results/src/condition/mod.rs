//! Reads users' SQL before SQLite does, to understand percentages and to refuse conditions that cannot mean what they
//! seem to.
//!
//! SQLite orders every number before every text, so `latency < '5ms'` is always true. As an expectation, such a
//! condition would pass every run.

mod columns;
mod comparisons;
mod falsifiability;
mod invariants;
mod percentages;
#[cfg(test)]
mod tests;
mod tokens;

pub use comparisons::validate_comparisons;
pub use falsifiability::ensure_can_fail;
pub use percentages::expand_percentages;
