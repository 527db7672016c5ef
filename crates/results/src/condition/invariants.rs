//! The relations that hold between the columns of every row of `summary`.

use super::columns::ColumnValueRange;
use crate::InjectionOutcome;
use crate::service::OperationOutcome;
use std::collections::BTreeMap;

/// Counts that never count the same thing twice, and the column that counts everything of that kind.
struct DisjointCounts {
    parts: Vec<&'static str>,
    whole: &'static str,
    /// Whether the parts always add up to the whole.
    is_exhaustive: bool,
}

fn disjoint_counts(is_service: bool) -> Vec<DisjointCounts> {
    if is_service {
        let parts = OperationOutcome::ALL.map(OperationOutcome::name).into();
        return vec![DisjointCounts { parts, whole: "operations", is_exhaustive: true }];
    }
    let of_faults = |parts: &[_], is_exhaustive| DisjointCounts { parts: parts.into(), whole: "faults", is_exhaustive };
    vec![
        of_faults(&InjectionOutcome::ALL.map(InjectionOutcome::name), true),
        of_faults(&["high", "medium", "low"], false),
        of_faults(&["leaked"], false),
        of_faults(&["damaged"], false),
    ]
}

/// Builds an SQL condition that a row must meet to be possible. It reads only the columns that `is_read` accepts.
pub fn possible_row_condition(ranges: &BTreeMap<String, ColumnValueRange>, is_read: impl Fn(&str) -> bool) -> String {
    let mut conditions = vec!["1".to_owned()];
    for DisjointCounts { parts, whole, is_exhaustive } in disjoint_counts(ranges.contains_key("operations")) {
        let read: Vec<_> = parts.iter().copied().filter(|part| is_read(part)).collect();
        if is_read(whole) && !read.is_empty() {
            let relation = if is_exhaustive && read.len() == parts.len() { "=" } else { "<=" };
            conditions.push(format!("{} {relation} {whole}", read.join(" + ")));
        }
    }
    // A share lies within its confidence interval.
    let shares = ranges.iter().filter(|(_, range)| **range == ColumnValueRange::Share);
    for stem in shares.filter_map(|(name, _)| name.strip_suffix("_low")) {
        let suffix = if ranges.contains_key(&format!("{stem}_rate")) { "_rate" } else { "" };
        let mut ascending = ["_low", suffix, "_high"].map(|suffix| format!("{stem}{suffix}")).to_vec();
        ascending.retain(|name| is_read(name));
        conditions.extend(ascending.windows(2).map(|pair| format!("\"{}\" <= \"{}\"", pair[0], pair[1])));
    }
    conditions.join(" AND ")
}
