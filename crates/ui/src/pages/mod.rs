//! A file for each page, with the actions that its script asks for.

pub mod editor;
pub mod live;
pub mod reports;
pub mod runs;
pub mod sql;

use crate::WebAppState;
use maud::{Markup, html};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use report::html::HtmlPage;
use web::HttpResponse;

const MENU: [(&str, &str); 4] = [("/", "Runs"), ("/edit", "Editor"), ("/live", "Live"), ("/sql", "SQL")];

pub fn link(app: &WebAppState, path: &str, parameters: &[(&str, &str)]) -> String {
    let pair = |(name, value): &(&str, &str)| format!("{name}={}&", utf8_percent_encode(value, NON_ALPHANUMERIC));
    format!("{path}?{}token={}", parameters.iter().map(pair).collect::<String>(), app.token)
}

/// For a form that leads to another page.
fn token_field(app: &WebAppState) -> Markup {
    html! { input type="hidden" name="token" value=(app.token); }
}

/// `own` is the path of the menu's entry that the page belongs to.
fn render_page(app: &WebAppState, own: &str, title: &str, main: Markup) -> HttpResponse {
    let menu = html! {
        nav aria-label="Pages" { @for (path, name) in MENU {
            a href=(link(app, path, &[])) aria-current=[(path == own).then_some("page")] { (name) }
        } }
    };
    let (style, script) = (include_str!("../../assets/ui.css"), Some(include_str!("../../assets/ui.js")));
    HttpResponse {
        status: 200,
        content_type: "text/html; charset=utf-8",
        body: HtmlPage { title, menu, style, script }.render(main),
    }
}

fn heading(title: &str, remark: Markup, actions: Markup) -> Markup {
    html! { header.heading { div { h1 { (title) } p { (remark) } } .actions { (actions) } } }
}

pub fn error_page(app: &WebAppState, status: u16, reason: &str) -> HttpResponse {
    let back = html! { a.button href=(link(app, "/", &[])) { "Back to the runs" } };
    let main = html! { (heading("That did not work", html! {}, back)) p.message.is-failed role="alert" { (reason) } };
    HttpResponse { status, ..render_page(app, "", "Error", main) }
}
