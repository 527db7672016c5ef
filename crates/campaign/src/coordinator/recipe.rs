//! What a results file keeps so that its campaign can be resumed and its faults replayed.

use super::{Survey, environment};
use crate::plan::Plan;
use crate::worker::protocol::{Golden, Setup};
use crate::{Spec, Text};
use anyhow::{Context, Result};
use results::ResultsFile;
use serde::{Deserialize, Serialize};
use std::time::Duration;

#[derive(Serialize, Deserialize)]
pub struct Recipe {
    pub spec: Spec,
    pub program: Text,
    pub hidden: Vec<Text>,
    pub golden_timeout: Duration,
    pub plan: Plan,
    environment: Vec<environment::Stored>,
    golden: Golden,
    hashes: Vec<(Text, String)>,
}

impl Recipe {
    pub(super) fn of(setup: &Setup, survey: &Survey) -> Self {
        Self {
            spec: setup.spec.clone(),
            program: setup.program.clone(),
            hidden: setup.hidden.clone(),
            golden_timeout: setup.golden_timeout,
            environment: setup
                .environment
                .iter()
                .map(|variable| environment::Stored::of(variable, &setup.spec))
                .collect(),
            plan: survey.plan.clone(),
            golden: survey.golden.clone(),
            hashes: survey.inputs.hashes.clone(),
        }
    }

    pub fn stored_in(file: &ResultsFile) -> Result<Self> {
        serde_json::from_str(&file.recipe()?)
            .with_context(|| format!("cannot read the campaign in {}", file.path().display()))
    }

    /// For a survey that is to come out as this campaign's did.
    pub fn setup(&self, hidden: Vec<Text>, golden_timeout: Duration, lease: &Option<sandbox::cgroup::Lease>) -> Setup {
        Setup {
            spec: self.spec.clone(),
            program: self.program.clone(),
            environment: self.environment.iter().map(environment::Stored::restore).collect(),
            hidden,
            golden_timeout,
            conditions: Some(self.golden.conditions.clone()),
            cgroups: lease.iter().flat_map(|lease| lease.homes.clone()).collect(),
        }
    }

    /// Why the campaign is in timed mode, if it is.
    pub fn timed(&self) -> Option<&str> {
        self.golden.conditions.timed.as_ref().map(|timed| &*timed.reason)
    }

    pub(super) fn has_same_results(&self, survey: &Survey) -> bool {
        let has_same_inputs = match self.timed() {
            Some(_) => !self.hashes.iter().any(|input| self.has_changed(input, survey)),
            None => self.hashes == survey.inputs.hashes,
        };
        has_same_inputs && self.golden.digest == survey.golden.digest
    }

    /// In timed mode a run may or may not come to read a file.
    fn has_changed(&self, (path, hash): &(Text, String), survey: &Survey) -> bool {
        let now = &survey.inputs.hashes;
        now.binary_search_by_key(&path, |(path, _)| path).map_or(self.timed().is_none(), |index| now[index].1 != *hash)
    }

    /// Why the same ids would now be other faults, or be judged otherwise.
    pub(super) fn mismatch(&self, survey: &Survey) -> Option<String> {
        let (then, now) = (&self.golden, &survey.golden);
        if let Some((path, _)) = self.hashes.iter().find(|input| self.has_changed(input, survey)) {
            return Some(format!("{} has changed, or is no longer read", path.display()));
        }
        let how = if !self.has_same_results(survey) {
            "has other inputs or results".to_owned()
        } else if then.repeats && (then.instructions != now.instructions || !self.plan.draws_as(&survey.plan)) {
            format!("takes {} instructions and not {}", now.instructions.unwrap_or(0), then.instructions.unwrap_or(0))
        } else {
            return None;
        };
        let lost: Vec<_> = self.environment.iter().filter_map(environment::Stored::name_if_lost).collect();
        let variables = if lost.is_empty() { String::new() } else { format!(", the values of {}", lost.join(" ")) };
        Some(format!(
            "the golden run now {how} (it can depend on the processor, the user{variables} and the times of files)"
        ))
    }
}
