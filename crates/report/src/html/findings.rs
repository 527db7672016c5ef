//! What a programmer acts on: source lines, and faults to replay.

use super::page::{copyable, scroller, section};
use crate::digest::campaign::Campaign;
use crate::digest::sources::Source;
use crate::digest::tally::SILENT;
use crate::digest::{Fields, Run};
use crate::sheets::about_finding;
use crate::words::{count, line, paragraph, percent, some};
use maud::{Markup, html};

/// The others are folded away.
const FIRST: usize = 5;

pub fn source(Source { path, lines, obstacle }: &Source) -> Markup {
    let rows = html! {
        table.source {
            thead { tr { th.figure { "silent rate" } th.figure { "faults" } th.figure { "line" } th { (obstacle.unwrap_or("source")) } } }
            @for stretch in lines.chunk_by(|one, next| one.number + 1 == next.number || obstacle.is_some()) {
                tbody { @for it in stretch {
                    @let is_hit = it.tally.total() > 0.0;
                    tr style=[is_hit.then(|| format!("--rate:{:.3}", it.tally.rate(SILENT)))] {
                        td.figure { @if is_hit { (percent(it.tally.rate(SILENT))) } }
                        td.figure { @if is_hit { (count(it.tally.total())) } }
                        td.figure { (it.number) }
                        td { (it.text) }
                    }
                } }
            }
        }
    };
    html! { h3.path { (line(path, 300)) } (scroller("Source lines", rows)) }
}

/// A program that shows its progress writes each line over the last, with blanks to wipe it.
fn without_returns(text: &str) -> String {
    text.split(['\r', '\n']).filter(|line| !line.trim().is_empty()).collect::<Vec<_>>().join("\n")
}

fn finding(run: &Run, finding: &Fields) -> Markup {
    let [outcome, place, alike] = about_finding(finding);
    let stderr = if run.is_machine() { "kernel" } else { "stderr" };
    let columns =
        [("difference", "against golden"), ("ending", "ending"), ("stderr", stderr), ("backtrace", "backtrace")];
    html! {
        article.card {
            h3 { span.tag { i class={"swatch " (finding.text("outcome"))} {} (outcome) } code { (line(finding.text("fault"), 300)) } }
            dl.facts {
                @if !place.is_empty() { dt { "in" } dd { (place) } }
                @for (column, name) in columns.into_iter().filter(|(column, _)| !finding.text(column).trim().is_empty()) {
                    dt { (name) } dd class=(column) { (paragraph(&without_returns(finding.text(column)), 1000)) }
                }
                @if !alike.is_empty() { dt { "also" } dd { (alike) } }
            }
            (copyable("the replay command", &run.replay_command(finding)))
        }
    }
}

pub fn findings(run: &Run, campaign: &Campaign) -> Markup {
    let (first, others) = campaign.findings.split_at(FIRST.min(campaign.findings.len()));
    let cards = html! {
        @for it in first { (finding(run, it)) }
        @if !others.is_empty() { details { summary { (others.len()) " more" } @for it in others { (finding(run, it)) } } }
    };
    let mut remark = format!(
        "{}, the worst first. Faults that end alike in one place count as one.",
        some(campaign.finding_count as f64, "finding")
    );
    if campaign.finding_count > campaign.findings.len() {
        remark += &format!(" These are the first {}; the view injections has every fault.", campaign.findings.len());
    }
    section("Findings", &remark, cards)
}
