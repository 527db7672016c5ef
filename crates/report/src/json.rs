//! A report for programs: the figures behind each table and picture.

use crate::digest::campaign::{BUCKETS_PER_DECADE, CampaignDigest};
use crate::digest::outcome_counts::{OUTCOMES, OutcomeCounts};
use crate::digest::outcome_maps::OutcomeMapBand;
use crate::digest::service::ServiceDigest;
use crate::digest::timeline::{FAILURE_KINDS, TimelineBucket};
use crate::digest::{NamedRow, ResultsReport, RunReport, RunReportDetail};
use serde_json::{Value as Json, json};

fn rows(all: &[NamedRow]) -> Json {
    all.iter().collect()
}

/// Adds the counts and the shares, named as in `summary`.
fn with_outcome_counts(mut object: Json, outcome_counts: OutcomeCounts) -> Json {
    object["faults"] = json!(outcome_counts.total() as u64);
    for (index, outcome) in OUTCOMES.iter().enumerate() {
        object[*outcome] = json!(outcome_counts.0[index] as u64);
        for (suffix, share) in ["rate", "low", "high"].iter().zip(outcome_counts.estimate(index)) {
            object[format!("{outcome}_{suffix}")] = json!((outcome_counts.total() > 0.0).then_some(share));
        }
    }
    object
}

fn campaign(run: &RunReport, campaign: &CampaignDigest) -> Vec<(String, Json)> {
    let named =
        |name: &str, outcome_counts: OutcomeCounts| with_outcome_counts(json!({ "name": name }), outcome_counts);
    let bands = |all: &[OutcomeMapBand]| {
        all.iter().map(|it| with_outcome_counts(json!({"name": it.name, "place": it.range_label}), it.counts)).collect()
    };
    let lines = campaign.sources.iter().flat_map(|source| {
        let hit = source.lines.iter().filter(|line| line.counts.total() > 0.0);
        hit.map(|line| with_outcome_counts(json!({"file": source.path, "line": line.number}), line.counts))
    });
    let mechanisms = campaign.mechanisms.iter().map(|(name, it)| {
        let within = |decade| json!({"latency": 10f64.powi(decade as i32) as u64, "faults": it.detected_within(decade * BUCKETS_PER_DECADE) as u64});
        let within: Json = (1..=campaign.latency_decades()).map(within).collect();
        json!({"name": name, "faults": it.faults as u64, "masked": it.masked as u64, "leaked": it.leaked as u64, "within": within})
    });
    let findings = campaign.findings.iter().map(|finding| {
        let mut row = Json::from(finding);
        row["replay"] = run.replay_command(finding).into();
        row
    });
    let groups = campaign.groups.iter().map(|(column, counts_by_key)| {
        (
            format!("by_{column}"),
            counts_by_key.iter().map(|(name, outcome_counts)| named(name, *outcome_counts)).collect(),
        )
    });
    let others = [
        (
            if campaign.maps.is_timed { "microseconds" } else { "instructions" },
            json!([campaign.maps.time_range.start, campaign.maps.time_range.end]),
        ),
        (
            "over_time",
            campaign
                .maps
                .over_time
                .iter()
                .map(|&outcome_counts| with_outcome_counts(json!({}), outcome_counts))
                .collect(),
        ),
        ("memory", bands(&campaign.maps.memory)),
        ("registers", bands(&campaign.maps.registers)),
        ("functions", campaign.functions.iter().map(|(name, outcome_counts)| named(name, *outcome_counts)).collect()),
        ("lines", lines.collect()),
        ("mechanisms", mechanisms.collect()),
        ("findings", findings.collect()),
        ("finding_count", campaign.finding_count.into()),
    ];
    groups.chain(others.map(|(name, value)| (name.into(), value))).collect()
}

fn service(service: &ServiceDigest) -> Vec<(String, Json)> {
    let step = |step: &TimelineBucket| {
        let (start_s, end_s) = (step.seconds.start, step.seconds.end);
        let mut row = json!({"start_s": start_s, "end_s": end_s, "ok": step.ok as u64, "p50_ms": step.p50_ms, "p99_ms": step.p99_ms});
        FAILURE_KINDS.iter().zip(step.failures).for_each(|(name, count)| row[*name] = json!(count as u64));
        row
    };
    let parts = [
        ("faults", rows(&service.timeline.faults)),
        ("phases", rows(&service.phases)),
        ("counterexample", rows(&service.counterexample)),
        ("spread", rows(&service.spread)),
        ("detections", rows(&service.detections)),
        ("timeline", service.timeline.buckets().iter().map(step).collect()),
    ];
    parts.map(|(name, value)| (name.into(), value)).into()
}

fn run(run: &RunReport) -> Json {
    let mut all = json!({
        "name": run.label,
        "file": run.path,
        "variant": run.summary.text("variant"),
        "finding": run.headline(),
        "verdict": run.verdict().name(),
        "summary": Json::from(&run.summary),
        "expectations": Json::from_iter(run.expectations.iter().map(|(condition, held)| json!({"condition": condition, "held": held}))),
        "notes": Json::from_iter(run.notes.iter().map(|(note, fails)| json!({"note": note, "fails": fails}))),
        "hosts": rows(&run.hosts),
        "facts": Json::from_iter(run.facts.iter().cloned()),
    });
    let detail = match &run.detail {
        Some(RunReportDetail::Campaign(detail)) => campaign(run, detail),
        Some(RunReportDetail::Service(detail)) => service(detail),
        None => Vec::new(),
    };
    detail.into_iter().for_each(|(name, value)| all[name] = value);
    all
}

impl ResultsReport {
    pub fn json(&self) -> Json {
        json!({
            "title": self.title(),
            "kind": if self.is_service() { "service" } else { "campaign" },
            "finding": self.headline(),
            "verdict": self.verdict().name(),
            "runs": Json::from_iter(self.runs.iter().map(run)),
            "comparison": self.comparison.as_ref().map(crate::RunComparison::json),
        })
    }
}
