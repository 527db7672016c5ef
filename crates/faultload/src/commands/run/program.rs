//! A campaign that is kept in a file. The keys of `[program]` are read as the options of `inject` are.

use super::super::inject::CampaignArgs;
use super::super::{CliExitStatus, clap_error_summary, inject};
use super::{DEFAULT_SEED, RunArgs, VariantRun};
use anyhow::Result;
use clap::error::ContextKind;
use clap::{Arg, CommandFactory, Parser};
use experiment::{ExperimentFile, ExperimentVariant};
use models::CampaignSpec;
use program::CampaignJob;
use serde_json::{Value, json};
use std::path::PathBuf;
use std::time::Duration;
use tracer::SerializableOsString;

#[derive(Parser)]
#[command(no_binary_name = true, disable_help_flag = true)]
struct ProgramSectionArgs {
    #[command(flatten)]
    options: CampaignArgs,
    /// How many workers
    #[arg(short = 'j', value_name = "N")]
    workers: Option<usize>,
}

/// The key, and the option that it stands for.
fn key_and_option(argument: &Arg) -> Option<(String, String)> {
    let long = argument.get_long().map(|name| (name.replace('-', "_"), format!("--{name}")));
    long.or(argument.get_short().map(|letter| (letter.into(), format!("-{letter}"))))
}

pub fn schema() -> Value {
    let mut keys = json!({"command": {"type": "array", "items": {"type": "string"}, "description": "The program and its arguments"}});
    for (argument, (key, _)) in
        ProgramSectionArgs::command().get_arguments().filter_map(|argument| Some((argument, key_and_option(argument)?)))
    {
        let kinds =
            if argument.get_action().takes_values() { json!(["string", "number", "array"]) } else { json!("boolean") };
        keys[key] =
            json!({"type": kinds, "description": argument.get_help().map(ToString::to_string).unwrap_or_default()});
    }
    json!({"type": "object", "properties": keys, "required": ["command"], "additionalProperties": false})
}

pub struct ProgramCampaignConfig {
    spec: CampaignSpec,
    workers: Option<usize>,
    golden_timeout: Duration,
}

fn value_strings(value: &Value) -> Vec<String> {
    match value {
        Value::Array(items) => items.iter().flat_map(value_strings).collect(),
        Value::String(text) => vec![text.clone()],
        other => vec![other.to_string()],
    }
}

fn parse_campaign(
    file: &ExperimentFile,
    variant: &ExperimentVariant,
    seed: Option<u64>,
) -> Result<ProgramCampaignConfig> {
    let (table, invalid) = (variant.program().cloned().unwrap_or_default(), |key: &str, text| {
        file.error_at_key(&format!("program/{key}"), text)
    });
    let (known, mut words): (Vec<_>, _) =
        (ProgramSectionArgs::command().get_arguments().filter_map(key_and_option).collect(), Vec::new());
    for (key, value) in table.iter().filter(|(key, _)| *key != "command") {
        let Some((_, option)) = known.iter().find(|(name, _)| *name == key.replace('-', "_")) else {
            let near = input::did_you_mean(key, known.iter().map(|(name, _)| name.clone()).chain(["command".into()]));
            return Err(invalid(
                key,
                format!(
                    "unknown key {key}; {}",
                    near.unwrap_or("the keys are command and the options of inject".into())
                ),
            ));
        };
        match value {
            Value::Bool(is_set) => words.extend(is_set.then(|| option.clone())),
            // Such paths start where the file is, as the program's own do.
            _ if key == "stdin" || key == "faults" => words.extend(
                value_strings(value).iter().map(|path| format!("{option}={}", file.directory.join(path).display())),
            ),
            _ => words.extend(value_strings(value).iter().map(|text| format!("{option}={text}"))),
        }
    }
    let Some(command) =
        table.get("command").filter(|command| command.as_array().is_some_and(|words| !words.is_empty()))
    else {
        return Err(invalid(
            "command",
            "[program] needs command, a list of words such as [\"gzip\", \"-c\", \"file\"]".into(),
        ));
    };
    let at_option = |option: &str, text: String| {
        let given = known.iter().filter(|(_, known)| option.split([' ', ':', '=']).next() == Some(known));
        let key = given.flat_map(|(name, _)| table.keys().find(|key| key.replace('-', "_") == *name)).next();
        invalid(key.map_or("", String::as_str), text)
    };
    let ProgramSectionArgs { options, workers } =
        ProgramSectionArgs::try_parse_from(words.into_iter().chain(["--".into()]).chain(value_strings(command)))
            .map_err(|error| {
                at_option(
                    &error.get(ContextKind::InvalidArg).map(ToString::to_string).unwrap_or_default(),
                    clap_error_summary(&error),
                )
            })?;
    let checked = options.to_spec().and_then(|spec| {
        let own = table.contains_key("seed").then_some(spec.seed);
        let seed = seed.or(own).or(variant.seed()).unwrap_or(DEFAULT_SEED);
        let spec = CampaignSpec {
            seed,
            directory: SerializableOsString::new(&file.directory),
            variables: variant.vars.clone(),
            ..spec
        };
        program::validate_spec(&spec).map(|()| spec)
    });
    let spec = checked.map_err(|error| at_option(&error.to_string(), format!("{error:#}")))?;
    Ok(ProgramCampaignConfig { spec, workers, golden_timeout: options.golden_timeout() })
}

/// One for each variant.
pub fn parse_campaigns(file: &ExperimentFile, seed: Option<u64>) -> Result<Vec<ProgramCampaignConfig>> {
    file.variants.iter().map(|variant| parse_campaign(file, variant, seed)).collect()
}

pub fn run(command: &RunArgs, file: &ExperimentFile) -> Result<CliExitStatus> {
    let campaigns = parse_campaigns(file, command.seed)?;
    run_variants(command, file, |variant_run, out, is_first| {
        let ProgramCampaignConfig { spec, workers, golden_timeout } = &campaigns[variant_run.variant_index];
        let job = CampaignJob {
            spec: CampaignSpec { seed: spec.seed.wrapping_add(variant_run.seed_offset), ..spec.clone() },
            shard: None,
            out,
            overwrite: command.overwrite && is_first,
            appends_variant: !is_first,
            workers: *workers,
            golden_timeout: *golden_timeout,
            variant: variant_run.name.clone(),
        };
        inject::run_campaign(job, file, &variant_run.variant.expect, !command.json)
    })
}

/// `carry_out` makes one round's campaign. It is given the results file, if that has a name yet, and whether it is the
/// first to go there.
pub(super) fn run_variants(
    command: &RunArgs,
    file: &ExperimentFile,
    run_one: impl Fn(&VariantRun, Option<PathBuf>, bool) -> Result<(CliExitStatus, Value)>,
) -> Result<CliExitStatus> {
    let rounds = command.variant_runs(file);
    let (mut out, mut worst, mut summaries) = (command.out.clone(), CliExitStatus::Success, Vec::new());
    for (number, variant_run) in rounds.iter().enumerate() {
        if rounds.len() > 1 && !command.json {
            super::super::print(format!(
                "{}Variant {}\n",
                if number > 0 { "\n" } else { "" },
                report::escape_control(&variant_run.name)
            ))?;
        }
        let (status, summary) = run_one(variant_run, out.clone(), number == 0)?;
        (out, worst) = (out.or(summary["file"].as_str().map(Into::into)), worst.max(status));
        summaries.push(summary);
        if status == CliExitStatus::Interrupted {
            break;
        }
    }
    if let Some(path) = out.filter(|_| rounds.len() > 1 && worst != CliExitStatus::Interrupted && !command.json) {
        super::super::print("\n").and_then(|()| command.print_comparison(&path))?;
    }
    command.print_json(summaries, rounds.len()).map(|()| worst)
}
