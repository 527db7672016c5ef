//! A query's result as text, CSV or JSON.

use crate::words::printable;
use anyhow::Result;
use results::{Table, Value};

fn plain(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::Integer(number) => number.to_string(),
        Value::Real(number) => format!("{number:?}"),
        Value::Text(text) => text.clone(),
        Value::Blob(bytes) => bytes.iter().map(|byte| format!("{byte:02x}")).collect(),
    }
}

/// Lines of cells in columns. `right` says which columns line up on that side.
pub(crate) fn align(rows: &[Vec<String>], right: impl Fn(usize) -> bool) -> String {
    let width = |column: usize| {
        rows.iter().filter_map(|row| row.get(column)).map(|cell| cell.chars().count()).max().unwrap_or(0)
    };
    let widths: Vec<_> = (0..rows.iter().map(Vec::len).max().unwrap_or(0)).map(width).collect();
    let line = |row: &Vec<String>| {
        let pad = |(column, cell): (usize, &String)| {
            let gap = " ".repeat(widths[column] - cell.chars().count());
            if right(column) { gap + cell } else { cell.clone() + &gap }
        };
        row.iter().enumerate().map(pad).collect::<Vec<_>>().join("  ").trim_end().to_owned() + "\n"
    };
    rows.iter().map(line).collect()
}

/// As a person reads it, on one line.
pub fn to_cell(value: &Value) -> String {
    match *value {
        Value::Null => "NULL".into(),
        Value::Real(number) if (1e-3..1e6).contains(&number.abs()) => format!("{:?}", (number * 1e6).round() / 1e6),
        _ => printable(&plain(value)),
    }
}

pub fn to_text(table: &Table) -> String {
    let header = table.columns.iter().map(|name| printable(name)).collect();
    let rows: Vec<_> =
        [header].into_iter().chain(table.rows.iter().map(|row| row.iter().map(to_cell).collect())).collect();
    let is_text = |column: usize| table.rows.iter().any(|row| matches!(row[column], Value::Text(_) | Value::Blob(_)));
    let numeric: Vec<_> = (0..table.columns.len()).map(|column| !is_text(column)).collect();
    align(&rows, |column| numeric[column])
}

pub fn to_csv(table: &Table) -> Result<Vec<u8>> {
    // A spreadsheet would run text that starts so as a formula.
    // Some trim it first, and some take the wide forms of the signs too.
    let is_formula = |text: &str| {
        text.starts_with(['\t', '\r', '\n'])
            || text.trim_start().starts_with(['=', '+', '-', '@', '＝', '＋', '－', '＠'])
    };
    let inert = |text: &str| if is_formula(text) { format!("'{text}") } else { text.into() };
    let mut writer = csv::Writer::from_writer(Vec::new());
    writer.write_record(table.columns.iter().map(|name| inert(name)))?;
    for row in &table.rows {
        writer.write_record(
            row.iter().map(|value| if let Value::Text(text) = value { inert(text) } else { plain(value) }),
        )?;
    }
    Ok(writer.into_inner()?)
}

#[cfg(test)]
mod tests {
    use super::*;
    use results::to_json;
    use serde_json::json;

    fn table() -> Table {
        let rows =
            vec![vec![Value::Text("=1+1".into()), Value::Integer(-12)], vec![Value::Text("a,\nb".into()), Value::Null]];
        Table { columns: vec!["x".into(), "x".into()], rows }
    }

    #[test]
    fn csv_keeps_text_from_becoming_a_formula_and_numbers_as_they_are() {
        assert_eq!(to_csv(&table()).unwrap(), b"x,x\n'=1+1,-12\n\"a,\nb\",\n");
    }

    #[test]
    fn csv_guards_every_way_to_start_a_formula_in_names_too() {
        for text in ["+1", "-A1", "@SUM(A1)", "\t=1", " =1", "＝1"] {
            let table = Table { columns: vec![text.into()], rows: vec![vec![Value::Text(text.into())]] };
            assert_eq!(to_csv(&table).unwrap(), format!("'{text}\n'{text}\n").as_bytes());
        }
    }

    #[test]
    fn json_loses_no_column() {
        assert_eq!(json!(to_json(&table())[0]), json!({"x": "=1+1", "x:2": -12}));
    }

    #[test]
    fn text_has_a_line_for_each_row() {
        assert_eq!(to_text(&table()), "x         x\n=1+1    -12\na,\\nb  NULL\n");
    }
}
