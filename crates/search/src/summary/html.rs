//! A search's summary as HTML, for its `report.html` and for the web page.

use super::{FailureSummary, SearchStatus, SearchSummary, SearchVerdict};
use humanize::format_count;
use maud::{Markup, html};
use report::ReportTable;
use report::html::{HtmlPageLayout, badge, section, table};
use results::VerdictStatus;

impl SearchSummary {
    fn verdict_status(&self) -> VerdictStatus {
        match self.verdict {
            SearchVerdict::Fail => VerdictStatus::Failed,
            SearchVerdict::Pass => VerdictStatus::Passed,
            SearchVerdict::Inconclusive if self.status == SearchStatus::Finished => VerdictStatus::Inconclusive,
            SearchVerdict::Inconclusive => VerdictStatus::Unfinished,
        }
    }

    /// Renders the failures and the coverage. `link` gives the address of a failure's experiment or report, from the
    /// failure and the extension `toml` or `html`.
    pub fn markup(&self, link: impl Fn(&FailureSummary, &str) -> String) -> Markup {
        let row = |(name, kind): (&String, &super::KindCoverage)| {
            vec![name.clone(), format_count(kind.tried as f64), format_count(kind.applied as f64)]
        };
        let kinds = ReportTable::new(&["kind", "schedules", "applied in"], self.kinds.iter().map(row));
        let left_out = self.inapplicable_kinds.iter().map(|(name, reason)| vec![name.clone(), reason.clone()]);
        let coverage = self.coverage().into_iter().map(|(label, text)| vec![label.to_owned(), text]);
        html! {
            @for failure in &self.failures {
                section {
                    h2 { "Failure " (failure.number) ": " (failure.claim()) }
                    ol { @for line in failure.fault_lines() { li { (line) } } }
                    p { (failure.reproduction()) " " (failure.discovery()) }
                    p {
                        a href=(link(failure, "toml")) { (failure.file_name("toml")) }
                        @if failure.has_report { " · " a href=(link(failure, "html")) { "Report on a failing run" } }
                    }
                }
            }
            (section("Coverage", "", table("Coverage", &ReportTable::new(&["what", "how much"], coverage))))
            (section("Kinds of fault", "", table("Kinds of fault", &kinds)))
            (section("Kinds that apply to no node", "", table("Left out", &ReportTable::new(&["kind", "reason"], left_out))))
        }
    }

    /// Renders the summary as a whole HTML document, which lies beside the failures' files.
    pub(crate) fn html(&self) -> String {
        HtmlPageLayout { title: &self.name, ..HtmlPageLayout::default() }.render(html! {
            header.finding {
                p { (badge(self.verdict_status(), true)) span { "Search · " b { (self.name) } } }
                h1 { (self.headline()) }
            }
            (self.markup(FailureSummary::file_name))
        })
    }
}
