//! The SQL page, which runs the user's query on a results file and offers its rows as a download.

use super::layout::{heading, link, render_page, token_field};
use crate::blocking::run_blocking;
use crate::state::WebAppState;
use anyhow::{Result, bail, ensure};
use maud::{Markup, html};
use report::html::scrollable;
use results::{QueryResult, ResultsFile, UnknownSqlNameError, Value};
use serde::Deserialize;
use std::sync::mpsc;
use std::sync::mpsc::RecvTimeoutError;
use std::time::Duration;
use web::{HttpRequest, HttpResponse};

const MAX_SHOWN_ROWS: usize = 1000;
const MAX_DOWNLOAD_ROWS: usize = 1_000_000;
const QUERY_TIMEOUT: Duration = Duration::from_secs(20);
/// The time limit for a query on the active run's results file, which the run cannot write while it is being read.
const QUERY_TIMEOUT_WHILE_RUNNING: Duration = Duration::from_secs(2);
const VIEWS_SQL: &str = "SELECT v.name, (SELECT group_concat(name, ', ') FROM pragma_table_info(v.name)) AS columns
    FROM sqlite_schema AS v WHERE type = 'view' ORDER BY name";

/// One view of a results file, as the SQL page lists it.
#[derive(Deserialize)]
struct SqlViewDescription {
    name: String,
    /// The names of the view's columns, separated by commas.
    columns: String,
}

/// Describes why a query failed. An unknown name comes without its list of views, which the page shows anyway.
fn error_message(error: &anyhow::Error) -> String {
    match error.downcast_ref() {
        Some(UnknownSqlNameError { message, .. }) => message.clone(),
        None => format!("{error:#}"),
    }
}

/// Runs a query, and interrupts it after `timeout`. It reads up to `max_rows + 1` rows, so that the caller can tell
/// whether there are more than `max_rows`.
fn query_with_timeout(file: &ResultsFile, sql: &str, max_rows: usize, timeout: Duration) -> Result<QueryResult> {
    let interrupt = file.interrupter();
    let (done, waiting) = mpsc::channel::<()>();
    let timer =
        std::thread::spawn(move || (waiting.recv_timeout(timeout) == Err(RecvTimeoutError::Timeout)).then(interrupt));
    let table = file.query_limited(sql, max_rows + 1);
    drop(done);
    ensure!(
        table.is_ok() || matches!(timer.join(), Ok(None)),
        "This query takes over {timeout:?}; faultload query has no limit."
    );
    table
}

fn download(table: &QueryResult, format: &str) -> Result<HttpResponse> {
    ensure!(
        table.rows.len() <= MAX_DOWNLOAD_ROWS,
        "This query gives over {MAX_DOWNLOAD_ROWS} rows; faultload query has no limit."
    );
    match format {
        "csv" => Ok(HttpResponse::text(200, String::from_utf8(report::to_csv(table)?)?)),
        "json" => Ok(HttpResponse::json(200, report::to_json(table).into())),
        _ => bail!("There is no such format."),
    }
}

/// Renders the result of the query `sql` on the results file `file_name`, with links to download it.
fn result_table(app: &WebAppState, table: &QueryResult, file_name: &str, sql: &str) -> Markup {
    let is_text = |column: usize| table.rows.iter().any(|row| matches!(row[column], Value::Text(_) | Value::Blob(_)));
    let is_numeric: Vec<_> = (0..table.columns.len()).map(|column| !is_text(column)).collect();
    let grid = html! {
        table #rows {
            thead { tr { @for (name, is_numeric) in table.columns.iter().zip(&is_numeric) { th.figure[*is_numeric] scope="col" { (name) } } } }
            tbody { @for row in table.rows.iter().take(MAX_SHOWN_ROWS) {
                tr { @for (value, is_numeric) in row.iter().zip(&is_numeric) {
                    td.figure[*is_numeric].quiet[*value == Value::Null] { (report::to_cell(value)) }
                } }
            } }
        }
    };
    html! {
        p.downloads role="status" {
            b { @match table.rows.len() { 1 => "1 row", all @ ..=MAX_SHOWN_ROWS => { (all) " rows" }, _ => { "The first " (MAX_SHOWN_ROWS) " rows" } } }
            span { "Download" }
            @for format in ["csv", "json"] {
                a href=(link(app, "/sql", &[("file", file_name), ("sql", sql), ("format", format)])) download={"query." (format)} { (format.to_uppercase()) }
            }
        }
        (scrollable("Rows", grid))
    }
}

pub async fn page(app: &WebAppState, request: &HttpRequest) -> Result<HttpResponse> {
    let workspace = app.workspace.clone();
    let mut names =
        run_blocking(move || Ok(Vec::from_iter(workspace.list().results.into_iter().map(|file| file.name)))).await?;
    let Some(chosen) = request.query_param("file").map(String::from).or(names.first().cloned()) else {
        let main = html! { (heading("SQL", html! {}, html! {})) p.empty { "There are no results to query yet." } };
        return Ok(render_page(app, "/sql", "SQL", main));
    };
    if !names.contains(&chosen) {
        names.push(chosen.clone());
    }
    let sql = request.query_param("sql").unwrap_or("SELECT * FROM summary");
    let format = request.query_param("format");
    let max_rows = if format.is_some() { MAX_DOWNLOAD_ROWS } else { MAX_SHOWN_ROWS };
    let timeout = if app.is_being_written(&chosen) { QUERY_TIMEOUT_WHILE_RUNNING } else { QUERY_TIMEOUT };
    let workspace = app.workspace.clone();
    let name = chosen.clone();
    let query = sql.to_owned();
    let (views, table) = run_blocking(move || {
        let file = workspace.open(&name)?;
        Ok((file.rows::<SqlViewDescription>(VIEWS_SQL)?, query_with_timeout(&file, &query, max_rows, timeout)))
    })
    .await?;
    if let Some(format) = format {
        return download(&table?, format);
    }
    let main = html! {
        (heading("SQL", html! { "One SELECT, in SQLite's dialect. Ctrl+Enter runs it." }, html! {}))
        form #query action="/sql" {
            (token_field(app))
            textarea name="sql" rows="4" aria-label="The query" spellcheck="false" autofocus { "\n" (sql) }
            .fields {
                label.wide { "Results" select name="file" { @for name in &names { option value=(name) selected[*name == chosen] { (name) } } } }
                button.primary { "Run" }
            }
        }
        @match &table {
            Ok(table) => (result_table(app, table, &chosen, sql)),
            Err(error) => p.message.is-failed role="alert" { (error_message(error)) },
        }
        section {
            h2 { "Views" }
            dl.facts { @for SqlViewDescription { name, columns } in &views {
                dt { a href=(link(app, "/sql", &[("file", &chosen), ("sql", &format!("SELECT * FROM {name}"))])) { (name) } }
                dd.quiet { (columns) }
            } }
        }
    };
    Ok(render_page(app, "/sql", "SQL", main))
}
