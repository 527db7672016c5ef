//! Tells which values the columns of a results file's views can hold.

use crate::rows::SqliteTypedQueryExt;
use anyhow::Result;
use rusqlite::Connection;
use std::collections::BTreeMap;

/// The columns of `summary` that hold text. They are listed because a computed column has no declared type.
const TEXT_SUMMARY_COLUMNS: [&str; 3] = ["variant", "verdict", "recovery_status"];

/// The values that a column of a view can hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ColumnValueRange {
    /// A whole number from 0 up, which is never NULL.
    Count,
    /// A fraction from 0 to 1.
    Share,
    /// Any number that the view computes, or NULL.
    ComputedNumber,
    /// Any number that a table stores, or NULL. SQLite converts a text such as `'5'` that it is compared with.
    StoredNumber,
    /// A value of the user's own measure or sensor, which is usually a number.
    NumberOrText,
    /// Text, or values of unknown type.
    Other,
}

/// Classifies a column by the type that its table declares.
fn declared_range(declared_type: &str) -> Option<ColumnValueRange> {
    match declared_type {
        "INTEGER" | "INT" | "REAL" => Some(ColumnValueRange::StoredNumber),
        "NUMERIC" | "NUM" => Some(ColumnValueRange::NumberOrText),
        "TEXT" => Some(ColumnValueRange::Other),
        _ => None,
    }
}

/// Returns the range of each column of the `summary` view, by its name in lower case.
pub fn summary_ranges(connection: &Connection) -> Result<BTreeMap<String, ColumnValueRange>> {
    let columns: BTreeMap<String, String> =
        connection.rows("SELECT lower(name), type FROM pragma_table_info('summary')", [])?.into_iter().collect();
    let has = |stem: &str, suffix: &str| columns.contains_key(&format!("{stem}{suffix}"));
    // Every share comes with the ends of its confidence interval, and the share of a count is named after the count.
    let has_interval = |stem: &str| has(stem, "_low") && has(stem, "_high");
    let range = |name: &str, declared_type: &str| {
        let stem = ["_rate", "_low", "_high"].into_iter().find_map(|suffix| name.strip_suffix(suffix));
        match declared_range(declared_type) {
            Some(range) => range,
            None if TEXT_SUMMARY_COLUMNS.contains(&name) => ColumnValueRange::Other,
            None if has(name, "_rate") || ["faults", "operations", "high", "medium", "low"].contains(&name) => {
                ColumnValueRange::Count
            }
            None if has_interval(stem.unwrap_or(name)) => ColumnValueRange::Share,
            None => ColumnValueRange::ComputedNumber,
        }
    };
    Ok(columns.iter().map(|(name, declared_type)| (name.clone(), range(name, declared_type))).collect())
}

/// Returns the range that each column name has in all views together. A name whose type differs between views has the
/// range [`ColumnValueRange::Other`].
pub fn ranges_in_all_views(connection: &Connection) -> Result<BTreeMap<String, ColumnValueRange>> {
    let sql = "SELECT lower(c.name), c.type FROM main.sqlite_schema AS v, pragma_table_info(v.name) AS c
        WHERE v.type = 'view' AND v.name != 'summary'";
    let mut ranges = summary_ranges(connection)?;
    for (name, declared_type) in connection.rows::<(String, String)>(sql, [])? {
        let Some(range) = declared_range(&declared_type) else { continue };
        let known = ranges.entry(name).or_insert(range);
        let is_number = !matches!(known, ColumnValueRange::NumberOrText | ColumnValueRange::Other);
        if *known != range {
            *known = if is_number && range == ColumnValueRange::StoredNumber { range } else { ColumnValueRange::Other };
        }
    }
    Ok(ranges)
}
