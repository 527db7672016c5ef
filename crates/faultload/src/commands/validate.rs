use super::run::{self, ExperimentFileArgs, program};
use super::{CliExitStatus, print, print_json};
use anyhow::{Context, Result};
use clap::Args;

/// Checks an experiment file, and starts nothing
#[derive(Args)]
#[command(override_usage = "faultload validate EXPERIMENT.toml [--set VAR=VALUE]…\n       faultload validate --schema")]
pub struct ValidateArgs {
    #[command(flatten)]
    source: Option<ExperimentFileArgs>,
    /// Check the text on stdin as if it were in the file, for an editor
    #[arg(long, requires = "experiment")]
    stdin: bool,
    /// Print the JSON Schema of experiment files, for an editor
    #[arg(long, exclusive = true, required_unless_present = "experiment")]
    schema: bool,
}

impl ValidateArgs {
    pub fn run(self) -> Result<CliExitStatus> {
        let Some(source) = self.source else {
            let mut schema = experiment::schema();
            schema["properties"]["program"] = program::schema();
            schema["properties"]["machine"] = machine::schema();
            return print_json(&schema).map(|()| CliExitStatus::Success);
        };
        let stdin =
            self.stdin.then(|| input::read_stdin(experiment::MAX_FILE_MIB)).transpose().context("cannot read stdin")?;
        let file = stdin.map_or_else(|| source.load(), |text| source.load_text(&text))?;
        let what = match file.variants[0].program() {
            Some(_) => program::parse_campaigns(&file, None).map(|_| "a campaign".into())?,
            None if file.variants[0].machine().is_some() => {
                run::machine::read_specs(&file, None).map(|_| "a campaign on a machine".into())?
            }
            None => format!("a service of {}", report::pluralize(file.variants[0].node_count() as f64, "node")),
        };
        let variants =
            if file.variants.len() > 1 { format!(", in {} variants", file.variants.len()) } else { String::new() };
        print(format!("{} is valid: {what}{variants}\n", report::escape_control(&file.name)))
            .map(|()| CliExitStatus::Success)
    }
}
