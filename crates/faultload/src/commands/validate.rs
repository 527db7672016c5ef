use super::run::{self, Source, program};
use super::{Status, print, print_json};
use anyhow::{Context, Result};
use clap::Args;

/// Checks an experiment file, and starts nothing
#[derive(Args)]
#[command(override_usage = "faultload validate EXPERIMENT.toml [--set VAR=VALUE]…\n       faultload validate --schema")]
pub struct Validate {
    #[command(flatten)]
    source: Option<Source>,
    /// Check the text on stdin as if it were in the file, for an editor
    #[arg(long, requires = "experiment")]
    stdin: bool,
    /// Print the JSON Schema of experiment files, for an editor
    #[arg(long, exclusive = true, required_unless_present = "experiment")]
    schema: bool,
}

impl Validate {
    pub fn run(self) -> Result<Status> {
        let Some(source) = self.source else {
            let mut schema = testbed::schema();
            schema["properties"]["program"] = program::schema();
            schema["properties"]["machine"] = machine::schema();
            return print_json(&schema).map(|()| Status::Held);
        };
        let stdin =
            self.stdin.then(|| input::read_stdin(testbed::MOST_MIB)).transpose().context("cannot read stdin")?;
        let file = stdin.map_or_else(|| source.load(), |text| source.load_text(&text))?;
        let what = match file.variants[0].program() {
            Some(_) => program::campaigns(&file, None).map(|_| "a campaign".into())?,
            None if file.variants[0].machine().is_some() => {
                run::machine::specs(&file, None).map(|_| "a campaign on a machine".into())?
            }
            None => format!("a service of {}", report::some(file.variants[0].node_count() as f64, "node")),
        };
        let variants =
            if file.variants.len() > 1 { format!(", in {} variants", file.variants.len()) } else { String::new() };
        print(format!("{} is valid: {what}{variants}\n", report::printable(&file.name))).map(|()| Status::Held)
    }
}
