//! What a programmer acts on: source lines, and faults to replay.

use super::page::{copyable, scrollable, section};
use crate::digest::campaign::CampaignDigest;
use crate::digest::outcome_counts::SILENT;
use crate::digest::sources::AnnotatedSourceFile;
use crate::digest::{NamedRow, RunReport};
use crate::humanize::{format_count, format_percent, pluralize, sanitize_line, sanitize_text};
use crate::report_tables::describe_finding;
use maud::{Markup, html};

/// The others are folded away.
const EXPANDED_FINDINGS: usize = 5;

pub fn source_listing(AnnotatedSourceFile { path, lines, omitted_reason }: &AnnotatedSourceFile) -> Markup {
    let rows = html! {
        table.source {
            thead { tr { th.figure { "silent rate" } th.figure { "faults" } th.figure { "line" } th { (omitted_reason.unwrap_or("source")) } } }
            @for stretch in lines.chunk_by(|one, next| one.number + 1 == next.number || omitted_reason.is_some()) {
                tbody { @for it in stretch {
                    @let is_hit = it.counts.total() > 0.0;
                    tr style=[is_hit.then(|| format!("--rate:{:.3}", it.counts.rate(SILENT)))] {
                        td.figure { @if is_hit { (format_percent(it.counts.rate(SILENT))) } }
                        td.figure { @if is_hit { (format_count(it.counts.total())) } }
                        td.figure { (it.number) }
                        td { (it.text) }
                    }
                } }
            }
        }
    };
    html! { h3.path { (sanitize_line(path, 300)) } (scrollable("Source lines", rows)) }
}

/// A program that shows its progress writes each line over the last, with blanks to wipe it.
fn split_carriage_returns(text: &str) -> String {
    text.split(['\r', '\n']).filter(|line| !line.trim().is_empty()).collect::<Vec<_>>().join("\n")
}

fn finding_card(run: &RunReport, finding: &NamedRow) -> Markup {
    let [outcome, place, alike] = describe_finding(finding);
    let stderr = if run.is_machine() { "kernel" } else { "stderr" };
    let columns =
        [("difference", "against golden"), ("ending", "ending"), ("stderr", stderr), ("backtrace", "backtrace")];
    html! {
        article.card {
            h3 { span.tag { i class={"swatch " (finding.text("outcome"))} {} (outcome) } code { (sanitize_line(finding.text("fault"), 300)) } }
            dl.facts {
                @if !place.is_empty() { dt { "in" } dd { (place) } }
                @for (column, name) in columns.into_iter().filter(|(column, _)| !finding.text(column).trim().is_empty()) {
                    dt { (name) } dd class=(column) { (sanitize_text(&split_carriage_returns(finding.text(column)), 1000)) }
                }
                @if !alike.is_empty() { dt { "also" } dd { (alike) } }
            }
            (copyable("the replay command", &run.replay_command(finding)))
        }
    }
}

pub fn findings(run: &RunReport, campaign: &CampaignDigest) -> Markup {
    let (first, others) = campaign.findings.split_at(EXPANDED_FINDINGS.min(campaign.findings.len()));
    let cards = html! {
        @for it in first { (finding_card(run, it)) }
        @if !others.is_empty() { details { summary { (others.len()) " more" } @for it in others { (finding_card(run, it)) } } }
    };
    let mut remark = format!(
        "{}, the worst first. Faults that end alike in one place count as one.",
        pluralize(campaign.finding_count as f64, "finding")
    );
    if campaign.finding_count > campaign.findings.len() {
        remark += &format!(" These are the first {}; the view injections has every fault.", campaign.findings.len());
    }
    section("Findings", &remark, cards)
}
