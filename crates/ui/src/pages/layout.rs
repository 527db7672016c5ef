//! The parts that all pages share: the menu, the heading, and links that carry the access token.

use crate::state::WebAppState;
use maud::{Markup, html};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use report::html::HtmlPageLayout;
use web::HttpResponse;

/// The path and the label of each entry in the menu.
const MENU: [(&str, &str); 4] = [("/", "Runs"), ("/edit", "Editor"), ("/live", "Live"), ("/sql", "SQL")];

/// Builds the address of a page from its path, its query parameters and the access token.
pub fn link(app: &WebAppState, path: &str, parameters: &[(&str, &str)]) -> String {
    let pair = |(name, value): &(&str, &str)| format!("{name}={}&", utf8_percent_encode(value, NON_ALPHANUMERIC));
    format!("{path}?{}token={}", parameters.iter().map(pair).collect::<String>(), app.token)
}

/// Renders the hidden field that carries the access token in a form that leads to another page.
pub fn token_field(app: &WebAppState) -> Markup {
    html! { input type="hidden" name="token" value=(app.token); }
}

/// Wraps `main` in a whole HTML page, whose menu highlights the entry with the path `menu_path`.
pub fn render_page(app: &WebAppState, menu_path: &str, title: &str, main: Markup) -> HttpResponse {
    let menu = html! {
        nav aria-label="Pages" { @for (path, name) in MENU {
            a href=(link(app, path, &[])) aria-current=[(path == menu_path).then_some("page")] { (name) }
        } }
    };
    let page = HtmlPageLayout {
        title,
        menu,
        style: include_str!("../../assets/ui.css"),
        script: Some(include_str!("../../assets/ui.js")),
    };
    HttpResponse { status: 200, content_type: "text/html; charset=utf-8", body: page.render(main) }
}

/// Renders a page's title, with a remark under it and buttons beside it.
pub fn heading(title: &str, remark: Markup, actions: Markup) -> Markup {
    html! { header.heading { div { h1 { (title) } p { (remark) } } .actions { (actions) } } }
}

pub fn error_page(app: &WebAppState, status: u16, reason: &str) -> HttpResponse {
    let back = html! { a.button href=(link(app, "/", &[])) { "Back to the runs" } };
    let main = html! { (heading("That did not work", html! {}, back)) p.message.is-failed role="alert" { (reason) } };
    HttpResponse { status, ..render_page(app, "", "Error", main) }
}
