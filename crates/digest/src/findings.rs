//! A campaign's findings. A finding is a group of faults that did the same kind of harm at the same place.

use super::code_sites::SimilarFaults;
use super::rows::{TypedRowWithJson, null_as_default};
use super::statistics::CampaignStatistics;
use anyhow::Result;
use results::{
    CrashStateCall, FindingSeverity, InjectionOutcome, RecordedFaultModelKind, ResultsFile, ShrunkInterleaving,
};
use serde::Deserialize;

/// The SQL order that puts the most serious faults first. Among those of one severity, a call that was given a bad
/// parameter had no error to pass on, so it comes last. A failed read or write comes first, since it is the likeliest to
/// lose data.
const ORDER_WORST_FIRST: &str = "severity IS 'high' DESC, severity IS 'medium' DESC, severity IS 'low' DESC,
    model = 'param', outcome = 'silent' DESC, damaged DESC, outcome = 'detected',
    call GLOB '*read*' OR call GLOB '*write*' DESC, id";

/// The columns of `injections` that the JSON report gives for each finding.
const EXAMPLE_COLUMNS: &str = "id, model, fault, instruction, function, file, line, outcome, leaked, damaged, latency,
    kind, odc, call, path, backtrace, object, address, ending, difference, stderr, no_effect, level, mechanism, variant,
    severity, site, cause, calls";

/// A row of the `findings` view: the faults in the calls from one site that ended in the same kind of failure.
#[derive(Default, Deserialize)]
struct CallSiteFindingRow {
    /// The first of the most serious of these faults.
    id: u64,
    /// How many faults the finding stands for.
    faults: u64,
    /// The distinct kinds of those faults, such as error codes, separated by commas.
    #[serde(deserialize_with = "null_as_default")]
    kinds: String,
    file_systems: Option<String>,
    /// The shrunk schedule of a finding of the `schedule` model, as JSON.
    interleaving: Option<String>,
}

impl CallSiteFindingRow {
    /// Reads the findings in calls and in schedules, the most serious first.
    fn read_all(file: &ResultsFile, statistics: &CampaignStatistics) -> Result<Vec<Self>> {
        if !statistics.has_calls && !statistics.has_schedules {
            return Ok(Vec::new());
        }
        file.rows(&format!(
            "SELECT * FROM findings WHERE call NOTNULL OR model = 'schedule' ORDER BY {ORDER_WORST_FIRST}"
        ))
    }
}

/// A group of faults that did the same kind of harm at the same place, with one of them as an example.
pub struct CampaignFinding {
    pub example: TypedRowWithJson<FindingExampleFault>,
    /// How many faults the finding stands for, including the example.
    pub faults: u64,
    /// The distinct kinds of those faults, separated by commas. It is empty unless they were injected into calls.
    pub kinds: String,
    /// The file systems on which a finding of `power-loss` holds, as in `ext4, xfs`.
    pub file_systems: Option<String>,
    /// The calls around the example, if that is a crash state.
    pub calls: Vec<CrashStateCall>,
    /// The shrunk form of the example, if that is a schedule.
    pub interleaving: Option<ShrunkInterleaving>,
}

/// The fault that a report shows as the example of a finding. Text that the fault lacks is empty.
#[derive(Deserialize)]
pub struct FindingExampleFault {
    pub id: u64,
    pub model: RecordedFaultModelKind,
    pub fault: String,
    /// What the faults of the finding have in common.
    #[serde(deserialize_with = "null_as_default")]
    pub site: String,
    /// The fault's severity, which an older file and a machine's do not have.
    pub severity: Option<FindingSeverity>,
    pub outcome: InjectionOutcome,
    pub leaked: bool,
    pub damaged: bool,
    #[serde(deserialize_with = "null_as_default")]
    pub object: String,
    #[serde(deserialize_with = "null_as_default")]
    pub address: String,
    #[serde(deserialize_with = "null_as_default")]
    pub function: String,
    #[serde(deserialize_with = "null_as_default")]
    pub file: String,
    #[serde(deserialize_with = "null_as_default")]
    pub line: u32,
    #[serde(deserialize_with = "null_as_default")]
    pub ending: String,
    /// What caught a crash, such as a signal or a sanitizer's check.
    #[serde(deserialize_with = "null_as_default")]
    pub cause: String,
    /// How the results differ from those of the golden run.
    #[serde(deserialize_with = "null_as_default")]
    pub difference: String,
    #[serde(deserialize_with = "null_as_default")]
    pub stderr: String,
    #[serde(deserialize_with = "null_as_default")]
    pub backtrace: String,
    /// The calls around a crash state, as JSON.
    calls: Option<String>,
}

/// The most serious findings of a campaign, and how many findings it has in all.
pub struct WorstCampaignFindings {
    /// The findings that a report shows, the most serious first.
    pub shown: Vec<CampaignFinding>,
    pub total: usize,
}

impl WorstCampaignFindings {
    /// Reads up to `max_shown` findings. Those in calls come before all others.
    pub fn read(file: &ResultsFile, statistics: &CampaignStatistics, max_shown: usize) -> Result<Self> {
        Self::read_with(file, statistics, statistics.sites.harmful_faults(), max_shown)
    }

    /// Reads up to `max_shown` of the findings in calls.
    pub fn read_in_calls(file: &ResultsFile, statistics: &CampaignStatistics, max_shown: usize) -> Result<Self> {
        Self::read_with(file, statistics, Vec::new(), max_shown)
    }

    fn read_with(
        file: &ResultsFile,
        statistics: &CampaignStatistics,
        outside_calls: Vec<SimilarFaults>,
        max_shown: usize,
    ) -> Result<Self> {
        let mut groups = CallSiteFindingRow::read_all(file, statistics)?;
        let to_row = |SimilarFaults { count, first_id }| CallSiteFindingRow {
            id: first_id,
            faults: count,
            ..Default::default()
        };
        groups.extend(outside_calls.into_iter().map(to_row));
        let total = groups.len();
        let mut shown = Vec::new();
        for CallSiteFindingRow { id, faults, kinds, file_systems, interleaving } in groups.into_iter().take(max_shown) {
            let sql = format!("SELECT {EXAMPLE_COLUMNS} FROM injections WHERE id = {id}");
            if let Some(example) = TypedRowWithJson::<FindingExampleFault>::read_all(file, &sql)?.pop() {
                let calls = example.calls.as_deref().map(serde_json::from_str).transpose()?.unwrap_or_default();
                let interleaving = interleaving.as_deref().map(serde_json::from_str).transpose()?;
                shown.push(CampaignFinding { example, faults, kinds, file_systems, calls, interleaving });
            }
        }
        Ok(Self { shown, total })
    }
}

/// The single most serious fault of a campaign, which the terminal summary suggests replaying.
#[derive(Deserialize)]
pub struct WorstFault {
    pub id: u64,
    pub outcome: InjectionOutcome,
}

impl WorstFault {
    /// Reads the most serious fault. There is none if every injected fault ended correctly.
    pub fn read(file: &ResultsFile) -> Result<Option<Self>> {
        file.optional_row(&format!(
            "SELECT id, outcome FROM injections WHERE outcome NOT IN ('correct', 'not_injected')
            ORDER BY {ORDER_WORST_FIRST} LIMIT 1"
        ))
    }
}
