//! Refuses comparisons of a column with a literal of the wrong kind, such as a number with a text.

use super::columns::{self, ColumnValueRange};
use super::percentages::{ORDER_OPERATORS, percentage_at};
use super::tokens::{SqlToken, SqlTokenKind, tokenize};
use anyhow::{Result, bail, ensure};
use rusqlite::Connection;
use std::collections::BTreeMap;

const EQUALITY_OPERATORS: [&str; 6] = ["=", "==", "!=", "<>", "IS", "IN"];
const ARITHMETIC_OPERATORS: [&str; 5] = ["+", "-", "*", "/", "%"];

/// A comparison between a column and a literal.
struct LiteralComparison {
    column: String,
    /// The index of the literal's first token.
    literal: usize,
    /// Whether the operator compares by order, as opposed to testing for equality.
    is_ordered: bool,
    /// Whether the column is the whole of its operand, and not a term of a calculation.
    is_column_alone: bool,
}

/// Returns the number of tokens of the number, text or percentage that starts at `index`.
fn literal_length(tokens: &[SqlToken], index: usize) -> Option<usize> {
    let is_literal = matches!(tokens.get(index)?.kind, SqlTokenKind::Number | SqlTokenKind::Text);
    is_literal.then(|| percentage_at(tokens, index).map_or(1, |percentage| percentage.token_count))
}

/// Lists the literals that follow an operator: one, the two bounds of a `BETWEEN`, or the members of an `IN`.
fn literals_after(tokens: &[SqlToken], operator: usize) -> Vec<usize> {
    let is = |index: usize, words: &[&str]| tokens.get(index).is_some_and(|token| token.is_any_of(words));
    let (mut index, separator, max_count) = match operator {
        _ if is(operator, &["IN"]) => (operator + 2, ",", usize::MAX),
        _ if is(operator, &["BETWEEN"]) => (operator + 1, "AND", 2),
        _ => (operator + 1 + usize::from(is(operator + 1, &["NOT"])), "", 1),
    };
    let mut literals = Vec::new();
    while let Some(length) = literal_length(tokens, index).filter(|_| literals.len() < max_count) {
        if !is(index + length, &ARITHMETIC_OPERATORS) {
            literals.push(index);
        }
        if !is(index + length, &[separator]) {
            break;
        }
        index += length + 1;
    }
    literals
}

fn find_comparisons(tokens: &[SqlToken]) -> Vec<LiteralComparison> {
    let at = |index: usize, offset: isize| tokens.get(index.checked_add_signed(offset)?);
    let is = |index, offset, words: &[&str]| at(index, offset).is_some_and(|token| token.is_any_of(words));
    let mut found = Vec::new();
    for (index, token) in tokens.iter().enumerate() {
        let is_ordered = token.is_any_of(&ORDER_OPERATORS);
        if !is_ordered && !token.is_any_of(&EQUALITY_OPERATORS) {
            continue;
        }
        let left = if is(index, -1, &["NOT"]) { -2 } else { -1 };
        if let Some(column) = at(index, left).and_then(SqlToken::name).filter(|_| !is(index, left - 1, &["||", "->"])) {
            let is_column_alone = !is(index, left - 1, &ARITHMETIC_OPERATORS) && !is(index, left - 1, &["."]);
            let compare = |literal| LiteralComparison { column: column.clone(), literal, is_ordered, is_column_alone };
            found.extend(literals_after(tokens, index).into_iter().map(compare));
        }
        let literal_before = (index.saturating_sub(2)..index).find(|&start| {
            literal_length(tokens, start) == Some(index - start) && !is(start, -1, &ARITHMETIC_OPERATORS)
        });
        let column_after = at(index, 1).and_then(SqlToken::name).filter(|_| !is(index, 2, &["||", "->", "(", "."]));
        if let (Some(literal), Some(column)) = (literal_before, column_after) {
            let is_column_alone = !is(index, 2, &ARITHMETIC_OPERATORS);
            found.push(LiteralComparison { column, literal, is_ordered, is_column_alone });
        }
    }
    found
}

/// Whether a text is a number with a unit, such as `5ms` or `2 GiB`.
fn is_quantity(text: &str) -> bool {
    let number = text.trim_end_matches(char::is_alphabetic);
    number.len() < text.len() && number.trim().parse::<f64>().is_ok()
}

fn ensure_no_number_meets_text(tokens: &[SqlToken], ranges: &BTreeMap<String, ColumnValueRange>) -> Result<()> {
    let is_alias = |name: &String| {
        tokens.windows(2).any(|pair| pair[0].is_any_of(&["AS"]) && pair[1].name().as_ref() == Some(name))
    };
    for LiteralComparison { column, literal, is_ordered, .. } in find_comparisons(tokens) {
        let token = &tokens[literal];
        if token.kind != SqlTokenKind::Text || percentage_at(tokens, literal).is_some() || is_alias(&column) {
            continue;
        }
        let is_mismatch = match ranges.get(&column) {
            Some(ColumnValueRange::Count | ColumnValueRange::Share | ColumnValueRange::ComputedNumber) => true,
            Some(ColumnValueRange::StoredNumber) => token.unquoted().trim().parse::<f64>().is_err(),
            Some(ColumnValueRange::NumberOrText) => is_ordered && is_quantity(token.unquoted()),
            Some(ColumnValueRange::Other) | None => false,
        };
        ensure!(
            !is_mismatch,
            "{column} is a number and {} is text, so comparing them always gives the same answer; write a number \
             without quotes or a unit, such as 5, 0.01 or 1%",
            token.source
        );
    }
    Ok(())
}

/// Fails if a query compares a column of numbers with a text.
pub fn validate_comparisons(connection: &Connection, sql: &str) -> Result<()> {
    ensure_no_number_meets_text(&tokenize(sql), &columns::ranges_in_all_views(connection)?)
}

/// Fails if a condition on `summary` takes a count for a share, or the other way round.
pub(super) fn ensure_matching_scales(tokens: &[SqlToken], ranges: &BTreeMap<String, ColumnValueRange>) -> Result<()> {
    let comparisons = find_comparisons(tokens).into_iter().filter(|comparison| comparison.is_column_alone);
    for LiteralComparison { column, literal, .. } in comparisons {
        let written = tokens[literal].source;
        match (ranges.get(&column), percentage_at(tokens, literal)) {
            (Some(ColumnValueRange::Count), Some(_)) => {
                let share = Some(format!("{column}_rate")).filter(|share| ranges.contains_key(share));
                let advice = share.map_or("a whole number".into(), |share| format!("{share}, which is its share"));
                bail!("{column} is a count, and cannot be compared with a percentage; use {advice}")
            }
            (Some(ColumnValueRange::Share), None) if written.parse().is_ok_and(|number: f64| number > 1.0) => {
                bail!(
                    "{column} is a share from 0 to 1, and never reaches {written}; for a percentage, write {written}%"
                )
            }
            _ => {}
        }
    }
    Ok(())
}
