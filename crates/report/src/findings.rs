//! What failing calls have brought to light, a paragraph for each call site.

use crate::humanize::{escape_control, format_count};
use anyhow::Result;
use results::ResultsFile;

/// A call that was given a bad parameter has no error to pass on, and a failed transfer is the likeliest to lose data.
pub(crate) const ORDER_WORST_FIRST: &str =
    "model = 'param', outcome = 'silent' DESC, damaged DESC, outcome = 'detected',
    call GLOB '*read*' OR call GLOB '*write*' DESC, id";
const MAX_FINDINGS: usize = 10;
const MAX_FRAMES: usize = 6;

pub(crate) fn findings_text(file: &ResultsFile) -> Result<String> {
    let table = file.query(&format!("SELECT * FROM findings ORDER BY {ORDER_WORST_FIRST}"))?;
    let paragraph = |row| {
        let text = |column| table.text(row, column).unwrap_or_default();
        let number = |column| table.number(row, column).unwrap_or(0.0);
        let marks = if number("damaged") > 0.0 { ", damaged" } else { "" };
        let mut lines = vec![format!("  {}{marks}: {} (fault {})", text("outcome"), text("fault"), number("id"))];
        let harm = [text("ending"), text("difference")].into_iter().filter(|part| !part.is_empty());
        lines.push(format!("    {}", harm.collect::<Vec<_>>().join("; ")));
        if number("faults") > 1.0 {
            lines.push(format!(
                "    {} faults here end so: {}",
                format_count(number("faults")),
                text("kinds").replace(',', ", ")
            ));
        }
        lines.extend(text("backtrace").lines().take(MAX_FRAMES).map(|frame| format!("      at {frame}")));
        lines.iter().map(|line| escape_control(line) + "\n").collect::<String>()
    };
    let shown: String = (0..table.rows.len().min(MAX_FINDINGS)).map(paragraph).collect();
    Ok(match table.rows.len() {
        0 => String::new(),
        all @ ..=MAX_FINDINGS => format!("Findings, by call site: {all}\n{shown}"),
        all => {
            format!(
                "Findings, by call site: the first {MAX_FINDINGS} of {all}, which are all in the view `findings`\n{shown}"
            )
        }
    })
}
