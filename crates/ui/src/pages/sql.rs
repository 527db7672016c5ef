//! SQL on a results file.

use super::{framed, heading, link, token_field};
use crate::{Site, aside};
use anyhow::{Result, bail, ensure};
use maud::{Markup, html};
use proxy::web::{Request, Response};
use report::html::scroller;
use results::{ResultsFile, Table, Value};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

const MOST_SHOWN: usize = 1000;
const MOST_SAVED: usize = 1_000_000;
const LONGEST: Duration = Duration::from_secs(20);
/// While it is read, a run cannot write to its file.
const LONGEST_WHILE_RUNNING: Duration = Duration::from_secs(2);
const VIEWS: &str = "SELECT v.name, (SELECT group_concat(name, ', ') FROM pragma_table_info(v.name)) AS columns
    FROM sqlite_schema AS v WHERE type = 'view' ORDER BY name";

/// One row more than `most` shows that there are more.
fn query_within(file: &ResultsFile, sql: &str, most: usize, longest: Duration) -> Result<Table> {
    let (interrupt, (done, waiting)) = (file.interrupter(), mpsc::channel::<()>());
    let timer =
        std::thread::spawn(move || (waiting.recv_timeout(longest) == Err(RecvTimeoutError::Timeout)).then(interrupt));
    let table = file.query_first(sql, most + 1);
    drop(done);
    ensure!(
        table.is_ok() || matches!(timer.join(), Ok(None)),
        "This query takes over {longest:?}; faultload query has no limit."
    );
    table
}

fn download(table: &Table, format: &str) -> Result<Response> {
    ensure!(table.rows.len() <= MOST_SAVED, "This query gives over {MOST_SAVED} rows; faultload query has no limit.");
    match format {
        "csv" => Ok(Response::text(200, String::from_utf8(report::to_csv(table)?)?)),
        "json" => Ok(Response::json(200, report::to_json(table).into())),
        _ => bail!("There is no such format."),
    }
}

fn rows(site: &Site, table: &Table, asked: [(&str, &str); 2]) -> Markup {
    let is_text = |column: usize| table.rows.iter().any(|row| matches!(row[column], Value::Text(_) | Value::Blob(_)));
    let is_numeric: Vec<_> = (0..table.columns.len()).map(|column| !is_text(column)).collect();
    let grid = html! {
        table #rows {
            thead { tr { @for (name, is_numeric) in table.columns.iter().zip(&is_numeric) { th.figure[*is_numeric] scope="col" { (name) } } } }
            tbody { @for row in table.rows.iter().take(MOST_SHOWN) {
                tr { @for (value, is_numeric) in row.iter().zip(&is_numeric) {
                    td.figure[*is_numeric].quiet[*value == Value::Null] { (report::to_cell(value)) }
                } }
            } }
        }
    };
    html! {
        p.downloads role="status" {
            b { @match table.rows.len() { 1 => "1 row", all @ ..=MOST_SHOWN => { (all) " rows" }, _ => { "The first " (MOST_SHOWN) " rows" } } }
            span { "Download" }
            @for format in ["csv", "json"] {
                a href=(link(site, "/sql", &[asked[0], asked[1], ("format", format)])) download={"query." (format)} { (format.to_uppercase()) }
            }
        }
        (scroller("Rows", grid))
    }
}

pub async fn page(site: &Site, request: &Request) -> Result<Response> {
    let workspace = site.workspace.clone();
    let mut names =
        aside(move || Ok(Vec::from_iter(workspace.list().results.into_iter().map(|(name, _)| name)))).await?;
    let Some(chosen) = request.parameter("file").map(String::from).or(names.first().cloned()) else {
        let main = html! { (heading("SQL", html! {}, html! {})) p.empty { "There are no results to query yet." } };
        return Ok(framed(site, "/sql", "SQL", main));
    };
    names.extend((!names.contains(&chosen)).then(|| chosen.clone()));
    let (sql, format) = (request.parameter("sql").unwrap_or("SELECT * FROM summary"), request.parameter("format"));
    let most = if format.is_some() { MOST_SAVED } else { MOST_SHOWN };
    let longest = if site.running().is_some_and(|job| job.results == chosen) { LONGEST_WHILE_RUNNING } else { LONGEST };
    let (workspace, name, query) = (site.workspace.clone(), chosen.clone(), sql.to_owned());
    let (views, table) = aside(move || {
        let file = workspace.open(&name)?;
        Ok((file.query(VIEWS)?, query_within(&file, &query, most, longest)))
    })
    .await?;
    if let Some(format) = format {
        return download(&table?, format);
    }
    let asked = [("file", &*chosen), ("sql", sql)];
    let main = html! {
        (heading("SQL", html! { "One SELECT, in SQLite's dialect. Ctrl+Enter runs it." }, html! {}))
        form #query action="/sql" {
            (token_field(site))
            textarea name="sql" rows="4" aria-label="The query" spellcheck="false" autofocus { "\n" (sql) }
            .fields {
                label.wide { "Results" select name="file" { @for name in &names { option value=(name) selected[*name == chosen] { (name) } } } }
                button.primary { "Run" }
            }
        }
        @match &table {
            Ok(table) => (rows(site, table, asked)),
            // The views are listed below.
            Err(error) => p.message.is-failed role="alert" { (format!("{error:#}").split("; the views are").next().unwrap_or_default()) },
        }
        section {
            h2 { "Views" }
            dl.facts { @for row in 0..views.rows.len() {
                @let name = views.text(row, "name").unwrap_or_default();
                dt { a href=(link(site, "/sql", &[asked[0], ("sql", &format!("SELECT * FROM {name}"))])) { (name) } }
                dd.quiet { (views.text(row, "columns").unwrap_or_default()) }
            } }
        }
    };
    Ok(framed(site, "/sql", "SQL", main))
}
