//! The report on one results file or several, as a page or as a file to keep.

use super::{framed, link};
use crate::{Site, aside};
use anyhow::{Context, Result, ensure};
use maud::html;
use proxy::web::{Request, Response};
use report::{Format, Options, Report};
use std::path::Path;

pub async fn page(site: &Site, request: &Request) -> Result<Response> {
    let files: Vec<_> =
        request.query.iter().filter(|(name, _)| name == "file").map(|(name, file)| (&**name, &**file)).collect();
    ensure!(!files.is_empty(), "Tick the runs that are to be compared.");
    let format =
        request.parameter("format").map(|name| Format::named(name).context("There is no such format.")).transpose()?;
    let (workspace, names) = (site.workspace.clone(), Vec::from_iter(files.iter().map(|(_, file)| file.to_string())));
    let (title, markup) = aside(move || {
        let mut files = names.iter().map(|name| workspace.open(name)).collect::<Result<Vec<_>>>()?;
        let report = Report::of(&mut files, &Options::default())?;
        Ok((report.title(), format.map_or_else(|| report.markup().into_string(), |format| format.render(&report))))
    })
    .await?;
    if format.is_some() {
        // As plain text, so that the browser saves it and does not run it as this site's.
        return Ok(Response::text(200, markup));
    }
    let stem = Path::new(files[0].1).file_stem().unwrap_or_default().display();
    let main = html! {
        p.downloads {
            span { "Download" }
            @for (format, name) in Format::ALL.into_iter().zip(["HTML", "Markdown", "JSON", "JUnit"]) {
                a href=(link(site, "/report", &[&files[..], &[("format", format.name())]].concat()))
                    download={(stem) "." (format.extension())} { (name) }
            }
            a.button href=(link(site, "/sql", &files[..1])) { "Query with SQL" }
        }
        (maud::PreEscaped(markup))
    };
    Ok(framed(site, "/", &title, main))
}
