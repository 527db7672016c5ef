//! The frame of a self-contained HTML page, with its styles and scripts inline, and the elements that all pages use.

use crate::report_tables::{ReportTable, TableCell};
use base64::prelude::{BASE64_STANDARD, Engine};
use humanize::sanitize_text;
use maud::{DOCTYPE, Markup, PreEscaped, html};
use results::VerdictStatus;
use sha2::{Digest, Sha256};

/// The tag near the start of every page, by which a file can be recognised as one of our reports.
pub const GENERATOR_META_TAG: &str = r#"<meta name="generator" content="faultload">"#;
/// A table with more rows than this scrolls.
const MAX_UNSCROLLED_ROWS: usize = 20;
/// A table cell with no more text than this is never wrapped.
const MAX_NOWRAP_BYTES: usize = 24;
/// A table of figures with no more columns than this does not take the full width of the page.
const MAX_SLIM_COLUMNS: usize = 4;
const ICON: &str = "data:image/svg+xml,%3Csvg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 16 16'%3E%3Cpath \
    d='M1 4h4l2 9 3-9h5' fill='none' stroke='%23d9480f' stroke-width='2.4' stroke-linejoin='round'/%3E%3C/svg%3E";

/// The frame around the content of an HTML report or of a page of `faultload ui`.
#[derive(Default)]
pub struct HtmlPageLayout<'a> {
    pub title: &'a str,
    /// The navigation that goes beside the logo at the top.
    pub menu: Markup,
    /// CSS that is added to the report's style sheet.
    pub style: &'static str,
    /// A script that runs after the report's. Only a page that has one may send requests to its server.
    pub script: Option<&'static str>,
}

impl HtmlPageLayout<'_> {
    /// Renders the whole HTML document around `main`.
    pub fn render(&self, main: Markup) -> String {
        let scripts: Vec<_> = [include_str!("../../assets/report.js")].into_iter().chain(self.script).collect();
        // With this content security policy, text that got past the escaping could still run and fetch nothing.
        let hash = |script| format!(" 'sha256-{}'", BASE64_STANDARD.encode(Sha256::digest(script)));
        let allowed: String = scripts.iter().map(hash).collect();
        let server = if self.script.is_some() { "'self'" } else { "'none'" };
        let policy = format!(
            "default-src 'none'; base-uri 'none'; img-src data:; style-src 'unsafe-inline'; script-src{allowed}; \
             connect-src {server}; form-action {server}"
        );
        let page = html! {
            (DOCTYPE)
            html lang="en" {
                head {
                    meta charset="utf-8";
                    (PreEscaped(GENERATOR_META_TAG))
                    meta http-equiv="Content-Security-Policy" content=(policy);
                    meta name="viewport" content="width=device-width, initial-scale=1";
                    title { (self.title) " · faultload" }
                    link rel="icon" href=(ICON);
                    style { (PreEscaped(include_str!("../../assets/report.css"))) (PreEscaped(self.style)) }
                }
                body {
                    header.top { span.brand { img src=(ICON) alt=""; "faultload" } (self.menu) }
                    main { (main) }
                    @for script in scripts { script type="module" { (PreEscaped(script)) } }
                }
            }
        };
        page.into_string() + "\n"
    }
}

/// Renders a verdict as a coloured badge. A word and a sign carry the meaning too, so it does not depend on colour.
pub fn badge(verdict: VerdictStatus, is_service: bool) -> Markup {
    // A campaign may well be expected to show harm, beside which "passed" would read oddly.
    let word = if verdict == VerdictStatus::Passed && !is_service { "as expected" } else { verdict.name() };
    html! { span class={"badge is-" (verdict.name())} { (word) } }
}

/// Wraps content in a box that scrolls, and that takes the focus so that it can be scrolled with the keyboard.
pub fn scrollable(name: &str, content: Markup) -> Markup {
    html! { .scroller tabindex="0" role="group" aria-label=(name) { (content) } }
}

/// Renders a table, or nothing if it has no rows. `name` labels it for screen readers.
pub fn table(name: &str, table: &ReportTable) -> Markup {
    table_with_charts(name, table, None)
}

fn cell_content(cell: &TableCell, is_numeric: bool) -> Markup {
    match &cell.annotation {
        Some(annotation) if is_numeric => html! {
            (cell.text) @if let Some(mark) = cell.mark { " " (mark) } " " small { (annotation) }
        },
        _ => html! { (cell) },
    }
}

/// Renders a table with a small chart after the first cell of each row. `chart` gets the index of the row.
pub(crate) fn table_with_charts(name: &str, table: &ReportTable, chart: Option<&dyn Fn(usize) -> Markup>) -> Markup {
    if table.rows.is_empty() {
        return html! {};
    }
    let is_numeric: Vec<_> = (0..table.header.len()).map(|column| table.is_numeric(column)).collect();
    let is_slim = chart.is_none() && table.header.len() <= MAX_SLIM_COLUMNS && is_numeric.last() == Some(&true);
    let content = html! {
        table.long[table.rows.len() > MAX_UNSCROLLED_ROWS].slim[is_slim] {
            thead { tr { @for (column, heading) in table.header.iter().enumerate() {
                @let colspan = (column == 0 && chart.is_some()).then_some(2);
                th.figure[is_numeric[column]] scope="col" colspan=[colspan] { (heading) }
            } } }
            tbody { @for (index, row) in table.rows.iter().enumerate() {
                tr.sequel[row[0].text.is_empty()] {
                    th scope="row" { span { (row[0]) } }
                    @if let Some(chart) = chart { td.picture { (chart(index)) } }
                    @for (cell, &is_numeric) in row.iter().zip(&is_numeric).skip(1) {
                        td.figure[is_numeric].brief[cell.to_string().len() <= MAX_NOWRAP_BYTES] { (cell_content(cell, is_numeric)) }
                    }
                }
            } }
        }
    };
    scrollable(name, content)
}

/// Renders a section with a title and an optional remark, or nothing if the content is empty.
pub fn section(title: &str, remark: &str, content: Markup) -> Markup {
    html! {
        @if !content.0.is_empty() {
            section { h2 { (title) } @if !remark.is_empty() { p.remark { (remark) } } (content) }
        }
    }
}

/// Renders text with a button that copies it. `what` names the text for screen readers.
pub fn copyable(what: &str, text: &str) -> Markup {
    html! {
        .copyable {
            pre { code { (sanitize_text(text.trim_end(), 1 << 20)) } }
            button type="button" data-copy aria-label={"Copy " (what)} { "Copy" }
        }
    }
}
