//! Decides which differences from the baseline are regressions, for `faultload compare --gate`.

use super::comparison::RunComparison;
use super::figures::ComparisonColumn;
use crate::humanize::escape_control;

const HIGHER_IS_BETTER: [&str; 3] = ["availability", "throughput", "correct"];
const LOWER_IS_BETTER: [&str; 12] = [
    "weighted_violations",
    "wrong",
    "p50_ms",
    "p99_ms",
    "downtime_s",
    "recovery_s",
    "lost_writes",
    "violations",
    "silent",
    "leaked",
    "damaged",
    "hang",
];

/// Returns whether a variant's value lies on the bad side of the baseline's. Some measures have no bad side.
fn is_worse(column: &ComparisonColumn, variant: usize) -> bool {
    let key = &*column.key;
    if column.is_higher(variant) { LOWER_IS_BETTER.contains(&key) } else { HIGHER_IS_BETTER.contains(&key) }
}

/// Returns whether a variant breaks a guarantee that the baseline keeps. One occurrence is enough, so no test applies.
fn breaks_guarantee(column: &ComparisonColumn, variant: usize) -> bool {
    let value = column.cells[variant].value;
    match (&*column.key, column.cells[0].value) {
        ("lost_writes" | "violations", Some(0.0)) => value != Some(0.0),
        ("linearizable", Some(1.0)) => value != Some(1.0),
        ("recovery_s", Some(_)) => value.is_none(),
        _ => false,
    }
}

impl RunComparison {
    /// Describes each way in which a variant is significantly worse than the baseline, or breaks a guarantee that the
    /// baseline keeps. An unfinished run could hide either, so it counts as a regression too.
    pub fn regressions(&self) -> Vec<String> {
        let mut regressions: Vec<_> =
            self.unfinished.iter().map(|name| format!("{} is unfinished", escape_control(name))).collect();
        for (variant, name) in self.names.iter().enumerate().skip(1) {
            let significantly_worse = self
                .significant_differences(variant)
                .filter(|column| is_worse(column, variant) && !breaks_guarantee(column, variant));
            let broken = self.columns().filter(|column| breaks_guarantee(column, variant));
            for ComparisonColumn { key, cells } in significantly_worse.chain(broken) {
                let name = escape_control(name);
                regressions
                    .push(format!("{name} is worse in {key}: {} against {}", cells[variant].shown, cells[0].shown));
            }
        }
        regressions
    }
}
