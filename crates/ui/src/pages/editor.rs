//! The editor page, which checks an experiment while the user types it, and saves it.

use super::layout::{heading, render_page, token_field};
use crate::state::WebAppState;
use crate::validation::EditorValidationResult;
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

/// The unsaved text of an experiment file, as the editor sends it to be checked or saved.
#[derive(Deserialize)]
pub struct ExperimentEditorDraft {
    path: String,
    text: String,
    /// The text of the file when the editor opened or last saved it, or `None` if the draft is new to this path.
    base: Option<String>,
    /// The name of the template that the draft started from. The template's other files are saved beside the draft.
    template: Option<String>,
}

/// Drops a byte order mark and turns every line ending into `\n`, which is how a browser's text area returns text.
fn normalise_newlines(text: &str) -> String {
    text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n")
}

fn templates() -> impl Iterator<Item = StandardBenchmark> {
    [STARTER_TEMPLATE].into_iter().chain(benchmarks::ALL)
}

/// Returns the template with this name, or the starter template if there is none.
fn template(name: Option<&str>) -> StandardBenchmark {
    templates().find(|template| Some(template.name) == name).unwrap_or(STARTER_TEMPLATE)
}

/// Suggests a path for a new experiment, such as `name-2/experiment.toml`, that no file has yet.
fn unused_path(name: &str) -> String {
    let path = |number: u32| {
        format!("{name}{}/experiment.toml", if number > 1 { format!("-{number}") } else { String::new() })
    };
    (1..1000).map(path).find(|path| !Path::new(path).exists()).unwrap_or_default()
}

pub fn page(app: &WebAppState, request: &HttpRequest) -> Result<HttpResponse> {
    let template = template(request.query_param("template"));
    let template_text =
        template.files.iter().find(|(name, _)| *name == EXPERIMENT_FILE_NAME).map_or("", |(_, text)| text);
    let saved = request.query_param("path");
    let (path, text) = match saved {
        Some(path) => {
            (path.into(), app.workspace.read_experiment(path)?.with_context(|| format!("There is no {path}."))?)
        }
        None => (unused_path(template.name), template_text.into()),
    };
    let chooser = html! {
        form.fields action="/edit" {
            (token_field(app))
            label { "Start from" select name="template" {
                @for choice in templates() {
                    option selected[choice.name == template.name] title=(choice.summary) { (choice.name) }
                }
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
                label { "Time to search" input.short name="time" placeholder="10m"; }
                label.tick title="The network of a service is then emulated, packet by packet" {
                    input type="checkbox" name="by_hand" checked; "Take faults by hand"
                }
            }
            .code {
                #numbers aria-hidden="true" {}
                // An HTML parser drops the first line break in a text area.
                textarea name="text" aria-label="The experiment, in TOML" aria-describedby="verdict" wrap="off"
                    spellcheck="false" autocapitalize="off" { "\n" (normalise_newlines(&text)) }
            }
            .dock {
                p #verdict .message role="status" {}
                .actions {
                    button #to-line type="button" hidden { "Go to the line" }
                    button value="save" { "Save" }
                    button value="search" title="Looks for a schedule of faults that breaks the service" { "Save and search" }
                    button.primary value="run" { "Save and run" }
                }
            }
        }
    };
    Ok(render_page(app, "/edit", title, main))
}

/// Checks a draft without saving it.
pub async fn validate(app: &WebAppState, draft: ExperimentEditorDraft) -> Result<Value> {
    let EditorValidationResult { is_valid, message, line } = match app.workspace.experiment_path(&draft.path) {
        Ok(path) => app.cli.validate(path, &draft.text).await?,
        Err(error) => EditorValidationResult::from(Err(error)),
    };
    let mut answer = json!({"valid": is_valid, "message": message});
    if !is_valid {
        answer["line"] = line.into();
    }
    Ok(answer)
}

/// Saves a draft, along with any of its template's other files that are missing. Text that the editor has not shown
/// to the user is never overwritten.
pub fn save(app: &WebAppState, draft: ExperimentEditorDraft) -> Result<Value> {
    let name = &draft.path;
    let path = app.workspace.experiment_path(name)?;
    let on_disk = app.workspace.read_experiment(name)?;
    if let Some(on_disk) = on_disk.as_deref().map(normalise_newlines) {
        if on_disk == draft.text {
            return Ok(json!({}));
        }
        ensure!(draft.base.is_some(), "{name} is there already; choose another name, or open it from the list of runs");
        ensure!(
            draft.base == Some(on_disk),
            "{name} has been changed outside this page; save under another name, or load it again"
        );
    }
    let uses_crlf = on_disk.is_some_and(|text| text.contains("\r\n"));
    let text = if uses_crlf { draft.text.replace('\n', "\r\n") } else { draft.text };
    std::fs::create_dir_all(path.parent().unwrap_or(path))
        .with_context(|| format!("cannot make the directory of {name}"))?;
    for (file_name, content) in template(draft.template.as_deref()).files {
        let sibling = path.with_file_name(file_name);
        if *file_name != EXPERIMENT_FILE_NAME && sibling.symlink_metadata().is_err() {
            report::write_atomically(&sibling, content.as_bytes())?;
        }
    }
    report::write_atomically(path, text.as_bytes())?;
    Ok(json!({}))
}
