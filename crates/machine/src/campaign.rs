//! A whole campaign: its results file, its workers, resuming it, and replaying one of its faults.

use crate::fault::Fault;
use crate::plan;
use crate::spec::Spec;
use crate::survey::{Golden, Targets};
use crate::target::Target;
use crate::trial::Trial;
use crate::verdict::{Judge, differences};
use anyhow::{Context, Result, bail, ensure};
use results::{Campaign, Cost, Injection, Out, Replayed, ResultsFile, Series};
use serde::{Deserialize, Serialize};
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{LazyLock, Mutex, mpsc};
use std::time::{Duration, Instant};

const NOTE: &str =
    "This is a whole machine. Its results are its console, and a crash is a panic, a reset or another sign of one.";

pub struct Job {
    pub spec: Spec,
    /// Of the experiment, for a new results file.
    pub name: String,
    pub variant: String,
    pub out: Option<PathBuf>,
    pub overwrite: bool,
    /// It is a further variant of the file at `out`.
    pub joins: bool,
}

impl Job {
    fn destination(&self) -> Out {
        Out {
            chosen: self.out.clone(),
            overwrite: self.overwrite,
            joins: self.joins,
            series: Series::named(&self.name),
        }
    }
}

/// What the results file keeps, so that the campaign can be resumed and its faults replayed.
#[derive(Serialize, Deserialize)]
struct Recipe {
    machine: Spec,
    golden: String,
    faults: Vec<Fault>,
}

impl Recipe {
    fn stored_in(file: &ResultsFile) -> Option<Self> {
        serde_json::from_str(&file.recipe().ok()?).ok()
    }
}

pub(crate) fn is_interrupted() -> &'static AtomicBool {
    static NEVER: AtomicBool = AtomicBool::new(false);
    static FLAG: LazyLock<&AtomicBool> = LazyLock::new(|| linux::process::catch_interrupts().unwrap_or(&NEVER));
    *FLAG
}

/// A machine that has made its golden run.
struct Bench {
    target: Target,
    judge: Judge,
    golden: Golden,
}

impl Bench {
    fn new(spec: &Spec) -> Result<Self> {
        let table = spec.table()?;
        let (judge, target) = (Judge::new(&table)?, Target::prepare(table, &spec.directory)?);
        Ok(Self { golden: Golden::of(&target, &judge)?, target, judge })
    }

    /// Also gives the run's results.
    fn inject(&self, id: u64, fault: &Fault) -> Result<(Injection, String)> {
        let budget = self.target.table.timeout.map_or(4 * self.golden.times[1] + Duration::from_secs(2), |time| time.0);
        let mut trial = Trial::begin(&self.target, &self.judge, budget)?;
        let row = trial.inject(id, fault, &self.target, &self.golden.results).with_context(|| format!("fault {id}"))?;
        Ok((row, self.judge.results(&trial.session.console.text)))
    }

    fn line_finder(&self) -> impl Fn(&mut Injection) {
        let source = self.target.symbols.source();
        move |row| (row.file, row.line) = row.address.and_then(&source).unzip()
    }
}

pub struct Prepared {
    bench: Bench,
    faults: Vec<Fault>,
    file: ResultsFile,
    missing: Vec<u64>,
}

/// The file in which this campaign has been begun, if there is one.
fn earlier(job: &Job) -> Result<Option<(ResultsFile, Recipe)>> {
    let load = |path: &PathBuf| {
        let mut file = ResultsFile::open(path).ok()?;
        file.focus(&job.variant).ok()?;
        Recipe::stored_in(&file).filter(|recipe| recipe.machine == job.spec).map(|recipe| (file, recipe))
    };
    let is_unfinished = |(file, recipe): &(ResultsFile, Recipe)| {
        file.missing(recipe.faults.len() as u64).is_ok_and(|it| !it.is_empty())
    };
    let begun = job.destination().begun(&job.variant)?;
    match begun.first().filter(|_| job.out.is_some()) {
        None => Ok(begun.iter().filter_map(load).find(is_unfinished)),
        Some(path) => load(path).map(Some).with_context(|| {
            format!("{} holds something else; choose another --out, or replace it with --overwrite", path.display())
        }),
    }
}

fn create(job: &Job, recipe: &Recipe, bench: &Bench) -> Result<ResultsFile> {
    let table = &bench.target.table;
    let command = table.gdb.as_ref().map(|server| format!("the board at {server}"));
    let campaign = Campaign {
        variant: job.variant.clone(),
        command: command.map_or_else(|| shlex::try_join(table.qemu.iter().map(String::as_str)), Ok)?,
        seed: job.spec.seed,
        planned: recipe.faults.len() as u64,
        instructions: None,
        cost: Cost { time: bench.golden.times[0], ..Cost::default() },
        shortcuts: false,
        full_latency: false,
        repeatable: false,
        notes: NOTE.into(),
        recipe: serde_json::to_string(recipe)?,
    };
    job.destination().create(&campaign)
}

impl Prepared {
    pub fn new(job: &Job) -> Result<Self> {
        let (table, out) = (job.spec.table()?, job.out.as_ref().and_then(|path| path.canonicalize().ok()));
        let used = table.qemu.iter().chain(&*table.symbols).map(PathBuf::from).chain(table.disk);
        let is_used =
            out.is_some() && used.into_iter().any(|path| job.spec.directory.join(path).canonicalize().ok() == out);
        ensure!(!is_used, "--out: the machine uses that file; choose another name");
        let (earlier, bench) = (earlier(job)?, Bench::new(&job.spec)?);
        let (file, recipe) = match earlier {
            Some((mut file, recipe)) if recipe.golden == bench.golden.results => {
                file.claim().map(|()| (file, recipe))?
            }
            Some((file, _)) if job.out.is_some() => {
                bail!(
                    "{} is of a machine that printed something else; choose another --out, or replace it with --overwrite",
                    file.path().display()
                )
            }
            _ => {
                let targets = Targets::of(&bench.target, &bench.judge)?;
                let faults = plan::draw(&bench.target.table, job.spec.seed, &bench.golden, &targets)?;
                let recipe = Recipe { machine: job.spec.clone(), golden: bench.golden.results.clone(), faults };
                (create(job, &recipe, &bench)?, recipe)
            }
        };
        let missing = file.missing(recipe.faults.len() as u64)?.into_iter().flatten().collect();
        Ok(Self { bench, faults: recipe.faults, file, missing })
    }

    pub fn file(&self) -> &ResultsFile {
        &self.file
    }

    pub fn planned(&self) -> u64 {
        self.faults.len() as u64
    }

    pub fn remaining(&self) -> u64 {
        self.missing.len() as u64
    }

    /// Until all are done or the user interrupts. `progress` is called after each.
    pub fn run(self, mut progress: impl FnMut()) -> Result<ResultsFile> {
        let Self { bench, faults, mut file, missing } = self;
        let cores = if bench.target.is_guest() { linux::process::cores()?.len() } else { 1 };
        let (workers, waiting) =
            (bench.target.table.j.unwrap_or(cores).min(missing.len()), Mutex::new(missing.into_iter()));
        let ((finished, rows), add_line) = (mpsc::channel(), bench.line_finder());
        let work = |finished: mpsc::Sender<_>| {
            while let Some(id) = waiting.lock().ok().and_then(|mut ids| ids.next()) {
                let done = bench.inject(id, &faults[id as usize - 1]);
                if is_interrupted().load(Ordering::Relaxed) || finished.send(done).is_err() {
                    break;
                }
            }
        };
        std::thread::scope(|scope| {
            std::iter::repeat_n(finished, workers).for_each(|finished| drop(scope.spawn(|| work(finished))));
            let mut committed = Instant::now();
            rows.into_iter().try_for_each(|done| {
                let (mut row, _) = done?;
                add_line(&mut row);
                file.add(&[row], std::mem::replace(&mut committed, Instant::now()).elapsed()).map(|()| progress())
            })
        })?;
        Ok(file)
    }
}

/// Whether the variant that is in focus is such a campaign.
pub fn is_in(file: &ResultsFile) -> bool {
    Recipe::stored_in(file).is_some()
}

/// `number` is the fault's within its variant, from 1.
pub fn replay(file: &ResultsFile, number: u64) -> Result<Replayed> {
    let recipe = Recipe::stored_in(file).context("it is no campaign on a machine")?;
    let (fault, bench) =
        (recipe.faults.get(number as usize - 1).context("there is no such fault")?, Bench::new(&recipe.machine)?);
    if let Some(difference) = differences(&recipe.golden, &bench.golden.results).next() {
        bail!("the machine has changed since the campaign: without a fault, {difference}");
    }
    let (mut row, results) = bench.inject(number, fault)?;
    bench.line_finder()(&mut row);
    let is_wrong = row.difference.is_some();
    let differences = differences(&recipe.golden, &results).filter(|_| is_wrong).take(1000).collect();
    Ok(Replayed { row, instructions_after: None, spread: Vec::new(), differences })
}
