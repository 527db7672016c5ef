//! The report page, which shows the report on one or more results files, or offers it as a download.

use super::layout::{link, render_page};
use crate::blocking::run_blocking;
use crate::state::WebAppState;
use anyhow::{Context, Result, ensure};
use maud::html;
use report::{ReportFormat, ReportOptions, ResultsReport};
use std::path::Path;
use web::{HttpRequest, HttpResponse};

pub async fn page(app: &WebAppState, request: &HttpRequest) -> Result<HttpResponse> {
    let files: Vec<_> =
        request.query.iter().filter(|(name, _)| name == "file").map(|(name, file)| (&**name, &**file)).collect();
    ensure!(!files.is_empty(), "Tick the runs that are to be compared.");
    let format = match request.query_param("format") {
        Some(name) => Some(ReportFormat::from_name(name).context("There is no such format.")?),
        None => None,
    };
    let workspace = app.workspace.clone();
    let names: Vec<_> = files.iter().map(|(_, file)| file.to_string()).collect();
    let (title, content) = run_blocking(move || {
        let mut files = names.iter().map(|name| workspace.open(name)).collect::<Result<Vec<_>>>()?;
        let report = ResultsReport::from_files(&mut files, &ReportOptions::default())?;
        Ok((report.title(), format.map_or_else(|| report.markup().into_string(), |format| format.render(&report))))
    })
    .await?;
    if format.is_some() {
        // A download is sent as plain text, so that the browser cannot run it with this site's origin.
        return Ok(HttpResponse::text(200, content));
    }
    let stem = Path::new(files[0].1).file_stem().unwrap_or_default().display();
    let main = html! {
        p.downloads {
            span { "Download" }
            @for (format, name) in ReportFormat::ALL.into_iter().zip(["HTML", "Markdown", "JSON", "JUnit"]) {
                a href=(link(app, "/report", &[&files[..], &[("format", format.name())]].concat()))
                    download={(stem) "." (format.extension())} { (name) }
            }
            a.button href=(link(app, "/sql", &files[..1])) { "Query with SQL" }
        }
        (maud::PreEscaped(content))
    };
    Ok(render_page(app, "/", &title, main))
}
