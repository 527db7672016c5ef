//! The report on one results file or several, as a page or as a file to keep.

use super::{link, render_page};
use crate::{WebAppState, run_blocking};
use anyhow::{Context, Result, ensure};
use maud::html;
use report::{ReportFormat, ReportOptions, ResultsReport};
use std::path::Path;
use web::{HttpRequest, HttpResponse};

pub async fn page(app: &WebAppState, request: &HttpRequest) -> Result<HttpResponse> {
    let files: Vec<_> =
        request.query.iter().filter(|(name, _)| name == "file").map(|(name, file)| (&**name, &**file)).collect();
    ensure!(!files.is_empty(), "Tick the runs that are to be compared.");
    let format = request
        .query_param("format")
        .map(|name| ReportFormat::from_name(name).context("There is no such format."))
        .transpose()?;
    let (workspace, names) = (app.workspace.clone(), Vec::from_iter(files.iter().map(|(_, file)| file.to_string())));
    let (title, markup) = run_blocking(move || {
        let mut files = names.iter().map(|name| workspace.open(name)).collect::<Result<Vec<_>>>()?;
        let report = ResultsReport::from_files(&mut files, &ReportOptions::default())?;
        Ok((report.title(), format.map_or_else(|| report.markup().into_string(), |format| format.render(&report))))
    })
    .await?;
    if format.is_some() {
        // As plain text, so that the browser saves it and does not run it as this site's.
        return Ok(HttpResponse::text(200, markup));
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
        (maud::PreEscaped(markup))
    };
    Ok(render_page(app, "/", &title, main))
}
