//! What every page has: its head, its style and its script, all inside it.

use crate::ReportStatus;
use crate::humanize::sanitize_text;
use crate::report_tables::ReportTable;
use base64::prelude::{BASE64_STANDARD, Engine};
use maud::{DOCTYPE, Markup, PreEscaped, html};
use sha2::{Digest, Sha256};

/// Near the start of every page.
pub const GENERATOR_META_TAG: &str = r#"<meta name="generator" content="faultload">"#;
/// A longer table scrolls, and a cell of no more letters stays on one line.
const MAX_UNSCROLLED_ROWS: usize = 20;
const MAX_NOWRAP_CHARS: usize = 24;
const ICON: &str = "data:image/svg+xml,%3Csvg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 16 16'%3E%3Cpath \
    d='M1 4h4l2 9 3-9h5' fill='none' stroke='%23d9480f' stroke-width='2.4' stroke-linejoin='round'/%3E%3C/svg%3E";

#[derive(Default)]
pub struct HtmlPage<'a> {
    pub title: &'a str,
    /// Beside the name at the top.
    pub menu: Markup,
    /// Besides a report's own. Only a page with a script of its own may talk to its server.
    pub style: &'static str,
    pub script: Option<&'static str>,
}

impl HtmlPage<'_> {
    pub fn render(&self, main: Markup) -> String {
        let scripts: Vec<_> = [include_str!("../../assets/report.js")].into_iter().chain(self.script).collect();
        // Should any text ever get past the escaping, it could still run nothing and fetch nothing.
        let allowed: String =
            scripts.iter().map(|it| format!(" 'sha256-{}'", BASE64_STANDARD.encode(Sha256::digest(it)))).collect();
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

/// It says in a word and a sign what its colour does.
pub fn badge(verdict: ReportStatus) -> Markup {
    // A run may well be expected to show harm, beside which "passed" would read oddly.
    let word = if verdict == ReportStatus::Passed { "as expected" } else { verdict.name() };
    html! { span class={"badge is-" (verdict.name())} { (word) } }
}

/// What scrolls has to take the keyboard.
pub fn scrollable(name: &str, content: Markup) -> Markup {
    html! { .scroller tabindex="0" role="group" aria-label=(name) { (content) } }
}

pub fn table(name: &str, sheet: &ReportTable) -> Markup {
    table_with_charts(name, sheet, None)
}

/// With a picture in each row, after its name.
pub(crate) fn table_with_charts(name: &str, sheet: &ReportTable, picture: Option<&dyn Fn(usize) -> Markup>) -> Markup {
    let is_numeric: Vec<_> = (0..sheet.header.len()).map(|column| sheet.is_numeric(column)).collect();
    let cell = |column: usize, text: &str| {
        // An interval goes beneath its figure, in smaller type.
        match text.split_once(" (").and_then(|(figure, rest)| Some((figure, rest.split_once(')')?))) {
            Some((figure, (interval, mark))) if is_numeric[column] => {
                html! { (figure) (mark) " " small { (interval) } }
            }
            _ => html! { (text) },
        }
    };
    let table = html! {
        table.long[sheet.rows.len() > MAX_UNSCROLLED_ROWS].slim[picture.is_none() && sheet.header.len() <= 4 && is_numeric[is_numeric.len() - 1]] {
            thead { tr { @for (column, name) in sheet.header.iter().enumerate() {
                th.figure[is_numeric[column]] scope="col" colspan=[picture.filter(|_| column == 0).map(|_| 2)] { (name) }
            } } }
            tbody { @for (index, row) in sheet.rows.iter().enumerate() {
                tr.sequel[row[0].is_empty()] {
                    th scope="row" { span { (row[0]) } }
                    @if let Some(picture) = picture { td.picture { (picture(index)) } }
                    @for (column, text) in row.iter().enumerate().skip(1) { td.figure[is_numeric[column]].brief[text.len() <= MAX_NOWRAP_CHARS] { (cell(column, text)) } }
                }
            } }
        }
    };
    html! { @if !sheet.rows.is_empty() { (scrollable(name, table)) } }
}

/// A part with a title, unless it has no content.
pub(crate) fn section(title: &str, remark: &str, content: Markup) -> Markup {
    html! {
        @if !content.0.is_empty() {
            section { h2 { (title) } @if !remark.is_empty() { p.remark { (remark) } } (content) }
        }
    }
}

/// Text to be pasted elsewhere.
pub(crate) fn copyable(what: &str, text: &str) -> Markup {
    html! {
        .copyable {
            pre { code { (sanitize_text(text.trim_end(), 1 << 20)) } }
            button type="button" data-copy aria-label={"Copy " (what)} { "Copy" }
        }
    }
}
