//! A worker for the models `kill` and `power-loss`, which record one run and then judge its crash states.
//!
//! The first worker records the run. The coordinator then sends every worker the plan that counts, which is the stored one if
//! the campaign is resumed. The written bytes are in a spool that all workers have as their stdout.

use super::first_run::{self, FirstGoldenRun};
use super::protocol::{
    GoldenProfile, GoldenRunConditions, TimedModeSettings, WorkerInjectionResult, WorkerReply, WorkerRequest,
    WorkerSetup,
};
use super::{limitations, related_files, timed};
use crate::plan::CampaignPlan;
use crate::redaction::CampaignSecrets;
use ::timed::{TimedModeHangLimits, TimedModeRun, TimedRunResourceUsage};
use anyhow::{Context, Result, bail, ensure};
use channel::JsonLinesChannel;
use crash::{CrashPlan, CrashStateExplorer, FileCallRecorder, JudgedCrashState, RecordedRun};
use results::GoldenRunCost;
use sandbox::SandboxFileViewFactory;
use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::time::Duration;
use tracer::kernel::GoldenSandboxAccessLog;
use tracer::run::{ProgramLauncher, ProgramTermination};

const UNREPEATABLE_DATA_NOTE: &str = "The program writes other bytes in each run, and they are too many or too secret for \
    the results file. So this campaign cannot be resumed or replayed.";

/// Runs the program once and records it. Without a spool, only the hashes of the written bytes are kept.
fn record(
    launcher: &ProgramLauncher,
    setup: &WorkerSetup,
    date_moves: bool,
    time: Duration,
    spool: Option<&File>,
) -> Result<(FirstGoldenRun, (RecordedRun, TimedRunResourceUsage))> {
    let mut recorder = FileCallRecorder::new(&setup.spec, &launcher.sandbox, spool.map(File::try_clone).transpose()?)?;
    let log = Some(GoldenSandboxAccessLog::default());
    let mut run = TimedModeRun::start(launcher, timed::date_mode(date_moves), log, &recorder)?;
    recorder.attach(&run.files);
    // Reading a stack at each call takes the tracer's time, which only the wall clock counts.
    let limits =
        TimedModeHangLimits { wall_time: time.saturating_mul(100), ..TimedModeHangLimits::without_golden(time)? };
    let termination = run.finish(&limits, &mut recorder)?;
    let golden = FirstGoldenRun::of_timed_run(&mut run, termination);
    let usage = run.usage;
    // Processes that outlive the program must not change its files any more.
    drop(run);
    Ok((golden, (recorder.finish()?, usage)))
}

/// Records the program, plans the campaign, and tries the judge on the plan.
fn profile(
    launcher: &mut ProgramLauncher,
    setup: &WorkerSetup,
    spool: &File,
    secrets: &CampaignSecrets,
) -> Result<(GoldenProfile, CampaignPlan)> {
    let (spec, time_limit, mut writable) = (&setup.spec, setup.golden_timeout, Vec::new());
    let known_date_moves = setup.conditions.as_ref().and_then(|known| Some(known.timed.as_ref()?.date_moves));
    let (first_run, (_, usage)) = first_run::discover_writable_paths(launcher, &mut writable, setup, |launcher| {
        record(launcher, setup, known_date_moves.unwrap_or(true), time_limit, None)
    })?;
    let termination = first_run.termination;
    // A run's files are in memory, so each run's are dropped before the next.
    drop(first_run);
    // A frozen date makes the written bytes repeat, but a program may wait for time to pass.
    let mut date_moves = known_date_moves.unwrap_or(false);
    let time = TimedModeHangLimits::from_golden(&usage, Duration::ZERO).charged_time;
    let (mut golden, (mut run, _)) = record(launcher, setup, date_moves, time, Some(spool))?;
    if golden.termination != termination {
        drop(golden);
        date_moves = known_date_moves.unwrap_or(true);
        (golden, (run, _)) = record(launcher, setup, date_moves, 2 * time_limit, Some(spool))?;
    }
    first_run::ensure_exited(golden.termination, &golden.files, time_limit)?;
    ensure!(
        golden.termination == termination,
        "the golden run differs from itself: {termination} the first time, {} the next",
        golden.termination
    );
    let model = spec.models[0].0.name();
    ensure!(run.changes_files(), "--model {model} finds no site: the golden run changes no file");
    let mut plan = CrashPlan::new(spec, run, spool, &golden.files.tree)?;
    let mut notes = vec![plan.coverage_note()];
    notes.extend(limitations::describe(&launcher.sandbox, &golden.journal));
    let timed = Some(TimedModeSettings { reason: format!("--model {model} judges a recorded run"), date_moves });
    let conditions = GoldenRunConditions {
        cpuid: Default::default(),
        limits: launcher.limits,
        writable,
        schedule_seed: None,
        policy: Default::default(),
        timed,
    };
    let mut profile = GoldenProfile {
        conditions: setup.conditions.clone().unwrap_or(conditions),
        instructions: None,
        calls: 0,
        cpu_queries: 0,
        tolerance_refusal: None,
        digest: None,
        is_deterministic: false,
        inputs: FirstGoldenRun::input_files(&golden.journal, launcher),
        related_files: related_files::find(spec, launcher, &golden.files, &golden.journal, time_limit)?,
        exit_status: if let ProgramTermination::Exit(status) = termination { Some(status) } else { None },
        time_samples: Vec::new(),
        cost: GoldenRunCost { run_length: None, time: usage.wall_time, memory: usage.peak_resident },
        notes,
    };
    drop(golden);
    if setup.conditions.is_none() {
        let (_, (again, _)) = record(launcher, setup, date_moves, 2 * time_limit, None)?;
        let is_complete = plan.keep_unrepeated_data(&again, spool, &|bytes| secrets.is_in(bytes))?;
        profile.notes.extend((!is_complete).then(|| UNREPEATABLE_DATA_NOTE.into()));
        let data = plan.data(spool);
        profile.notes.extend_from_slice(CrashStateExplorer::new(spec, launcher, &plan, &data, time_limit)?.notes());
    }
    profile.notes = profile.notes.iter().map(|note| secrets.redact(note)).collect();
    Ok((profile, CampaignPlan::of_crash_states(plan)))
}

/// Answers the request to prepare, and all that follow it. `known` is the golden profile, if another worker has made it.
pub fn serve(
    sandbox: SandboxFileViewFactory,
    mut setup: WorkerSetup,
    known: Option<GoldenProfile>,
    secrets: &CampaignSecrets,
    channel: &mut JsonLinesChannel,
) -> Result<()> {
    if let Some(reason) = sandbox.landlock_reason() {
        bail!("--model {} needs a private layer over the files, but {reason}", setup.spec.models[0].0.name());
    }
    setup.conditions = known.as_ref().map(|golden| golden.conditions.clone()).or(setup.conditions);
    let spool = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    let mut launcher = first_run::build_launcher(sandbox, &setup)?;
    let prepared = match known {
        Some(golden) => (golden, CampaignPlan::default()),
        None => profile(&mut launcher, &setup, &spool, secrets)?,
    };
    channel.send(&WorkerReply::Prepared(prepared.into()))?;
    let Some(WorkerRequest::AdoptCrashPlan(plan)) = channel.receive()? else { return Ok(()) };
    let data = plan.data(&spool);
    let mut explorer = CrashStateExplorer::new(&setup.spec, &launcher, &plan, &data, setup.golden_timeout)?;
    channel.send(&WorkerReply::Done)?;
    while let Some(request) = channel.receive()? {
        let (id, is_replay) = match request {
            WorkerRequest::Inject(request) => (request.id, false),
            WorkerRequest::Replay(request) => (request.id, true),
            _ => bail!("the worker is prepared already"),
        };
        let JudgedCrashState { row, problems } =
            explorer.judge(id, is_replay).with_context(|| format!("state {id}"))?;
        let differences = if is_replay { problems } else { Vec::new() };
        let mut report = WorkerInjectionResult { row, differences, ..Default::default() };
        secrets.redact_row(&mut report.row, &mut report.differences);
        channel.send(&WorkerReply::Injected(report.into()))?;
    }
    Ok(())
}
