use super::{Status, print_with};
use anyhow::Result;
use clap::{Args, ValueEnum};
use report::Export;
use results::ResultsFile;
use std::path::PathBuf;

/// Runs SQL over results, such as "SELECT * FROM summary"
#[derive(Args)]
pub struct Query {
    /// A results file
    file: PathBuf,
    /// One SELECT, in SQLite's dialect
    sql: String,
    #[arg(long, value_enum, default_value = "table")]
    format: Format,
    /// The same as --format json
    #[arg(long, conflicts_with = "format")]
    json: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    Table,
    Csv,
    Json,
}

impl Query {
    pub fn run(self) -> Result<Status> {
        let mut export = match if self.json { Format::Json } else { self.format } {
            Format::Table => Export::text(),
            Format::Csv => Export::Csv(Vec::new()),
            Format::Json => Export::Json(String::new()),
        };
        // All is read first, as a slow reader of stdout would otherwise keep a running campaign from its file.
        ResultsFile::open(&self.file)?.query_in_parts(&self.sql, |part| export.add(part))?;
        print_with(|stdout| export.write(stdout)).map(|()| Status::Held)
    }
}
