//! Formats the result of `faultload query` batch by batch, in little more memory than the output itself takes.

use crate::text_table::{csv_lines, pad_row, to_cell};
use anyhow::Result;
use humanize::escape_control;
use results::{QueryResult, Value};
use std::io::{self, Write};

/// The output of a query as an aligned table, CSV or JSON, built up from batches of rows.
pub enum QueryOutputBuilder {
    /// An aligned table, whose cells are padded only when it is written.
    Text {
        /// The rows so far, with a tab between cells. No cell contains a tab.
        lines: String,
        widths: Vec<usize>,
        /// Whether each column holds any text. Those that do not are aligned to the right.
        is_text: Vec<bool>,
    },
    Csv(Vec<u8>),
    /// The elements of a JSON array so far, without the enclosing brackets.
    Json(String),
}

impl QueryOutputBuilder {
    /// Starts an empty aligned table.
    pub fn text() -> Self {
        Self::Text { lines: String::new(), widths: Vec::new(), is_text: Vec::new() }
    }

    /// Appends a batch of rows. Every batch must have the same columns.
    pub fn add(&mut self, batch: &QueryResult) -> Result<()> {
        match self {
            Self::Text { lines, widths, is_text } => {
                let header =
                    lines.is_empty().then(|| Vec::from_iter(batch.columns.iter().map(|name| escape_control(name))));
                widths.resize(batch.columns.len(), 0);
                is_text.resize(batch.columns.len(), false);
                for cells in header.into_iter().chain(batch.rows.iter().map(|row| row.iter().map(to_cell).collect())) {
                    for (width, cell) in widths.iter_mut().zip(&cells) {
                        *width = cell.chars().count().max(*width);
                    }
                    lines.extend([&*cells.join("\t"), "\n"]);
                }
                for (column, is_text) in is_text.iter_mut().enumerate() {
                    *is_text |= batch.rows.iter().any(|row| matches!(row[column], Value::Text(_) | Value::Blob(_)));
                }
            }
            Self::Csv(bytes) => bytes.extend(csv_lines(batch, bytes.is_empty())?),
            Self::Json(_) if batch.rows.is_empty() => {}
            Self::Json(objects) => {
                let list = serde_json::to_string_pretty(batch)?;
                if !objects.is_empty() {
                    objects.push(',');
                }
                objects.push_str(&list["[".len()..list.len() - "\n]".len()]);
            }
        }
        Ok(())
    }

    pub fn write(&self, output: &mut impl Write) -> io::Result<()> {
        match self {
            Self::Text { lines, widths, is_text } => lines.lines().try_for_each(|line| {
                output.write_all(pad_row(line.split('\t'), widths, |column| !is_text[column]).as_bytes())
            }),
            Self::Csv(bytes) => output.write_all(bytes),
            Self::Json(objects) => writeln!(output, "[{objects}{}]", if objects.is_empty() { "" } else { "\n" }),
        }
    }
}

/// Renders the result of a query as an aligned table.
pub fn to_text(table: &QueryResult) -> String {
    let mut export = QueryOutputBuilder::text();
    let mut bytes = Vec::new();
    export.add(table).and_then(|()| Ok(export.write(&mut bytes)?)).expect("text in memory cannot fail");
    String::from_utf8_lossy(&bytes).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn written(mut export: QueryOutputBuilder, batches: &[&[Vec<Value>]]) -> String {
        let mut bytes = Vec::new();
        for rows in batches {
            export.add(&QueryResult { columns: vec!["x".into(), "y".into()], rows: rows.to_vec() }).unwrap();
        }
        export.write(&mut bytes).unwrap();
        String::from_utf8(bytes).unwrap()
    }

    #[test]
    fn batches_give_what_the_whole_does() {
        let rows = [vec![Value::Null, Value::Integer(-12)], vec![Value::Text("a,\t\nb".into()), Value::Null]];
        let (whole, batches) = ([&rows[..]], [&rows[..1], &rows[1..], &[]]);
        assert_eq!(written(QueryOutputBuilder::text(), &batches), "x           y\nNULL      -12\na,\\t\\nb  NULL\n");
        assert_eq!(
            written(QueryOutputBuilder::Csv(Vec::new()), &batches),
            written(QueryOutputBuilder::Csv(Vec::new()), &whole)
        );
        let objects = serde_json::json!([{"x": null, "y": -12}, {"x": "a,\t\nb", "y": null}]);
        assert_eq!(written(QueryOutputBuilder::Json(String::new()), &batches), format!("{objects:#}\n"));
        assert_eq!(written(QueryOutputBuilder::Json(String::new()), &[&[]]), "[]\n");
    }
}
