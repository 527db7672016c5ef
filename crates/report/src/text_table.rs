//! Lays tables out as aligned plain text and as CSV.

use anyhow::Result;
use humanize::{escape_control, format_count};
use results::{QueryResult, Value};

fn value_to_string(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::Integer(number) => number.to_string(),
        Value::Real(number) => format!("{number:?}"),
        Value::Text(text) => text.clone(),
        Value::Blob(bytes) => bytes.iter().map(|byte| format!("{byte:02x}")).collect(),
    }
}

/// Pads the cells of each column to one width. `is_right_aligned` tells, by its index, how each column is aligned.
pub(crate) fn align_columns(rows: &[Vec<String>], is_right_aligned: impl Fn(usize) -> bool) -> String {
    let width = |column: usize| {
        rows.iter().filter_map(|row| row.get(column)).map(|cell| cell.chars().count()).max().unwrap_or(0)
    };
    let widths: Vec<_> = (0..rows.iter().map(Vec::len).max().unwrap_or(0)).map(width).collect();
    rows.iter().map(|row| pad_row(row.iter().map(String::as_str), &widths, &is_right_aligned)).collect()
}

/// Renders a title above an indented table, or nothing if the table has no rows.
pub(crate) fn titled_table(
    title: &str,
    mut rows: Vec<Vec<String>>,
    is_right_aligned: impl Fn(usize) -> bool,
) -> String {
    if rows.is_empty() {
        return String::new();
    }
    for row in &mut rows {
        row[0].insert_str(0, "  ");
    }
    format!("{title}\n{}", align_columns(&rows, is_right_aligned))
}

/// Renders a title above a list of counts with their labels, or nothing if the list is empty.
pub(crate) fn ranking(title: &str, entries: impl Iterator<Item = (f64, String)>) -> String {
    let rows = entries.map(|(count, label)| vec![format_count(count), escape_control(&label)]);
    titled_table(title, rows.collect(), |column| column == 0)
}

/// Renders one line of an aligned table, with each cell padded to the width of its column.
pub(crate) fn pad_row<'a>(
    cells: impl Iterator<Item = &'a str>,
    widths: &[usize],
    is_right_aligned: impl Fn(usize) -> bool,
) -> String {
    let mut line = String::new();
    for (column, cell) in cells.enumerate() {
        let gap = " ".repeat(widths[column] - cell.chars().count());
        line.extend(if is_right_aligned(column) { [&gap, cell, "  "] } else { [cell, &gap, "  "] });
    }
    line.truncate(line.trim_end().len());
    line + "\n"
}

/// Formats an SQL value for a person, on one line. A real number of moderate size is rounded to six decimals.
pub fn to_cell(value: &Value) -> String {
    match *value {
        Value::Null => "NULL".into(),
        Value::Real(number) if (1e-3..1e6).contains(&number.abs()) => format!("{:?}", (number * 1e6).round() / 1e6),
        _ => escape_control(&value_to_string(value)),
    }
}

/// Renders the result of a query as CSV with a header. No text in it can act as a formula in a spreadsheet.
pub fn to_csv(table: &QueryResult) -> Result<Vec<u8>> {
    csv_lines(table, true)
}

pub(crate) fn csv_lines(table: &QueryResult, has_header: bool) -> Result<Vec<u8>> {
    // A spreadsheet would run text that starts with one of these as a formula. Some spreadsheets trim the text first,
    // and some accept the full-width forms of the signs too.
    let is_formula = |text: &str| {
        text.starts_with(['\t', '\r', '\n'])
            || text.trim_start().starts_with(['=', '+', '-', '@', '＝', '＋', '－', '＠'])
    };
    let inert = |text: &str| if is_formula(text) { format!("'{text}") } else { text.into() };
    let mut writer = csv::Writer::from_writer(Vec::new());
    if has_header {
        writer.write_record(table.columns.iter().map(|name| inert(name)))?;
    }
    for row in &table.rows {
        writer.write_record(
            row.iter().map(|value| if let Value::Text(text) = value { inert(text) } else { value_to_string(value) }),
        )?;
    }
    Ok(writer.into_inner()?)
}

#[cfg(test)]
mod tests {
    use super::*;
    use results::to_json;
    use serde_json::json;

    fn table() -> QueryResult {
        let rows =
            vec![vec![Value::Text("=1+1".into()), Value::Integer(-12)], vec![Value::Text("a,\nb".into()), Value::Null]];
        QueryResult { columns: vec!["x".into(), "x".into()], rows }
    }

    #[test]
    fn csv_keeps_text_from_becoming_a_formula_and_numbers_as_they_are() {
        assert_eq!(to_csv(&table()).unwrap(), b"x,x\n'=1+1,-12\n\"a,\nb\",\n");
    }

    #[test]
    fn csv_guards_every_way_to_start_a_formula_in_names_too() {
        for text in ["+1", "-A1", "@SUM(A1)", "\t=1", " =1", "＝1"] {
            let table = QueryResult { columns: vec![text.into()], rows: vec![vec![Value::Text(text.into())]] };
            assert_eq!(to_csv(&table).unwrap(), format!("'{text}\n'{text}\n").as_bytes());
        }
    }

    #[test]
    fn json_loses_no_column() {
        assert_eq!(json!(to_json(&table())[0]), json!({"x": "=1+1", "x:2": -12}));
    }
}
