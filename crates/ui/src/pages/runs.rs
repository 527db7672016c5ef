//! The start page, which lists the results files and experiments in the served directory.

use super::layout::{heading, link, render_page, token_field};
use crate::blocking::run_blocking;
use crate::state::WebAppState;
use crate::workspace::{ListedResultsFile, ReportPreview};
use anyhow::Result;
use maud::{Markup, html};
use report::html::badge;
use std::time::SystemTime;
use web::HttpResponse;

/// How many of the latest results files get a preview. Older ones are only named, since a preview reads the file.
const MAX_PREVIEWS: usize = 100;

fn format_age(time: SystemTime) -> String {
    match time.elapsed().unwrap_or_default().as_secs() {
        ..60 => "just now".into(),
        seconds @ ..3600 => format!("{} min ago", seconds / 60),
        seconds @ ..86_400 => format!("{} h ago", seconds / 3600),
        _ => humantime::format_rfc3339(time).to_string().chars().take("2000-01-01".len()).collect(),
    }
}

fn entry(app: &WebAppState, file: &ListedResultsFile, preview: Option<&Result<ReportPreview, String>>) -> Markup {
    let name = &*file.name;
    let readable = preview.and_then(|preview| preview.as_ref().ok());
    let is_running = app.is_being_written(name);
    html! {
        li {
            input type="checkbox" name="file" value=(name) aria-label={"Compare " (name)};
            div {
                p {
                    a.title href=(link(app, if is_running { "/live" } else { "/report" }, &[("file", name)])) {
                        (readable.map_or(name, |preview| &preview.title))
                    }
                    @if is_running { span.badge.is-unfinished { "running" } } @else if let Some(preview) = readable { (badge(preview.verdict, preview.is_service)) }
                    small { (name) " · " (format_age(file.stamp.modified)) }
                }
                @match preview {
                    Some(Ok(preview)) => p { (preview.headline) },
                    Some(Err(reason)) => p.quiet { (reason) },
                    None => {}
                }
            }
            a href=(link(app, "/sql", &[("file", name)])) aria-label={"SQL on " (name)} { "SQL" }
        }
    }
}

pub async fn page(app: &WebAppState) -> Result<HttpResponse> {
    let workspace = app.workspace.clone();
    let (listing, previews) = run_blocking(move || {
        let listing = workspace.list();
        let previews: Vec<_> = listing.results.iter().take(MAX_PREVIEWS).map(|file| workspace.preview(file)).collect();
        Ok((listing, previews))
    })
    .await?;
    let actions = html! {
        @if listing.results.len() > 1 { button #compare form="runs" { "Compare those ticked" } }
        a.button.primary href=(link(app, "/edit", &[])) { "New experiment" }
    };
    let main = html! {
        (heading("Runs", html! { "in " (app.workspace.root.display()) }, actions))
        @if listing.results.is_empty() {
            p.empty { "No results here yet. Start an experiment, or run " code { "faultload inject" } " in this directory." }
        }
        form #runs action="/report" {
            (token_field(app))
            ul.entries { @for (index, file) in listing.results.iter().enumerate() {
                (entry(app, file, previews.get(index)))
            } }
        }
        @if !listing.experiments.is_empty() {
            section {
                h2 { "Experiments" }
                ul.files { @for name in &listing.experiments { li { a href=(link(app, "/edit", &[("path", name)])) { (name) } } } }
            }
        }
    };
    Ok(render_page(app, "/", "Runs", main))
}
