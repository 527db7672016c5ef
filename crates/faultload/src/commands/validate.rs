//! The `validate` command, which checks an experiment file or prints the schema of such files.

use super::run::{self, ExperimentFileArgs};
use super::{CliExitStatus, print, print_json};
use anyhow::{Context, Result};
use clap::Args;
use experiment::{ExperimentFile, ExperimentPurpose};

/// Checks an experiment file, and starts nothing
#[derive(Args)]
#[command(override_usage = "faultload validate EXPERIMENT.toml [--set VAR=VALUE]…\n       faultload validate --schema")]
pub struct ValidateArgs {
    #[command(flatten)]
    source: Option<ExperimentFileArgs>,
    /// Check the text on stdin as if it were in the file, for an editor
    #[arg(long, requires = "experiment")]
    stdin: bool,
    /// Print the result as JSON and exit with status 0 even for an invalid file, for the web page's editor
    #[arg(long, hide = true, requires = "stdin")]
    for_editor: bool,
    /// Print the JSON Schema of experiment files, for an editor
    #[arg(long, exclusive = true, required_unless_present = "experiment")]
    schema: bool,
}

/// Returns the JSON Schema of experiment files, including the tables of campaigns.
fn full_schema() -> serde_json::Value {
    let mut schema = experiment::schema();
    schema["properties"]["program"] = run::program::schema();
    schema["properties"]["machine"] = machine::schema();
    schema
}

/// Checks the file's campaign table, if it has one, and returns a phrase that says what the file describes.
fn check_and_describe(file: &ExperimentFile) -> Result<String> {
    let first_variant = &file.variants[0];
    if first_variant.program().is_some() {
        run::program::read_backends(file, None)?;
        Ok("a campaign".into())
    } else if first_variant.machine().is_some() {
        run::machine::read_backends(file, None)?;
        Ok("a campaign on a machine".into())
    } else {
        search::validate_table(file)?;
        Ok(format!("a service of {}", report::pluralize(first_variant.node_count() as f64, "node")))
    }
}

impl ValidateArgs {
    pub fn run(self) -> Result<CliExitStatus> {
        match &self.source {
            None => print_json(&full_schema())?,
            Some(source) if self.for_editor => {
                print_json(&serde_json::to_value(ui::EditorValidationResult::from(self.check(source)))?)?
            }
            Some(source) => print(self.check(source)? + "\n")?,
        }
        Ok(CliExitStatus::Success)
    }

    /// Reads and checks the experiment, and returns the sentence that says that it is valid.
    fn check(&self, source: &ExperimentFileArgs) -> Result<String> {
        let file = if self.stdin {
            source.load_text(
                &input::read_stdin(experiment::MAX_FILE_MIB).context("cannot read stdin")?,
                ExperimentPurpose::Either,
            )?
        } else {
            source.load(ExperimentPurpose::Either)?
        };
        let description = check_and_describe(&file)?;
        let variants =
            if file.variants.len() > 1 { format!(", in {} variants", file.variants.len()) } else { String::new() };
        Ok(format!("{} is valid: {description}{variants}", report::escape_control(&file.name)))
    }
}
