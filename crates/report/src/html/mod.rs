//! A report as one HTML file that needs nothing else. `maud` escapes all that is put into it.

mod campaign;
mod charts;
mod findings;
mod overview;
mod page;
mod sensors;
mod service;
mod timeline;
mod watch;

pub use page::{Page, SIGNATURE, badge, scroller};
pub use watch::Watch;

use crate::digest::{Detail, Report, Run, Verdict};
use crate::sheets;
use crate::words::{line, paragraph};
use maud::{Markup, html};
use page::{copyable, section, table};

/// In bytes. The runs that come after so much has been written get no pictures.
const ROOM: usize = 3_000_000;

fn headlines(run: &Run) -> Markup {
    let is_harm = |name: &str, value: &str| match name {
        "lost writes" | "violations" | "leaked" | "damaged" => value != "0",
        _ => matches!((name, value), ("linearizable", "no") | ("recovery", "never")),
    };
    html! {
        dl.tiles { @for [name, value, remark] in sheets::headlines(run) {
            div { dt { (name) } dd.harm[is_harm(&name, &value)] { (value) small { (remark) } } }
        } }
    }
}

fn checks(run: &Run) -> Markup {
    let notes = run.notes.iter().filter(|(_, fails)| !fails);
    let items = html! {
        @for (condition, held) in &run.expectations {
            li class=(if *held { "is-passed" } else { "is-failed" }) {
                b { (if *held { "Held" } else { "Did not hold" }) } code { (line(condition, 1000)) }
            }
        }
        @for objection in run.objections().iter().take(20) { li.is-failed { b { (sheets::objection_label(run)) } span { (paragraph(objection, 2000)) } } }
        @for (note, _) in notes.take(20) { li.is-measured { b { "Note" } span { (paragraph(note, 2000)) } } }
    };
    html! { @if !items.0.is_empty() { ul.checks { (items) } } }
}

fn setting(run: &Run, has_room: bool) -> Markup {
    let content = html! {
        @if let Some(command) = run.invocation() { (copyable("the command", &command)) }
        dl.facts { @for (name, value) in sheets::setting(run) { dt { (name) } dd { (value) } } }
        (table("Hosts", &sheets::hosts(run)))
        @if let Some(text) = sheets::experiment(run).filter(|_| has_room) {
            details { summary { "The experiment's file" } (copyable("the experiment", text)) }
        }
    };
    section("To repeat it", "", content)
}

fn body(run: &Run, has_room: bool) -> Markup {
    html! {
        (headlines(run))
        (checks(run))
        @match run.detail.as_ref().filter(|_| has_room) {
            Some(Detail::Campaign(detail)) => (campaign::sections(run, detail)),
            Some(Detail::Service(detail)) => (service::sections(run, detail)),
            None => p.remark { "To keep the report small, this run has no pictures. " code { "faultload query" } " has all its rows." },
        }
        (setting(run, has_room))
    }
}

impl Report {
    fn each_run(&self) -> Markup {
        let (mut bodies, mut size) = (vec![Markup::default(); self.runs.len()], 0);
        let mut failures_first: Vec<_> = self.runs.iter().zip(&mut bodies).collect();
        failures_first.sort_by_key(|(run, _)| run.verdict() != Verdict::Failed);
        for (run, markup) in failures_first {
            *markup = body(run, size < ROOM);
            size += markup.0.len();
        }
        let first_failed = self.runs.iter().position(|run| run.verdict() == Verdict::Failed);
        html! {
            @for (index, (run, body)) in self.runs.iter().zip(bodies).enumerate() {
                details.run id={"run-" (index + 1)} open[self.runs.len() == 2 || first_failed == Some(index)] {
                    summary { h2 { (line(&run.label, 200)) } (badge(run.verdict())) span { (run.finding()) } }
                    (body)
                }
            }
        }
    }

    /// What goes inside a [`Page`].
    pub fn markup(&self) -> Markup {
        let kind = if self.is_of_service() { "Service experiment" } else { "Fault campaign" };
        html! {
            header.finding {
                p { (badge(self.verdict())) span { (kind) " · " b { (self.title()) } } }
                h1 { (self.finding()) }
            }
            @if let Some(comparison) = &self.comparison {
                (overview::sections(&self.runs, comparison))
                (self.each_run())
            } @else {
                (body(&self.runs[0], true))
            }
        }
    }

    pub fn html(&self) -> String {
        Page { title: &self.title(), ..Page::default() }.around(self.markup())
    }
}
