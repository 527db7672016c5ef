//! The state that a worker needs to run the program and to judge its outcomes, in exact mode and in timed mode.

use super::first_run::FirstGoldenRun;
use super::protocol::{GoldenProfile, GoldenRunConditions, WorkerInjectionResult, WorkerSetup};
use super::{first_run, limitations, related_files, row, sanitizers};
use crate::plan::{CampaignPlan, FaultPopulation, InjectionRequest};
use anyhow::{Result, bail, ensure};
use models::{EnumeratedModelFaults, FaultDescriptionColumns, FaultModelContext, ProgramFaultModel};
use outcome::{
    EndedFaultedRun, FailedCallTraits, FaultedRunTiming, JudgedGoldenRun, JudgedOutcome, OutcomeJudge,
    OutputCheckCommand, RunStdoutAndFileChanges,
};
use results::{InjectionOutcome, RecordedFaultModelKind};
use std::time::Duration;
use tracer::kernel::GoldenSandboxAccessLog;
use tracer::run::{MemoryFaultSignals, ProgramLauncher, ProgramTermination, SandboxedRunFiles};

const MAX_DIFFERENCES_IN_ROW: usize = 3;

/// A worker's program launcher, fault models and outcome judge, which exact mode and timed mode both use.
pub struct ProgramWorkerContext {
    pub model_context: FaultModelContext,
    pub launcher: ProgramLauncher,
    pub models: Vec<ProgramFaultModel>,
    pub judge: OutcomeJudge,
    pub golden_timeout: Duration,
    conditions: GoldenRunConditions,
}

impl GoldenProfile {
    /// Adds a listing's call count to the profile, and returns its faults as a population to plan from.
    pub fn add_listing(&mut self, EnumeratedModelFaults { faults, calls }: EnumeratedModelFaults) -> FaultPopulation {
        self.calls = self.calls.max(calls);
        FaultPopulation::List(faults)
    }
}

impl ProgramWorkerContext {
    /// Builds the models and the judge. `conditions` are derived from `first_run`, and are used unless `setup` has
    /// those of an earlier golden run.
    pub fn new(
        model_context: FaultModelContext,
        mut launcher: ProgramLauncher,
        setup: &WorkerSetup,
        first_run: &FirstGoldenRun,
        conditions: GoldenRunConditions,
    ) -> Result<Self> {
        let WorkerSetup { ref spec, golden_timeout, .. } = *setup;
        let conditions = setup.conditions.clone().unwrap_or(conditions);
        launcher.limits = conditions.limits;
        let check = match spec.comparison.check.clone() {
            Some(command) => {
                Some(OutputCheckCommand { command, initial_tree: launcher.new_tree()?, timeout: golden_timeout })
            }
            None => None,
        };
        let FirstGoldenRun { termination, ref files, ref memory_faults, ref journal, .. } = *first_run;
        let golden = JudgedGoldenRun { termination, files, memory_faults, journal };
        let judge = OutcomeJudge::new(&spec.comparison, &launcher, golden, check, golden_timeout)?;
        let models = spec.models.iter().map(|(name, _)| name.build(&model_context)).collect::<Result<_>>()?;
        Ok(Self { model_context, launcher, models, judge, golden_timeout, conditions })
    }

    fn digest(&self, outputs: &RunStdoutAndFileChanges) -> Result<String> {
        Ok(format!("{}, {}", self.judge.golden_termination, outputs.digest()?))
    }

    /// Accepts the golden profile that another worker made. Fails if this worker's golden run had other results.
    pub fn adopt_profile(&self, golden: GoldenProfile) -> Result<GoldenProfile> {
        let own_digest = self.digest(&self.judge.golden)?;
        ensure!(
            golden.digest.as_ref().is_none_or(|digest| *digest == own_digest),
            "the golden run differs between workers; is something changing the files that it reads?"
        );
        Ok(golden)
    }

    /// Checks the options against the first golden run, and starts a profile with what that run has shown.
    pub fn begin_profile(&self, journal: &GoldenSandboxAccessLog) -> Result<GoldenProfile> {
        models::validate_scope(&self.model_context, &journal.objects)?;
        for model in &self.models {
            if let ProgramFaultModel::Random(model) = model {
                model.validate(&journal.objects)?;
            }
        }
        let files = &self.judge.golden.files;
        if let Some(check) = &self.judge.check
            && let Some(message) = check.run(&self.launcher, files, files)?
        {
            bail!("--check must pass on the golden run, but exits 1{message}");
        }
        let tolerance_gap = self.judge.comparator.tolerance_gap()?;
        let mut notes = self.golden_notes(journal)?;
        notes.extend(tolerance_gap.iter().map(|gap| format!("--tolerance {}.", gap.reason)));
        Ok(GoldenProfile {
            conditions: self.conditions.clone(),
            instructions: None,
            calls: 0,
            cpu_queries: 0,
            tolerance_refusal: tolerance_gap.as_ref().filter(|gap| gap.is_refused).map(|gap| gap.reason.clone()),
            digest: Some(self.digest(&self.judge.golden)?),
            is_deterministic: true,
            inputs: FirstGoldenRun::input_files(journal, &self.launcher),
            related_files: related_files::find(
                &self.model_context.spec,
                &self.launcher,
                files,
                journal,
                self.golden_timeout,
            )?,
            exit_status: match self.judge.golden_termination {
                ProgramTermination::Exit(status) => Some(status),
                _ => None,
            },
            time_samples: Vec::new(),
            cost: Default::default(),
            notes,
        })
    }

    /// Fails unless a repetition of the golden run has the same results as the first. Clears the profile's digest if
    /// the results are equivalent but not byte for byte the same.
    pub fn confirm_repeatable(
        &self,
        golden: &mut GoldenProfile,
        termination: ProgramTermination,
        files: &SandboxedRunFiles,
    ) -> Result<()> {
        let outputs = self.ensure_golden_results(termination, files)?;
        golden.digest =
            golden.digest.take().filter(|digest| self.digest(&outputs).is_ok_and(|own_digest| own_digest == *digest));
        Ok(())
    }

    /// Returns the results of a run without a fault, and fails unless they count as those of the first golden run.
    pub fn ensure_golden_results(
        &self,
        termination: ProgramTermination,
        files: &SandboxedRunFiles,
    ) -> Result<RunStdoutAndFileChanges> {
        first_run::ensure_exited(termination, files, self.golden_timeout)?;
        let outputs = RunStdoutAndFileChanges::collect(files, &self.judge.comparator);
        let first = self.judge.golden_termination;
        ensure!(
            termination == first,
            "the golden run differs from itself: {first} the first time, {termination} the next"
        );
        if let Some(difference) = self.judge.output_errors(&self.launcher, &outputs)?.first() {
            bail!(
                "the golden run differs from itself: {difference}; leave that out with --mask or --ignore, or judge with --check"
            );
        }
        Ok(outputs)
    }

    /// Plans the campaign from one population of faults for each model, in order. Fails if a population is empty.
    pub fn build_plan(&self, populations: Vec<FaultPopulation>) -> Result<CampaignPlan> {
        let spec = &*self.model_context.spec;
        match populations.iter().position(FaultPopulation::is_empty) {
            Some(model) => Err(models::no_site_error(spec.models[model].0, spec)),
            None => Ok(CampaignPlan::new(spec, populations)),
        }
    }

    fn golden_notes(&self, journal: &GoldenSandboxAccessLog) -> Result<Vec<String>> {
        let golden = &self.judge.golden;
        let mut notes = Vec::new();
        if self.judge.golden_termination != ProgramTermination::Exit(0) {
            let last_words = first_run::last_stderr_line(&golden.files)?;
            notes.push(format!("The golden run ends with {}{last_words}", self.judge.golden_termination));
        }
        if golden.is_empty()? {
            notes
                .push("The golden run has no output and changes no file, so there is little that can be wrong.".into());
        }
        notes.extend(self.judge.stores.notes.iter().cloned());
        if sanitizers::is_leak_check_disabled(&self.launcher.environment) {
            notes.push(sanitizers::LEAK_CHECK_NOTE.into());
        }
        if let Some(reason) = self.launcher.sandbox.landlock_reason() {
            notes.push(format!("No fault could change a file, so none counts as damage: {reason}."));
        }
        notes.extend(limitations::describe(&self.launcher.sandbox, journal));
        Ok(notes)
    }

    /// Starts the report of a fault, with the outcome `not_injected`.
    pub fn blank_report(&self, request: &InjectionRequest, label: FaultDescriptionColumns) -> WorkerInjectionResult {
        let (model, _) = self.model_context.spec.models[request.model];
        let mut row = row::new_row(request.id, model, label);
        row.spreads = request.fault.as_ref().is_some_and(|fault| fault.action.spreads());
        WorkerInjectionResult { row, ..Default::default() }
    }

    /// Fills in the outcome of a run whose fault was injected. `at_fault` holds the files as they were at the
    /// injection.
    pub fn judge(
        &self,
        report: &mut WorkerInjectionResult,
        termination: ProgramTermination,
        files: &SandboxedRunFiles,
        at_fault: &SandboxedRunFiles,
        memory_faults: &MemoryFaultSignals,
        timing: FaultedRunTiming,
    ) -> Result<()> {
        let failed_call = FailedCallTraits::of(&report.row).map(|call| FailedCallTraits { timing, ..call });
        let is_reordered = report.row.model == RecordedFaultModelKind::Schedule;
        let run = EndedFaultedRun { termination, files, at_fault, memory_faults, failed_call, is_reordered };
        let JudgedOutcome {
            outcome,
            severity,
            leaked,
            damaged,
            lost_file,
            differences,
            mechanism,
            memory_error,
            numeric_error,
        } = self.judge.judge(&self.launcher, run)?;
        let row = &mut report.row;
        row::set_outcome(row, outcome, termination);
        row.leaked = leaked;
        row.damaged = damaged;
        row.lost_file = lost_file;
        row.mechanism = mechanism;
        row.severity = severity;
        row.absolute_error = numeric_error.map(|size| size.absolute);
        row.relative_error = numeric_error.map(|size| size.relative);
        row.wrong_numbers = numeric_error.map(|size| size.count);
        row.stderr =
            if outcome == InjectionOutcome::Correct && severity.is_none() { None } else { files.stderr_tail()? };
        // How far a run that hangs has come depends on when it is stopped.
        let shows_difference = match outcome {
            InjectionOutcome::Hang => false,
            InjectionOutcome::Crash => damaged,
            _ => severity.is_some(),
        };
        if let Some(memory_error) = memory_error {
            row.cause = Some(memory_error.cause);
            row.stderr = Some(memory_error.text).filter(|text| !text.is_empty());
        }
        row.difference =
            shows_difference.then(|| differences[..differences.len().min(MAX_DIFFERENCES_IN_ROW)].join("; "));
        report.differences = differences;
        Ok(())
    }
}
