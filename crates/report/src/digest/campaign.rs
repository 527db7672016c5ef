//! A campaign's rows, gone through once.

use super::outcome_counts::{OUTCOMES, OrderedNameMap, OutcomeCounts, SILENT, get_or_insert_default};
use super::outcome_maps::{OutcomeMaps, OutcomeMapsBuilder};
use super::sources::{self, AnnotatedSourceFile};
use super::{NamedRow, ReportOptions, RunReport};
use crate::coverage::MECHANISM_SQL;
use crate::findings::ORDER_WORST_FIRST;
use crate::humanize::file_name;
use anyhow::Result;
use results::{QueryRow, ResultsFile};
use std::collections::BTreeMap;
use std::fmt::Write;

const MAX_FUNCTIONS: usize = 12;
const MAX_MECHANISMS: usize = 20;
pub const BUCKETS_PER_DECADE: usize = 10;

pub struct CampaignDigest {
    /// For `model`, `kind` and `odc`, the outcomes of each value.
    pub groups: [(&'static str, OrderedNameMap<OutcomeCounts>); 3],
    pub maps: OutcomeMaps,
    /// Those with most silent faults.
    pub functions: Vec<(String, OutcomeCounts)>,
    pub sources: Vec<AnnotatedSourceFile>,
    /// The busiest first.
    pub mechanisms: Vec<(String, DetectionMechanismStats)>,
    /// The worst of them, each a row of `injections` with the count of like `faults`.
    pub findings: Vec<NamedRow>,
    pub finding_count: usize,
}

#[derive(Default)]
pub struct DetectionMechanismStats {
    pub faults: f64,
    pub masked: f64,
    pub leaked: f64,
    /// How many latencies there are up to each step of a logarithmic scale, and above the step before.
    pub latency_histogram: Vec<f64>,
}

impl DetectionMechanismStats {
    fn add_latency(&mut self, latency: f64) {
        let step = (BUCKETS_PER_DECADE as f64 * latency.max(1.0).log10()).ceil() as usize;
        self.latency_histogram.resize(self.latency_histogram.len().max(step + 1), 0.0);
        self.latency_histogram[step] += 1.0;
    }

    pub fn detected_within(&self, step: usize) -> f64 {
        self.latency_histogram.iter().take(step + 1).fold(0.0, |sum, faults| sum + faults)
    }
}

/// A source line, or failing that a function, or failing that an instruction.
#[derive(Default)]
struct CodeSiteStats {
    function: String,
    line: Option<(String, usize)>,
    counts: OutcomeCounts,
    /// How many faults were silent, did damage and leaked, and the first of each. The view `findings` has the calls.
    harmful_faults: [(f64, f64); 3],
}

fn record_site(sites: &mut OrderedNameMap<CodeSiteStats>, key: &mut String, row: &QueryRow, outcome: usize) {
    let [object, function, file, address] = [OBJECT, FUNCTION, FILE, ADDRESS].map(|column| row.text(column));
    let line = row.number(LINE).map(|line| line as usize);
    key.clear();
    key.extend([object, function, file.or(address.filter(|_| function.is_none()))].map(Option::unwrap_or_default));
    let _ = write!(key, "\0{}", line.unwrap_or(0));
    let (_, site) = get_or_insert_default(sites, key);
    if site.function.is_empty() {
        let object = file_name(object.unwrap_or("generated code"));
        site.function = format!("{} ({object})", function.unwrap_or("code without symbols"));
        site.line = file.map(String::from).zip(line);
    }
    site.counts.add(outcome);
    let harm = [outcome == SILENT, row.number(DAMAGED) == Some(1.0), row.number(LEAKED) == Some(1.0)];
    if let Some(harm) = harm.iter().position(|&is| is).filter(|_| row.text(CALL).is_none()) {
        let (faults, first) = site.harmful_faults[harm];
        site.harmful_faults[harm] = (faults + 1.0, if faults > 0.0 { first } else { row.number(ID).unwrap_or(0.0) });
    }
}

const COLUMNS: &str = "model, kind, odc, outcome, id, fault, instruction, object, function, file, line, address, call, leaked, damaged, latency";
const MODEL: usize = 0;
const OUTCOME: usize = 3;
const ID: usize = 4;
const FAULT: usize = 5;
const INSTRUCTION: usize = 6;
const OBJECT: usize = 7;
const FUNCTION: usize = 8;
const FILE: usize = 9;
const LINE: usize = 10;
const ADDRESS: usize = 11;
const CALL: usize = 12;
const LEAKED: usize = 13;
const DAMAGED: usize = 14;
const LATENCY: usize = 15;
const CAUGHT_BY: usize = 16;

impl CampaignDigest {
    pub(crate) fn read(file: &ResultsFile, run: &RunReport, options: &ReportOptions, is_brief: bool) -> Result<Self> {
        let mut groups = ["model", "kind", "odc"].map(|column| (column, OrderedNameMap::<OutcomeCounts>::default()));
        let (mut sites, mut key, mut mechanisms) =
            (OrderedNameMap::default(), String::new(), OrderedNameMap::<DetectionMechanismStats>::default());
        let (mut builder, mut has_calls) = (OutcomeMapsBuilder::new(&run.summary), false);
        file.scan(&format!("SELECT {COLUMNS}, {MECHANISM_SQL} FROM injections"), |row| {
            let name = row.text(OUTCOME);
            let Some(outcome) = OUTCOMES.iter().position(|&known| Some(known) == name) else { return };
            for (column, (_, counts_by_key)) in groups.iter_mut().enumerate() {
                row.text(column)
                    .into_iter()
                    .for_each(|value| get_or_insert_default(counts_by_key, value).1.add(outcome));
            }
            record_site(&mut sites, &mut key, &row, outcome);
            has_calls |= row.text(CALL).is_some();
            let [model, fault] = [MODEL, FAULT].map(|column| row.text(column).unwrap_or_default());
            builder.add(model, fault, row.number(INSTRUCTION), outcome);
            if let Some((_, mechanism)) = row.text(CAUGHT_BY).map(|name| get_or_insert_default(&mut mechanisms, name)) {
                mechanism.faults += 1.0;
                mechanism.masked += f64::from(name == Some("correct"));
                mechanism.leaked += row.number(LEAKED).unwrap_or(0.0);
                row.number(LATENCY).into_iter().for_each(|latency| mechanism.add_latency(latency));
            }
        })?;
        groups.iter_mut().for_each(|(_, counts_by_key)| counts_by_key.sort_keys());
        mechanisms.sort_by(|_, one, _, other| other.faults.total_cmp(&one.faults));

        let (mut functions, mut lines) =
            (OrderedNameMap::<OutcomeCounts>::default(), OrderedNameMap::<BTreeMap<usize, OutcomeCounts>>::default());
        for site in sites.values() {
            *get_or_insert_default(&mut functions, &site.function).1 += site.counts;
            if let Some((path, line)) = &site.line {
                *get_or_insert_default(&mut lines, path).1.entry(*line).or_default() += site.counts;
            }
        }
        functions.retain(|_, outcome_counts| outcome_counts.silent() > 0.0);
        functions.sort_by(|_, one, _, other| other.silent().total_cmp(&one.silent()));
        let (findings, finding_count) = worst_findings(file, &sites, has_calls, if is_brief { 10 } else { 200 })?;
        Ok(Self {
            groups,
            maps: builder.finish(if is_brief { 800 } else { 4000 }),
            functions: functions.into_iter().take(MAX_FUNCTIONS).collect(),
            sources: sources::annotate_worst_files(lines, run.fact("started"), options.hides_source)?,
            mechanisms: mechanisms.into_iter().take(MAX_MECHANISMS).collect(),
            findings,
            finding_count,
        })
    }

    /// How many powers of ten the known latencies span. 0 if there are none.
    pub fn latency_decades(&self) -> usize {
        let steps = self.mechanisms.iter().map(|(_, mechanism)| mechanism.latency_histogram.len()).max().unwrap_or(0);
        steps.checked_sub(1).map_or(0, |last| last.div_ceil(BUCKETS_PER_DECADE).max(1))
    }
}

/// The `most` worst, and how many there are.
fn worst_findings(
    file: &ResultsFile,
    sites: &OrderedNameMap<CodeSiteStats>,
    has_calls: bool,
    most: usize,
) -> Result<(Vec<NamedRow>, usize)> {
    let mut all = Vec::new();
    if has_calls {
        let of_calls =
            NamedRow::query_all(file, &format!("SELECT id, faults, kinds FROM findings ORDER BY {ORDER_WORST_FIRST}"))?;
        all.extend(
            of_calls
                .iter()
                .map(|row| (row.number_or_zero("faults"), row.number_or_zero("id"), row.text("kinds").to_owned())),
        );
    }
    for harm in 0..3 {
        let mut found: Vec<_> =
            sites.values().map(|site| site.harmful_faults[harm]).filter(|(faults, _)| *faults > 0.0).collect();
        found.sort_by(|one, other| other.0.total_cmp(&one.0));
        all.extend(found.into_iter().map(|(faults, id)| (faults, id, String::new())));
    }
    let mut shown = Vec::new();
    for (faults, id, kinds) in all.iter().take(most) {
        for mut row in NamedRow::query_all(file, &format!("SELECT * FROM injections WHERE id = {id}"))? {
            row.0.extend([("faults".into(), (*faults as u64).into()), ("kinds".into(), kinds.as_str().into())]);
            shown.push(row);
        }
    }
    Ok((shown, all.len()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_latency_of_just_a_power_of_ten_is_within_it() {
        let mut mechanism = DetectionMechanismStats::default();
        [0.0, 1.0, 10.0, 11.0, 1000.0, 1001.0, 1e5].into_iter().for_each(|latency| mechanism.add_latency(latency));
        assert_eq!(
            [0, 1, 2, 3, 4, 5].map(|decade| mechanism.detected_within(decade * BUCKETS_PER_DECADE)),
            [2., 3., 4., 5., 6., 7.]
        );
    }
}
