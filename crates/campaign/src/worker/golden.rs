//! The golden run: made natively for its results, and under the clock to count it and to see that it repeats.

use super::protocol::{Conditions, Golden, Setup};
use crate::kernel::{Journal, Limits};
use crate::models::{self, Model};
use crate::objects::Objects;
use crate::run::{Ending, Files, Hang, Launcher, Progress, Run};
use crate::verdict::{Check, Judge, Outputs};
use crate::{Spec, Text};
use anyhow::{Result, anyhow, bail, ensure};
use clock::{Clock, Sites, Until};
use linux::process::{self, Status};
use sandbox::Sandbox;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

/// How often the golden run may be repeated with more places to write to.
const MOST_ROUNDS: usize = 100;
const PACE_STEPS: u64 = 16;

/// What a worker runs and judges faults with.
pub struct Bench {
    pub spec: Spec,
    pub launcher: Launcher,
    pub objects: Objects,
    /// Each model has a clock of its own, which counts its sites.
    pub models: Vec<(Box<dyn Model>, Clock)>,
    pub judge: Judge,
    pub native: Native,
}

/// What the native golden run took.
pub struct Native {
    pub cpu_time: Duration,
    pub stops: u64,
}

fn generous_limits() -> Result<Limits> {
    let memory = process::total_memory()?;
    Ok(Limits { file_size: memory / 8, memory: u64::MAX })
}

fn launcher(sandbox: Sandbox, setup: &Setup) -> Result<Launcher> {
    let Spec { command, directory, stdin, .. } = &setup.spec;
    let mut launcher = Launcher {
        sandbox,
        program: setup.program.path().into(),
        arguments: command.clone(),
        environment: setup.environment.clone(),
        directory: directory.path().into(),
        stdin: stdin.as_ref().map(|path| path.path().into()),
        cpuid: setup.conditions.as_ref().map(|known| known.cpuid.clone()).unwrap_or_default(),
        limits: generous_limits()?,
        started: Launcher::wait_for_fresh_times()?,
    };
    // Names in options are relative to it.
    std::env::set_current_dir(&launcher.directory)
        .map_err(|error| anyhow!("cannot enter {}: {error}", launcher.directory.display()))?;
    for usual in [directory.path(), Path::new("/tmp")] {
        // A program that does need one of these says so by trying to write there.
        let _ = launcher.sandbox.open_up(usual);
    }
    for path in setup.conditions.iter().flat_map(|known| &known.writable) {
        launcher.sandbox.open_up(path.path())?;
    }
    setup.hidden.iter().for_each(|path| launcher.sandbox.hide(path.path()));
    Ok(launcher)
}

/// Fails if this machine cannot run a traced process that writes to a private layer.
pub fn probe(mut sandbox: Sandbox) -> Result<()> {
    sandbox.open_up(Path::new("/tmp"))?;
    let launcher = Launcher {
        sandbox,
        program: "/bin/sh".into(),
        arguments: ["sh", "-c", "echo > faultload-probe"].map(Text::new).into(),
        environment: Vec::new(),
        directory: "/tmp".into(),
        stdin: None,
        cpuid: Default::default(),
        limits: generous_limits()?,
        started: Launcher::wait_for_fresh_times()?,
    };
    let clock = &mut Clock::new(Sites::default())?;
    let mut pilot = launcher.start(clock, None)?;
    let ending = pilot.fork()?.advance(clock, Until::END)?;
    ensure!(ending == Progress::Ended(Ending::Exit(0)), "a trial run in the sandbox went wrong: {ending:?}");
    Ok(())
}

impl Bench {
    pub fn prepare(sandbox: Sandbox, mut setup: Setup, known: Option<Golden>) -> Result<(Self, Golden)> {
        setup.conditions = known.as_ref().map(|golden| golden.conditions.clone()).or(setup.conditions);
        let (mut launcher, objects) = (launcher(sandbox, &setup)?, Objects::default());
        let build = |name: &crate::ModelName| {
            let (model, sites) = name.build(&setup.spec, &objects);
            Ok((model, if setup.spec.single_step { Clock::single_stepping(sites) } else { Clock::new(sites) }?))
        };
        let mut models = setup.spec.models.iter().map(build).collect::<Result<Vec<_>>>()?;
        let (mut run, ending, writable) = run_natively(&mut launcher, &mut models[0].1, &setup)?;
        let journal = run.journal.take().unwrap_or_default();
        let native = Native { cpu_time: process::cpu_time(run.tracee.pid())?, stops: run.stops };
        let conditions = match setup.conditions.clone() {
            Some(conditions) => conditions,
            None => Conditions { cpuid: launcher.cpuid.clone(), limits: limits_for(&run)?, writable },
        };
        launcher.limits = conditions.limits;
        let check = setup.spec.judging.check.clone().map(|command| {
            Ok::<_, anyhow::Error>(Check { command, before: launcher.fresh_tree()?, time_limit: setup.golden_timeout })
        });
        let judge =
            Judge::new(&setup.spec.judging, &launcher, &run.files, ending, &journal.touched, check.transpose()?)?;
        drop(run);
        let mut bench = Self { spec: setup.spec, launcher, objects, models, judge, native };
        let golden = match known {
            Some(golden) => bench.adopt(golden)?,
            None => bench.survey(conditions, journal, setup.golden_timeout)?,
        };
        Ok((bench, golden))
    }

    fn digest(&self, outputs: &Outputs) -> Result<String> {
        Ok(format!("{}, {}", self.judge.golden_ending, outputs.digest()?))
    }

    fn adopt(&self, golden: Golden) -> Result<Golden> {
        let own = self.digest(&self.judge.golden)?;
        ensure!(
            golden.digest.as_ref().is_none_or(|digest| *digest == own),
            "the golden run differs between workers; is something changing the files that it reads?"
        );
        Ok(golden)
    }

    fn survey(&mut self, conditions: Conditions, journal: Journal, time_limit: Duration) -> Result<Golden> {
        models::check_scope(&self.spec.scope, &journal.objects, &self.objects)?;
        self.models.iter().try_for_each(|(model, _)| model.check(&journal.objects))?;
        let files = &self.judge.golden.files;
        if let Some(said) =
            self.judge.check.as_ref().map(|check| check.objection(&self.launcher, files, files)).transpose()?.flatten()
        {
            bail!("--check must pass on the golden run, but exits 1{said}");
        }
        let inputs = journal.objects.iter().chain(&journal.opened).chain(&self.launcher.stdin);
        let mut golden = Golden {
            conditions,
            instructions: 0,
            sites: Vec::new(),
            digest: Some(self.digest(&self.judge.golden)?),
            repeats: true,
            inputs: inputs.filter(|path| path.is_file() && !path.starts_with("/sys")).map(Text::new).collect(),
            pace: Vec::new(),
            notes: self.notes(&journal)?,
        };
        for round in 0..self.models.len().max(2) {
            self.count(round, &mut golden, time_limit)?;
        }
        if golden.sites.contains(&0) {
            bail!(
                "--in: the golden run executes no instruction of {} that a fault can hit; is it inlined, or unused with this input?",
                self.spec.scope.join(" or ")
            );
        }
        if !golden.repeats {
            golden
                .notes
                .push("The golden run's instructions differ from one time to the next, so rows may too.".into());
        }
        Ok(golden)
    }

    /// One run under a clock. Those after the first know its length, and time its parts.
    fn count(&mut self, round: usize, golden: &mut Golden, time_limit: Duration) -> Result<()> {
        let model = round % self.models.len();
        let clock = &mut self.models[model].1;
        let mut run = self.launcher.start(clock, Some(Journal::default()))?;
        run.tracee.watch.cpu_limit = Some(time_limit + 100 * self.native.cpu_time);
        golden.pace.clear();
        let mut stops = (1..PACE_STEPS).map(|step| Until::instructions(golden.instructions / PACE_STEPS * step));
        let ending = loop {
            let progress = run.advance(clock, stops.next().unwrap_or(Until::END))?;
            golden.pace.push(process::cpu_time(run.tracee.pid()).unwrap_or_default());
            if let Progress::Ended(ending) = progress {
                break ending;
            }
        };
        refuse_unless_exited(ending, &run.files, time_limit)?;
        let (outputs, first) = (Outputs::of(&run.files, &self.judge.comparison), self.judge.golden_ending);
        ensure!(ending == first, "the golden run differs from itself: {first} the first time, {ending} the next");
        if let Some(how) = self.judge.objections(&self.launcher, &outputs)?.first() {
            bail!(
                "the golden run differs from itself: {how}; leave that out with --mask or --ignore, or judge with --check"
            );
        }
        golden.digest = golden.digest.take().filter(|digest| self.digest(&outputs).is_ok_and(|own| own == *digest));
        golden.repeats &= round == 0 || golden.instructions == run.instructions();
        golden.instructions = run.instructions();
        if model == round {
            golden.sites.push(run.reading.count.sites);
        }
        Ok(())
    }

    fn notes(&self, journal: &Journal) -> Result<Vec<String>> {
        let (golden, mut notes) = (&self.judge.golden, Vec::new());
        if self.judge.golden_ending != Ending::Exit(0) {
            notes.push(format!("The golden run ends with {}{}", self.judge.golden_ending, last_line(&golden.files)?));
        }
        if golden.is_empty()? {
            notes
                .push("The golden run has no output and changes no file, so there is little that can be wrong.".into());
        }
        let name =
            |&number: &i64| syscalls::Sysno::new(number as usize).map_or(number.to_string(), |call| call.name().into());
        let unknown: Vec<_> = journal.unknown_calls.iter().map(name).collect();
        if !unknown.is_empty() {
            notes.push(format!(
                "The sandbox does not offer these system calls, which failed with ENOSYS: {}.",
                unknown.join(", ")
            ));
        }
        Ok(notes)
    }
}

/// Runs until the program has had a layer wherever it may really write, and returns the places that were added.
fn run_natively(launcher: &mut Launcher, clock: &mut Clock, setup: &Setup) -> Result<(Run, Ending, Vec<Text>)> {
    let mut writable = Vec::new();
    for _ in 0..MOST_ROUNDS {
        let mut run = launcher.start(clock, Some(Journal::default()))?;
        run.tracee.watch.deadline = Instant::now().checked_add(setup.golden_timeout);
        run.tracee.watch.resident_limit = Some(process::total_memory()? / 2);
        let ending = run.finish_natively(clock)?;
        let added = run.journal.as_ref().map_or(Ok(Vec::new()), |journal| open_up(&mut launcher.sandbox, journal))?;
        if added.is_empty() {
            return refuse_unless_exited(ending, &run.files, setup.golden_timeout).map(|()| (run, ending, writable));
        }
        writable.extend(added.iter().map(Text::new));
    }
    bail!("the program changes too many files of other users, one after another; run it on copies that you own")
}

fn open_up(sandbox: &mut Sandbox, journal: &Journal) -> Result<Vec<PathBuf>> {
    let mut added = Vec::new();
    for wanted in journal.refused.iter().chain(&journal.probed) {
        let Some(real) = wanted.ancestors().find(|above| above.canonicalize().is_ok_and(|path| path == *above)) else {
            continue;
        };
        if real.ancestors().take(2).any(|path| sandbox.is_really_writable(path)) {
            match sandbox.open_up(real) {
                Ok(is_new) => added.extend(is_new.then(|| real.into())),
                Err(error) if journal.refused.contains(wanted) => return Err(error),
                Err(_) => {}
            }
        }
    }
    Ok(added)
}

/// Far above what the golden run needed, and rounded so that they come out the same next time.
fn limits_for(run: &Run) -> Result<Limits> {
    let pid = run.tracee.pid();
    let (status, written) =
        (Status::of(pid)?, Status::read(&format!("/proc/{pid}/io")).and_then(|io| io.number("wchar", 10)));
    let files =
        written.unwrap_or(0) + run.files.tree.used()? + run.files.stdout.metadata()?.len() + status.size("VmHWM")?;
    let largest = run
        .files
        .tree
        .changes()
        .values()
        .filter_map(|change| Some(change.after.content()?.metadata().ok()?.len()))
        .max();
    Ok(Limits {
        file_size: (4 * files.max(largest.unwrap_or(0)) + (64 << 20)).next_power_of_two(),
        memory: (4 * status.size("VmPeak")? + (1 << 30)).next_power_of_two(),
    })
}

fn last_line(files: &Files) -> Result<String> {
    let words = files.last_words()?.unwrap_or_default();
    Ok(words.trim_end().lines().next_back().map(|line| format!(", after saying: {line}")).unwrap_or_default())
}

fn refuse_unless_exited(ending: Ending, files: &Files, time_limit: Duration) -> Result<()> {
    match ending {
        Ending::Exit(_) => Ok(()),
        Ending::Signal { .. } => bail!("the golden run crashes without any fault: {ending}{}", last_line(files)?),
        Ending::Hang(Hang::Blocked) => {
            bail!("the golden run never ends: it {ending}, as it has no terminal, network or other process")
        }
        Ending::Hang(Hang::Output) => {
            bail!("the golden run never ends, or writes more than an eighth of the machine's memory")
        }
        Ending::Hang(_) => bail!(
            "the golden run did not end within {time_limit:?} and half the machine's memory; if it is only slow, raise --golden-timeout"
        ),
        Ending::Unsupported(what) => bail!(
            "the program uses {what}, which the instruction clock cannot follow; run one process with one thread and no compiler inside"
        ),
    }
}
