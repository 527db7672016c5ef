//! The live page, which starts a run or a search, shows it while it goes on, and stops it.

use super::layout::{heading, link, render_page};
use super::manual_faults;
use crate::blocking::run_blocking;
use crate::control_client::{ControlApiFaultStatus, ExperimentProgress};
use crate::state::WebAppState;
use crate::subprocess::{RunProcessExit, StartRunRequest, WebLaunchedRun};
use anyhow::{Context, Result, bail, ensure};
use maud::{Markup, html};
use report::html::{LiveRunHtmlView, scrollable};
use search::{FailureSummary, SearchSummary};
use serde_json::{Value, json};
use std::path::Path;
use std::rc::Rc;
use std::sync::PoisonError;
use web::HttpResponse;

/// A copy of what the live view of a run shows at one moment.
struct LiveViewSnapshot {
    /// The variant that is running. It is empty until the results file has one.
    variant: String,
    /// The share of the variant's run that is done, from 0 to 1.
    progress: f64,
    chart_html: String,
    logs_html: String,
}

/// Renders the empty frame of the live page. Its script fills the frame from [`page_updates`].
pub fn page(app: &WebAppState) -> HttpResponse {
    let Some(run) = app.latest_run() else {
        let new = html! { a.button.primary href=(link(app, "/edit", &[])) { "New experiment" } };
        let main =
            html! { (heading("Live", html! {}, new)) p.empty { "Nothing has been started from this page yet." } };
        return render_page(app, "/live", "Live", main);
    };
    let main = html! {
        #live data-results=(run.results_name) {
            header.heading { div { h1 { (run.name) } p #state {} } #actions .actions {} }
            progress #progress max="1" value="0" aria-label="Progress" {}
            p #trouble .message.is-failed role="alert" {}
            #verdict {}
            @if run.accepts_manual_faults { section #by-hand { h2 { "Faults" } (manual_faults::form()) #faults {} } }
            section { #picture {} #logs {} }
            #output {}
        }
    };
    render_page(app, "/live", &run.name, main)
}

fn status_line(
    run: &WebLaunchedRun,
    ending: Option<RunProcessExit>,
    variant: &str,
    status: Option<&ExperimentProgress>,
) -> Markup {
    let (class, word) = match ending {
        Some(RunProcessExit::Finished) if run.is_service => ("is-passed", "finished, and passed"),
        Some(RunProcessExit::Inconclusive) => ("is-inconclusive", "inconclusive"),
        Some(RunProcessExit::Finished) => ("is-passed", "finished"),
        Some(RunProcessExit::Failed) => ("is-failed", "failed"),
        Some(RunProcessExit::CouldNotRun) => ("is-failed", "could not run"),
        Some(RunProcessExit::Stopped) => ("is-unfinished", "stopped"),
        Some(RunProcessExit::CutShort) => ("is-failed", "was cut short"),
        None if run.is_stopping.get() => ("is-unfinished", "stopping"),
        None => ("is-unfinished", status.map_or("running", |status| &status.state)),
    };
    html! {
        span class={"badge " (class)} { (word) } " "
        @if !["", results::DEFAULT_VARIANT].contains(&variant) { "variant " b { (variant) } " · " }
        @if let Some(ExperimentProgress { time_s: Some(time_s), duration_s, ok, operations, .. }) = status {
            (format!("{:.0} of {duration_s:.0} s · {ok} of {operations} operations ok · ", time_s.min(*duration_s)))
        }
        (run.results_name)
    }
}

fn actions(app: &WebAppState, run: &WebLaunchedRun, has_ended: bool, has_results: bool) -> Markup {
    html! {
        @if has_ended {
            a.button href=(link(app, "/edit", &[("path", &run.experiment_name)])) { "Edit" }
            @if has_results { a #report .button.primary href=(link(app, "/report", &[("file", &run.results_name)])) { "Open the report" } }
        } @else {
            button #stop { (if run.is_stopping.get() { "Stop at once" } else { "Stop" }) }
        }
    }
}

/// Brings the run's live view up to date from its results file, if that exists yet.
async fn read_snapshot(app: &WebAppState, run: &WebLaunchedRun) -> Result<LiveViewSnapshot> {
    let live_view = run.live_view.clone();
    let workspace = app.workspace.clone();
    let results_name = run.results_name.clone();
    run_blocking(move || {
        let mut live_view = live_view.lock().unwrap_or_else(PoisonError::into_inner);
        if Path::new(&results_name).exists() {
            live_view.update(workspace.open(&results_name)?)?;
        }
        Ok(LiveViewSnapshot {
            variant: live_view.variant.clone(),
            progress: live_view.progress,
            chart_html: live_view.chart.0.clone(),
            logs_html: live_view.logs.0.clone(),
        })
    })
    .await
}

/// Renders a search's summary, which it keeps up to date in its directory from its first run on.
fn search_snapshot(app: &WebAppState, run: &WebLaunchedRun) -> LiveViewSnapshot {
    let summary = SearchSummary::read(run.results_name.as_ref()).ok();
    let address = |failure: &FailureSummary, extension: &str| {
        let path = |extension| format!("{}/{}", run.results_name, failure.file_name(extension));
        match extension {
            "toml" => link(app, "/edit", &[("path", &path("toml"))]),
            _ => link(app, "/report", &[("file", &path("db"))]),
        }
    };
    let chart = html! {
        @if let Some(summary) = &summary {
            h2 #search-headline { (summary.headline()) }
            p { (summary.progress_line()) }
            (summary.markup(address))
        }
    };
    let progress = summary.as_ref().map_or(0.0, SearchSummary::progress);
    LiveViewSnapshot { variant: String::new(), progress, chart_html: chart.0, logs_html: String::new() }
}

async fn fetch_status_and_faults(run: &WebLaunchedRun) -> Result<(ExperimentProgress, Vec<ControlApiFaultStatus>)> {
    let client = run.control_client()?;
    Ok((client.status().await?, manual_faults::fetch_faults(&client).await?))
}

/// Returns the new HTML for each element of the live page, by the element's id. An element that is left out keeps
/// its content.
pub async fn page_updates(app: &WebAppState) -> Result<Value> {
    let run = app.latest_run().context("nothing has been started")?;
    // This is read before the results, so that the last chart covers the whole run.
    let ending = run.ending();
    let snapshot = if run.is_search { search_snapshot(app, &run) } else { read_snapshot(app, &run).await? };
    // A run may have no control API, and none answers between variants or after the end.
    let (status, faults) = fetch_status_and_faults(&run).await.ok().unzip();
    let could_not_run = ending == Some(RunProcessExit::CouldNotRun);
    let output = html! {
        @if ending.is_some() {
            section { details open[could_not_run] {
                summary { "What the run printed" }
                (scrollable("Output", html! { pre { (run.output()) } }))
            } }
        }
    };
    let never_began = could_not_run && run.is_service && snapshot.progress == 0.0;
    let mut parts = json!({
        "state": status_line(&run, ending, &snapshot.variant, status.as_ref()).0,
        "actions": actions(app, &run, ending.is_some(), !snapshot.variant.is_empty()).0,
        "picture": if never_began { "" } else { &snapshot.chart_html },
        "logs": snapshot.logs_html,
        "output": output.0,
    });
    if ending.is_some() && run.is_service && !snapshot.variant.is_empty() {
        let (workspace, results_name) = (app.workspace.clone(), run.results_name.clone());
        let verdict = run_blocking(move || LiveRunHtmlView::verdict(workspace.open(&results_name)?)).await?;
        parts["verdict"] = verdict.0.into();
    }
    if let (Some(status), Some(faults)) = (&status, &faults) {
        parts["targets"] = manual_faults::target_options(status).0.into();
        parts["faults"] = manual_faults::table(faults).0.into();
    }
    Ok(json!({"results": run.results_name, "ended": ending.is_some(), "progress": snapshot.progress, "parts": parts}))
}

/// Validates a saved experiment and starts it, unless another run is active.
pub async fn start(app: &WebAppState, request: StartRunRequest) -> Result<Value> {
    let text =
        app.workspace.read_experiment(&request.path)?.with_context(|| format!("there is no {}", request.path))?;
    let validation = app.cli.validate(Path::new(&request.path), &text).await?;
    // A file for a search needs no duration, and is checked as the search starts.
    if !validation.is_valid && request.search_time.is_none() {
        bail!(validation.message);
    }
    ensure!(
        app.active_run().is_none(),
        "another run is going on, and two would spoil each other's figures; stop it under Live"
    );
    app.latest_run.replace(Some(Rc::new(WebLaunchedRun::start(&app.cli, request)?)));
    Ok(json!({ "next": link(app, "/live", &[]) }))
}

pub fn stop(app: &WebAppState) -> Result<Value> {
    app.require_active_run()?.stop()?;
    Ok(json!({}))
}
