//! Puts the verdict on a service experiment into words, which every format then lays out.

mod reasons;
mod tally;
mod violations;

pub use reasons::{VerdictReason, VerdictReasonKind, verdict_reasons};
pub use tally::{VariantTally, strip_repeat_suffix, tally_runs, tally_variants};
pub use violations::{ViolationText, plain_clause, violation_clauses};
