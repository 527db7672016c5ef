//! What a search has found and covered.

mod html;
mod text;

use crate::planning::{Failure, Planner, ShrinkStage, Symptom};
use crate::schedule::catalogue::SearchFault;
use crate::schedule::{SearchSpace, describe_step};
use crate::setup::SearchSetup;
use anyhow::Result;
use results::service::SafetyMeasure;
use secrets::SecretRedactor;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

/// The file in a search's directory that holds its summary.
pub const SUMMARY_FILE: &str = "summary.json";
/// The start of the names of a failure's files.
pub const FAILURE_PREFIX: &str = "failure-";
/// The most reasons for inconclusive runs that are listed.
const MAX_DOUBTS: usize = 3;

/// Whether a search is still going on.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "status", rename_all = "snake_case")]
pub enum SearchStatus {
    /// `under_way` runs, or on a cluster tasks, are running, and the search has been going on for `now_s`.
    Running {
        under_way: usize,
        now_s: f64,
    },
    Finished,
    Interrupted,
}

/// What a search says about the service.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SearchVerdict {
    /// A failure was found.
    Fail,
    /// No failure was found, but the search has not finished, or too much of it could not have shown one.
    Inconclusive,
    Pass,
}

/// One distinct failure.
#[derive(Serialize, Deserialize)]
pub struct FailureSummary {
    /// The number in the names of the failure's files.
    pub number: usize,
    pub symptom: Symptom,
    /// Each fault of the schedule, in words.
    pub faults: Vec<String>,
    /// The number of faults with which the failure was found.
    pub original_faults: usize,
    /// How far shrinking has come.
    pub stage: ShrinkStage,
    /// The number of runs of the schedule from which its rate of reproduction is known.
    pub runs: u32,
    pub failed_runs: u32,
    pub found_after_s: f64,
    /// The number of the run that first showed the failure. Runs are numbered from 1 as they start.
    pub found_in_run: u64,
    /// The number of the search's schedules that have failed in this way.
    pub sightings: u64,
    /// Whether there are the results and the report of a failing run.
    pub has_report: bool,
}

/// How often one kind of fault has been used.
#[derive(Default, Serialize, Deserialize)]
pub struct KindCoverage {
    /// The number of schedules that had it.
    pub tried: u64,
    /// The number of those in whose run it was applied.
    pub applied: u64,
}

/// A reason for which runs were inconclusive.
#[derive(Serialize, Deserialize)]
pub struct Doubt {
    pub reason: String,
    pub runs: u64,
}

/// The state of a search, as `summary.json` and `--json` give it.
#[derive(Serialize, Deserialize)]
pub struct SearchSummary {
    pub name: String,
    pub verdict: SearchVerdict,
    #[serde(flatten)]
    pub status: SearchStatus,
    pub is_on_cluster: bool,
    /// The time that the search has been given.
    pub time_s: f64,
    /// The time until its latest run ended. On a cluster, this is that of the task which has run longest.
    pub elapsed_s: f64,
    /// The number of all runs, including those that shrink.
    pub runs: u64,
    /// The numbers of the schedules that looked for a failure, by the verdict on their run.
    pub passed: u64,
    pub failed: u64,
    pub inconclusive: u64,
    pub failures: Vec<FailureSummary>,
    /// With no failure, the share of such schedules that could still fail, at 95% confidence.
    pub max_failure_rate: Option<f64>,
    pub kinds: BTreeMap<String, KindCoverage>,
    /// The kinds that the user has named, and that were applied in no run.
    pub missed_kinds: Vec<String>,
    /// The default kinds that apply to no node, each with the reason.
    pub inapplicable_kinds: BTreeMap<String, String>,
    /// The number of pairs of kinds that were applied in one run, and of all pairs. A kind pairs with itself too.
    pub pairs: usize,
    pub possible_pairs: usize,
    /// The number of kinds of log line and of file operation that the runs have shown.
    pub behaviours: usize,
    /// The number of runs in which a fault was applied at a moment, and not at a fixed time.
    pub aimed_runs: u64,
    /// The number of runs that have shown each violation which the file allows.
    pub allowed_violations: BTreeMap<SafetyMeasure, u64>,
    /// The most common reasons for inconclusive runs.
    pub doubts: Vec<Doubt>,
}

/// A failure, with the search that has found it.
pub struct FoundFailure<'a, Origin> {
    pub origin: Origin,
    pub space: &'a SearchSpace,
    pub failure: &'a Failure,
    pub sightings: u64,
}

/// Lists the failures of one search or several. Of those that several have found, the best shrunk stands for all.
pub fn distinct_failures<'a, Origin: Copy + PartialEq>(
    planners: &[(Origin, &'a Planner)],
) -> Vec<FoundFailure<'a, Origin>> {
    let mut all = Vec::new();
    for &(origin, planner) in planners {
        let found = |failure: &'a Failure| FoundFailure {
            origin,
            space: &planner.space,
            failure,
            sightings: failure.sightings,
        };
        all.extend(planner.failures.distinct().map(found));
    }
    if planners.len() > 1 {
        all.sort_by_key(|found| (!found.failure.shrinker.is_done(), found.failure.shrinker.best().0.len()));
    }
    let mut distinct: Vec<FoundFailure<Origin>> = Vec::new();
    for found in all {
        let explains = |known: &&mut FoundFailure<Origin>| {
            known.origin != found.origin && known.failure.covers(found.failure.symptom, found.failure.shrinker.best())
        };
        match distinct.iter_mut().find(explains) {
            Some(known) => known.sightings += found.sightings,
            None => distinct.push(found),
        }
    }
    distinct
}

pub fn failure_file_name(number: usize, extension: &str) -> String {
    format!("{FAILURE_PREFIX}{number}.{extension}")
}

impl FailureSummary {
    fn new<Origin>(number: usize, found: &FoundFailure<Origin>, redactor: &SecretRedactor) -> Self {
        let Failure { symptom, found_after_s, found_in_run, shrinker, .. } = found.failure;
        let schedule = shrinker.best();
        Self {
            number,
            symptom: *symptom,
            faults: (0..schedule.0.len())
                .map(|index| redactor.redact(&describe_step(found.space, schedule, index)).into())
                .collect(),
            original_faults: shrinker.original().0.len(),
            stage: shrinker.stage(),
            runs: shrinker.reproduction().runs,
            failed_runs: shrinker.reproduction().failures,
            found_after_s: *found_after_s,
            found_in_run: *found_in_run,
            sightings: found.sightings,
            has_report: false,
        }
    }

    pub fn is_shrunk(&self) -> bool {
        self.stage == ShrinkStage::Done
    }

    /// The name of the failure's file with this extension.
    pub fn file_name(&self, extension: &str) -> String {
        failure_file_name(self.number, extension)
    }
}

impl SearchSummary {
    pub(crate) fn new<Origin>(
        setup: &SearchSetup,
        planners: &[(Origin, &Planner)],
        failures: &[FoundFailure<Origin>],
        status: SearchStatus,
        lost_runs: u64,
    ) -> Self {
        let planners = || planners.iter().map(|(_, planner)| *planner);
        let sum = |count: fn(&Planner) -> u64| planners().map(count).sum::<u64>();
        let (passed, inconclusive) =
            (sum(|planner| planner.exploring.passed), sum(|planner| planner.exploring.inconclusive));
        let mut kinds = BTreeMap::<String, KindCoverage>::new();
        let mut allowed_violations = BTreeMap::new();
        let mut doubts = BTreeMap::new();
        for planner in planners() {
            for fault in planner.space.faults() {
                let (total, own) =
                    (kinds.entry(fault.name.into()).or_default(), planner.explorer.faults.get(fault.name));
                total.tried += own.map_or(0, |own| own.tried);
                total.applied += own.map_or(0, |own| own.applied);
            }
            for (&measure, runs) in &planner.allowed_violations {
                *allowed_violations.entry(measure).or_default() += runs;
            }
            for (wording, (reason, runs)) in &planner.doubts {
                doubts.entry(wording).or_insert_with(|| Doubt { reason: reason.clone(), runs: 0 }).runs += runs;
            }
        }
        let mut doubts: Vec<_> = doubts.into_values().collect();
        doubts.sort_by_key(|doubt| std::cmp::Reverse(doubt.runs));
        doubts.truncate(MAX_DOUBTS);
        let unconfirmed: Vec<_> = planners().flat_map(|planner| planner.failures.unconfirmed()).collect();
        let dismissed = unconfirmed.iter().filter(|failure| failure.shrinker.is_dismissed()).count() as u64;
        let undecided = unconfirmed.len() as u64 - dismissed;
        let late = "The service did not recover in time on an overloaded machine";
        for (reason, runs) in [
            (format!("{late}, and that has not happened again."), dismissed),
            (format!("{late}, and it is not clear whether it would on an idle one."), undecided),
            ("A task has made these runs, but they are missing from its log.".into(), lost_runs),
        ] {
            doubts.extend((runs > 0).then_some(Doubt { reason, runs }));
        }
        let inconclusive = inconclusive + dismissed + undecided;
        let is_applied = |name: &String| kinds.get(name).is_none_or(|kind| kind.applied > 0);
        let missed_kinds: Vec<_> =
            SearchFault::split_names(&setup.options.faults).filter(|name| !is_applied(name)).collect();
        let is_settled = status == SearchStatus::Finished && undecided + lost_runs == 0 && missed_kinds.is_empty();
        let verdict = match failures {
            [] if passed > inconclusive && is_settled => SearchVerdict::Pass,
            [] => SearchVerdict::Inconclusive,
            _ => SearchVerdict::Fail,
        };
        Self {
            name: setup.name().into(),
            verdict,
            status,
            time_s: setup.options.time.as_secs_f64(),
            elapsed_s: planners().map(|planner| planner.elapsed_s).fold(0.0, f64::max),
            runs: sum(|planner| planner.run_count),
            passed,
            failed: sum(|planner| planner.exploring.failed).saturating_sub(dismissed + undecided),
            inconclusive,
            missed_kinds,
            is_on_cluster: setup.options.task_cores.is_some(),
            failures: failures
                .iter()
                .zip(1..)
                .map(|(found, number)| FailureSummary::new(number, found, &setup.file.redactor))
                .collect(),
            // A higher rate would have left this many passes in a row a chance below 5%.
            max_failure_rate: (failures.is_empty() && passed > 0).then(|| 1.0 - 0.05f64.powf(1.0 / passed as f64)),
            possible_pairs: kinds.len() * (kinds.len() + 1) / 2,
            kinds,
            inapplicable_kinds: planners().flat_map(|planner| planner.space.inapplicable.clone()).collect(),
            pairs: planners().flat_map(|planner| &planner.explorer.pairs).collect::<BTreeSet<_>>().len(),
            behaviours: planners().flat_map(|planner| planner.explorer.behaviours()).collect::<BTreeSet<_>>().len(),
            aimed_runs: sum(|planner| planner.explorer.aimed_runs),
            allowed_violations,
            doubts,
        }
    }

    /// Reads the summary in a search's directory.
    pub fn read(directory: &Path) -> Result<Self> {
        Ok(serde_json::from_str(&input::read_text(&directory.join(SUMMARY_FILE), 16)?)?)
    }

    /// The share of the search's time that has passed.
    pub fn progress(&self) -> f64 {
        match self.status {
            SearchStatus::Running { now_s, .. } => (now_s / self.time_s).min(1.0),
            SearchStatus::Interrupted => (self.elapsed_s / self.time_s).min(1.0),
            SearchStatus::Finished => 1.0,
        }
    }
}
