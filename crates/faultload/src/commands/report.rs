//! `faultload report`, which renders results files as HTML, Markdown, JUnit XML or JSON.

use super::{CliExitStatus, print};
use anyhow::{Context, Result, ensure};
use clap::Args;
use clap::builder::PossibleValuesParser;
use report::{ReportFormat, ReportOptions};
use results::ResultsFile;
use std::fs::{self, File};
use std::io::{self, IsTerminal, Read};
use std::path::{Path, PathBuf};

/// Writes a report: one HTML file, Markdown for a pull request, JUnit for CI, or JSON
#[derive(Args)]
pub struct ReportArgs {
    /// A results file, or several to compare side by side
    #[arg(value_name = "FILE", required = true)]
    files: Vec<PathBuf>,
    /// The format of the report [default: that of the extension of --out, or else html]
    #[arg(long, value_parser = PossibleValuesParser::new(ReportFormat::ALL.map(ReportFormat::name)))]
    format: Option<String>,
    /// The same as --format json
    #[arg(long, conflicts_with = "format")]
    json: bool,
    /// The file to write the report to [default: stdout, or at a terminal an HTML file beside the results]
    #[arg(long, value_name = "PATH")]
    out: Option<PathBuf>,
    /// The run that the others are compared with [default: the first]
    #[arg(long, value_name = "NAME")]
    baseline: Option<String>,
    /// Leave out the text of the program's source files
    #[arg(long)]
    no_source: bool,
}

/// Returns the start of a file as text, or `None` if there is no such file. A device or a pipe is not read.
fn read_file_prefix(path: &Path) -> Result<Option<String>> {
    let read = || -> io::Result<_> {
        let mut start = Vec::new();
        if fs::metadata(path)?.is_file() {
            File::open(path)?.take(1000).read_to_end(&mut start)?;
        }
        Ok(String::from_utf8_lossy(&start).into_owned())
    };
    match read() {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        start => start.map(Some).with_context(|| format!("cannot look at {}", path.display())),
    }
}

impl ReportArgs {
    fn format(&self) -> ReportFormat {
        let extension = self.out.as_ref().and_then(|path| path.extension()).unwrap_or_default();
        let by_extension =
            ReportFormat::ALL.into_iter().find(|format| extension.eq_ignore_ascii_case(format.extension()));
        let named =
            self.format.as_deref().and_then(ReportFormat::from_name).or(self.json.then_some(ReportFormat::Json));
        named.or(by_extension).unwrap_or(ReportFormat::Html)
    }

    /// Returns the path to write the report to, or `None` for stdout. It refuses to replace a database, and unless the
    /// user chose the path it replaces nothing but an earlier report.
    fn destination(&self) -> Result<Option<PathBuf>> {
        match &self.out {
            Some(path) if path == Path::new("-") => Ok(None),
            Some(path) => {
                let is_database = read_file_prefix(path)?.is_some_and(|start| start.starts_with("SQLite format 3"));
                ensure!(
                    !is_database,
                    "--out: {} is a database, which the report would replace; choose another name",
                    path.display()
                );
                Ok(Some(path.clone()))
            }
            None if self.format() == ReportFormat::Html && io::stdout().is_terminal() => {
                let path = self.files[0].with_extension(if self.files.len() > 1 { "compared.html" } else { "html" });
                let is_ours =
                    read_file_prefix(&path)?.is_none_or(|start| start.contains(report::html::GENERATOR_META_TAG));
                ensure!(is_ours, "{} is there already, and is no report; choose a name with --out", path.display());
                Ok(Some(path))
            }
            None => Ok(None),
        }
    }

    pub fn run(self) -> Result<CliExitStatus> {
        let mut files = self.files.iter().map(|path| ResultsFile::open(path)).collect::<Result<Vec<_>>>()?;
        let destination = self.destination()?;
        let options = ReportOptions { baseline: self.baseline.clone(), hides_source: self.no_source };
        let report = report::ResultsReport::from_files(&mut files, &options)?;
        let text = self.format().render(&report);
        match destination {
            None => report::write_to_stdout(text.as_bytes())?,
            Some(path) => {
                report::write_atomically(&path, text.as_bytes())?;
                if io::stdout().is_terminal() {
                    print(format!(
                        "{}\nReport  {}\n",
                        report.headline(),
                        report::escape_control(&path.to_string_lossy())
                    ))?;
                }
            }
        }
        Ok(CliExitStatus::Success)
    }
}
