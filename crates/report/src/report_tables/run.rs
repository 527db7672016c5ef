//! What reports show of any run: its key figures, and what it takes to repeat it.

use super::service::format_recovery;
use super::table::format_interval;
use digest::estimate::EstimateWithInterval;
use digest::run::{CampaignOrServiceDigest, RunReport, ServiceRunResults};
use digest::service_rows::UserMeasureRow;
use digest::summary::CampaignSummary;
use humanize::{format_count, format_milliseconds, format_number, format_percent, format_seconds, sanitize_line};
use results::CheckedExpectation;
use results::service::RecoveryStatus;

/// One of the few figures at the top of a run's report.
pub struct ReportKeyFigure {
    pub name: String,
    pub value: String,
    /// A few words that qualify the value, such as its unit or its confidence interval.
    pub remark: String,
    /// Whether the value shows harm, such as lost writes, and is to be highlighted.
    pub shows_harm: bool,
}

impl ReportKeyFigure {
    fn new(name: &str, value: String, remark: &str) -> Self {
        Self { name: name.into(), value, remark: remark.into(), shows_harm: false }
    }

    fn share(name: &str, share: EstimateWithInterval) -> Self {
        Self::new(name, format_percent(share.value), &format_interval(share))
    }

    /// Makes the figure for a count that should be zero.
    fn harm_count(name: &str, count: f64, remark: &str) -> Self {
        Self { shows_harm: count > 0.0, ..Self::new(name, format_count(count), remark) }
    }

    fn user_measure(measure: &UserMeasureRow) -> Self {
        let value = match (measure.number, measure.text.as_deref()) {
            (Some(number), _) if number.is_finite() => format_number(number),
            (_, Some(text)) if !text.is_empty() => sanitize_line(text, 40),
            _ => "-".into(),
        };
        Self::new(&sanitize_line(&measure.name.replace('_', " "), 40), value, "the file's measure")
    }
}

fn campaign_key_figures(summary: &CampaignSummary, is_machine: bool) -> Vec<ReportKeyFigure> {
    let planned = format!("of {} planned", format_count(summary.planned));
    let mut figures = vec![ReportKeyFigure::new("injected", format_count(summary.injected()), &planned)];
    if let Some(share) = summary.share(summary.silent) {
        figures.push(ReportKeyFigure::share("silent", share));
    }
    if let Some(share) = summary.fail_silent() {
        figures.push(ReportKeyFigure::share("fail-silent", share));
    }
    figures.push(ReportKeyFigure::harm_count("leaked", summary.leaked, "wrong bytes, then a stop"));
    if !is_machine {
        figures.push(ReportKeyFigure::harm_count("damaged", summary.damaged, "an existing file lost"));
    }
    figures
}

fn service_key_figures(service: &ServiceRunResults) -> Vec<ReportKeyFigure> {
    let summary = &service.summary;
    let mut figures = Vec::new();
    if let Some(share) = summary.availability() {
        figures.push(ReportKeyFigure::share("availability", share));
    }
    if let Some(throughput) = summary.throughput.filter(|_| summary.operations > 0.0) {
        figures.push(ReportKeyFigure::new("throughput", format_number(throughput), "ok a second"));
    }
    if summary.p99_ms.is_some() {
        let median = format!("p50 {}", format_milliseconds(summary.p50_ms));
        figures.push(ReportKeyFigure::new("latency, p99", format_milliseconds(summary.p99_ms), &median));
    }
    if let Some(downtime_s) = summary.downtime_s {
        figures.push(ReportKeyFigure::new("downtime", format_seconds(downtime_s), "the longest"));
        let recovery = format_recovery(summary.recovery_s, summary.recovery_status);
        let shows_harm = summary.recovery_status == Some(RecoveryStatus::Never);
        let remark = if summary.recovery_s.is_some() || shows_harm { "the slowest" } else { "the run ended first" };
        figures.push(ReportKeyFigure { shows_harm, ..ReportKeyFigure::new("recovery", recovery, remark) });
    }
    if let Some(lost_writes) = summary.lost_writes {
        figures.push(ReportKeyFigure::harm_count("lost writes", lost_writes, "were acknowledged"));
    }
    if let Some(violations) = summary.violations {
        figures.push(ReportKeyFigure::harm_count("violations", violations, "of the data's rules"));
    }
    if let Some(anomalies) = summary.anomalies {
        let remark = summary
            .strongest_level
            .as_ref()
            .map_or("in its reads".into(), |levels| format!("holds: {}", sanitize_line(levels, 200)));
        figures.push(ReportKeyFigure::harm_count("anomalies", anomalies, &remark));
    }
    if let Some(messages) = summary.reordered_messages {
        figures.push(ReportKeyFigure::harm_count("out of order", messages, "messages"));
    }
    if let Some(is_linearizable) = summary.linearizable {
        let figure =
            ReportKeyFigure::new("linearizable", if is_linearizable { "yes" } else { "no" }.into(), "by its history");
        figures.push(ReportKeyFigure { shows_harm: !is_linearizable, ..figure });
    }
    if let Some(detail) = &service.detail {
        figures.extend(detail.tables.measures.iter().map(ReportKeyFigure::user_measure));
    }
    figures
}

/// Returns the figures that matter most about a run. A campaign that limited resources has none.
pub fn key_figures(run: &RunReport) -> Vec<ReportKeyFigure> {
    match &run.kind {
        CampaignOrServiceDigest::Service(service) => service_key_figures(service),
        CampaignOrServiceDigest::Campaign(campaign) if campaign.borderlines.is_empty() => {
            campaign_key_figures(&campaign.summary, run.is_machine())
        }
        CampaignOrServiceDigest::Campaign(_) => Vec::new(),
    }
}

/// Returns the expectations for a report's list of checks. Those that a service did not meet are among the reasons
/// for its verdict instead.
pub fn listed_expectations(run: &RunReport) -> impl Iterator<Item = &CheckedExpectation> {
    run.verdict.expectations.iter().filter(|expectation| expectation.held || run.service().is_none())
}

/// Returns the failures for a report's list of checks. A service's are among the reasons for its verdict instead.
pub fn listed_failures(run: &RunReport) -> Vec<String> {
    if run.service().is_some() { Vec::new() } else { run.verdict.failure_messages() }
}

/// Returns the label that goes before each of the failure messages of the run's verdict.
pub fn failure_label(run: &RunReport) -> &'static str {
    if run.verdict.is_finished() { "Fails the run" } else { "Went wrong" }
}

/// Lists a variant's variables, which are stored as a JSON object. A file that has no such object lists none.
fn format_variables(vars: &str) -> String {
    let variables: serde_json::Map<_, _> = serde_json::from_str(vars).unwrap_or_default();
    let assignments =
        variables.iter().map(|(name, value)| format!("{name} = {}", sanitize_line(&value.to_string(), 80)));
    assignments.collect::<Vec<_>>().join(", ")
}

fn join_known<const N: usize>(parts: [Option<String>; N]) -> String {
    parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
}

/// Returns, as labels and values, what someone needs to repeat a run besides its command line and its
/// [`experiment_text`]. Whatever the results file does not record is left out.
pub fn reproduction_info(run: &RunReport) -> Vec<(&'static str, String)> {
    let fact = |name| run.fact(name).map(String::from);
    let mut rows = Vec::new();
    match &run.kind {
        CampaignOrServiceDigest::Campaign(campaign) => {
            let summary = &campaign.summary;
            let repeatable = if summary.repeatable {
                "yes: the same command gives the same rows"
            } else {
                "no: the same command gives similar figures, but not the same rows"
            };
            rows.extend([
                (if run.is_machine() { "target" } else { "program" }, summary.command.clone()),
                ("seed", run.common.seed.clone()),
                ("repeatable", repeatable.into()),
                ("instructions", summary.instructions.map(format_count).unwrap_or_default()),
            ]);
        }
        CampaignOrServiceDigest::Service(service) => {
            rows.extend([("seed", run.common.seed.clone()), ("variables", format_variables(&service.settings.vars))]);
        }
    }
    let has_remote_hosts = run.service().is_some_and(|service| !service.hosts.is_empty());
    let machine = join_known([fact("processor"), fact("cores").map(|cores| format!("{cores} cores")), fact("memory")]);
    let shards = fact("shards").map(|shards| format!("{shards}, merged; the machine is the first's"));
    rows.extend([
        ("started", fact("started").unwrap_or_default()),
        (if run.service().is_some() { "measured for" } else { "took" }, format_seconds(run.common.seconds)),
        ("directory", fact("directory").unwrap_or_default()),
        ("results", run.path.clone()),
        ("faultload", run.common.tool_version.clone()),
        ("packages", fact("packages").unwrap_or_default()),
        ("system", join_known([fact("system"), fact("kernel").map(|release| format!("Linux {release}"))])),
        ("shards", shards.unwrap_or_default()),
        (
            if has_remote_hosts { "controller" } else { "machine" },
            if machine.is_empty() { "not recorded in this file".into() } else { machine },
        ),
    ]);
    rows.retain(|(_, value)| !value.is_empty());
    rows.into_iter().map(|(label, value)| (label, sanitize_line(&value, 4000))).collect()
}

/// Returns the text of the run's experiment file, if it was started from one.
pub fn experiment_text(run: &RunReport) -> Option<&str> {
    let of_service = run.service().map(|service| &*service.settings.experiment);
    run.fact("experiment").or(of_service).filter(|text| !text.is_empty())
}
