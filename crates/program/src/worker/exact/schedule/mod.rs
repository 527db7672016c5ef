//! The `schedule` model: each run has another interleaving of the program's threads and processes.
//!
//! The `interleaving` crate makes the decisions. Here [`profile`] shows it what the threads share, [`events`] connects
//! it to a run, and [`runner`] starts the runs, as forks of a template that is stopped before its first thread. A run
//! that fails is named by [`failure`], shrunk, recorded in [`steps`], and told by [`explanation`].

mod call_faults;
mod events;
mod explanation;
mod failure;
mod profile;
mod runner;
mod site_roles;
mod steps;

use super::debugger;
use super::injector::ExactModeInjector;
use crate::plan::InjectionRequest;
use crate::worker::engine::InjectionEngine;
use crate::worker::protocol::WorkerInjectionResult;
use anyhow::{Result, ensure};
use call_faults::CallFaultCandidates;
use failure::ScheduleFailure;
use interleaving::{FocusCatalogue, Interleaver, ScheduleStrategy, ThreadTurn};
use models::{FaultDescriptionColumns, FaultModelName, ProgramFaultModel, SeededRng};
use results::FindingSeverity;
use runner::{EndedScheduleRun, ScheduleConditions, ScheduleRunner};
use rustc_hash::FxHashMap;
use std::ops::RangeInclusive;
use tracer::run::{ExactModeRun, ExactRunStopReason};
use translator::TranslatorStopCondition;

/// The instructions that all runs may execute together to shrink one finding.
const SHRINKING_INSTRUCTIONS: u64 = 30_000_000_000;
/// The fewest and the most runs that this allows.
const SHRINKING_RUNS: RangeInclusive<u64> = 20..=3000;

/// The engine of a campaign that has the `schedule` model. It leaves the faults of other models to `injector`.
pub struct ScheduleEngine {
    injector: ExactModeInjector,
    runner: ScheduleRunner,
    catalogue: FocusCatalogue,
    call_faults: CallFaultCandidates,
    /// The lowest id that this worker has explained for each failure. A finding shows its lowest, so no other is shrunk.
    explained: FxHashMap<ScheduleFailure, u64>,
}

/// A run whose schedule has been made up, once it has been judged.
struct ExploredSchedule {
    conditions: ScheduleConditions,
    ended: EndedScheduleRun,
}

impl ExploredSchedule {
    fn replaying(&self, script: &[ThreadTurn]) -> Interleaver {
        Interleaver::replaying(self.ended.interleaver.lead_in(), script)
    }
}

fn max_shrinking_runs(ended: &EndedScheduleRun) -> u32 {
    (SHRINKING_INSTRUCTIONS / ended.cost).clamp(*SHRINKING_RUNS.start(), *SHRINKING_RUNS.end()) as u32
}

impl ScheduleEngine {
    /// Profiles the program. Returns the engine, with notes on what the profile has left out.
    pub fn new(injector: ExactModeInjector) -> Result<(Self, Vec<String>)> {
        let mut runner = ScheduleRunner::new(&injector)?;
        let call_faults = CallFaultCandidates::list(&injector.context, &mut runner)?;
        let (catalogue, notes) = profile::learn_sharing(&injector, &mut runner)?;
        Ok((Self { injector, runner, catalogue, call_faults, explained: FxHashMap::default() }, notes))
    }

    fn is_schedule(&self, request: &InjectionRequest) -> bool {
        matches!(self.injector.context.models[request.model], ProgramFaultModel::Schedule)
    }

    /// Makes up the schedule that a request's id stands for, and runs it.
    fn explore(&mut self, request: &InjectionRequest) -> Result<ExploredSchedule> {
        self.injector.drop_template();
        let context = &self.injector.context;
        let spec = &context.model_context.spec;
        let mut rng = SeededRng::for_location(spec.seed, request.id);
        let strategy = spec.strategy.unwrap_or_default().for_one_run(&mut rng);
        let mut focus = self.catalogue.draw(&mut rng);
        let call_fault = self.call_faults.draw(&mut rng);
        if call_fault.is_some() {
            // The faulted call is found by counting calls, so none may be passed.
            focus.events_to_pass = 0;
        }
        let label = FaultDescriptionColumns {
            fault: "threads in another order".into(),
            model: Some(FaultModelName::Schedule),
            kind: Some(strategy.name().into()),
            ..FaultDescriptionColumns::default()
        };
        let interleaver = Interleaver::exploring(strategy, &focus.expected_events, rng);
        let conditions = ScheduleConditions { focus, call_fault, blank_report: context.blank_report(request, label) };
        let ended = self.runner.run(&self.injector, &conditions, interleaver, false)?;
        self.without_needless_fault(ExploredSchedule { conditions, ended })
    }

    /// Returns a schedule without its failed call, if it is as serious a finding without it.
    fn without_needless_fault(&mut self, explored: ExploredSchedule) -> Result<ExploredSchedule> {
        let row = &explored.ended.report.row;
        if row.call.is_none() || row.severity.is_none() {
            return Ok(explored);
        }
        let conditions = ScheduleConditions { call_fault: None, ..explored.conditions.clone() };
        let interleaver = explored.replaying(explored.ended.interleaver.turns());
        let ended = self.runner.run(&self.injector, &conditions, interleaver, false)?;
        let is_as_serious = ended.report.row.severity.is_some_and(|severity| Some(severity) <= row.severity);
        Ok(if is_as_serious { ExploredSchedule { conditions, ended } } else { explored })
    }

    /// Looks for a schedule that fails in the same way under the most telling focus, since only events can be told. A
    /// run that stops at one word inside the C library says little about the program.
    fn refocus(&mut self, explored: ExploredSchedule) -> Result<ExploredSchedule> {
        let ScheduleConditions { focus, blank_report, .. } = &explored.conditions;
        let failure = ScheduleFailure::of(&explored.ended.report.row);
        let Some(focus) = self.catalogue.most_telling().filter(|telling| failure.is_some() && telling != focus) else {
            return Ok(explored);
        };
        let conditions = ScheduleConditions { focus, ..explored.conditions.clone() };
        for attempt in 0..max_shrinking_runs(&explored.ended) / 20 {
            let rng = SeededRng::new(blank_report.row.id, attempt.into());
            let interleaver = Interleaver::exploring(ScheduleStrategy::Mixed, &conditions.focus.expected_events, rng);
            let ended = self.runner.run(&self.injector, &conditions, interleaver, false)?;
            if ScheduleFailure::of(&ended.report.row) == failure {
                return Ok(ExploredSchedule { conditions, ended });
            }
        }
        Ok(explored)
    }

    /// Returns the shortest script that fails as a schedule has. A schedule that is no failure stays as it is.
    fn shrink(&mut self, explored: &ExploredSchedule) -> Result<Vec<ThreadTurn>> {
        let turns = explored.ended.interleaver.turns();
        let Some(failure) = ScheduleFailure::of(&explored.ended.report.row) else { return Ok(turns.into()) };
        interleaving::shrink(turns, max_shrinking_runs(&explored.ended), |script| {
            let ended = self.runner.run(&self.injector, &explored.conditions, explored.replaying(script), false)?;
            Ok((ScheduleFailure::of(&ended.report.row).as_ref() == Some(&failure))
                .then(|| ended.interleaver.turns().into()))
        })
    }

    /// Shrinks a schedule, and returns its report with the account of the shrunk run.
    fn explain(&mut self, explored: ExploredSchedule) -> Result<WorkerInjectionResult> {
        let mut report = explored.ended.report.clone();
        let explored = self.refocus(explored)?;
        let script = self.shrink(&explored)?;
        let shrunk = self.runner.run(&self.injector, &explored.conditions, explored.replaying(&script), true)?;
        let is_repeated = ScheduleFailure::of(&shrunk.report.row) == ScheduleFailure::of(&report.row);
        report.row.interleaving = is_repeated.then(|| explanation::explain(&shrunk.steps, &shrunk.report.row));
        Ok(report)
    }
}

impl InjectionEngine for ScheduleEngine {
    fn inject(&mut self, request: &InjectionRequest) -> Result<WorkerInjectionResult> {
        if !self.is_schedule(request) {
            self.runner.drop_template();
            return self.injector.inject(request);
        }
        let explored = self.explore(request)?;
        let failure = ScheduleFailure::of(&explored.ended.report.row).filter(|failure| {
            failure.severity != FindingSeverity::Low && self.explained.get(failure).is_none_or(|&id| request.id < id)
        });
        let Some(failure) = failure else { return Ok(explored.ended.report) };
        self.explained.insert(failure, request.id);
        self.explain(explored)
    }

    fn replay(&mut self, request: &InjectionRequest) -> Result<WorkerInjectionResult> {
        if !self.is_schedule(request) {
            self.runner.drop_template();
            return self.injector.replay(request);
        }
        let explored = self.explore(request)?;
        self.explain(explored)
    }

    /// Stops the shrunk schedule at its deciding switch, which is the last that is forced.
    fn debug(&mut self, request: &InjectionRequest) -> Result<()> {
        if !self.is_schedule(request) {
            self.runner.drop_template();
            return self.injector.debug(request);
        }
        let explored = self.explore(request)?;
        let explored = self.refocus(explored)?;
        let script = self.shrink(&explored)?;
        let steps = self.runner.run(&self.injector, &explored.conditions, explored.replaying(&script), true)?.steps;
        self.runner.drop_template();
        let mut run = self.runner.start_fresh(&self.injector.context)?;
        self.runner.order_threads(
            &mut run,
            &self.injector,
            &explored.conditions,
            explored.replaying(&script),
            false,
        )?;
        if let Some(stop) = steps.iter().rfind(|step| step.kind == steps::StepKind::ForcedSwitch) {
            let is_there = |run: &ExactModeRun| {
                run.is_at_switch_point()
                    && (run.instructions(), run.calling_thread().number) == (stop.instructions, stop.thread)
            };
            let progress = run.advance_unless(&mut self.runner.translator, TranslatorStopCondition::END, is_there)?;
            ensure!(progress == ExactRunStopReason::Reached, "schedule {} does not repeat", request.id);
        }
        debugger::serve_run(run, &mut self.runner.translator)
    }
}
