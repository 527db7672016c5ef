//! The run that is going on: its timeline, and faults by hand.

use super::{framed, heading, link};
use crate::job::{Job, Order};
use crate::{Site, aside};
use anyhow::{Context, Result, anyhow, ensure};
use maud::{Markup, html};
use proxy::web::Response;
use report::html::scroller;
use serde::Deserialize;
use serde_json::{Value, json};
use std::collections::BTreeSet;
use std::path::Path;
use std::process::ExitStatus;
use std::rc::Rc;
use std::sync::PoisonError;

/// The kinds that any run can take come first, each with keys to begin with.
const USUAL_KINDS: [(&str, &str); 16] = [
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
pub struct FaultForm {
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
    let schema = testbed::schema();
    // Kinds that have a description are listed apart from the others.
    let (kind, is_usual) =
        (&schema["definitions"]["Kind"], |name: &&str| USUAL_KINDS.iter().any(|(usual, _)| usual == name));
    let parts = items(&kind["oneOf"]).chain([kind]);
    let all = parts.flat_map(|part| items(&part["enum"]).chain([&part["const"]])).filter_map(Value::as_str);
    html! {
        form #fault .fields {
            label { "Kind" select name="kind" {
                optgroup label="Usual" { @for (name, keys) in USUAL_KINDS { option data-keys=(keys) { (name) } } }
                optgroup label="Others" { @for name in all.filter(|name| !is_usual(name)).collect::<BTreeSet<_>>() { option { (name) } } }
            } }
            label { "Target" select #targets name="target" {} }
            label { "For" input.short name="length" placeholder="until lifted"; }
            label.wide { "More keys" input name="keys" spellcheck="false" placeholder=r#"such as delay = "100ms""#; }
            button.primary { "Trigger" }
        }
    }
}

pub fn page(site: &Site) -> Response {
    let Some(job) = site.job() else {
        let new = html! { a.button.primary href=(link(site, "/edit", &[])) { "New experiment" } };
        let main =
            html! { (heading("Live", html! {}, new)) p.empty { "Nothing has been started from this page yet." } };
        return framed(site, "/live", "Live", main);
    };
    let main = html! {
        #live data-results=(job.results) {
            header.heading { div { h1 { (job.name) } p #state {} } #actions .actions {} }
            progress #progress max="1" value="0" aria-label="Progress" {}
            p #trouble .message.is-failed role="alert" {}
            @if job.takes_faults { section #by-hand { h2 { "Faults" } (fault_form()) #faults {} } }
            section { #picture {} #logs {} }
            #output {}
        }
    };
    framed(site, "/live", &job.name, main)
}

/// A class, and what the exit status means.
fn meaning(job: &Job, ending: ExitStatus) -> (&'static str, &'static str) {
    match ending.code() {
        Some(0) => ("is-passed", "finished"),
        Some(1) => ("is-failed", "failed"),
        Some(2) => ("is-failed", "could not run"),
        _ if job.is_stopping.get() => ("is-unfinished", "stopped"),
        _ => ("is-failed", "was cut short"),
    }
}

fn state(job: &Job, ending: Option<ExitStatus>, variant: &str, status: &Value) -> Markup {
    let (class, word) = match ending {
        Some(ending) => meaning(job, ending),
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

fn actions(site: &Site, job: &Job, has_ended: bool, has_results: bool) -> Markup {
    html! {
        @if has_ended {
            a.button href=(link(site, "/edit", &[("path", &job.experiment)])) { "Edit" }
            @if has_results { a #report .button.primary href=(link(site, "/report", &[("file", &job.results)])) { "Open the report" } }
        } @else {
            button #stop { (if job.is_stopping.get() { "Stop at once" } else { "Stop" }) }
        }
    }
}

fn targets(status: &Value) -> Markup {
    let nodes = items(&status["nodes"]).map(|node| text(&node["node"]));
    let groups: BTreeSet<_> = nodes.clone().filter_map(|node| Some(node.rsplit_once('-')?.0)).collect();
    html! {
        @for node in nodes { option { (node) } }
        @for group in groups { option value=(group) { "all of " (group) } }
        option value="" { "no target" }
    }
}

fn faults(all: &Value) -> Markup {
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
    html! { @if items(all).next().is_some() { (scroller("Faults", table)) } }
}

/// The run's status, and its latest faults with their hits.
async fn inquire(job: &Job) -> Result<(Value, Value)> {
    const MOST: usize = 30;
    let remote = job.remote()?;
    let (status, mut all) =
        (remote.ask("GET /status", Value::Null).await?, remote.ask("GET /faults", Value::Null).await?);
    for fault in all.as_array_mut().into_iter().flatten().rev().take(MOST) {
        *fault = remote.ask(&format!("GET /faults/{}", fault["number"]), Value::Null).await?;
    }
    Ok((status, all))
}

/// What goes into each element of the page, by its id. One that is left out stays as it is.
pub async fn parts(site: &Site) -> Result<Value> {
    let job = site.job().context("nothing has been started")?;
    // Asked first, so that the last picture is of the whole run.
    let ending = job.ending();
    let (watch, workspace, results) = (job.watch.clone(), site.workspace.clone(), job.results.clone());
    let (variant, progress, picture, logs) = aside(move || {
        let mut watch = watch.lock().unwrap_or_else(PoisonError::into_inner);
        if Path::new(&results).exists() {
            watch.update(workspace.open(&results)?)?;
        }
        Ok((watch.variant.clone(), watch.progress, watch.picture.0.clone(), watch.logs.0.clone()))
    })
    .await?;
    let (status, all) = inquire(&job).await.unwrap_or_default();
    let is_amiss = ending.is_some_and(|ending| ending.code() == Some(2));
    let output = html! {
        @if ending.is_some() { section { details open[is_amiss] { summary { "What the run printed" } (scroller("Output", html! { pre { (job.output()) } })) } } }
    };
    let mut parts = json!({
        "state": state(&job, ending, &variant, &status).0,
        "actions": actions(site, &job, ending.is_some(), !variant.is_empty()).0,
        "picture": if is_amiss && job.is_service && progress == 0.0 { "" } else { &picture },
        "logs": logs,
        "output": output.0,
    });
    if !status.is_null() {
        (parts["targets"], parts["faults"]) = (targets(&status).0.into(), faults(&all).0.into());
    }
    Ok(json!({"results": job.results, "ended": ending.is_some(), "progress": progress, "parts": parts}))
}

pub async fn start(site: &Site, order: Order) -> Result<Value> {
    let text = site.workspace.text_of(&order.path)?.with_context(|| format!("there is no {}", order.path))?;
    site.tool.validate(Path::new(&order.path), &text).await?.map_err(|mistake| anyhow!(mistake))?;
    ensure!(
        site.running().is_none(),
        "another run is going on, and two would spoil each other's figures; stop it under Live"
    );
    site.job.replace(Some(Rc::new(Job::start(&site.tool, order)?)));
    Ok(json!({ "next": link(site, "/live", &[]) }))
}

fn running(site: &Site) -> Result<Rc<Job>> {
    site.running().context("no run is going on")
}

pub fn stop(site: &Site) -> Result<Value> {
    running(site)?.stop().map(|()| json!({}))
}

pub async fn trigger(site: &Site, FaultForm { kind, target, length, keys }: FaultForm) -> Result<Value> {
    let more = format!("keys = {{{keys}}}").parse::<toml::Table>();
    let more =
        more.map_err(|error| anyhow!("write more keys as in loss = \"10%\", peers = \"db\" ({})", error.message()))?;
    let mut fault = serde_json::to_value(&more["keys"])?;
    for (key, value) in [("kind", kind), ("target", target), ("for", length)] {
        if fault.get(key).is_none() && !value.trim().is_empty() {
            fault[key] = value.trim().into();
        }
    }
    running(site)?.remote()?.ask("POST /faults", fault).await
}

pub async fn lift(site: &Site, number: u32) -> Result<Value> {
    running(site)?.remote()?.ask(&format!("DELETE /faults/{number}"), Value::Null).await
}
