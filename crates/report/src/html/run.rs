//! The HTML for one run: its key figures, its checks, its details, and how to repeat it.

use super::page::{copyable, section, table};
use super::{campaign, service, verdict};
use crate::report_tables::run::{
    experiment_text, failure_label, key_figures, listed_expectations, listed_failures, reproduction_info,
};
use crate::report_tables::service::hosts;
use digest::run::RunReport;
use humanize::{sanitize_line, sanitize_text};
use maud::{Markup, html};
use results::CheckedExpectation;

const MAX_NOTES: usize = 20;

pub fn key_figure_tiles(run: &RunReport) -> Markup {
    html! {
        dl.tiles { @for figure in key_figures(run) {
            div { dt { (figure.name) } dd.harm[figure.shows_harm] { (figure.value) small { (figure.remark) } } }
        } }
    }
}

/// Lists the run's expectations, the other reasons for its verdict, and its notes.
fn checks(run: &RunReport) -> Markup {
    let items = html! {
        @for CheckedExpectation { condition, held } in listed_expectations(run) {
            li class=(if *held { "is-passed" } else { "is-failed" }) {
                b { (if *held { "Held" } else { "Did not hold" }) } code { (sanitize_line(condition, 1000)) }
            }
        }
        @for message in listed_failures(run).iter().take(MAX_NOTES) {
            li.is-failed { b { (failure_label(run)) } span { (sanitize_text(message, 2000)) } }
        }
        @for note in run.merged_notes().iter().filter(|note| note.is_caveat()).take(MAX_NOTES) {
            li.is-measured { b { "Note" } span { (sanitize_text(&note.note, 2000)) } }
        }
    };
    html! { @if !items.0.is_empty() { ul.checks { (items) } } }
}

fn reproduction_section(run: &RunReport, has_room: bool) -> Markup {
    let content = html! {
        @if let Some(command) = run.rerun_command() { (copyable("the command", &command)) }
        dl.facts { @for (label, value) in reproduction_info(run) { dt { (label) } dd { (value) } } }
        @if let Some(service) = run.service() { (table("Hosts", &hosts(service))) }
        @if let Some(text) = experiment_text(run).filter(|_| has_room) {
            details { summary { "The experiment's file" } (copyable("the experiment", text)) }
        }
    };
    section("To repeat it", "", content)
}

fn detail_sections(run: &RunReport) -> Option<Markup> {
    if let Some((campaign, detail)) = run.campaign_with_detail() {
        return Some(campaign::sections(run, campaign, detail));
    }
    run.service_with_detail().map(|(service, detail)| service::sections(service, detail))
}

/// Renders everything about one run. Without `has_room`, the charts and the experiment's text are left out.
pub fn body(run: &RunReport, has_room: bool) -> Markup {
    let detail = if has_room { detail_sections(run) } else { None };
    html! {
        @if run.service().is_some() { (verdict::reasons(run)) }
        (key_figure_tiles(run))
        (checks(run))
        @match detail {
            Some(sections) => (sections),
            None => p.remark {
                "To keep the report small, this run has no pictures. " code { "faultload query" } " has all its rows."
            },
        }
        (reproduction_section(run, has_room))
    }
}
