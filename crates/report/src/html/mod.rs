//! A report as one HTML file that needs nothing else. `maud` escapes all that is put into it.

mod campaign;
mod charts;
mod findings;
mod live_view;
mod overview;
mod page;
mod sensors;
mod service;
mod timeline;

pub use live_view::LiveRunView;
pub use page::{GENERATOR_META_TAG, HtmlPage, badge, scrollable};

use crate::digest::{ReportStatus, ResultsReport, RunReport, RunReportDetail};
use crate::humanize::{sanitize_line, sanitize_text};
use crate::report_tables;
use maud::{Markup, html};
use page::{copyable, section, table};

/// In bytes. The runs that come after so much has been written get no pictures.
const MAX_DETAIL_BYTES: usize = 3_000_000;

fn key_figures(run: &RunReport) -> Markup {
    let is_harm = |name: &str, value: &str| match name {
        "lost writes" | "violations" | "leaked" | "damaged" => value != "0",
        _ => matches!((name, value), ("linearizable", "no") | ("recovery", "never")),
    };
    html! {
        dl.tiles { @for [name, value, remark] in report_tables::key_figures(run) {
            div { dt { (name) } dd.harm[is_harm(&name, &value)] { (value) small { (remark) } } }
        } }
    }
}

fn checks(run: &RunReport) -> Markup {
    let notes = run.notes.iter().filter(|(_, fails)| !fails);
    let items = html! {
        @for (condition, held) in &run.expectations {
            li class=(if *held { "is-passed" } else { "is-failed" }) {
                b { (if *held { "Held" } else { "Did not hold" }) } code { (sanitize_line(condition, 1000)) }
            }
        }
        @for failure_reason in run.failure_reasons().iter().take(20) { li.is-failed { b { (report_tables::failure_label(run)) } span { (sanitize_text(failure_reason, 2000)) } } }
        @for (note, _) in notes.take(20) { li.is-measured { b { "Note" } span { (sanitize_text(note, 2000)) } } }
    };
    html! { @if !items.0.is_empty() { ul.checks { (items) } } }
}

fn reproduction_section(run: &RunReport, has_room: bool) -> Markup {
    let content = html! {
        @if let Some(command) = run.rerun_command() { (copyable("the command", &command)) }
        dl.facts { @for (name, value) in report_tables::reproduction_info(run) { dt { (name) } dd { (value) } } }
        (table("Hosts", &report_tables::hosts(run)))
        @if let Some(text) = report_tables::experiment_text(run).filter(|_| has_room) {
            details { summary { "The experiment's file" } (copyable("the experiment", text)) }
        }
    };
    section("To repeat it", "", content)
}

fn body(run: &RunReport, has_room: bool) -> Markup {
    html! {
        (key_figures(run))
        (checks(run))
        @match run.detail.as_ref().filter(|_| has_room) {
            Some(RunReportDetail::Campaign(detail)) => (campaign::sections(run, detail)),
            Some(RunReportDetail::Service(detail)) => (service::sections(run, detail)),
            None => p.remark { "To keep the report small, this run has no pictures. " code { "faultload query" } " has all its rows." },
        }
        (reproduction_section(run, has_room))
    }
}

impl ResultsReport {
    fn run_sections(&self) -> Markup {
        let (mut bodies, mut size) = (vec![Markup::default(); self.runs.len()], 0);
        let mut failures_first: Vec<_> = self.runs.iter().zip(&mut bodies).collect();
        failures_first.sort_by_key(|(run, _)| run.verdict() != ReportStatus::Failed);
        for (run, markup) in failures_first {
            *markup = body(run, size < MAX_DETAIL_BYTES);
            size += markup.0.len();
        }
        let first_failed = self.runs.iter().position(|run| run.verdict() == ReportStatus::Failed);
        html! {
            @for (index, (run, body)) in self.runs.iter().zip(bodies).enumerate() {
                details.run id={"run-" (index + 1)} open[self.runs.len() == 2 || first_failed == Some(index)] {
                    summary { h2 { (sanitize_line(&run.label, 200)) } (badge(run.verdict())) span { (run.headline()) } }
                    (body)
                }
            }
        }
    }

    /// What goes inside a [`Page`].
    pub fn markup(&self) -> Markup {
        let kind = if self.is_service() { "Service experiment" } else { "Fault campaign" };
        html! {
            header.finding {
                p { (badge(self.verdict())) span { (kind) " · " b { (self.title()) } } }
                h1 { (self.headline()) }
            }
            @if let Some(comparison) = &self.comparison {
                (overview::sections(&self.runs, comparison))
                (self.run_sections())
            } @else {
                (body(&self.runs[0], true))
            }
        }
    }

    pub fn html(&self) -> String {
        HtmlPage { title: &self.title(), ..HtmlPage::default() }.render(self.markup())
    }
}
