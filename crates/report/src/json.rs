//! A report for programs: the figures behind each table and picture.

use crate::digest::campaign::{Campaign, STEPS_PER_DECADE};
use crate::digest::maps::Band;
use crate::digest::service::Service;
use crate::digest::tally::{OUTCOMES, Tally};
use crate::digest::timeline::{Step, TROUBLES};
use crate::digest::{Detail, Fields, Report, Run};
use serde_json::{Value as Json, json};

fn rows(all: &[Fields]) -> Json {
    all.iter().collect()
}

/// Adds the counts and the shares, named as in `summary`.
fn with_tally(mut object: Json, tally: Tally) -> Json {
    object["faults"] = json!(tally.total() as u64);
    for (index, outcome) in OUTCOMES.iter().enumerate() {
        object[*outcome] = json!(tally.0[index] as u64);
        for (suffix, share) in ["rate", "low", "high"].iter().zip(tally.estimate(index)) {
            object[format!("{outcome}_{suffix}")] = json!((tally.total() > 0.0).then_some(share));
        }
    }
    object
}

fn campaign(run: &Run, campaign: &Campaign) -> Vec<(String, Json)> {
    let named = |name: &str, tally: Tally| with_tally(json!({ "name": name }), tally);
    let bands =
        |all: &[Band]| all.iter().map(|it| with_tally(json!({"name": it.name, "place": it.place}), it.tally)).collect();
    let lines = campaign.sources.iter().flat_map(|source| {
        let hit = source.lines.iter().filter(|line| line.tally.total() > 0.0);
        hit.map(|line| with_tally(json!({"file": source.path, "line": line.number}), line.tally))
    });
    let mechanisms = campaign.mechanisms.iter().map(|(name, it)| {
        let within = |decade| json!({"latency": 10f64.powi(decade as i32) as u64, "faults": it.within(decade * STEPS_PER_DECADE) as u64});
        let within: Json = (1..=campaign.decades()).map(within).collect();
        json!({"name": name, "faults": it.faults as u64, "masked": it.masked as u64, "leaked": it.leaked as u64, "within": within})
    });
    let findings = campaign.findings.iter().map(|finding| {
        let mut row = Json::from(finding);
        row["replay"] = run.replay_command(finding).into();
        row
    });
    let groups = campaign.groups.iter().map(|(column, tallies)| {
        (format!("by_{column}"), tallies.iter().map(|(name, tally)| named(name, *tally)).collect())
    });
    let others = [
        (
            if campaign.maps.is_timed { "microseconds" } else { "instructions" },
            json!([campaign.maps.moments.start, campaign.maps.moments.end]),
        ),
        ("over_time", campaign.maps.over_time.iter().map(|&tally| with_tally(json!({}), tally)).collect()),
        ("memory", bands(&campaign.maps.memory)),
        ("registers", bands(&campaign.maps.registers)),
        ("functions", campaign.functions.iter().map(|(name, tally)| named(name, *tally)).collect()),
        ("lines", lines.collect()),
        ("mechanisms", mechanisms.collect()),
        ("findings", findings.collect()),
        ("finding_count", campaign.finding_count.into()),
    ];
    groups.chain(others.map(|(name, value)| (name.into(), value))).collect()
}

fn service(service: &Service) -> Vec<(String, Json)> {
    let step = |step: &Step| {
        let (start_s, end_s) = (step.seconds.start, step.seconds.end);
        let mut row = json!({"start_s": start_s, "end_s": end_s, "ok": step.ok as u64, "p50_ms": step.p50_ms, "p99_ms": step.p99_ms});
        TROUBLES.iter().zip(step.troubles).for_each(|(name, count)| row[*name] = json!(count as u64));
        row
    };
    let parts = [
        ("faults", rows(&service.timeline.hits)),
        ("phases", rows(&service.phases)),
        ("counterexample", rows(&service.counterexample)),
        ("spread", rows(&service.spread)),
        ("detections", rows(&service.detections)),
        ("timeline", service.timeline.steps().iter().map(step).collect()),
    ];
    parts.map(|(name, value)| (name.into(), value)).into()
}

fn run(run: &Run) -> Json {
    let mut all = json!({
        "name": run.label,
        "file": run.path,
        "variant": run.summary.text("variant"),
        "finding": run.finding(),
        "verdict": run.verdict().name(),
        "summary": Json::from(&run.summary),
        "expectations": Json::from_iter(run.expectations.iter().map(|(condition, held)| json!({"condition": condition, "held": held}))),
        "notes": Json::from_iter(run.notes.iter().map(|(note, fails)| json!({"note": note, "fails": fails}))),
        "hosts": rows(&run.hosts),
        "facts": Json::from_iter(run.facts.iter().cloned()),
    });
    let detail = match &run.detail {
        Some(Detail::Campaign(detail)) => campaign(run, detail),
        Some(Detail::Service(detail)) => service(detail),
        None => Vec::new(),
    };
    detail.into_iter().for_each(|(name, value)| all[name] = value);
    all
}

impl Report {
    pub fn json(&self) -> Json {
        json!({
            "title": self.title(),
            "kind": if self.is_of_service() { "service" } else { "campaign" },
            "finding": self.finding(),
            "verdict": self.verdict().name(),
            "runs": Json::from_iter(self.runs.iter().map(run)),
            "comparison": self.comparison.as_ref().map(crate::Comparison::json),
        })
    }
}
