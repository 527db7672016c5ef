//! What is compared of service experiments. With repeats, each run is one observation.

use super::{ComparedVariant, ComparisonCell, ComparisonColumn, ComparisonSection, format_number};
use crate::humanize::{format_count, format_percent};
use anyhow::Result;
use results::ResultsFile;
use results::significance::{self, Proportion};
use serde_json::{Value as Json, json};

const SENSOR_PREFIX: &str = "sensor ";
const MEASURE_PREFIX: &str = "measure ";
const BUILT_IN_COLUMNS: [&str; 2] = ["cpu_cores", "memory_bytes"];

/// For the variant in focus: the user's measures, what all nodes use together, and the mean and the most of each of the user's sensors.
pub fn sensor_and_measure_columns(file: &ResultsFile) -> Result<Vec<(String, Json)>> {
    let table = file.query(
        "SELECT sensor, sum(mean) AS total, avg(mean) AS mean, max(most) AS most
        FROM (SELECT sensor, avg(value) AS mean, max(value) AS most FROM samples WHERE time_s >= 0 GROUP BY sensor, node)
        GROUP BY sensor",
    )?;
    let own = file.query("SELECT name, value FROM measures")?;
    let measure = |row| {
        (format!("{MEASURE_PREFIX}{}", own.text(row, "name").unwrap_or_default()), json!(own.number(row, "value")))
    };
    let mut found = Vec::from_iter((0..own.rows.len()).map(measure));
    for row in 0..table.rows.len() {
        let value = |column| json!(table.number(row, column));
        match table.text(row, "sensor").unwrap_or_default() {
            "cpu" => found.push((BUILT_IN_COLUMNS[0].into(), value("total"))),
            "memory" => found.push((BUILT_IN_COLUMNS[1].into(), value("total"))),
            name if results::service::BUILT_IN_SENSORS.contains(&name) => {}
            name => {
                found.extend(["mean", "most"].map(|column| (format!("{SENSOR_PREFIX}{name}_{column}"), value(column))))
            }
        }
    }
    Ok(found)
}

pub fn compare(subjects: &[ComparedVariant]) -> (Vec<ComparisonSection>, Vec<String>) {
    let (baseline, has_repeats) = (&subjects[0], subjects.iter().all(|subject| subject.runs.len() > 1));
    let mean = |key: &str, column: &str, show: fn(f64) -> String| {
        ComparisonColumn::new(key, subjects, |subject| {
            let is_known = subject.mean(column).and(baseline.mean(column)).is_some();
            let p = significance::welch_t_test(&subject.values(column), &baseline.values(column)).filter(|_| is_known);
            match significance::estimate_mean(&subject.values(column))
                .filter(|[_, low, high]| subject.mean(column).is_some() && low < high)
            {
                Some([mean, low, high]) => {
                    let most = if column.ends_with("_rate") { 1.0 } else { f64::MAX };
                    let least = if subject.values(column).iter().all(|&value| value >= 0.0) { 0.0 } else { f64::MIN };
                    ComparisonCell::with_interval(Some([mean, low.max(least), high.min(most)]), show, p)
                }
                None => ComparisonCell { p_value: p, ..ComparisonCell::plain(subject.mean(column), show) },
            }
        })
    };
    let rate = |key: &str, outcome: &str| {
        let share =
            |subject: &ComparedVariant| Proportion { hits: subject.total(outcome), total: subject.total("operations") };
        match has_repeats {
            true => mean(key, &format!("{outcome}_rate"), format_percent),
            false => ComparisonColumn::new(key, subjects, |subject| {
                ComparisonCell::from_proportion(share(subject), share(baseline))
            }),
        }
    };
    let means = |columns: &[&str]| columns.iter().map(|column| mean(column, column, format_number)).collect::<Vec<_>>();
    let operations = |subject: &ComparedVariant| {
        ComparisonCell::plain(Some(subject.total("operations")).filter(|&all| all > 0.0), format_count)
    };
    let mut served = vec![
        ComparisonColumn::new("operations", subjects, operations),
        rate("availability", "ok"),
        rate("wrong", "wrong"),
    ];
    served.extend(means(&["throughput", "p50_ms", "p99_ms"]));
    let harm = means(&[
        "faults",
        "downtime_s",
        "recovery_s",
        "lost_writes",
        "violations",
        "linearizable",
        BUILT_IN_COLUMNS[0],
        BUILT_IN_COLUMNS[1],
    ]);
    let mut own: Vec<_> = subjects.iter().flat_map(|subject| &subject.runs).flat_map(|run| run.keys()).collect();
    own.sort();
    own.dedup();
    let with = |prefix| {
        own.iter().filter_map(|column| Some(mean(column.strip_prefix(prefix)?, column, format_number))).collect()
    };

    let of_runs = if has_repeats { ", as means of the runs with their 95% intervals" } else { "" };
    let section = |(title, mut columns): (&str, Vec<ComparisonColumn>)| {
        columns.retain(|column| column.cells.iter().any(|cell| cell.value.is_some()));
        ComparisonSection { title: format!("{title}{of_runs}"), columns }
    };
    let mut notes = Vec::new();
    if !has_repeats {
        notes.push(
            "Of single runs only the shares are tested, as if operations were independent; --repeat 3 tests every \
             measure between runs."
                .into(),
        );
    }
    let unfinished = subjects.iter().filter(|subject| subject.is_unfinished());
    notes.extend(unfinished.map(|subject| format!("{} has a run that is unfinished.", subject.name)));
    (
        [
            ("Operations", served),
            ("Faults and cost", harm),
            ("Measures", with(MEASURE_PREFIX)),
            ("Sensors", with(SENSOR_PREFIX)),
        ]
        .map(section)
        .into(),
        notes,
    )
}
