//! A query's result, taken in parts and kept in little more memory than its text.

use crate::humanize::escape_control;
use crate::tables::{csv_lines, pad_row, to_cell};
use anyhow::Result;
use results::{QueryResult, Value};
use std::io::{self, Write};

pub enum QueryExport {
    /// The cells of a line have tabs between them, which no cell holds.
    Text {
        lines: String,
        widths: Vec<usize>,
        is_text: Vec<bool>,
    },
    Csv(Vec<u8>),
    /// Without the brackets around the objects.
    Json(String),
}

impl QueryExport {
    pub fn text() -> Self {
        Self::Text { lines: String::new(), widths: Vec::new(), is_text: Vec::new() }
    }

    pub fn add(&mut self, part: &QueryResult) -> Result<()> {
        match self {
            Self::Text { lines, widths, is_text } => {
                let header =
                    lines.is_empty().then(|| Vec::from_iter(part.columns.iter().map(|name| escape_control(name))));
                widths.resize(part.columns.len(), 0);
                is_text.resize(part.columns.len(), false);
                for cells in header.into_iter().chain(part.rows.iter().map(|row| row.iter().map(to_cell).collect())) {
                    widths.iter_mut().zip(&cells).for_each(|(width, cell)| *width = cell.chars().count().max(*width));
                    lines.extend([&*cells.join("\t"), "\n"]);
                }
                for (column, is_text) in is_text.iter_mut().enumerate() {
                    *is_text |= part.rows.iter().any(|row| matches!(row[column], Value::Text(_) | Value::Blob(_)));
                }
            }
            Self::Csv(bytes) => bytes.extend(csv_lines(part, bytes.is_empty())?),
            Self::Json(_) if part.rows.is_empty() => {}
            Self::Json(objects) => {
                let list = serde_json::to_string_pretty(&results::to_json(part))?;
                objects.extend([if objects.is_empty() { "" } else { "," }, &list[1..list.len() - 2]]);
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

pub fn to_text(table: &QueryResult) -> String {
    let (mut export, mut bytes) = (QueryExport::text(), Vec::new());
    export.add(table).and_then(|()| Ok(export.write(&mut bytes)?)).expect("text in memory cannot fail");
    String::from_utf8_lossy(&bytes).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn written(mut export: QueryExport, parts: &[&[Vec<Value>]]) -> String {
        let mut bytes = Vec::new();
        for rows in parts {
            export.add(&QueryResult { columns: vec!["x".into(), "y".into()], rows: rows.to_vec() }).unwrap();
        }
        export.write(&mut bytes).unwrap();
        String::from_utf8(bytes).unwrap()
    }

    #[test]
    fn parts_give_what_the_whole_does() {
        let rows = [vec![Value::Null, Value::Integer(-12)], vec![Value::Text("a,\t\nb".into()), Value::Null]];
        let (whole, parts) = ([&rows[..]], [&rows[..1], &rows[1..], &[]]);
        assert_eq!(written(QueryExport::text(), &parts), "x           y\nNULL      -12\na,\\t\\nb  NULL\n");
        assert_eq!(written(QueryExport::Csv(Vec::new()), &parts), written(QueryExport::Csv(Vec::new()), &whole));
        let objects = serde_json::json!([{"x": null, "y": -12}, {"x": "a,\t\nb", "y": null}]);
        assert_eq!(written(QueryExport::Json(String::new()), &parts), format!("{objects:#}\n"));
        assert_eq!(written(QueryExport::Json(String::new()), &[&[]]), "[]\n");
    }
}
