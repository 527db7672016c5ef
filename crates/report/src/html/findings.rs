//! The parts of a campaign's report that a programmer acts on: annotated source lines, and faults to replay.

use super::page::{copyable, scrollable, section};
use crate::report_tables::campaign::{CampaignFindingDescription, describe_finding};
use crate::report_tables::crash::{self, CrashDrawingLine};
use crate::report_tables::interleaving;
use digest::findings::{CampaignFinding, WorstCampaignFindings};
use digest::run::RunReport;
use digest::sources::AnnotatedSourceFile;
use humanize::{format_count, format_percent, pluralize, sanitize_line, sanitize_text};
use maud::{Markup, html};
use results::InjectionOutcome::Silent;
use results::{CallPersistence, CrashStateCall, InterleavingStepRole, ShrunkInterleaving};

/// How many findings are shown at once. The others are in a collapsed section.
const EXPANDED_FINDINGS: usize = 5;

/// Renders an excerpt of a source file, with each line shaded by its rate of silent faults.
pub fn source_listing(AnnotatedSourceFile { path, lines, omitted_reason }: &AnnotatedSourceFile) -> Markup {
    let rows = html! {
        table.source {
            thead { tr {
                th.figure { "silent rate" } th.figure { "faults" } th.figure { "line" }
                th { (omitted_reason.unwrap_or("source")) }
            } }
            @for adjacent_lines in lines.chunk_by(|one, next| one.number + 1 == next.number || omitted_reason.is_some()) {
                tbody { @for line in adjacent_lines {
                    @let has_faults = line.counts.total() > 0.0;
                    tr style=[has_faults.then(|| format!("--rate:{:.3}", line.counts.rate(Silent)))] {
                        td.figure { @if has_faults { (format_percent(line.counts.rate(Silent))) } }
                        td.figure { @if has_faults { (format_count(line.counts.total())) } }
                        td.figure { (line.number) }
                        td { (line.text) }
                    }
                } }
            }
        }
    };
    html! { h3.path { (sanitize_line(path, 300)) } (scrollable("Source lines", rows)) }
}

/// Turns carriage returns into line breaks, and drops blank lines. A program that shows its progress writes each line
/// over the last, and wipes it with blanks.
fn split_carriage_returns(text: &str) -> String {
    text.split(['\r', '\n']).filter(|line| !line.trim().is_empty()).collect::<Vec<_>>().join("\n")
}

/// Draws the calls around a crash state in their order, each with a box that is as full as the call is on the disk.
fn crash_drawing(calls: &[CrashStateCall]) -> Markup {
    let class = |persistence| match persistence {
        CallPersistence::OnDisk => "saved",
        CallPersistence::Torn => "torn",
        CallPersistence::Lost => "unsaved",
        CallPersistence::Returned => "returned",
        CallPersistence::NotMade => "unmade",
    };
    html! {
        @if !calls.is_empty() {
            ol.calls aria-label="The calls around the crash, and which of them had reached the disk" {
                @for line in crash::drawing_lines(calls) {
                    @match line {
                        CrashDrawingLine::Call(call) => li.(class(call.persistence)).blamed[call.is_blamed] {
                            span.fate { i {} (crash::persistence_label(call.persistence)) }
                            span {
                                code { (sanitize_line(&call.call, 200)) } " "
                                small { (sanitize_line(call.place.as_deref().unwrap_or_default(), 100)) }
                            }
                        },
                        CrashDrawingLine::Gap(count) => li.skipped { span {} span { (crash::describe_gap(count)) } },
                        CrashDrawingLine::Crash => li.cut { "the crash" },
                    }
                }
            }
        }
    }
}

/// Draws the threads of a shrunk schedule side by side.
fn interleaving_drawing(shrunk: &ShrunkInterleaving) -> Markup {
    let threads = interleaving::threads(shrunk);
    let class = |role| match role {
        InterleavingStepRole::Context => "context",
        InterleavingStepRole::Involved => "involved",
        InterleavingStepRole::ForcedSwitch => "switch",
        InterleavingStepRole::Failure => "failure",
    };
    let table = html! {
        table.threads {
            thead { tr { @for thread in &threads { th { "thread " (thread) } } } }
            tbody { @for step in &shrunk.steps {
                @if let Some(gap) = interleaving::describe_gap(step) { tr { td.context colspan=(threads.len()) { (gap) } } }
                tr { @for &thread in &threads {
                    @if thread == step.thread {
                        td.(class(step.role)) {
                            (sanitize_line(&step.action, 200)) " "
                            small { (sanitize_line(step.place.as_deref().unwrap_or_default(), 100)) }
                        }
                    } @else { td {} }
                } }
            } }
        }
    };
    scrollable("What each thread does, in order", table)
}

fn finding_card(run: &RunReport, finding: &CampaignFinding) -> Markup {
    let CampaignFindingDescription { title, outcome, ending, similar_faults, .. } = describe_finding(finding);
    let example = &finding.example;
    let fact = |label: &str, class: &str, text: &str| {
        html! {
            @if !text.trim().is_empty() {
                dt { (label) } dd class=(class) { (sanitize_text(&split_carriage_returns(text), 1000)) }
            }
        }
    };
    html! {
        article.card {
            h3 {
                code { (title) }
                span.tag { i class={"swatch " (example.outcome.name())} {} (outcome) }
            }
            dl.facts {
                (fact("fault", "fault", &example.fault))
                (fact("switches", "fault", &interleaving::sentences(finding.interleaving.as_ref()).join("\n")))
                (fact(if finding.calls.is_empty() { "against golden" } else { "then" }, "difference", &example.difference))
                (fact("ending", "ending", &ending))
                (fact(if run.is_machine() { "kernel" } else { "stderr" }, "stderr", &example.stderr))
                (fact("backtrace", "backtrace", &example.backtrace))
                @if !similar_faults.is_empty() { dt { "also" } dd { (similar_faults) } }
            }
            (crash_drawing(&finding.calls))
            @if let Some(shrunk) = &finding.interleaving { (interleaving_drawing(shrunk)) }
            (copyable("the replay command", &run.replay_command(example.id)))
        }
    }
}

pub fn findings(run: &RunReport, WorstCampaignFindings { shown, total }: &WorstCampaignFindings) -> Markup {
    let (expanded, collapsed) = shown.split_at(EXPANDED_FINDINGS.min(shown.len()));
    let cards = html! {
        @for finding in expanded { (finding_card(run, finding)) }
        @if !collapsed.is_empty() {
            details { summary { (collapsed.len()) " more" } @for finding in collapsed { (finding_card(run, finding)) } }
        }
    };
    let count = pluralize(*total as f64, "finding");
    let mut remark = format!("{count}, the worst first. Faults that end alike in one place count as one.");
    if *total > shown.len() {
        remark += &format!(" These are the first {}; the view injections has every fault.", shown.len());
    }
    section("Findings", &remark, cards)
}
