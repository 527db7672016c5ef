//! A report for a pull request: short, and within the size of a comment on GitHub.

use crate::digest::{ReportStatus, ResultsReport, RunReport, RunReportDetail};
use crate::humanize::{format_count, sanitize_line, sanitize_text};
use crate::report_tables::{self, ReportTable};

/// A comment holds 65,536 characters.
const MAX_CHARS: usize = 60_000;
const MAX_FINDINGS: usize = 5;
const MAX_ROWS: usize = 40;

/// On one line, with nothing that Markdown would act on.
fn escaped(text: &str) -> String {
    let mut escaped = String::new();
    for letter in sanitize_line(text, 4000).chars() {
        match letter {
            '\\' | '`' | '*' | '_' | '[' | ']' | '|' | '~' | '$' | '#' => escaped.extend(['\\', letter]),
            '<' => escaped += "&lt;",
            '>' => escaped += "&gt;",
            '&' => escaped += "&amp;",
            // No escape keeps a name from being a mention, but a gap without width does.
            '@' => escaped += "@&#8203;",
            _ => escaped.push(letter),
        }
    }
    escaped
}

/// Between fences that the text cannot close.
fn fenced(language: &str, text: &str) -> String {
    let longest = text.split(|letter| letter != '`').map(str::len).max().unwrap_or(0);
    let fence = "`".repeat(longest.max(2) + 1);
    format!("{fence}{language}\n{}\n{fence}\n\n", sanitize_text(text.trim_end(), 20_000))
}

fn table(sheet: &ReportTable) -> String {
    let row = |cells: &Vec<String>| {
        format!("| {} |\n", cells.iter().map(|cell| escaped(cell)).collect::<Vec<_>>().join(" | "))
    };
    let rule: String =
        (0..sheet.header.len()).map(|column| if sheet.is_numeric(column) { "--:|" } else { "---|" }).collect();
    let rows: String = sheet.rows.iter().take(MAX_ROWS).map(row).collect();
    match sheet.rows.len() {
        0 => String::new(),
        1..=MAX_ROWS => format!("{}|{rule}\n{rows}\n", row(&sheet.header)),
        all => format!("{}|{rule}\n{rows}\nThese are the first {MAX_ROWS} of {all} rows.\n\n", row(&sheet.header)),
    }
}

fn collapsible(title: &str, is_open: bool, body: &str) -> String {
    let title = maud::html! { summary { (sanitize_line(title, 300)) } }.into_string();
    format!("<details{}>{title}\n\n{body}</details>\n\n", if is_open { " open" } else { "" })
}

fn checks(run: &RunReport) -> String {
    let expected = run.expectations.iter().map(|(condition, held)| {
        format!("- {}: {}\n", if *held { "Held" } else { "**Did not hold**" }, escaped(condition))
    });
    let failure_reasons = run
        .failure_reasons()
        .into_iter()
        .take(10)
        .map(|note| format!("- **{}**: {}\n", report_tables::failure_label(run), escaped(note)));
    let notes =
        run.notes.iter().filter(|(_, fails)| !fails).take(10).map(|(note, _)| format!("- Note: {}\n", escaped(note)));
    let list: String = expected.chain(failure_reasons).chain(notes).collect();
    if list.is_empty() { list } else { list + "\n" }
}

fn body(run: &RunReport) -> String {
    let headlines = report_tables::key_figures(run);
    let names: Vec<_> = headlines.iter().map(|[name, ..]| &**name).collect();
    let values = (!names.is_empty()).then(|| headlines.iter().map(|[_, value, _]| value.clone()).collect());
    let mut text = checks(run);
    match &run.detail {
        Some(RunReportDetail::Campaign(campaign)) => {
            if run.borderlines.is_empty() && run.injected() > 0.0 {
                text += &table(&report_tables::outcomes(run));
                let groups = campaign.groups.iter().filter(|(_, counts_by_key)| counts_by_key.len() > 1);
                text.extend(
                    groups
                        .map(|(column, counts_by_key)| table(&report_tables::outcomes_by_group(column, counts_by_key))),
                );
                text += &table(&report_tables::functions(campaign));
                text += &table(&report_tables::coverage(campaign, run.injected()));
            }
            text += &table(&report_tables::borderlines(run));
            for finding in campaign.findings.iter().take(MAX_FINDINGS) {
                let [outcome, place, alike] = report_tables::describe_finding(finding);
                text += &format!(
                    "**{}**: {} in {}\n\n",
                    escaped(&outcome),
                    escaped(finding.text("fault")),
                    escaped(&place)
                );
                let lines =
                    [finding.text("ending"), finding.text("difference"), &alike].into_iter().flat_map(str::lines);
                let remarks: String =
                    lines.take(8).map(|remark| format!("# {}\n", sanitize_line(remark, 300))).collect();
                text += &fenced("sh", &(remarks + &run.replay_command(finding)));
            }
            if campaign.finding_count > MAX_FINDINGS {
                text += &format!(
                    "These are the worst {MAX_FINDINGS} of {} findings.\n\n",
                    format_count(campaign.finding_count as f64)
                );
            }
        }
        Some(RunReportDetail::Service(service)) => {
            text += &table(&ReportTable::new(&names, values));
            if let Some(first) = service.counterexample.first() {
                text += &format!(
                    "No order of these operations on register {} explains them:\n\n",
                    first.number_or_zero("key")
                );
            }
            let tables = [
                report_tables::counterexample(service),
                report_tables::faults(run),
                report_tables::phases(run, service),
            ];
            text.extend(
                tables
                    .iter()
                    .chain(&[report_tables::client_errors(service), report_tables::detections(service)])
                    .map(table),
            );
        }
        None => text += &table(&ReportTable::new(&names, values)),
    }
    let mut setting: String = report_tables::reproduction_info(run)
        .iter()
        .map(|(name, value)| format!("- {name}: {}\n", escaped(value)))
        .collect();
    setting += "\n";
    setting.extend(run.rerun_command().map(|command| fenced("sh", &command)));
    setting += &table(&report_tables::hosts(run));
    setting.extend(report_tables::experiment_text(run).map(|text| fenced("toml", text)));
    text + &collapsible("To repeat it", false, &setting)
}

impl ResultsReport {
    pub fn markdown(&self) -> String {
        let (title, verdict) = (escaped(&self.title()), self.verdict().name());
        let mut text = format!("## faultload: {title} ({verdict})\n\n**{}**\n\n", escaped(&self.headline()));
        let mut parts = Vec::new();
        if let Some(comparison) = &self.comparison {
            let titled = |(title, sheet): &(String, ReportTable)| format!("{}\n\n{}", escaped(title), table(sheet));
            parts.extend(comparison.report_tables().iter().map(titled));
            parts.extend(comparison.notes().iter().map(|note| format!("Note: {}\n\n", escaped(note))));
        }
        let mut failures_first: Vec<_> = self.runs.iter().collect();
        failures_first.sort_by_key(|run| run.verdict() != ReportStatus::Failed);
        parts.extend(failures_first.into_iter().map(|run| match self.runs.len() {
            1 => body(run),
            _ => {
                let title = format!("{} ({}): {}", run.label, run.verdict().name(), run.headline());
                collapsible(&title, run.verdict() == ReportStatus::Failed, &body(run))
            }
        }));
        let (mut length, mut is_whole) = (text.chars().count(), true);
        for part in parts {
            let longer = length + part.chars().count();
            if longer <= MAX_CHARS {
                (text, length) = (text + &part, longer);
            } else {
                is_whole = false;
            }
        }
        text + if is_whole { "" } else { "The rest is too long for a comment, and is in the HTML report.\n" }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_cannot_become_markup_or_leave_its_cell() {
        assert_eq!(escaped("<b>a|b</b>\n![x](y) @all"), r"&lt;b&gt;a\|b&lt;/b&gt;\\n!\[x\](y) @&#8203;all");
    }

    #[test]
    fn text_cannot_close_its_fence() {
        assert_eq!(fenced("sh", "a\n````\nb"), "`````sh\na\n````\nb\n`````\n\n");
    }
}
