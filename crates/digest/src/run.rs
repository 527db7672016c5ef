//! What every summary and report shows of one run.

use super::borderlines::{self, ResourceLimitRun};
use super::campaign::CampaignReportContent;
use super::crash_states::CrashStateSummary;
use super::invocation::to_rerun_command;
use super::rows::TypedRowWithJson;
use super::service::ServiceRunReport;
use super::service_rows::{FaultFiringSummary, RemoteHostRow};
use super::summary::{
    CampaignSummary, CommonAboutViewColumns, SUMMARY_SQL, ServiceAboutRow, ServiceRunSummary, read_about,
};
use anyhow::{Context, Result};
use humanize::{file_name, sanitize_line};
use indexmap::IndexMap;
use results::service::{NoteEffect, SafetyMeasure};
use results::{DEFAULT_VARIANT, ResultsFile, SqlRowReader, Verdict, VerdictStatus};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value as Json};

/// The most distinct notes that a report lists for a service experiment.
const MAX_MERGED_NOTES: usize = 100;

/// The summary, verdict and provenance of one run of one variant.
pub struct RunReport {
    /// The name that tells this run from the report's other runs.
    pub label: String,
    /// The path of the results file.
    pub path: String,
    pub common: CommonAboutViewColumns,
    /// Every column of the run's summary, including the user's own measures.
    pub summary_columns: Map<String, Json>,
    pub verdict: Verdict,
    /// Where and how the run was made, as names and values.
    pub facts: Vec<(String, String)>,
    /// The run's notes, in the order in which they were recorded.
    pub notes: Vec<RunNote>,
    pub kind: CampaignOrServiceDigest,
}

/// The part of a run's report that differs between a fault injection campaign and a service experiment.
pub enum CampaignOrServiceDigest {
    Campaign(Box<CampaignRunReport>),
    Service(Box<ServiceRunResults>),
}

/// The results of one fault injection campaign on a program or a whole machine.
pub struct CampaignRunReport {
    pub summary: CampaignSummary,
    /// The runs of a campaign that limited resources, and otherwise empty. Those limits were chosen by a search and
    /// not drawn at random, so shares of their outcomes would mean nothing.
    pub borderlines: Vec<ResourceLimitRun>,
    /// The counts of states, if the campaign explores crashes.
    pub crash_states: Option<CrashStateSummary>,
    /// The charts and findings, if [`RunReport::read_detail`] has been called.
    pub detail: Option<CampaignReportContent>,
}

/// The results of one run of a service experiment.
pub struct ServiceRunResults {
    pub settings: ServiceAboutRow,
    pub summary: ServiceRunSummary,
    pub firings: Vec<FaultFiringSummary>,
    /// The remote machines that ran some of the nodes.
    pub hosts: Vec<TypedRowWithJson<RemoteHostRow>>,
    /// The timeline and the tables, if [`RunReport::read_detail`] has been called.
    pub detail: Option<ServiceRunReport>,
}

/// A remark that a run recorded for the reader of its results.
#[derive(Clone, Serialize, Deserialize)]
pub struct RunNote {
    pub note: String,
    /// Whether the note fails the run.
    pub fails: bool,
    /// What the note does to the verdict on a service. It is `None` for a campaign, and in a file of format 1.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub effect: Option<NoteEffect>,
}

impl RunNote {
    /// Reads the notes of a service experiment.
    pub fn read_all(file: &ResultsFile) -> Result<Vec<Self>> {
        file.rows("SELECT note, fails, effect FROM notes")
    }

    /// Whether the note has no bearing on the verdict. The others are shown among the verdict's reasons.
    pub fn is_caveat(&self) -> bool {
        !self.fails && self.effect != Some(NoteEffect::Inconclusive)
    }
}

/// Returns the context for an error in reading this file.
pub fn read_error_message(file: &ResultsFile) -> String {
    format!("cannot read {}", file.path().display())
}

impl RunReport {
    /// Reads the variant that is selected in the file.
    pub fn read_selected(file: &ResultsFile) -> Result<Self> {
        let mut run = Self::read_summaries(file)?.pop().context("the results file has no such run")?;
        run.read_short_views(file)?;
        Ok(run)
    }

    /// Reads every variant of a file, in the order in which they ran. The runs' labels include the file's path, unless
    /// `is_only_file` says that the report covers no other file.
    pub fn read_all(file: &mut ResultsFile, is_only_file: bool) -> Result<Vec<Self>> {
        let mut runs = Self::read_all_summaries(file)?;
        for run in &mut runs {
            file.select_variant(&run.common.variant)?;
            run.read_short_views(file)?;
            run.label = match &*run.common.variant {
                DEFAULT_VARIANT => run.path.clone(),
                variant if is_only_file => variant.into(),
                variant => format!("{}:{variant}", run.path),
            };
        }
        Ok(runs)
    }

    /// Reads every variant of a file in the order in which they ran, without their notes, firings, hosts and
    /// borderlines. That is all that a comparison needs.
    pub fn read_all_summaries(file: &mut ResultsFile) -> Result<Vec<Self>> {
        // The `summary` view reads every row of the file, so it is queried once for all variants.
        file.select_all_variants()?;
        let mut runs = Self::read_summaries(file)?;
        let order = file.variants()?;
        runs.sort_by_cached_key(|run| order.iter().position(|variant| *variant == run.common.variant));
        Ok(runs)
    }

    fn read_summaries(file: &ResultsFile) -> Result<Vec<Self>> {
        let mut runs = Vec::new();
        file.for_each_row(SUMMARY_SQL, |row| {
            runs.push(Self::from_summary_row(file, row)?);
            Ok(())
        })?;
        Ok(runs)
    }

    fn from_summary_row(file: &ResultsFile, row: SqlRowReader) -> Result<Self> {
        #[derive(Deserialize)]
        struct VariantNameRow<'a> {
            variant: &'a str,
        }
        let VariantNameRow { variant } = row.read()?;
        let common: CommonAboutViewColumns = read_about(file, variant)?;
        let kind = if file.is_service() {
            let run = ServiceRunResults {
                settings: read_about(file, variant)?,
                summary: row.read()?,
                firings: Vec::new(),
                hosts: Vec::new(),
                detail: None,
            };
            CampaignOrServiceDigest::Service(Box::new(run))
        } else {
            CampaignOrServiceDigest::Campaign(Box::new(CampaignRunReport {
                summary: row.read()?,
                borderlines: Vec::new(),
                crash_states: None,
                detail: None,
            }))
        };
        Ok(Self {
            label: common.variant.clone(),
            path: file.path().display().to_string(),
            summary_columns: row.to_json()?,
            verdict: file.verdict(&common.variant)?,
            facts: file.facts(&common.variant)?,
            notes: Vec::new(),
            common,
            kind,
        })
    }

    /// Fills in the notes, firings, hosts and borderlines. The run's variant must be selected in the file.
    fn read_short_views(&mut self, file: &ResultsFile) -> Result<()> {
        match &mut self.kind {
            CampaignOrServiceDigest::Service(service) => {
                self.notes = RunNote::read_all(file)?;
                service.firings = FaultFiringSummary::read_all(file)?;
                service.hosts = TypedRowWithJson::read_all(file, "SELECT * FROM hosts")?;
            }
            CampaignOrServiceDigest::Campaign(campaign) => {
                let notes = campaign.summary.notes.lines();
                self.notes = notes.map(|note| RunNote { note: note.into(), fails: false, effect: None }).collect();
                campaign.crash_states = CrashStateSummary::read(file)?;
                if campaign.summary.faults <= borderlines::MAX_RUNS {
                    campaign.borderlines = ResourceLimitRun::read_all(file)?;
                }
            }
        }
        Ok(())
    }

    /// Selects the run's variant in the file, and reads its charts and findings. `is_brief` asks for fewer findings,
    /// dots and log lines, and `hides_source` leaves out the text of source files.
    pub fn read_detail(&mut self, file: &mut ResultsFile, is_brief: bool, hides_source: bool) -> Result<()> {
        file.select_variant(&self.common.variant)?;
        let started = self.fact("started").map(String::from);
        match &mut self.kind {
            CampaignOrServiceDigest::Service(service) => service.detail = Some(ServiceRunReport::read(file, is_brief)?),
            CampaignOrServiceDigest::Campaign(campaign) => {
                let digest =
                    CampaignReportContent::read(file, &campaign.summary, started.as_deref(), is_brief, hides_source)?;
                campaign.detail = Some(digest);
            }
        }
        Ok(())
    }

    /// Returns whether the run finished and its verdict is a failure.
    pub fn has_failed(&self) -> bool {
        self.verdict.status == VerdictStatus::Failed
    }

    /// Returns whether a service experiment stopped with an error before its measured time began.
    pub fn could_not_start(&self) -> bool {
        self.verdict.error().is_some() && self.common.seconds == 0.0
    }

    /// Returns whether a service violated a safety measure, even if that was allowed.
    pub fn has_violated(&self, measure: SafetyMeasure) -> bool {
        self.verdict.service.violations.iter().any(|violation| violation.measure == measure)
    }

    /// Returns whether a service experiment has a result for a safety measure.
    pub fn has_checked(&self, measure: SafetyMeasure) -> bool {
        let has_answers = self.service().is_some_and(|service| service.summary.ok + service.summary.wrong > 0.0);
        match measure {
            SafetyMeasure::Wrong => has_answers,
            _ => self.summary_columns.get(measure.name()).is_some_and(|value| !value.is_null()),
        }
    }

    /// Lists the value of each column of the summary that the user's SQL condition names, as in `; silent is 3`.
    pub fn referenced_values(&self, condition: &str) -> String {
        let words = condition.split(|letter: char| !letter.is_alphanumeric() && letter != '_');
        // The columns of this view have the same names, and other values.
        if words.clone().any(|word| word.eq_ignore_ascii_case("workloads")) {
            return String::new();
        }
        let values =
            words.filter_map(|word| Some(format!("; {word} is {}", self.summary_columns.get(&word.to_lowercase())?)));
        values.collect::<indexmap::IndexSet<_>>().into_iter().collect()
    }

    pub fn campaign(&self) -> Option<&CampaignRunReport> {
        match &self.kind {
            CampaignOrServiceDigest::Campaign(campaign) => Some(campaign),
            CampaignOrServiceDigest::Service(_) => None,
        }
    }

    pub fn service(&self) -> Option<&ServiceRunResults> {
        match &self.kind {
            CampaignOrServiceDigest::Service(service) => Some(service),
            CampaignOrServiceDigest::Campaign(_) => None,
        }
    }

    /// Returns the campaign together with its detail, if the run is a campaign whose detail has been read.
    pub fn campaign_with_detail(&self) -> Option<(&CampaignRunReport, &CampaignReportContent)> {
        let campaign = self.campaign()?;
        Some((campaign, campaign.detail.as_ref()?))
    }

    /// Returns the service run together with its detail, if the run is of a service whose detail has been read.
    pub fn service_with_detail(&self) -> Option<(&ServiceRunResults, &ServiceRunReport)> {
        let service = self.service()?;
        Some((service, service.detail.as_ref()?))
    }

    /// Returns the name of the program under test, or that of the experiment if no program stands for the target.
    pub fn target_name(&self) -> String {
        let name = match &self.kind {
            CampaignOrServiceDigest::Service(service) => service.settings.name.clone(),
            CampaignOrServiceDigest::Campaign(campaign) => {
                let path = shlex::Shlex::new(&campaign.summary.command).next().unwrap_or_default();
                match (file_name(&path), self.fact("name")) {
                    // QEMU only hosts a machine, and faultload only hosts the programs of the standard benchmarks.
                    (program, Some(name)) if self.is_machine() || program == "faultload" => name.into(),
                    (program, _) => program.into(),
                }
            }
        };
        sanitize_line(&name, 80)
    }

    /// Returns whether the run is a campaign on a whole machine in QEMU.
    pub fn is_machine(&self) -> bool {
        self.fact("target") == Some("machine")
    }

    /// Returns the value of one of the facts that record where and how the run was made.
    pub fn fact(&self, name: &str) -> Option<&str> {
        self.facts.iter().find(|(known, _)| known == name).map(|(_, value)| &**value)
    }

    /// Returns the notes as reports list them. A service's fault may leave the same note each time it fires, so equal
    /// notes of a service are merged and counted. Those that fail the run come first.
    pub fn merged_notes(&self) -> Vec<RunNote> {
        if self.campaign().is_some() {
            return self.notes.clone();
        }
        let mut counts = IndexMap::<&str, (&RunNote, usize)>::new();
        for note in &self.notes {
            counts.entry(&note.note).or_insert((note, 0)).1 += 1;
        }
        counts.sort_by_cached_key(|_, (note, _)| !note.fails);
        let merged = |(text, (note, count)): (&str, (&RunNote, usize))| RunNote {
            note: if count > 1 { format!("{text} ({count} times)") } else { text.into() },
            ..*note
        };
        counts.into_iter().take(MAX_MERGED_NOTES).map(merged).collect()
    }

    /// Returns the command that replays the campaign's fault with this id.
    pub fn replay_command(&self, id: u64) -> String {
        let path = if self.path.starts_with('-') { format!("./{}", self.path) } else { self.path.clone() };
        // Quoting fails only on a NUL byte, which no path has.
        format!("faultload replay {} {id}", shlex::try_quote(&path).unwrap_or_default())
    }

    /// Returns a command that repeats the run into a new results file, if the file records how the run was started.
    /// For merged shards the command runs the whole campaign.
    pub fn rerun_command(&self) -> Option<String> {
        let invocation = self.fact("invocation")?;
        let program_words = self.campaign().map_or(0, |run| shlex::Shlex::new(&run.summary.command).count());
        to_rerun_command(invocation, program_words, self.fact("shards").is_some()).or(Some(invocation.into()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use results::service::ServiceRunMetadata;

    #[test]
    fn a_measure_may_have_the_name_of_a_setting() {
        let directory = tempfile::tempdir().unwrap();
        let measures = [("seed", "SELECT 7"), ("seconds", "SELECT NULL"), ("name", "SELECT 1.5")];
        let path = directory.path().join("results.db");
        let mut file = ResultsFile::create_for_service(&path, &[], &measures.map(|(name, _)| name), false).unwrap();
        let metadata = ServiceRunMetadata {
            variant: "it's",
            name: "store",
            seed: 3,
            experiment: "",
            vars: "{}".into(),
            duration_s: 1.0,
            check: None,
            nodes: Vec::new(),
        };
        file.add_service(&metadata).unwrap();
        for (name, sql) in measures {
            file.add_measure(name, sql).unwrap();
        }
        let run = RunReport::read_selected(&file).unwrap();
        assert_eq!((&*run.target_name(), &*run.common.seed, run.common.seconds), ("store", "3", 0.0));
        assert_eq!(run.summary_columns["seed"], 7);
    }
}
