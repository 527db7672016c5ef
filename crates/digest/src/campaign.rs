//! The details of a campaign that reports show besides its summary.

use super::code_sites::FunctionOutcomes;
use super::findings::WorstCampaignFindings;
use super::injection_row::{ChartColumnSelection, for_each_injection};
use super::mechanisms::{DetectionMechanismStats, MAX_MECHANISMS};
use super::name_map::OrderedNameMap;
use super::outcome_maps::{CampaignOutcomeCharts, CampaignOutcomeChartsBuilder};
use super::sources::{self, AnnotatedSourceFile};
use super::statistics::CampaignStatistics;
use super::summary::CampaignSummary;
use anyhow::Result;
use results::ResultsFile;

const MAX_FUNCTIONS: usize = 12;
const MAX_FINDINGS: usize = 200;
const MAX_BRIEF_FINDINGS: usize = 10;
/// The most faults that the memory map, and also the register map, draws as dots.
const MAX_DOTS: usize = 4000;
const MAX_BRIEF_DOTS: usize = 800;

/// The statistics, charts, annotated source code and findings in the report on a fault injection campaign.
pub struct CampaignReportContent {
    pub statistics: CampaignStatistics,
    pub maps: CampaignOutcomeCharts,
    /// The functions with the most silent faults, by their labels.
    pub functions: OrderedNameMap<FunctionOutcomes>,
    pub sources: Vec<AnnotatedSourceFile>,
    pub findings: WorstCampaignFindings,
}

impl CampaignReportContent {
    /// Reads the digest in one pass over the faults. `started` is the campaign's start time in RFC 3339 form.
    pub fn read(
        file: &ResultsFile,
        summary: &CampaignSummary,
        started: Option<&str>,
        is_brief: bool,
        hides_source: bool,
    ) -> Result<Self> {
        let mut statistics = CampaignStatistics::default();
        let mut maps = CampaignOutcomeChartsBuilder::new(summary.instructions, summary.golden_s.unwrap_or(0.0));
        let columns = if summary.instructions.is_some() {
            ChartColumnSelection::ByInstruction
        } else {
            ChartColumnSelection::ByClock
        };
        for_each_injection(file, columns, |row| {
            statistics.add(row);
            maps.add(row);
        })?;
        statistics.sort();
        let mut functions = statistics.sites.silent_functions();
        functions.truncate(MAX_FUNCTIONS);
        Ok(Self {
            maps: maps.finish(if is_brief { MAX_BRIEF_DOTS } else { MAX_DOTS }),
            functions,
            sources: sources::annotate_worst_files(statistics.sites.by_source_line(), started, hides_source)?,
            findings: WorstCampaignFindings::read(
                file,
                &statistics,
                if is_brief { MAX_BRIEF_FINDINGS } else { MAX_FINDINGS },
            )?,
            statistics,
        })
    }

    /// Returns the detection mechanisms that caught the most faults, with their names.
    pub fn mechanisms(&self) -> impl Iterator<Item = (&String, &DetectionMechanismStats)> + Clone {
        self.statistics.mechanisms.iter().take(MAX_MECHANISMS)
    }

    /// Returns how many powers of ten the detection latencies span, or 0 if none was counted.
    pub fn latency_decades(&self) -> usize {
        self.mechanisms().map(|(_, mechanism)| mechanism.latency_decades()).max().unwrap_or(0)
    }
}
