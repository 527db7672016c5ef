//! The run that is going on: its timeline, and faults by hand.

use super::{heading, link, render_page};
use crate::subprocess::{ExperimentSubprocess, StartRunRequest};
use crate::{WebAppState, run_blocking};
use anyhow::{Context, Result, anyhow, ensure};
use maud::{Markup, html};
use report::html::scrollable;
use serde::Deserialize;
use serde_json::{Value, json};
use std::collections::BTreeSet;
use std::path::Path;
use std::process::ExitStatus;
use std::rc::Rc;
use std::sync::PoisonError;
use web::HttpResponse;

/// The kinds that any run can take come first, each with keys to begin with.
const COMMON_FAULT_KINDS: [(&str, &str); 16] = [
    ("kill", ""),
    ("pause", ""),
    ("stop", ""),
    ("restart", ""),
    ("partition", r#"shape = "isolate""#),
    ("delay", r#"delay = "100ms""#),
    ("jitter", r#"jitter = "20ms""#),
    ("loss", r#"loss = "10%""#),
    ("duplication", r#"duplication = "10%""#),
    ("reordering", r#"reordering = "10%""#),
    ("corruption", r#"corruption = "10%""#),
    ("bandwidth", r#"bandwidth = "1Mbit""#),
    ("message", r#"action = "error", share = "50%""#),
    ("rate", "factor = 2"),
    ("flip", r#"model = "mem""#),
    ("syscall", r#"calls = "write", errors = "EIO""#),
];

#[derive(Deserialize)]
pub struct ManualFaultForm {
    kind: String,
    target: String,
    length: String,
    /// More keys of a fault, as between the braces of a TOML table.
    keys: String,
}

fn items(list: &Value) -> impl Iterator<Item = &Value> + Clone {
    list.as_array().into_iter().flatten()
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn fault_form() -> Markup {
    let schema = experiment::schema();
    // Kinds that have a description are listed apart from the others.
    let (kind, is_usual) =
        (&schema["definitions"]["Kind"], |name: &&str| COMMON_FAULT_KINDS.iter().any(|(usual, _)| usual == name));
    let parts = items(&kind["oneOf"]).chain([kind]);
    let all = parts.flat_map(|part| items(&part["enum"]).chain([&part["const"]])).filter_map(Value::as_str);
    html! {
        form #fault .fields {
            label { "Kind" select name="kind" {
                optgroup label="Usual" { @for (name, keys) in COMMON_FAULT_KINDS { option data-keys=(keys) { (name) } } }
                optgroup label="Others" { @for name in all.filter(|name| !is_usual(name)).collect::<BTreeSet<_>>() { option { (name) } } }
            } }
            label { "Target" select #targets name="target" {} }
            label { "For" input.short name="length" placeholder="until lifted"; }
            label.wide { "More keys" input name="keys" spellcheck="false" placeholder=r#"such as delay = "100ms""#; }
            button.primary { "Trigger" }
        }
    }
}

pub fn page(app: &WebAppState) -> HttpResponse {
    let Some(job) = app.latest_run() else {
        let new = html! { a.button.primary href=(link(app, "/edit", &[])) { "New experiment" } };
        let main =
            html! { (heading("Live", html! {}, new)) p.empty { "Nothing has been started from this page yet." } };
        return render_page(app, "/live", "Live", main);
    };
    let main = html! {
        #live data-results=(job.results) {
            header.heading { div { h1 { (job.name) } p #state {} } #actions .actions {} }
            progress #progress max="1" value="0" aria-label="Progress" {}
            p #trouble .message.is-failed role="alert" {}
            @if job.accepts_manual_faults { section #by-hand { h2 { "Faults" } (fault_form()) #faults {} } }
            section { #picture {} #logs {} }
            #output {}
        }
    };
    render_page(app, "/live", &job.name, main)
}

/// A class, and what the exit status means.
fn describe_exit(job: &ExperimentSubprocess, exit_status: ExitStatus) -> (&'static str, &'static str) {
    match exit_status.code() {
        Some(0) => ("is-passed", "finished"),
        Some(1) => ("is-failed", "failed"),
        Some(2) => ("is-failed", "could not run"),
        _ if job.is_stopping.get() => ("is-unfinished", "stopped"),
        _ => ("is-failed", "was cut short"),
    }
}

fn status_line(job: &ExperimentSubprocess, exit_status: Option<ExitStatus>, variant: &str, status: &Value) -> Markup {
    let (class, word) = match exit_status {
        Some(exit_status) => describe_exit(job, exit_status),
        None if job.is_stopping.get() => ("is-unfinished", "stopping"),
        None => ("is-unfinished", status["state"].as_str().unwrap_or("running")),
    };
    html! {
        span class={"badge " (class)} { (word) } " "
        @if !["", results::DEFAULT_VARIANT].contains(&variant) { "variant " b { (variant) } " · " }
        @if let Some((time, all)) = status["time_s"].as_f64().zip(status["duration_s"].as_f64()) {
            (format!("{:.0} of {all:.0} s · {} of {} operations ok · ", time.min(all), status["ok"], status["operations"]))
        }
        (job.results)
    }
}

fn actions(app: &WebAppState, job: &ExperimentSubprocess, has_ended: bool, has_results: bool) -> Markup {
    html! {
        @if has_ended {
            a.button href=(link(app, "/edit", &[("path", &job.experiment)])) { "Edit" }
            @if has_results { a #report .button.primary href=(link(app, "/report", &[("file", &job.results)])) { "Open the report" } }
        } @else {
            button #stop { (if job.is_stopping.get() { "Stop at once" } else { "Stop" }) }
        }
    }
}

fn target_options(status: &Value) -> Markup {
    let nodes = items(&status["nodes"]).map(|node| text(&node["node"]));
    let groups: BTreeSet<_> = nodes.clone().filter_map(|node| Some(node.rsplit_once('-')?.0)).collect();
    html! {
        @for node in nodes { option { (node) } }
        @for group in groups { option value=(group) { "all of " (group) } }
        option value="" { "no target" }
    }
}

fn faults_table(all: &Value) -> Markup {
    let table = html! {
        table {
            thead { tr { th { "fault" } th { "nodes" } th { "from" } th { "state" } td {} } }
            tbody { @for fault in items(all) {
                @let (number, is_by_hand) = (&fault["number"], fault["from_outside"] == true);
                @let nodes: BTreeSet<_> = items(&fault["hits"]).map(|hit| text(&hit["node"])).collect();
                tr {
                    th { (text(&fault["kind"])) " " small { (text(&fault["name"])) } }
                    td { @if nodes.len() > 5 { (nodes.len()) " nodes" } @else { (Vec::from_iter(nodes).join(", ")) } }
                    td { (if is_by_hand { "by hand" } else { "the file" }) }
                    td { (text(&fault["state"])) @for failure in items(&fault["failures"]) { ": " (text(failure)) } }
                    td.figure { @if is_by_hand && fault["state"] != "over" {
                        button id={"lift-" (number)} data-lift=(number) aria-label={"Lift the " (text(&fault["kind"])) " fault"} { "Lift" }
                    } }
                }
            } }
        }
    };
    html! { @if items(all).next().is_some() { (scrollable("Faults", table)) } }
}

/// The run's status, and its latest faults with their hits.
async fn fetch_status(job: &ExperimentSubprocess) -> Result<(Value, Value)> {
    const MOST: usize = 30;
    let client = job.control_client()?;
    let (status, mut all) =
        (client.request("GET /status", Value::Null).await?, client.request("GET /faults", Value::Null).await?);
    for fault in all.as_array_mut().into_iter().flatten().rev().take(MOST) {
        *fault = client.request(&format!("GET /faults/{}", fault["number"]), Value::Null).await?;
    }
    Ok((status, all))
}

/// What goes into each element of the page, by its id. One that is left out stays as it is.
pub async fn page_updates(app: &WebAppState) -> Result<Value> {
    let job = app.latest_run().context("nothing has been started")?;
    // Asked first, so that the last picture is of the whole run.
    let exit_status = job.exit_status();
    let (live_view, workspace, results) = (job.live_view.clone(), app.workspace.clone(), job.results.clone());
    let (variant, progress, picture, logs) = run_blocking(move || {
        let mut live_view = live_view.lock().unwrap_or_else(PoisonError::into_inner);
        if Path::new(&results).exists() {
            live_view.update(workspace.open(&results)?)?;
        }
        Ok((live_view.variant.clone(), live_view.progress, live_view.chart.0.clone(), live_view.logs.0.clone()))
    })
    .await?;
    let (status, all) = fetch_status(&job).await.unwrap_or_default();
    let is_amiss = exit_status.is_some_and(|exit_status| exit_status.code() == Some(2));
    let output = html! {
        @if exit_status.is_some() { section { details open[is_amiss] { summary { "What the run printed" } (scrollable("Output", html! { pre { (job.output()) } })) } } }
    };
    let mut parts = json!({
        "state": status_line(&job, exit_status, &variant, &status).0,
        "actions": actions(app, &job, exit_status.is_some(), !variant.is_empty()).0,
        "picture": if is_amiss && job.is_service && progress == 0.0 { "" } else { &picture },
        "logs": logs,
        "output": output.0,
    });
    if !status.is_null() {
        (parts["targets"], parts["faults"]) = (target_options(&status).0.into(), faults_table(&all).0.into());
    }
    Ok(json!({"results": job.results, "ended": exit_status.is_some(), "progress": progress, "parts": parts}))
}

pub async fn start(app: &WebAppState, run_request: StartRunRequest) -> Result<Value> {
    let text = app
        .workspace
        .read_experiment(&run_request.path)?
        .with_context(|| format!("there is no {}", run_request.path))?;
    app.cli.validate(Path::new(&run_request.path), &text).await?.map_err(|error| anyhow!(error))?;
    ensure!(
        app.active_run().is_none(),
        "another run is going on, and two would spoil each other's figures; stop it under Live"
    );
    app.latest_run.replace(Some(Rc::new(ExperimentSubprocess::start(&app.cli, run_request)?)));
    Ok(json!({ "next": link(app, "/live", &[]) }))
}

fn require_active_run(app: &WebAppState) -> Result<Rc<ExperimentSubprocess>> {
    app.active_run().context("no run is going on")
}

pub fn stop(app: &WebAppState) -> Result<Value> {
    require_active_run(app)?.stop().map(|()| json!({}))
}

pub async fn trigger_fault(
    app: &WebAppState,
    ManualFaultForm { kind, target, length, keys }: ManualFaultForm,
) -> Result<Value> {
    let more = format!("keys = {{{keys}}}").parse::<toml::Table>();
    let more =
        more.map_err(|error| anyhow!("write more keys as in loss = \"10%\", peers = \"db\" ({})", error.message()))?;
    let mut fault = serde_json::to_value(&more["keys"])?;
    for (key, value) in [("kind", kind), ("target", target), ("for", length)] {
        if fault.get(key).is_none() && !value.trim().is_empty() {
            fault[key] = value.trim().into();
        }
    }
    require_active_run(app)?.control_client()?.request("POST /faults", fault).await
}

pub async fn remove_fault(app: &WebAppState, number: u32) -> Result<Value> {
    require_active_run(app)?.control_client()?.request(&format!("DELETE /faults/{number}"), Value::Null).await
}
