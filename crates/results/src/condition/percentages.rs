//! Finds the percentages in users' SQL, such as `1%`, and turns them into the fractions that the views hold.

use super::tokens::{SqlToken, SqlTokenKind, tokenize};
use std::borrow::Cow;

/// The operators that compare by order, and for which a text in place of a number is therefore a mistake.
pub const ORDER_OPERATORS: [&str; 5] = ["<", "<=", ">", ">=", "BETWEEN"];

/// The tokens that can follow an operand and cannot begin one. Before any other, `%` is SQL's remainder operator.
#[rustfmt::skip]
const OPERAND_FOLLOWERS: [&str; 33] = [
    ")", ",", ";", "*", "/", "<", "<=", ">", ">=", "=", "==", "!=", "<>", "AND", "OR", "AS", "FROM", "WHERE", "GROUP",
    "HAVING", "ORDER", "LIMIT", "UNION", "EXCEPT", "INTERSECT", "WHEN", "THEN", "ELSE", "END", "IS", "IN", "BETWEEN",
    "JOIN",
];

/// A percentage in a statement.
pub struct SqlPercentage {
    pub fraction: f64,
    /// The number of tokens that it is written with.
    pub token_count: usize,
}

/// Whether the token at `index` is the second bound of a `BETWEEN` whose first bound is a number, a text or a
/// percentage.
fn is_second_bound(tokens: &[SqlToken], index: usize) -> bool {
    let mut earlier = tokens[..index].iter().rev().filter(|token| !token.is_any_of(&["%"]));
    earlier.next().is_some_and(|token| token.is_any_of(&["AND"]))
        && earlier.nth(1).is_some_and(|token| token.is_any_of(&["BETWEEN"]))
}

/// Returns the percentage that starts at a token, if one does. One in quotes counts only where it is compared by
/// order, since elsewhere it can be a pattern for `LIKE`.
pub fn percentage_at(tokens: &[SqlToken], index: usize) -> Option<SqlPercentage> {
    let token = tokens.get(index)?;
    let (digits, token_count) = match token.kind {
        SqlTokenKind::Number => {
            let has_sign = tokens.get(index + 1)?.is_any_of(&["%"]);
            let ends_operand = tokens.get(index + 2).is_none_or(|next| next.is_any_of(&OPERAND_FOLLOWERS));
            (has_sign && ends_operand).then_some((token.source, 2))?
        }
        SqlTokenKind::Text => {
            let neighbours = [tokens[..index].last(), tokens.get(index + 1)];
            let is_ordered = neighbours.into_iter().flatten().any(|other| other.is_any_of(&ORDER_OPERATORS));
            let digits = token.unquoted().trim().strip_suffix('%')?.trim_end();
            (is_ordered || is_second_bound(tokens, index)).then_some((digits, 1))?
        }
        _ => return None,
    };
    let percent: f64 = digits.parse().ok().filter(|percent: &f64| percent.is_finite() && *percent >= 0.0)?;
    // Moving the decimal point gives the number nearest to what was written, which dividing does not for 0.7%.
    Some(SqlPercentage { fraction: format!("{percent}e-2").parse().ok()?, token_count })
}

/// Replaces each percentage in a statement by its fraction.
pub fn expand_percentages(sql: &str) -> Cow<'_, str> {
    if !sql.contains('%') {
        return sql.into();
    }
    let tokens = tokenize(sql);
    let mut expanded = String::new();
    let mut copied = 0;
    for (index, token) in tokens.iter().enumerate() {
        if let Some(SqlPercentage { fraction, token_count }) = percentage_at(&tokens, index) {
            // The spaces keep the number apart from a keyword that touched the percentage.
            expanded += &format!("{} {fraction:?} ", &sql[copied..token.range.start]);
            copied = tokens[index + token_count - 1].range.end;
        }
    }
    (expanded + &sql[copied..]).into()
}
