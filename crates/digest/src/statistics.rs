//! The statistics of a campaign that both the terminal summary and the reports show, gathered in one pass over its
//! faults.

use super::code_sites::InjectedCodeSites;
use super::injection_row::{ChartColumnSelection, InjectionRow, for_each_injection};
use super::mechanisms::{DetectionMechanismStats, count_detection};
use super::name_map::{OrderedNameMap, get_or_insert_default};
use super::outcome_counts::OutcomeCounts;
use anyhow::Result;
use results::{InjectionOutcome, RecordedFaultModelKind, ResultsFile};

/// A column of the `injections` view by which a campaign's outcomes are broken down.
#[derive(Clone, Copy, PartialEq, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum OutcomeGroupingColumn {
    Model,
    Kind,
    /// A mutation's type in the Orthogonal Defect Classification.
    Odc,
}

impl OutcomeGroupingColumn {
    pub const ALL: [Self; 3] = [Self::Model, Self::Kind, Self::Odc];

    pub fn name(self) -> &'static str {
        self.into()
    }
}

/// Counts over all faults of a campaign: by model, by place in the code and by detection mechanism.
#[derive(Default)]
pub struct CampaignStatistics {
    by_model: OrderedNameMap<OutcomeCounts>,
    by_kind: OrderedNameMap<OutcomeCounts>,
    by_odc: OrderedNameMap<OutcomeCounts>,
    pub sites: InjectedCodeSites,
    /// The detection mechanisms by name, starting with the one that caught the most faults.
    pub mechanisms: OrderedNameMap<DetectionMechanismStats>,
    /// Whether a check of the guard library reported any error.
    pub has_guard_reports: bool,
    /// The longest detection latency, in instructions.
    pub longest_latency: f64,
    pub stop_latencies: DetectionLatencies,
    /// Whether any fault was injected into a system call or a function call.
    pub has_calls: bool,
    /// Whether any run had its threads in another order.
    pub has_schedules: bool,
}

/// The detection latencies, in instructions, of the faults that crashed the program or made it stop itself.
#[derive(Default)]
pub struct DetectionLatencies {
    /// How many faults stopped the program, including those whose latency was not counted.
    pub stopped: usize,
    /// The latencies that were counted, in no particular order.
    known: Vec<f64>,
}

impl DetectionLatencies {
    /// Returns the share of the stops that came within `limit` instructions of their fault.
    pub fn share_within(&self, limit: f64) -> f64 {
        self.known.iter().filter(|&&latency| latency <= limit).count() as f64 / self.stopped as f64
    }

    /// Returns the median latency, or `None` if it is one of those that were too long to be counted.
    pub fn median(&self) -> Option<f64> {
        let rank = self.stopped.checked_sub(1)? / 2;
        (rank < self.known.len()).then(|| *self.known.clone().select_nth_unstable_by(rank, f64::total_cmp).1)
    }
}

impl CampaignStatistics {
    pub fn read(file: &ResultsFile) -> Result<Self> {
        let mut statistics = Self::default();
        for_each_injection(file, ChartColumnSelection::Skipped, |row| statistics.add(row))?;
        statistics.sort();
        Ok(statistics)
    }

    /// Counts one fault. [`sort`](Self::sort) must be called after the last.
    pub fn add(&mut self, row: &InjectionRow) {
        if row.outcome == InjectionOutcome::NotInjected {
            return;
        }
        get_or_insert_default(&mut self.by_model, row.model.name()).add(row.outcome);
        if let Some(kind) = row.kind {
            get_or_insert_default(&mut self.by_kind, kind).add(row.outcome);
        }
        if let Some(odc) = row.odc {
            get_or_insert_default(&mut self.by_odc, odc).add(row.outcome);
        }
        if row.model == RecordedFaultModelKind::Schedule {
            // A schedule is injected at no one place, and at no moment from which a latency could count.
            self.has_schedules = true;
            return;
        }
        self.sites.add(row);
        count_detection(&mut self.mechanisms, row);
        self.has_guard_reports |= row.mechanism.is_some();
        self.has_calls |= row.call.is_some();
        self.longest_latency = self.longest_latency.max(row.latency.unwrap_or(0.0));
        if matches!(row.outcome, InjectionOutcome::Crash | InjectionOutcome::Detected) {
            self.stop_latencies.stopped += 1;
            self.stop_latencies.known.extend(row.latency);
        }
    }

    /// Puts the groups and mechanisms into the order in which they are shown.
    pub fn sort(&mut self) {
        self.by_model.sort_keys();
        self.by_kind.sort_keys();
        self.by_odc.sort_keys();
        self.mechanisms.sort_by(|_, one, _, other| other.faults.total_cmp(&one.faults));
    }

    /// Returns the outcomes for each value of a column, sorted by value.
    pub fn grouped_by(&self, column: OutcomeGroupingColumn) -> &OrderedNameMap<OutcomeCounts> {
        match column {
            OutcomeGroupingColumn::Model => &self.by_model,
            OutcomeGroupingColumn::Kind => &self.by_kind,
            OutcomeGroupingColumn::Odc => &self.by_odc,
        }
    }

    /// Returns the breakdowns that are worth showing: those by the columns that have more than one value.
    pub fn breakdowns(&self) -> impl Iterator<Item = (OutcomeGroupingColumn, &OrderedNameMap<OutcomeCounts>)> {
        let all = OutcomeGroupingColumn::ALL.into_iter().map(|column| (column, self.grouped_by(column)));
        all.filter(|(_, groups)| groups.len() > 1)
    }
}

/// Returns how many crashes had each cause, such as a signal, starting with the commonest.
pub fn read_crash_causes(file: &ResultsFile) -> Result<Vec<(f64, String)>> {
    file.rows(
        "SELECT count(*), ifnull(cause, '') FROM injections WHERE outcome = 'crash' GROUP BY 2 ORDER BY 1 DESC, 2",
    )
}

/// Returns in how many of the campaign's runs the program was refused something that only timed mode offers.
pub fn count_denied_runs(file: &ResultsFile) -> Result<f64> {
    file.row("SELECT count(denied) FROM injections")
}

/// Returns the share of the campaign's faults that ran from the program's start, and not from a checkpoint.
pub fn read_share_without_shortcuts(file: &ResultsFile) -> Result<f64> {
    file.row("SELECT ifnull(1.0 * sum(iif(route = 'plain', faults, 0)) / sum(faults), 0) FROM routes")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_latency_that_was_not_counted_ranks_as_the_longest() {
        let latencies = |stopped| DetectionLatencies { stopped, known: vec![500.0, 3.0, 40.0] };
        assert_eq!(
            [3, 4, 5, 7].map(|stopped| latencies(stopped).median()),
            [Some(40.0), Some(40.0), Some(500.0), None]
        );
        assert_eq!(latencies(4).share_within(40.0), 0.5);
    }
}
