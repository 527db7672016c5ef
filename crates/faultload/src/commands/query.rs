//! `faultload query`, which runs SQL on a results file.

use super::CliExitStatus;
use super::output::print_with;
use anyhow::Result;
use clap::{Args, ValueEnum};
use report::QueryOutputBuilder;
use results::ResultsFile;
use std::path::PathBuf;

/// Runs SQL over results, such as "SELECT * FROM summary"
#[derive(Args)]
pub struct QueryArgs {
    /// A results file
    file: PathBuf,
    /// One SELECT statement, in SQLite's dialect
    sql: String,
    /// How to print the rows
    #[arg(long, value_enum, default_value = "table")]
    format: QueryOutputFormat,
    /// The same as --format json
    #[arg(long, conflicts_with = "format")]
    json: bool,
}

/// The form in which `faultload query` prints its rows.
#[derive(Clone, Copy, ValueEnum)]
enum QueryOutputFormat {
    Table,
    Csv,
    Json,
}

impl QueryArgs {
    pub fn run(self) -> Result<CliExitStatus> {
        let format = if self.json { QueryOutputFormat::Json } else { self.format };
        let mut export = match format {
            QueryOutputFormat::Table => QueryOutputBuilder::text(),
            QueryOutputFormat::Csv => QueryOutputBuilder::Csv(Vec::new()),
            QueryOutputFormat::Json => QueryOutputBuilder::Json(String::new()),
        };
        // All rows are read before any is printed, or a slow reader of stdout would lock a running campaign out of its
        // results file.
        ResultsFile::open(&self.file)?.query_in_batches(&self.sql, |batch| export.add(batch))?;
        print_with(|stdout| export.write(stdout)).map(|()| CliExitStatus::Success)
    }
}
