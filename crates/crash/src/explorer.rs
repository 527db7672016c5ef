//! Turns each crash state of a plan into a row of the results.

use crate::blame::{CrashBlame, CrashBlameSearch};
use crate::describe;
use crate::judge::{CrashHarm, CrashStateJudge};
use crate::plan::CrashPlan;
use crate::states::RecordedRunStates;
use crate::written_data::RecordedDataReader;
use anyhow::Result;
use models::{FaultModelName, ProgramCampaignSpec};
use results::{FaultedRunStrategy, FindingSeverity, InjectionOutcome, InjectionRecord, RecordedFaultModelKind};
use std::time::Duration;
use tracer::run::ProgramLauncher;

/// A judged crash state.
pub struct JudgedCrashState {
    pub row: InjectionRecord,
    /// A line for each thing that is wrong in the state.
    pub problems: Vec<String>,
}

/// Judges the crash states of one plan.
pub struct CrashStateExplorer<'a> {
    plan: &'a CrashPlan,
    search: CrashBlameSearch<'a>,
    is_kill: bool,
    demands_durability: bool,
}

/// Rates a harm. `is_real` says whether a real system can show it, and not only one that keeps to POSIX alone.
fn severity_of(harm: CrashHarm, is_real: bool, demands_durability: bool) -> FindingSeverity {
    let loss = if is_real { FindingSeverity::High } else { FindingSeverity::Medium };
    match harm {
        CrashHarm::Lost => loss,
        CrashHarm::NotDurable if demands_durability => loss,
        CrashHarm::Partial => FindingSeverity::Medium,
        CrashHarm::NotDurable | CrashHarm::Untidy | CrashHarm::StaleLock => FindingSeverity::Low,
    }
}

impl<'a> CrashStateExplorer<'a> {
    /// Fails if a judging command of the user's is unfit. `timeout` limits each command that inspects a state.
    pub fn new(
        spec: &ProgramCampaignSpec,
        launcher: &'a ProgramLauncher,
        plan: &'a CrashPlan,
        data: &'a RecordedDataReader<'a>,
        timeout: Duration,
    ) -> Result<Self> {
        let mut states = RecordedRunStates::new(&plan.run, data)?;
        let judge = CrashStateJudge::new(spec, launcher, &mut states, timeout)?;
        Ok(Self {
            plan,
            search: CrashBlameSearch::new(states, judge),
            is_kill: spec.has_model(FaultModelName::Kill),
            demands_durability: spec.crash.demands_durability,
        })
    }

    /// Caveats about the judging, for the user.
    pub fn notes(&self) -> &[String] {
        &self.search.judge.notes
    }

    /// Judges state `id`. A row has its calls drawn if it is a finding, or if `always_draws` is set.
    pub fn judge(&mut self, id: u64, always_draws: bool) -> Result<JudgedCrashState> {
        let (run, state) = (&self.plan.run, self.plan.state(id)?);
        let tree = self.search.states.model.tree(state)?;
        let losses = self.search.states.model.losses(state);
        let problems = self.search.problems_of(&tree, state.crash_point)?;
        let problem = self.search.choose(state, &problems)?;
        let blame = problem.map(|problem| self.search.blame(state, &tree, problem)).transpose()?;
        let is_real = self.is_kill || state.file_systems.has_real();
        let severity = problem.map(|problem| severity_of(problem.harm, is_real, self.demands_durability));
        let event = if self.is_kill { "a kill" } else { "a power loss" };
        let index = blame.map_or(state.crash_point.saturating_sub(1), CrashBlame::culprit);
        let (call, place) = (&run.calls[index], run.place(index).cloned().unwrap_or_default());
        // All that keeps one file from being durable is one finding.
        let site_index = match (blame, run.subject(index)) {
            (Some(CrashBlame::Acknowledged { .. }), Some(file)) => self.search.first_operations[&file],
            _ => index,
        };
        let row = InjectionRecord {
            id,
            model: if self.is_kill { RecordedFaultModelKind::Kill } else { RecordedFaultModelKind::PowerLoss },
            fault: match blame {
                Some(blame) => {
                    describe::explain(run, blame, if self.is_kill { event } else { "a kill or a power loss" })
                }
                None => describe::summarize(run, state, &losses, event),
            },
            kind: Some(describe::kind_of(&losses).into()),
            outcome: match severity {
                Some(FindingSeverity::High | FindingSeverity::Medium) => InjectionOutcome::Silent,
                Some(FindingSeverity::Low) | None => InjectionOutcome::Correct,
            },
            damaged: problem.is_some_and(|problem| problem.harm.is_damage()),
            severity,
            difference: problem.map(|problem| problem.description.clone()),
            route: FaultedRunStrategy::Recorded,
            call: Some(call.name.clone()),
            path: (!call.paths.is_empty()).then(|| call.paths.join(", ")),
            site: run.place(site_index).map(|place| place.site.clone()),
            backtrace: Some(place.backtrace).filter(|_| blame.is_some() || always_draws),
            function: place.function,
            file: place.file,
            line: place.line,
            object: place.object,
            address: place.address,
            file_systems: (!self.is_kill).then(|| state.file_systems.to_string()),
            calls: (blame.is_some() || always_draws).then(|| describe::draw_calls(run, state, &losses, blame)),
            ..InjectionRecord::default()
        };
        Ok(JudgedCrashState { row, problems: problems.iter().map(|problem| problem.description.clone()).collect() })
    }
}
