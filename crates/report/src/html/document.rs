//! Puts the HTML report together from its headline, its comparison and its runs.

use super::page::{HtmlPageLayout, badge};
use super::{overview, run, verdict};
use crate::headline::run_headline;
use crate::results_report::ResultsReport;
use digest::run::RunReport;
use humanize::sanitize_line;
use maud::{Markup, html};

/// Once the runs' sections have reached this size, the remaining runs get no charts.
const MAX_DETAIL_BYTES: usize = 3_000_000;

/// Renders a collapsible section for each run. Failed runs have the first claim on the room for charts.
fn run_sections(runs: &[RunReport]) -> Markup {
    let mut bodies = vec![Markup::default(); runs.len()];
    let mut failures_first: Vec<_> = runs.iter().zip(&mut bodies).collect();
    failures_first.sort_by_key(|(run, _)| !run.has_failed());
    let mut size = 0;
    for (run, body) in failures_first {
        *body = run::body(run, size < MAX_DETAIL_BYTES);
        size += body.0.len();
    }
    let first_failed = runs.iter().position(RunReport::has_failed);
    html! {
        @for (index, (run, body)) in runs.iter().zip(bodies).enumerate() {
            details.run id={"run-" (index + 1)} open[runs.len() == 2 || first_failed == Some(index)] {
                summary { h2 { (sanitize_line(&run.label, 200)) } (badge(run.verdict.status, run.service().is_some())) span { (run_headline(run)) } }
                (body)
            }
        }
    }
}

impl ResultsReport {
    /// Renders the report's content without the [`HtmlPageLayout`] around it.
    pub fn markup(&self) -> Markup {
        let kind = if self.is_service() { "Service experiment" } else { "Fault campaign" };
        html! {
            header.finding {
                p { (badge(self.verdict(), self.is_service())) span { (kind) " · " b { (self.title()) } } }
                h1 { (self.headline()) }
            }
            @if let Some(comparison) = &self.comparison {
                (verdict::violations_of_runs(&self.runs))
                (overview::sections(&self.runs, comparison))
                (run_sections(&self.runs))
            } @else {
                (run::body(&self.runs[0], true))
            }
        }
    }

    /// Renders the report as a complete HTML document.
    pub fn html(&self) -> String {
        HtmlPageLayout { title: &self.title(), ..HtmlPageLayout::default() }.render(self.markup())
    }
}
