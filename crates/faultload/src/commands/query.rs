use super::{Status, print, print_json};
use anyhow::Result;
use clap::{Args, ValueEnum};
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
        let table = ResultsFile::open(&self.file)?.query(&self.sql)?;
        match if self.json { Format::Json } else { self.format } {
            Format::Table => print(report::to_text(&table))?,
            Format::Csv => print(report::to_csv(&table)?)?,
            Format::Json => print_json(&report::to_json(&table).into())?,
        }
        Ok(Status::Held)
    }
}
