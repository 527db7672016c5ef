//! Reads the `[program]` table of an experiment file. Its keys are `command` and the options of `inject`.

use super::super::baseline::BaselineArgs;
use super::super::inject::{ProgramCampaignArgs, table};
use super::args::DEFAULT_SEED;
use super::campaign::ExperimentFileCampaignBackend;
use anyhow::Result;
use experiment::{ExperimentFile, ExperimentVariant};
use models::CliOptionError;
use program::ProgramCampaignBackend;
use serde_json::{Map, Value, json};
use tracer::SerializableOsString;

impl ExperimentFileCampaignBackend for ProgramCampaignBackend {
    fn seed_mut(&mut self) -> &mut u64 {
        &mut self.spec.seed
    }
}

/// Returns the JSON Schema of the `[program]` table.
pub fn schema() -> Value {
    let command = json!({"type": "array", "items": {"type": "string"}, "description": "The program and its arguments"});
    let mut properties = Map::from_iter([("command".into(), command)]);
    properties.extend(table::schema_properties::<ProgramCampaignArgs>());
    json!({"type": "object", "properties": properties, "required": ["command"], "additionalProperties": false})
}

/// Reads and validates the campaign of each variant. `seed` takes precedence over the file's seeds.
pub fn read_backends(file: &ExperimentFile, seed: Option<u64>) -> Result<Vec<ProgramCampaignBackend>> {
    file.variants.iter().map(|variant| read_backend(file, variant, seed)).collect()
}

/// Reads the baseline of each variant. The options of the command line take precedence over the file's keys.
pub fn read_baselines(file: &ExperimentFile, command_line: &BaselineArgs) -> Result<Vec<BaselineArgs>> {
    let read = |variant| {
        let own = read_options(file, variant)?.baseline_args();
        Ok(BaselineArgs {
            baseline: command_line.baseline.clone().or(own.baseline),
            update_baseline: command_line.update_baseline || own.update_baseline,
        })
    };
    file.variants.iter().map(read).collect()
}

/// Reads a variant's `[program]` table, whose paths are relative to the file's directory.
fn read_options(file: &ExperimentFile, variant: &ExperimentVariant) -> Result<ProgramCampaignArgs> {
    let keys = variant.program().cloned().unwrap_or_default();
    let mut options: ProgramCampaignArgs =
        table::deserialize_table(&keys, "the keys are command and the options of inject")
            .map_err(|error| file.error_at_key(&format!("program/{}", error.key), error.message))?;
    options.resolve_paths_in(&file.directory);
    Ok(options)
}

fn read_backend(
    file: &ExperimentFile,
    variant: &ExperimentVariant,
    seed: Option<u64>,
) -> Result<ProgramCampaignBackend> {
    let keys = variant.program().cloned().unwrap_or_default();
    let error_at = |key: &str, message: String| file.error_at_key(&format!("program/{key}"), message);
    let options = read_options(file, variant)?;
    if keys.get("command").and_then(Value::as_array).is_none_or(Vec::is_empty) {
        let message = r#"[program] needs command, a list of words such as ["gzip", "-c", "file"]"#;
        return Err(error_at("command", message.into()));
    }
    let locate_option_error = |error: anyhow::Error| {
        let option = error.downcast_ref::<CliOptionError>().map(CliOptionError::key);
        let key = option.and_then(|option| keys.keys().find(|key| table::is_same_key(key, option)));
        error_at(key.map_or("", String::as_str), format!("{error:#}"))
    };
    let mut backend = options.into_backend().map_err(locate_option_error)?;
    let spec = &mut backend.spec;
    let table_seed = keys.contains_key("seed").then_some(spec.seed);
    spec.seed = seed.or(table_seed).or(variant.seed()).unwrap_or(DEFAULT_SEED);
    spec.directory = SerializableOsString::new(&file.directory);
    spec.variables = variant.vars.clone();
    program::validate_spec(spec).map_err(locate_option_error)?;
    Ok(backend)
}
