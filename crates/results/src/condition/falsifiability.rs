//! Refuses an expectation that no run could fail, by searching for a row of `summary` on which it does not hold.

use super::columns::{self, ColumnValueRange};
use super::comparisons::ensure_matching_scales;
use super::invariants::possible_row_condition;
use super::percentages::expand_percentages;
use super::tokens::{SqlToken, SqlTokenKind, tokenize};
use crate::sqlite::quote_identifier;
use anyhow::{Result, bail};
use rusqlite::types::Value;
use rusqlite::{Connection, params_from_iter};
use std::collections::BTreeMap;

/// The most rows that are tried. A condition with more combinations of values is taken to be able to fail.
const MAX_TRIED_ROWS: usize = 50_000;
const LARGE_NUMBER: f64 = 1e12;
/// The distance from a literal at which a value lies just beside it.
const SMALL_STEP: f64 = 1e-9;

/// Lists the numbers at which a condition is likely to change its answer: its literals, their neighbours, and the
/// results of undoing a calculation with two of them.
fn boundary_numbers(tokens: &[SqlToken]) -> Vec<f64> {
    let numbers = tokens.iter().filter(|token| token.kind == SqlTokenKind::Number);
    let literals: Vec<f64> = numbers.filter_map(|token| token.source.parse().ok()).chain([0.0, 1.0]).collect();
    let mut boundaries = vec![0.5, LARGE_NUMBER, -LARGE_NUMBER];
    for &first in &literals {
        boundaries.extend([first - SMALL_STEP, first + SMALL_STEP]);
        boundaries.extend(literals.iter().flat_map(|&second| [first + second, first - second, first / second]));
    }
    boundaries.retain(|number| number.is_finite());
    boundaries
}

/// Lists the values to try for one column.
fn candidate_values(range: ColumnValueRange, boundaries: &[f64]) -> Vec<Value> {
    let mut numbers: Vec<f64> = match range {
        ColumnValueRange::Count => boundaries.iter().map(|number| number.round().max(0.0)).collect(),
        ColumnValueRange::Share => boundaries.iter().map(|number| number.clamp(0.0, 1.0)).collect(),
        _ => boundaries.into(),
    };
    numbers.sort_by(f64::total_cmp);
    numbers.dedup();
    match range {
        ColumnValueRange::Count => numbers.into_iter().map(|number| Value::Integer(number as i64)).collect(),
        ColumnValueRange::Share => numbers.into_iter().map(Value::Real).collect(),
        _ => [Value::Null].into_iter().chain(numbers.into_iter().map(Value::Real)).collect(),
    }
}

/// Fails if a condition, which must compile, holds on every row that `summary` can have.
pub fn ensure_can_fail(connection: &Connection, condition: &str) -> Result<()> {
    let ranges = columns::summary_ranges(connection)?;
    let written = tokenize(condition);
    // A subquery reads other views, whose contents cannot be enumerated.
    if written.iter().any(|token| token.is_any_of(&["SELECT"])) {
        return Ok(());
    }
    ensure_matching_scales(&written, &ranges)?;
    let condition = expand_percentages(condition);
    let tokens = tokenize(&condition);
    // `share NOTNULL` asks whether anything was measured, so it can fail although no value in its range makes it.
    if tokens.iter().any(|token| token.is_any_of(&["NULL", "NOTNULL", "ISNULL", "ifnull", "coalesce"])) {
        return Ok(());
    }
    let boundaries = boundary_numbers(&tokens);
    let read_columns = tokens.iter().filter_map(|token| ranges.get_key_value(&token.name()?));
    let candidates: BTreeMap<_, _> =
        read_columns.map(|(name, &range)| (name, candidate_values(range, &boundaries))).collect();
    let row_count = candidates.values().fold(1, |count: usize, values| count.saturating_mul(values.len()));
    if row_count > MAX_TRIED_ROWS {
        return Ok(());
    }
    let row: String = candidates.keys().map(|name| format!(", ? AS {}", quote_identifier(name))).collect();
    let is_possible = possible_row_condition(&ranges, |name| candidates.keys().any(|read| *read == name));
    let mut statement = connection
        .prepare(&format!("SELECT NOT ({is_possible}) OR ({condition}\n) IS TRUE FROM (SELECT 0{row}) AS summary"))?;
    for mut remainder in 0..row_count {
        let values = candidates.values().map(|values| {
            let value = &values[remainder % values.len()];
            remainder /= values.len();
            value
        });
        // An error, such as an overflow, is also a way not to hold.
        if !statement.query_row(params_from_iter(values), |row| row.get(0)).unwrap_or(false) {
            return Ok(());
        }
    }
    bail!(
        "it can never be false, so it would pass every run; a count lies between 0 and its total, and a share between 0 and 1"
    )
}
