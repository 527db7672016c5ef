//! The Markdown report for a pull request. It is short, and always fits in a comment on GitHub.

use crate::headline::run_headline;
use crate::report_tables::campaign::{CampaignFindingDescription, describe_finding};
use crate::report_tables::run::{
    experiment_text, failure_label, key_figures, listed_expectations, listed_failures, reproduction_info,
};
use crate::report_tables::{self, ReportTable};
use crate::results_report::ResultsReport;
use crate::verdict_text::{VerdictReasonKind, verdict_reasons};
use digest::campaign::CampaignReportContent;
use digest::findings::{CampaignFinding, WorstCampaignFindings};
use digest::run::{CampaignRunReport, RunReport, ServiceRunResults};
use digest::service_rows::ServiceReportTables;
use humanize::{format_count, sanitize_line, sanitize_text};
use results::CheckedExpectation;

/// The length limit of the report, which leaves some room below the 65,536 characters of a GitHub comment.
const MAX_CHARS: usize = 60_000;
const MAX_FINDINGS: usize = 5;
const MAX_FINDING_REMARKS: usize = 8;
const MAX_ROWS: usize = 40;
const MAX_NOTES: usize = 10;

/// Puts text on one line, and escapes everything that Markdown or GitHub would interpret.
fn escaped(text: &str) -> String {
    let mut escaped = String::new();
    for letter in sanitize_line(text, 4000).chars() {
        match letter {
            '\\' | '`' | '*' | '_' | '[' | ']' | '|' | '~' | '$' | '#' => escaped.extend(['\\', letter]),
            '<' => escaped += "&lt;",
            '>' => escaped += "&gt;",
            '&' => escaped += "&amp;",
            // No escape keeps `@name` from being a mention on GitHub, but a zero-width space does.
            '@' => escaped += "@&#8203;",
            _ => escaped.push(letter),
        }
    }
    escaped
}

/// Wraps text in a code block whose fence is longer than any run of backticks in the text.
fn fenced(language: &str, text: &str) -> String {
    let longest = text.split(|letter| letter != '`').map(str::len).max().unwrap_or(0);
    let fence = "`".repeat(longest.max(2) + 1);
    format!("{fence}{language}\n{}\n{fence}\n\n", sanitize_text(text.trim_end(), 20_000))
}

fn table_line(cells: &[impl ToString]) -> String {
    format!("| {} |\n", cells.iter().map(|cell| escaped(&cell.to_string())).collect::<Vec<_>>().join(" | "))
}

/// Renders a table, or nothing if it has no rows.
fn table(table: &ReportTable) -> String {
    if table.rows.is_empty() {
        return String::new();
    }
    let rule: String =
        (0..table.header.len()).map(|column| if table.is_numeric(column) { "--:|" } else { "---|" }).collect();
    let rows: String = table.rows.iter().take(MAX_ROWS).map(|row| table_line(row)).collect();
    let mut text = format!("{}|{rule}\n{rows}\n", table_line(&table.header));
    if table.rows.len() > MAX_ROWS {
        text += &format!("These are the first {MAX_ROWS} of {} rows.\n\n", table.rows.len());
    }
    text
}

fn collapsible(title: &str, is_open: bool, body: &str) -> String {
    let title = maud::html! { summary { (sanitize_line(title, 300)) } }.into_string();
    format!("<details{}>{title}\n\n{body}</details>\n\n", if is_open { " open" } else { "" })
}

/// Gives the verdict on a run of a service experiment with its reasons. GitHub shows a `CAUTION` alert in red.
fn service_verdict(run: &RunReport) -> String {
    let mut alerts = String::new();
    let mut list = String::new();
    for reason in verdict_reasons(run) {
        let mut lines: Vec<_> = reason.text.lines().map(escaped).collect();
        if reason.kind == VerdictReasonKind::Violation {
            lines[0] = format!("**Safety violation: {}**", lines[0]);
            alerts += &format!("> [!CAUTION]\n> {}\n\n", lines.join("<br>"));
        } else {
            list += &format!("- **{}**: {}\n", reason.kind.label(), lines.join("<br>"));
        }
    }
    let gap = if list.is_empty() { "" } else { "\n" };
    format!("Verdict: **{}**\n\n{alerts}{list}{gap}", run.verdict.service_verdict().name())
}

/// Lists the run's expectations, the other reasons for its verdict, and its notes.
fn checks(run: &RunReport) -> String {
    let mut list = String::new();
    for CheckedExpectation { condition, held } in listed_expectations(run) {
        list += &format!("- {}: {}\n", if *held { "Held" } else { "**Did not hold**" }, escaped(condition));
    }
    for message in listed_failures(run).iter().take(MAX_NOTES) {
        list += &format!("- **{}**: {}\n", failure_label(run), escaped(message));
    }
    for note in run.merged_notes().iter().filter(|note| note.is_caveat()).take(MAX_NOTES) {
        list += &format!("- Note: {}\n", escaped(&note.note));
    }
    if list.is_empty() { list } else { list + "\n" }
}

fn key_figure_table(run: &RunReport) -> String {
    let figures = key_figures(run);
    if figures.is_empty() {
        return String::new();
    }
    let names: Vec<_> = figures.iter().map(|figure| &*figure.name).collect();
    let values: Vec<_> = figures.iter().map(|figure| figure.value.clone()).collect();
    table(&ReportTable::new(&names, [values]))
}

fn finding_paragraph(run: &RunReport, finding: &CampaignFinding) -> String {
    let CampaignFindingDescription { title, outcome, ending, stderr, similar_faults } = describe_finding(finding);
    let example = &finding.example;
    let title = format!("**{}**, {}: {}\n\n", escaped(&title), escaped(&outcome), escaped(&example.fault));
    let stderr: String = stderr.iter().map(|line| format!("stderr: {line}\n")).collect();
    let remarks = [&ending, &example.difference, &stderr, &similar_faults].into_iter().flat_map(|text| text.lines());
    let comments: String =
        remarks.take(MAX_FINDING_REMARKS).map(|remark| format!("# {}\n", sanitize_line(remark, 300))).collect();
    let drawing = [
        report_tables::crash::draw_as_text(&finding.calls),
        report_tables::interleaving::sentences(finding.interleaving.as_ref()),
        report_tables::interleaving::draw_as_text(finding.interleaving.as_ref()),
    ];
    let drawing: String = drawing.iter().flatten().map(|line| format!("# {line}\n")).collect();
    title + &fenced("sh", &(comments + &drawing + &run.replay_command(example.id)))
}

fn campaign_detail(run: &RunReport, campaign: &CampaignRunReport, detail: &CampaignReportContent) -> String {
    use report_tables::campaign::{borderlines, coverage, functions, outcomes, outcomes_by_group};
    let injected = campaign.summary.injected();
    let mut text = String::new();
    if let Some(states) = &campaign.crash_states {
        text += &table(&report_tables::crash::states(states));
    } else if campaign.borderlines.is_empty() && injected > 0.0 {
        text += &table(&outcomes(&campaign.summary, run.is_machine()));
        for (column, groups) in detail.statistics.breakdowns() {
            text += &table(&outcomes_by_group(column, groups));
        }
        text += &table(&functions(detail));
        text += &table(&coverage(detail, injected));
    }
    text += &table(&borderlines(&campaign.borderlines));
    let findings = findings(run, &detail.findings);
    // The findings in calls are what a programmer acts on, whereas bit faults are read as statistics.
    if detail.statistics.has_calls { findings + &text } else { text + &findings }
}

fn findings(run: &RunReport, WorstCampaignFindings { shown, total }: &WorstCampaignFindings) -> String {
    let mut text: String = shown.iter().take(MAX_FINDINGS).map(|finding| finding_paragraph(run, finding)).collect();
    if *total > MAX_FINDINGS {
        text += &format!("These are the worst {MAX_FINDINGS} of {} findings.\n\n", format_count(*total as f64));
    }
    text
}

fn service_detail(run: &RunReport, service: &ServiceRunResults, tables: &ServiceReportTables) -> String {
    use report_tables::service::{client_errors, counterexample, counterexample_title, detections, faults, phases};
    let mut text = key_figure_table(run) + &table(&report_tables::service::workloads(tables));
    let anomalies = report_tables::anomalies::anomaly_paragraphs(&tables.anomalies);
    text.extend(anomalies.iter().map(|paragraph| fenced("text", paragraph.trim_end())));
    if let Some(title) = counterexample_title(tables) {
        text += &format!("{title}\n\n");
    }
    let all =
        [counterexample(tables), faults(service), phases(service, tables), client_errors(tables), detections(tables)];
    text.extend(all.iter().map(table));
    text
}

fn reproduction_section(run: &RunReport) -> String {
    let mut text = String::new();
    for (label, value) in reproduction_info(run) {
        text += &format!("- {label}: {}\n", escaped(&value));
    }
    text += "\n";
    if let Some(command) = run.rerun_command() {
        text += &fenced("sh", &command);
    }
    if let Some(service) = run.service() {
        text += &table(&report_tables::service::hosts(service));
    }
    if let Some(experiment) = experiment_text(run) {
        text += &fenced("toml", experiment);
    }
    collapsible("To repeat it", false, &text)
}

fn run_body(run: &RunReport) -> String {
    let detail = if let Some((campaign, detail)) = run.campaign_with_detail() {
        campaign_detail(run, campaign, detail)
    } else if let Some((service, detail)) = run.service_with_detail() {
        service_detail(run, service, &detail.tables)
    } else {
        key_figure_table(run)
    };
    checks(run) + &detail + &reproduction_section(run)
}

impl ResultsReport {
    /// Returns the parts that follow the headline, the most important first.
    fn markdown_parts(&self) -> Vec<String> {
        let mut parts = Vec::new();
        if let Some(comparison) = &self.comparison {
            for (caption, figures) in comparison.report_tables() {
                parts.push(format!("{}\n\n{}", escaped(&caption.on_one_line()), table(&figures)));
            }
            parts.extend(comparison.notes.iter().map(|note| format!("Note: {}\n\n", escaped(note))));
        }
        if let [only] = &self.runs[..] {
            parts.extend(only.service().map(|_| service_verdict(only)));
            parts.push(run_body(only));
            return parts;
        }
        let mut failures_first: Vec<_> = self.runs.iter().collect();
        failures_first.sort_by_key(|run| !run.has_failed());
        for run in failures_first {
            let title = format!("{} ({}): {}", run.label, run.verdict.status.name(), run_headline(run));
            let verdict = run.service().map(|_| service_verdict(run)).unwrap_or_default();
            parts.push(collapsible(&title, run.has_failed(), &(verdict + &run_body(run))));
        }
        parts
    }

    /// Renders the report as Markdown. A part that would make it too long for a GitHub comment is left out.
    pub fn markdown(&self) -> String {
        let title = escaped(&self.title());
        let mut text =
            format!("## faultload: {title} ({})\n\n**{}**\n\n", self.verdict().name(), escaped(&self.headline()));
        let mut length = text.chars().count();
        let mut is_complete = true;
        for part in self.markdown_parts() {
            let part_length = part.chars().count();
            if length + part_length <= MAX_CHARS {
                text += &part;
                length += part_length;
            } else {
                is_complete = false;
            }
        }
        if !is_complete {
            text += "The rest is too long for a comment, and is in the HTML report.\n";
        }
        text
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
