//! The list of results files and experiments.

use super::{framed, heading, link, token_field};
use crate::workspace::Outline;
use crate::{Site, aside};
use anyhow::Result;
use maud::{Markup, html};
use proxy::web::Response;
use report::html::badge;
use std::time::SystemTime;

/// The older ones are listed without their findings, which take reading.
const MOST_OUTLINED: usize = 100;

fn age(time: SystemTime) -> String {
    match time.elapsed().unwrap_or_default().as_secs() {
        ..60 => "just now".into(),
        seconds @ ..3600 => format!("{} min ago", seconds / 60),
        seconds @ ..86_400 => format!("{} h ago", seconds / 3600),
        _ => humantime::format_rfc3339(time).to_string().chars().take("2000-01-01".len()).collect(),
    }
}

fn entry(site: &Site, name: &str, time: SystemTime, outline: Option<&Result<Outline, String>>) -> Markup {
    let (found, is_running) =
        (outline.and_then(|it| it.as_ref().ok()), site.running().is_some_and(|job| job.results == name));
    html! {
        li {
            input type="checkbox" name="file" value=(name) aria-label={"Compare " (name)};
            div {
                p {
                    a.title href=(link(site, if is_running { "/live" } else { "/report" }, &[("file", name)])) {
                        (found.map_or(name, |outline| &outline.title))
                    }
                    @if is_running { span.badge.is-unfinished { "running" } } @else if let Some(it) = found { (badge(it.verdict)) }
                    small { (name) " · " (age(time)) }
                }
                @match outline { Some(Ok(it)) => p { (it.finding) }, Some(Err(reason)) => p.quiet { (reason) }, None => {} }
            }
            a href=(link(site, "/sql", &[("file", name)])) aria-label={"SQL on " (name)} { "SQL" }
        }
    }
}

pub async fn page(site: &Site) -> Result<Response> {
    let workspace = site.workspace.clone();
    let (listing, outlines) = aside(move || {
        let listing = workspace.list();
        let outlines = listing.results.iter().take(MOST_OUTLINED).map(|(name, stamp)| workspace.outline(name, *stamp));
        let outlines: Vec<_> = outlines.collect();
        Ok((listing, outlines))
    })
    .await?;
    let actions = html! {
        @if listing.results.len() > 1 { button #compare form="runs" { "Compare those ticked" } }
        a.button.primary href=(link(site, "/edit", &[])) { "New experiment" }
    };
    let main = html! {
        (heading("Runs", html! { "in " (site.workspace.root.display()) }, actions))
        @if listing.results.is_empty() {
            p.empty { "No results here yet. Start an experiment, or run " code { "faultload inject" } " in this directory." }
        }
        form #runs action="/report" {
            (token_field(site))
            ul.entries { @for (index, (name, (time, _))) in listing.results.iter().enumerate() {
                (entry(site, name, *time, outlines.get(index)))
            } }
        }
        @if !listing.experiments.is_empty() {
            section {
                h2 { "Experiments" }
                ul.files { @for name in &listing.experiments { li { a href=(link(site, "/edit", &[("path", name)])) { (name) } } } }
            }
        }
    };
    Ok(framed(site, "/", "Runs", main))
}
