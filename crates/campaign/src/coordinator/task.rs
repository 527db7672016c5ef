//! A shard that runs on a cluster. It keeps no file: its rows go to stdout, which the cluster keeps as its log, and a
//! [`Collector`](super::Collector) reads them there.

use super::recipe::Recipe;
use super::{Crew, Survey, first_setup, lease_for, program, workers};
use crate::shard::Shard;
use crate::{Spec, Text, find_input};
use anyhow::{Context, Result, bail, ensure};
use results::Injection;
use serde::{Deserialize, Serialize};
use std::io::{self, Write};
use std::ops::Range;
use std::time::{Duration, Instant};

/// What all the tasks of a job are told.
#[derive(Serialize, Deserialize)]
pub(super) struct Assignment {
    pub version: String,
    pub basis: Basis,
    pub workers: Option<usize>,
    /// One for each task, with the ids from which it is to take its own.
    pub shards: Vec<(Shard, Vec<Range<u64>>)>,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Basis {
    /// Nobody has made the golden run yet. Paths are the task's own, from its working directory.
    Spec(Box<Spec>, Duration),
    /// With its fingerprint.
    Recipe(Box<Recipe>, String),
}

/// A line of a task's log. Each stands on its own, as a cluster may drop the start of a long log.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Message {
    Surveyed(Box<Recipe>),
    /// With the fingerprint of their campaign.
    Rows(String, Vec<Injection>),
}

fn say(message: &Message) -> Result<()> {
    let line = serde_json::to_string(message)? + "\n";
    io::stdout().write_all(line.as_bytes()).context("cannot write to the task's log")
}

/// Carries out the task with this index, from 0. Returns false if it was interrupted.
pub fn serve_task(assignment: &str, index: usize) -> Result<bool> {
    let (started, own) = (Instant::now(), env!("CARGO_PKG_VERSION"));
    let other_version = || format!("the task's faultload, {own}, is not the one that submitted it; install that one");
    let Assignment { version, basis, workers, shards } =
        serde_json::from_str(assignment).with_context(other_version)?;
    ensure!(version == own, other_version());
    let (shard, ids) = shards.get(index).with_context(|| format!("the job has no task {index}"))?;
    let cores = workers::cores(workers)?;
    let (setup, survey, fingerprint, lease) = match basis {
        Basis::Spec(mut spec, golden_timeout) => {
            spec.directory = Text::new(std::env::current_dir()?);
            spec.stdin = spec.stdin.map(|path| find_input(path.path()).map(Text::new)).transpose()?;
            let (program, lease) = (program::find(&spec)?, lease_for(&spec)?);
            let setup = first_setup(*spec, program, Vec::new(), golden_timeout, &lease, cores.len());
            let survey = Survey::of(&setup, cores[0])?;
            let recipe = Recipe::of(&setup, &survey, None);
            say(&Message::Surveyed(recipe.clone().into()))?;
            (setup, survey, recipe.fingerprint(), lease)
        }
        Basis::Recipe(recipe, fingerprint) => {
            ensure!(recipe.suits_this_processor(), "{}", super::recipe::OTHER_PROCESSOR);
            let lease = lease_for(&recipe.spec)?;
            let setup = recipe.setup(recipe.hidden.clone(), recipe.golden_timeout, &lease, cores.len());
            let survey = Survey::of(&setup, cores[0])?;
            if let Some(why) = recipe.mismatch(&survey) {
                bail!("this host does not repeat the campaign's golden run: {why}");
            }
            (setup, Survey { plan: recipe.plan, ..survey }, fingerprint, lease)
        }
    };
    let end = survey.plan.total + 1;
    let ids: Vec<_> = ids.iter().map(|ids| ids.start.min(end)..ids.end.min(end)).collect();
    let mut left = shard.count_in(&ids);
    Crew { setup, survey, cores, started, lease }.inject(
        *shard,
        &ids,
        |_, _| {},
        |rows, _| {
            left -= rows.len() as u64;
            say(&Message::Rows(fingerprint.clone(), rows))
        },
    )?;
    Ok(left == 0)
}
