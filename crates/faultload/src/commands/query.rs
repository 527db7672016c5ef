use super::{CliExitStatus, print_with};
use anyhow::Result;
use clap::{Args, ValueEnum};
use report::QueryExport;
use results::ResultsFile;
use std::path::PathBuf;

/// Runs SQL over results, such as "SELECT * FROM summary"
#[derive(Args)]
pub struct QueryArgs {
    /// A results file
    file: PathBuf,
    /// One SELECT, in SQLite's dialect
    sql: String,
    #[arg(long, value_enum, default_value = "table")]
    format: QueryOutputFormat,
    /// The same as --format json
    #[arg(long, conflicts_with = "format")]
    json: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum QueryOutputFormat {
    Table,
    Csv,
    Json,
}

impl QueryArgs {
    pub fn run(self) -> Result<CliExitStatus> {
        let mut export = match if self.json { QueryOutputFormat::Json } else { self.format } {
            QueryOutputFormat::Table => QueryExport::text(),
            QueryOutputFormat::Csv => QueryExport::Csv(Vec::new()),
            QueryOutputFormat::Json => QueryExport::Json(String::new()),
        };
        // All is read first, as a slow reader of stdout would otherwise keep a running campaign from its file.
        ResultsFile::open(&self.file)?.query_in_batches(&self.sql, |part| export.add(part))?;
        print_with(|stdout| export.write(stdout)).map(|()| CliExitStatus::Success)
    }
}
