//! Keeps the results file of a campaign whose faults are injected elsewhere, by [tasks](super::task).

use super::destination::Destination;
use super::recipe::Recipe;
use super::task::{Assignment, Basis, Message};
use super::{Job, Prepared};
use crate::shard::Shard;
use anyhow::{Context, Result, ensure};
use results::{Injection, ResultsFile};
use std::ops::Range;
use std::time::Instant;

/// A task that is sent to fill gaps also repeats up to so many faults between two, which keeps its assignment short.
const LONGEST_REPEAT: u64 = 50;

pub struct Collector {
    job: Job,
    shards: u64,
    destination: Destination,
    /// From the first golden run on.
    ledger: Option<Ledger>,
}

struct Ledger {
    file: ResultsFile,
    recipe: Recipe,
    fingerprint: String,
    /// By id.
    is_lacking: Vec<bool>,
    /// By shard, from 0.
    lacking: Vec<u64>,
    uncommitted: Vec<Injection>,
    committed: Instant,
}

impl Ledger {
    fn new(file: ResultsFile, recipe: Recipe, shards: u64) -> Result<Self> {
        let total = recipe.plan.total;
        let (mut is_lacking, mut lacking) = (vec![false; total as usize + 1], vec![0; shards as usize]);
        for id in file.missing(total)?.into_iter().flatten() {
            is_lacking[id as usize] = true;
            lacking[Shard::having(id, shards).number as usize - 1] += 1;
        }
        let (fingerprint, uncommitted, committed) = (recipe.fingerprint(), Vec::new(), Instant::now());
        Ok(Self { file, recipe, fingerprint, is_lacking, lacking, uncommitted, committed })
    }

    fn gaps(&self, shard: Shard) -> Vec<Range<u64>> {
        let (mut gaps, all) = (Vec::<Range<u64>>::new(), 1..self.is_lacking.len() as u64);
        for id in shard.ids_in(std::slice::from_ref(&all)).filter(|&id| self.is_lacking[id as usize]) {
            match gaps.last_mut().filter(|last| id - last.end < LONGEST_REPEAT * shard.of) {
                Some(last) => last.end = id + 1,
                None => gaps.push(id..id + 1),
            }
        }
        gaps
    }
}

impl Collector {
    /// For tasks that see this machine's files. The golden run is made here, so that mistakes show before any queue.
    pub fn sharing_files(job: Job, shards: u64) -> Result<Self> {
        let mut collector = Self::empty(job, shards)?;
        let Prepared { file, .. } = Prepared::new(collector.job.clone(), || {})?;
        let recipe = Recipe::stored_in(&file)?;
        collector.ledger = Some(Ledger::new(file, recipe, shards)?);
        Ok(collector)
    }

    /// For tasks that have files of their own. The first of them to report gives the golden run.
    pub fn without_files(job: Job, shards: u64) -> Result<Self> {
        let mut collector = Self::empty(job, shards)?;
        let spec = &collector.job.spec;
        let is_same = |it: &crate::Spec| {
            let is_same_input = match (&it.stdin, &spec.stdin) {
                (Some(whole), Some(given)) => whole.path().file_name() == given.path().file_name(),
                (whole, given) => whole == given,
            };
            is_same_input
                && *spec == crate::Spec { directory: spec.directory.clone(), stdin: spec.stdin.clone(), ..it.clone() }
        };
        if let Some((mut file, recipe)) = collector.destination.earlier_that(is_same)?.into_iter().next() {
            file.claim()?;
            collector.ledger = Some(Ledger::new(file, recipe, shards)?);
        }
        Ok(collector)
    }

    fn empty(job: Job, shards: u64) -> Result<Self> {
        job.spec.validate()?;
        job.spec.ensure_divisible()?;
        super::workers::cores(job.workers)?;
        let program = job.spec.command.first().context("no program was given")?;
        Ok(Self { destination: Destination::new(&job, program.path())?, job, shards, ledger: None })
    }

    /// The same for the same campaign in the same `place`, and fit for a name.
    pub fn identity(&self, place: &str) -> String {
        let Job { spec, out, .. } = &self.job;
        let all = serde_json::json!([spec, out.as_ref().map(|path| path.to_string_lossy()), self.shards, place]);
        blake3::hash(all.to_string().as_bytes()).to_hex()[..10].to_owned()
    }

    pub fn shards(&self) -> u64 {
        self.shards
    }

    /// How many faults the shard with this number still has to inject, if that is known.
    pub fn lacking(&self, number: u64) -> Option<u64> {
        self.ledger.as_ref().map(|ledger| ledger.lacking[number as usize - 1])
    }

    /// How many faults have their rows, and how many there are.
    pub fn progress(&self) -> Option<(u64, u64)> {
        let Ledger { recipe, lacking, .. } = self.ledger.as_ref()?;
        Some((recipe.plan.total - lacking.iter().sum::<u64>(), recipe.plan.total))
    }

    /// For [`serve_task`](super::serve_task), whose index is one into `numbers`.
    pub fn assignment(&self, numbers: &[u64]) -> Result<String> {
        let (Job { spec, golden_timeout, workers, .. }, ledger) = (&self.job, self.ledger.as_ref());
        let unknown = || Basis::Spec(spec.clone().into(), *golden_timeout);
        let ids =
            |shard| ledger.map_or_else(|| Vec::from_iter(std::iter::once(1..u64::MAX)), |ledger| ledger.gaps(shard));
        let shards = numbers.iter().map(|&number| Shard { number, of: self.shards });
        Ok(serde_json::to_string(&Assignment {
            version: env!("CARGO_PKG_VERSION").into(),
            basis: ledger
                .map_or_else(unknown, |ledger| Basis::Recipe(ledger.recipe.clone().into(), ledger.fingerprint.clone())),
            workers: *workers,
            shards: shards.map(|shard| (shard, ids(shard))).collect(),
        })?)
    }

    /// Takes a line of a task's log, in any order and any number of times. Rows that came of another golden run are
    /// left out, so their shard is still lacking. Returns false for a line that is meant for people.
    pub fn take(&mut self, line: &str) -> Result<bool> {
        match (serde_json::from_str(line), &mut self.ledger) {
            (Err(_), _) => return Ok(line.starts_with("{\"")),
            (Ok(Message::Surveyed(recipe)), None) => {
                let file = self.destination.create(&recipe.campaign(&self.job.variant)?)?;
                self.ledger = Some(Ledger::new(file, *recipe, self.shards)?);
            }
            (Ok(Message::Rows(fingerprint, rows)), Some(ledger)) if fingerprint == ledger.fingerprint => {
                for row in rows {
                    ensure!((1..=ledger.recipe.plan.total).contains(&row.id), "a task reports a fault {}", row.id);
                    if std::mem::take(&mut ledger.is_lacking[row.id as usize]) {
                        ledger.lacking[Shard::having(row.id, self.shards).number as usize - 1] -= 1;
                        ledger.uncommitted.push(row);
                    }
                }
            }
            (Ok(_), _) => {}
        }
        Ok(true)
    }

    pub fn commit(&mut self) -> Result<()> {
        let Some(ledger) = self.ledger.as_mut().filter(|ledger| !ledger.uncommitted.is_empty()) else { return Ok(()) };
        let spent = std::mem::replace(&mut ledger.committed, Instant::now()).elapsed();
        ledger.file.add(&std::mem::take(&mut ledger.uncommitted), spent)
    }

    /// There is none before the first golden run.
    pub fn into_file(self) -> Option<ResultsFile> {
        self.ledger.map(|ledger| ledger.file)
    }
}
