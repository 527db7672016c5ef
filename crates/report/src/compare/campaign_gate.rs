//! Decides which differences between campaigns are regressions, for `faultload compare --gate`.

use super::figures::{ComparedVariant, ComparisonColumn, ComparisonGateFindings, ComparisonTable};
use humanize::escape_control;

const HIGHER_IS_BETTER: [&str; 1] = ["correct"];
const LOWER_IS_BETTER: [&str; 6] = ["weighted_violations", "violations", "silent", "leaked", "damaged", "hang"];

/// Returns whether a variant's value lies on the bad side of the baseline's. Some measures have no bad side.
fn is_worse(column: &ComparisonColumn, variant: usize) -> bool {
    let key = &*column.key;
    if column.is_higher(variant) { LOWER_IS_BETTER.contains(&key) } else { HIGHER_IS_BETTER.contains(&key) }
}

/// Returns whether a variant violates the fail-silent assumption, which the baseline keeps. One occurrence is enough,
/// so no test applies.
fn breaks_guarantee(column: &ComparisonColumn, variant: usize) -> bool {
    column.key == "violations" && column.cells[0].value == Some(0.0) && column.cells[variant].value != Some(0.0)
}

/// Describes each way in which a variant is significantly worse than the first, or breaks a guarantee that the first
/// keeps. An unfinished campaign could hide either, so it counts as a regression too.
pub fn gate<Run>(variants: &[ComparedVariant<Run>], tables: &[ComparisonTable]) -> ComparisonGateFindings {
    let unfinished = variants.iter().filter(|variant| variant.has_unfinished_run);
    let mut regressions: Vec<_> =
        unfinished.map(|variant| format!("{} is unfinished", escape_control(&variant.name))).collect();
    for (index, variant) in variants.iter().enumerate().skip(1) {
        let is_regression = |column: &&ComparisonColumn| {
            breaks_guarantee(column, index) || column.cells[index].is_significant() && is_worse(column, index)
        };
        for ComparisonColumn { key, cells } in tables.iter().flat_map(|table| &table.columns).filter(is_regression) {
            let name = escape_control(&variant.name);
            regressions.push(format!("{name} is worse in {key}: {} against {}", cells[index].shown, cells[0].shown));
        }
    }
    ComparisonGateFindings { regressions, inconclusive: Vec::new() }
}
