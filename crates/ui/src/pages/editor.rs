//! Writing an experiment, which is checked as it is typed.

use super::{heading, render_page, token_field};
use crate::WebAppState;
use anyhow::{Context, Result, ensure};
use benchmarks::{EXPERIMENT_FILE_NAME, StandardBenchmark};
use maud::html;
use serde::Deserialize;
use serde_json::{Value, json};
use std::path::Path;
use web::{HttpRequest, HttpResponse};

const STARTER_TEMPLATE: StandardBenchmark = StandardBenchmark {
    name: "web-failover",
    summary: "Kills one of two web servers",
    files: &[(EXPERIMENT_FILE_NAME, include_str!("../../assets/starter.toml"))],
};

#[derive(Deserialize)]
pub struct ExperimentDraft {
    path: String,
    text: String,
    /// What the file held when it was opened or last saved; `None` if the draft is new to this path.
    base: Option<String>,
    /// The standard experiment that it began as, whose other files have to be beside it.
    template: Option<String>,
}

/// As a text area gives it back.
fn normalise_newlines(text: &str) -> String {
    text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n")
}

fn templates() -> impl Iterator<Item = StandardBenchmark> {
    [STARTER_TEMPLATE].into_iter().chain(benchmarks::ALL)
}

fn template(name: Option<&str>) -> StandardBenchmark {
    templates().find(|template| Some(template.name) == name).unwrap_or(STARTER_TEMPLATE)
}

fn unused_path(name: &str) -> String {
    let path = |number: u32| {
        format!("{name}{}/experiment.toml", if number > 1 { format!("-{number}") } else { String::new() })
    };
    (1..1000).map(path).find(|path| !Path::new(path).exists()).unwrap_or_default()
}

pub fn page(app: &WebAppState, request: &HttpRequest) -> Result<HttpResponse> {
    let template = template(request.query_param("template"));
    let fresh = template.files.iter().find(|(name, _)| *name == EXPERIMENT_FILE_NAME).map_or("", |(_, text)| text);
    let saved = request.query_param("path");
    let (path, text) = match saved {
        Some(path) => {
            (path.into(), app.workspace.read_experiment(path)?.with_context(|| format!("There is no {path}."))?)
        }
        None => (unused_path(template.name), fresh.into()),
    };
    let chooser = html! {
        form.fields action="/edit" {
            (token_field(app))
            label { "Start from" select name="template" {
                @for it in templates() { option selected[it.name == template.name] title=(it.summary) { (it.name) } }
            } }
            button { "Load" }
        }
    };
    let title = if saved.is_some() { "Edit an experiment" } else { "New experiment" };
    let main = html! {
        (heading(title, html! { "It is checked as you type." }, chooser))
        form #editor data-saved=[saved] data-template=(template.name) {
            .fields {
                label.wide { "File" input name="path" value=(path) required spellcheck="false"; }
                label { "Seed" input.short name="seed" inputmode="numeric" pattern="[0-9]*" placeholder="the file's"; }
                label { "Repeats" input.short name="repeat" type="number" min="1" max="10000" placeholder="1"; }
                label.tick title="The network of a service is then emulated, packet by packet" {
                    input type="checkbox" name="by_hand" checked; "Take faults by hand"
                }
            }
            .code {
                #numbers aria-hidden="true" {}
                // A parser drops the first line break.
                textarea name="text" aria-label="The experiment, in TOML" aria-describedby="verdict" wrap="off"
                    spellcheck="false" autocapitalize="off" { "\n" (normalise_newlines(&text)) }
            }
            .dock {
                p #verdict .message role="status" {}
                .actions {
                    button #to-line type="button" hidden { "Go to the line" }
                    button value="save" { "Save" }
                    button.primary value="run" { "Save and run" }
                }
            }
        }
    };
    Ok(render_page(app, "/edit", title, main))
}

pub async fn validate(app: &WebAppState, ExperimentDraft { path, text, .. }: ExperimentDraft) -> Result<Value> {
    let verdict = match app.workspace.experiment_path(&path) {
        Ok(path) => app.cli.validate(path, &text).await?,
        Err(error) => Err(error.to_string()),
    };
    Ok(match verdict {
        Ok(message) => json!({"valid": true, "message": message}),
        Err(message) => {
            let line = message.strip_prefix("line ").and_then(|rest| rest.split(':').next()?.parse::<u32>().ok());
            json!({"valid": false, "message": message, "line": line})
        }
    })
}

/// Never over text that the editor has not shown.
pub fn save(
    app: &WebAppState,
    ExperimentDraft { path: name, text, base, template: origin }: ExperimentDraft,
) -> Result<Value> {
    let (path, old) = (app.workspace.experiment_path(&name)?, app.workspace.read_experiment(&name)?);
    if let Some(old) = old.as_deref().map(normalise_newlines) {
        if old == text {
            return Ok(json!({}));
        }
        ensure!(base.is_some(), "{name} is there already; choose another name, or open it from the list of runs");
        ensure!(
            base == Some(old),
            "{name} has been changed outside this page; save under another name, or load it again"
        );
    }
    let text = if old.is_some_and(|old| old.contains("\r\n")) { text.replace('\n', "\r\n") } else { text };
    std::fs::create_dir_all(path.parent().unwrap_or(path))
        .with_context(|| format!("cannot make the directory of {name}"))?;
    for (other, content) in template(origin.as_deref()).files.iter().filter(|(other, _)| *other != EXPERIMENT_FILE_NAME)
    {
        if path.with_file_name(other).symlink_metadata().is_err() {
            report::write_atomically(&path.with_file_name(other), content.as_bytes())?;
        }
    }
    report::write_atomically(path, text.as_bytes()).map(|()| json!({}))
}
