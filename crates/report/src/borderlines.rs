//! Where a program begins to fail as each resource runs short, and how it behaves past that.

use crate::humanize::escape_control;
use crate::tables::align_columns;
use anyhow::Result;
use results::ResultsFile;

/// A search for borderlines takes far fewer, so a larger campaign need not be searched for them.
pub const MAX_RUNS: f64 = 10_000.0;

pub fn borderlines_text(file: &ResultsFile) -> Result<String> {
    let mut rows = rows(file)?;
    rows.iter_mut().for_each(|row| row[0].insert_str(0, "  "));
    Ok(if rows.is_empty() {
        String::new()
    } else {
        format!("Borderlines\n{}", align_columns(&rows, |column| column == 1))
    })
}

/// The resource, its limit, the outcome and a remark.
pub fn rows(file: &ResultsFile) -> Result<Vec<Vec<String>>> {
    let table = file.query(
        "SELECT i.id, resource, fault, i.outcome, i.ending, leaked, damaged, stderr, works_at, fails_at, level
        FROM injections AS i JOIN borderlines ON resource = kind ORDER BY i.id",
    )?;
    let mut rows = Vec::new();
    for row in 0..table.rows.len() {
        let (text, number) = (|column| table.text(row, column).unwrap_or_default(), |column| table.number(row, column));
        let is_first = row == 0 || table.text(row - 1, "resource") != Some(text("resource"));
        let marks: String = ["leaked", "damaged"]
            .iter()
            .filter(|mark| number(mark) == Some(1.0))
            .map(|mark| format!(", {mark}"))
            .collect();
        let remark = match (number("works_at"), number("fails_at")) {
            (_, None) => "it never failed, and this is the least that was tried".into(),
            (works, _) if works == number("level") => "the least that it needs".into(),
            _ => {
                let last_words = text("stderr").trim_end().lines().next_back().map(|line| format!(": {line}"));
                format!("{}{}", text("ending"), last_words.unwrap_or_default()).chars().take(110).collect::<String>()
            }
        };
        rows.push(vec![
            if is_first { text("resource") } else { "" }.into(),
            text("fault").rsplit(" to ").next().unwrap_or_default().into(),
            format!("{}{marks}", text("outcome")),
            escape_control(&remark),
        ]);
    }
    Ok(rows)
}
