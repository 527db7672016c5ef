//! Chooses the crash states of a campaign, and keeps them with the recorded run that they belong to.

use crate::recorded_run::RecordedRun;
use crate::states::RecordedRunStates;
use crate::written_data::RecordedDataReader;
use anyhow::{Context, Result};
use disk::{Coverage, CrashState, ExploreOptions};
use humanize::{format_count, format_percent, pluralize};
use models::{FaultModelName, ProgramCampaignSpec};
use sandbox::OverlayTree;
use serde::{Deserialize, Serialize};
use std::fs::File;
use std::path::{Path, PathBuf};

/// The most states that a campaign judges unless the user gives a number, without a command of the user's and with one.
const DEFAULT_STATES: u64 = 10_000;
const DEFAULT_STATES_WITH_COMMAND: u64 = 2_000;
/// The states that are enough by default if they include every single loss. More would only be further combinations.
const SUFFICIENT_STATES: usize = 1_000;

/// A recorded run, and the crash states of it that a campaign judges. A state's id is its position, from 1.
#[derive(Clone, Serialize, Deserialize)]
pub struct CrashPlan {
    pub(crate) run: RecordedRun,
    states: Vec<CrashState>,
    coverage: Coverage,
}

impl CrashPlan {
    /// Lists the states of a run, after checking that its trace leads to the files in `real`, which the run has left.
    pub fn new(spec: &ProgramCampaignSpec, run: RecordedRun, spool: &File, real: &OverlayTree) -> Result<Self> {
        let data = RecordedDataReader::new(&run, spool);
        let mut states = RecordedRunStates::new(&run, &data)?;
        states.ensure_trace_explains(real)?;
        let has_command = spec.comparison.check.is_some() || spec.comparison.state.is_some();
        let max_states =
            spec.faults.unwrap_or(if has_command { DEFAULT_STATES_WITH_COMMAND } else { DEFAULT_STATES }) as usize;
        let exploration = if spec.has_model(FaultModelName::Kill) {
            let mut kills = states.model.explore_kills(max_states, spec.seed)?;
            // No kill can be placed among stores whose order is not known.
            kills.states.retain(|state| run.calls.get(state.crash_point).is_none_or(|next| !next.is_unordered));
            kills
        } else {
            let file_systems = spec.crash.chosen_file_systems();
            let mut explore =
                |max_states| states.model.explore(&ExploreOptions { file_systems, max_states, seed: spec.seed });
            let small = spec.faults.is_none().then(|| explore(SUFFICIENT_STATES)).transpose()?;
            small.filter(|small| small.coverage.fraction() >= 1.0).map_or_else(|| explore(max_states), Ok)?
        };
        drop(states);
        Ok(Self { run, states: exploration.states, coverage: exploration.coverage })
    }

    pub fn state_count(&self) -> u64 {
        self.states.len() as u64
    }

    pub(crate) fn state(&self, id: u64) -> Result<&CrashState> {
        self.states.get((id as usize).wrapping_sub(1)).with_context(|| format!("the campaign has no state {id}"))
    }

    /// Returns a reader for the run's data, whose written part is in `spool`.
    pub fn data<'a>(&'a self, spool: &'a File) -> RecordedDataReader<'a> {
        RecordedDataReader::new(&self.run, spool)
    }

    /// What two shards must agree on. Temporary names and the written bytes may differ between their recordings.
    pub fn identity(&self) -> impl Serialize {
        (self.run.calls.iter().map(|call| &call.name).collect::<Vec<_>>(), &self.states)
    }

    /// Says how much of what a crash can do is among the states.
    pub fn coverage_note(&self) -> String {
        let Coverage { crash_points, crash_points_covered, single_losses, single_losses_covered, is_exhaustive } =
            self.coverage;
        let calls = pluralize((self.run.end() - 1) as f64, "call");
        let share = |part: u64, whole: u64| {
            format!(
                "{} of {} ({})",
                format_count(part as f64),
                format_count(whole as f64),
                format_percent(part as f64 / whole as f64)
            )
        };
        if crash_points_covered < crash_points || single_losses_covered < single_losses {
            let losses = match single_losses {
                0 => String::new(),
                _ => format!(
                    ", and {} ways to lose one call or a part of one",
                    share(single_losses_covered, single_losses)
                ),
            };
            let points = share(crash_points_covered, crash_points);
            format!("The states are a sample from {calls}. They cover {points} crash points{losses}; -n gives more.")
        } else if is_exhaustive {
            format!("These are all the distinct states that the run's {calls} can leave.")
        } else {
            format!(
                "The states cover every crash point of {calls} and the loss of any one call, but not all combinations of losses."
            )
        }
    }

    /// Keeps the written bytes in the plan if `again`, another recording of the program, has other ones. Returns whether
    /// a later invocation can then have all of them.
    pub fn keep_unrepeated_data(
        &mut self,
        again: &RecordedRun,
        spool: &File,
        is_secret: &dyn Fn(&[u8]) -> bool,
    ) -> Result<bool> {
        self.run.data.keep_unless_repeated(&again.data, spool, is_secret)
    }

    /// Makes a stored plan take its written bytes from the `spool` of a `fresh` one.
    pub fn move_to_spool(&mut self, fresh: &Self, spool: &File) -> Result<()> {
        self.run.data.move_to_spool(&fresh.run.data, spool)
    }

    /// Fills the empty directory `target` with the working `directory` as state `id` has it, apart from `hidden` paths.
    pub fn export(&self, id: u64, spool: &File, directory: &Path, hidden: &[PathBuf], target: &Path) -> Result<()> {
        let data = self.data(spool);
        let mut states = RecordedRunStates::new(&self.run, &data)?;
        let tree = states.model.tree(self.state(id)?)?;
        states.export(&tree, directory, hidden, target)
    }
}
