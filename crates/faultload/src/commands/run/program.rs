//! A campaign that is kept in a file. The keys of `[program]` are read as the options of `inject` are.

use super::super::inject::{self, Options};
use super::super::{Status, one_line};
use super::{DEFAULT_SEED, Round, Run};
use anyhow::Result;
use campaign::{Job, Spec, Text};
use clap::error::ContextKind;
use clap::{Arg, CommandFactory, Parser};
use serde_json::{Value, json};
use std::path::PathBuf;
use std::time::Duration;
use testbed::{ExperimentFile, Variant};

#[derive(Parser)]
#[command(no_binary_name = true, disable_help_flag = true)]
struct Keys {
    #[command(flatten)]
    options: Options,
    /// How many workers
    #[arg(short = 'j', value_name = "N")]
    workers: Option<usize>,
}

/// The key, and the option that it stands for.
fn spelling(argument: &Arg) -> Option<(String, String)> {
    let long = argument.get_long().map(|name| (name.replace('-', "_"), format!("--{name}")));
    long.or(argument.get_short().map(|letter| (letter.into(), format!("-{letter}"))))
}

pub fn schema() -> Value {
    let mut keys = json!({"command": {"type": "array", "items": {"type": "string"}, "description": "The program and its arguments"}});
    for (argument, (key, _)) in
        Keys::command().get_arguments().filter_map(|argument| Some((argument, spelling(argument)?)))
    {
        let kinds =
            if argument.get_action().takes_values() { json!(["string", "number", "array"]) } else { json!("boolean") };
        keys[key] =
            json!({"type": kinds, "description": argument.get_help().map(ToString::to_string).unwrap_or_default()});
    }
    json!({"type": "object", "properties": keys, "required": ["command"], "additionalProperties": false})
}

pub struct Campaign {
    spec: Spec,
    workers: Option<usize>,
    golden_timeout: Duration,
}

fn texts(value: &Value) -> Vec<String> {
    match value {
        Value::Array(items) => items.iter().flat_map(texts).collect(),
        Value::String(text) => vec![text.clone()],
        other => vec![other.to_string()],
    }
}

fn campaign(file: &ExperimentFile, variant: &Variant, seed: Option<u64>) -> Result<Campaign> {
    let (table, mistake) = (variant.program().cloned().unwrap_or_default(), |key: &str, text| {
        file.mistake(&format!("program/{key}"), text)
    });
    let (known, mut words): (Vec<_>, _) = (Keys::command().get_arguments().filter_map(spelling).collect(), Vec::new());
    for (key, value) in table.iter().filter(|(key, _)| *key != "command") {
        let Some((_, option)) = known.iter().find(|(name, _)| *name == key.replace('-', "_")) else {
            let near = input::suggest(key, known.iter().map(|(name, _)| name.clone()).chain(["command".into()]));
            return Err(mistake(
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
            _ if key == "stdin" || key == "faults" => words
                .extend(texts(value).iter().map(|path| format!("{option}={}", file.directory.join(path).display()))),
            _ => words.extend(texts(value).iter().map(|text| format!("{option}={text}"))),
        }
    }
    let Some(command) =
        table.get("command").filter(|command| command.as_array().is_some_and(|words| !words.is_empty()))
    else {
        return Err(mistake(
            "command",
            "[program] needs command, a list of words such as [\"gzip\", \"-c\", \"file\"]".into(),
        ));
    };
    let at_option = |option: &str, text: String| {
        let given = known.iter().filter(|(_, known)| option.split([' ', ':', '=']).next() == Some(known));
        let key = given.flat_map(|(name, _)| table.keys().find(|key| key.replace('-', "_") == *name)).next();
        mistake(key.map_or("", String::as_str), text)
    };
    let Keys { options, workers } = Keys::try_parse_from(words.into_iter().chain(["--".into()]).chain(texts(command)))
        .map_err(|error| {
            at_option(
                &error.get(ContextKind::InvalidArg).map(ToString::to_string).unwrap_or_default(),
                one_line(&error),
            )
        })?;
    let checked = options.spec().and_then(|spec| {
        let own = table.contains_key("seed").then_some(spec.seed);
        let seed = seed.or(own).or(variant.seed()).unwrap_or(DEFAULT_SEED);
        let spec = Spec { seed, directory: Text::new(&file.directory), variables: variant.vars.clone(), ..spec };
        spec.validate().map(|()| spec)
    });
    let spec = checked.map_err(|error| at_option(&error.to_string(), format!("{error:#}")))?;
    Ok(Campaign { spec, workers, golden_timeout: options.golden_timeout() })
}

/// One for each variant.
pub fn campaigns(file: &ExperimentFile, seed: Option<u64>) -> Result<Vec<Campaign>> {
    file.variants.iter().map(|variant| campaign(file, variant, seed)).collect()
}

pub fn run(command: &Run, file: &ExperimentFile) -> Result<Status> {
    let campaigns = campaigns(file, command.seed)?;
    run_rounds(command, file, |round, out, is_first| {
        let Campaign { spec, workers, golden_timeout } = &campaigns[round.index];
        let job = Job {
            spec: Spec { seed: spec.seed.wrapping_add(round.offset), ..spec.clone() },
            shard: None,
            out,
            overwrite: command.overwrite && is_first,
            joins: !is_first,
            workers: *workers,
            golden_timeout: *golden_timeout,
            variant: round.name.clone(),
        };
        inject::carry_out(job, file, &round.variant.expect, !command.json)
    })
}

/// `carry_out` makes one round's campaign. It is given the results file, if that has a name yet, and whether it is the
/// first to go there.
pub(super) fn run_rounds(
    command: &Run,
    file: &ExperimentFile,
    carry_out: impl Fn(&Round, Option<PathBuf>, bool) -> Result<(Status, Value)>,
) -> Result<Status> {
    let rounds = command.rounds(file);
    let (mut out, mut worst, mut summaries) = (command.out.clone(), Status::Held, Vec::new());
    for (number, round) in rounds.iter().enumerate() {
        if rounds.len() > 1 && !command.json {
            super::super::print(format!(
                "{}Variant {}\n",
                if number > 0 { "\n" } else { "" },
                report::printable(&round.name)
            ))?;
        }
        let (status, summary) = carry_out(round, out.clone(), number == 0)?;
        (out, worst) = (out.or(summary["file"].as_str().map(Into::into)), worst.max(status));
        summaries.push(summary);
        if status == Status::Interrupted {
            break;
        }
    }
    if let Some(path) = out.filter(|_| rounds.len() > 1 && worst != Status::Interrupted && !command.json) {
        super::super::print("\n").and_then(|()| command.print_comparison(&path))?;
    }
    command.print_json(summaries, rounds.len()).map(|()| worst)
}
