//! The JSON report and the JSON summary, which give programs the figures behind each table and chart.

use crate::compare::RunComparison;
use crate::headline::run_headline;
use crate::results_report::ResultsReport;
use crate::verdict_text::{VerdictReason, verdict_reasons};
use anyhow::Result;
use digest::campaign::CampaignReportContent;
use digest::estimate::EstimateWithInterval;
use digest::findings::CampaignFinding;
use digest::mechanisms::{DetectionMechanismStats, decade_latency};
use digest::outcome_counts::{OUTCOMES, OutcomeCounts};
use digest::outcome_maps::OutcomeMapBand;
use digest::rows::TypedRowWithJson;
use digest::run::{RunNote, RunReport};
use digest::service::ServiceRunReport;
use digest::statistics::OutcomeGroupingColumn;
use digest::summary::SUMMARY_SQL;
use digest::timeline::{OperationFailureKind, TimelineBucket};
use results::service::SafetyViolation;
use results::{ResultsFile, to_json};
use serde_json::{Value as Json, json};

/// Returns what `--json` prints at the end of a run: every column of the selected variant's summary, the path of the
/// results file, and a campaign's borderlines or a service's notes and the reasons for its verdict.
pub fn summary_json(file: &ResultsFile) -> Result<Json> {
    let mut summary = Json::from(to_json(&file.query(SUMMARY_SQL)?).pop().unwrap_or_default());
    if !file.is_service() {
        let borderlines = to_json(&file.query("SELECT * FROM borderlines")?);
        if !borderlines.is_empty() {
            summary["borderlines"] = borderlines.into();
        }
    }
    summary["file"] = file.path().to_string_lossy().into();
    if file.is_service() {
        // This copies the `notes` view, in which `fails` is 0 or 1.
        let row = |RunNote { note, fails, effect }| json!({"note": note, "fails": u8::from(fails), "effect": effect});
        summary["notes"] = RunNote::read_all(file)?.into_iter().map(row).collect();
        let workloads = to_json(&file.query("SELECT * FROM workloads")?);
        if !workloads.is_empty() {
            summary["workloads"] = workloads.into();
        }
        if summary.get("variant").is_some() {
            add_service_verdict(&mut summary, &RunReport::read_selected(file)?);
        }
    }
    Ok(summary)
}

/// Adds the reasons for the verdict on a service experiment, and its safety violations, to a JSON object.
fn add_service_verdict(object: &mut Json, run: &RunReport) {
    let reason_json = |reason: VerdictReason| json!({"kind": <&str>::from(reason.kind), "text": reason.text});
    let violation_json = |violation: &SafetyViolation| {
        json!({
            "measure": violation.measure,
            "node": violation.node,
            "workload": violation.workload,
            "count": violation.count,
            "sample": violation.sample,
            "first_s": violation.window.map(|window| window.first_s),
            "last_s": violation.window.map(|window| window.last_s),
            "detail": violation.detail,
            "allowed_by": run.verdict.service.allowances.get(&violation.measure),
        })
    };
    object["verdict_reasons"] = verdict_reasons(run).into_iter().map(reason_json).collect();
    object["safety_violations"] = run.verdict.service.violations.iter().map(violation_json).collect();
}

fn all_columns<'a, T: 'a>(rows: impl IntoIterator<Item = &'a TypedRowWithJson<T>>) -> Json {
    rows.into_iter().map(|row| row.columns.clone()).collect()
}

/// Adds the count and the share of each outcome to a JSON object, under the names that the `summary` view uses.
fn with_outcome_counts(mut object: Json, counts: OutcomeCounts) -> Json {
    object["faults"] = json!(counts.total() as u64);
    for outcome in OUTCOMES {
        let name = outcome.name();
        object[name] = json!(counts.count(outcome) as u64);
        let EstimateWithInterval { value, low, high } = counts.estimate(outcome);
        for (suffix, share) in [("rate", value), ("low", low), ("high", high)] {
            object[format!("{name}_{suffix}")] = json!((counts.total() > 0.0).then_some(share));
        }
    }
    object
}

fn band_json(band: &OutcomeMapBand) -> Json {
    with_outcome_counts(json!({"name": band.name, "place": band.range_label}), band.counts)
}

fn mechanism_json(name: &str, mechanism: &DetectionMechanismStats, decades: usize) -> Json {
    let within =
        |decade| json!({"latency": decade_latency(decade) as u64, "faults": mechanism.detected_within(decade) as u64});
    json!({
        "name": name,
        "faults": mechanism.faults as u64,
        "masked": mechanism.masked as u64,
        "leaked": mechanism.leaked as u64,
        "within": Json::from_iter((1..=decades).map(within)),
    })
}

fn finding_json(run: &RunReport, finding: &CampaignFinding) -> Json {
    let mut object = Json::from(finding.example.columns.clone());
    object["faults"] = finding.faults.into();
    object["kinds"] = finding.kinds.clone().into();
    object["file_systems"] = json!(finding.file_systems);
    object["calls"] = json!(finding.calls);
    object["interleaving"] = json!(finding.interleaving);
    object["replay"] = run.replay_command(finding.example.id).into();
    object
}

fn add_campaign_detail(object: &mut Json, run: &RunReport, campaign: &CampaignReportContent) {
    let named = |name: &str, counts: OutcomeCounts| with_outcome_counts(json!({ "name": name }), counts);
    for column in OutcomeGroupingColumn::ALL {
        let groups = campaign.statistics.grouped_by(column).iter();
        object[format!("by_{}", column.name())] = groups.map(|(name, counts)| named(name, *counts)).collect();
    }
    let maps = &campaign.maps;
    let time_unit = if maps.is_timed { "microseconds" } else { "instructions" };
    object[time_unit] = json!([maps.time_range.start, maps.time_range.end]);
    object["over_time"] = maps.over_time.iter().map(|&counts| with_outcome_counts(json!({}), counts)).collect();
    object["memory"] = maps.memory.iter().map(band_json).collect();
    object["registers"] = maps.registers.iter().map(band_json).collect();
    object["functions"] = campaign.functions.iter().map(|(label, function)| named(label, function.counts)).collect();
    let mut lines = Vec::new();
    for source in &campaign.sources {
        for line in source.lines.iter().filter(|line| line.counts.total() > 0.0) {
            lines.push(with_outcome_counts(json!({"file": source.path, "line": line.number}), line.counts));
        }
    }
    object["lines"] = lines.into();
    let decades = campaign.latency_decades();
    object["mechanisms"] = campaign.mechanisms().map(|(name, stats)| mechanism_json(name, stats, decades)).collect();
    object["findings"] = campaign.findings.shown.iter().map(|finding| finding_json(run, finding)).collect();
    object["finding_count"] = campaign.findings.total.into();
}

fn bucket_json(bucket: &TimelineBucket) -> Json {
    let mut object = json!({
        "start_s": bucket.seconds.start,
        "end_s": bucket.seconds.end,
        "ok": bucket.ok as u64,
        "p50_ms": bucket.p50_ms,
        "p99_ms": bucket.p99_ms,
    });
    for kind in OperationFailureKind::ALL {
        object[kind.name()] = json!(bucket.failures(kind) as u64);
    }
    object
}

fn add_service_detail(object: &mut Json, ServiceRunReport { timeline, tables }: &ServiceRunReport) {
    object["faults"] = all_columns(&timeline.faults);
    object["workloads"] = all_columns(&tables.workloads);
    object["phases"] = all_columns(&tables.phases);
    object["counterexample"] = all_columns(&tables.counterexample);
    object["anomalies"] = json!(tables.anomalies);
    object["spread"] = all_columns(tables.earliest_spread());
    object["detections"] = json!(tables.detections);
    object["timeline"] = timeline.buckets().iter().map(bucket_json).collect();
}

fn run_json(run: &RunReport) -> Json {
    let mut object = json!({
        "name": run.label,
        "file": run.path,
        "variant": run.common.variant,
        "finding": run_headline(run),
        "verdict": run.verdict.status.name(),
        "summary": run.summary_columns,
        "expectations": run.verdict.expectations,
        "notes": run.merged_notes(),
        "hosts": all_columns(run.service().into_iter().flat_map(|service| &service.hosts)),
        "facts": Json::from_iter(run.facts.iter().cloned()),
    });
    if run.service().is_some() {
        add_service_verdict(&mut object, run);
    }
    if let Some((_, detail)) = run.campaign_with_detail() {
        add_campaign_detail(&mut object, run, detail);
    } else if let Some((_, detail)) = run.service_with_detail() {
        add_service_detail(&mut object, detail);
    }
    object
}

impl ResultsReport {
    pub fn json(&self) -> Json {
        json!({
            "title": self.title(),
            "kind": if self.is_service() { "service" } else { "campaign" },
            "finding": self.headline(),
            "verdict": self.verdict().name(),
            "runs": Json::from_iter(self.runs.iter().map(run_json)),
            "comparison": self.comparison.as_ref().map(RunComparison::json),
        })
    }
}
