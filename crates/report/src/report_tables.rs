//! The tables that HTML and Markdown have in common.

use crate::digest::campaign::{BUCKETS_PER_DECADE, CampaignDigest};
use crate::digest::outcome_counts::{OUTCOMES, OrderedNameMap, OutcomeCounts, SILENT};
use crate::digest::service::ServiceDigest;
use crate::digest::{NamedRow, RunReport, RunReportDetail};
use crate::humanize::{format_count, format_number, format_percent, format_seconds, sanitize_line};
use crate::service::{counterexample_cells, format_milliseconds, format_period, format_targets};
use crate::summary::OUTCOME_MEANINGS;

const MAX_FIRINGS: usize = 50;
const MACHINE_OUTCOME_MEANINGS: [(&str, &str); 6] = [
    ("correct", "came to its end with the same console"),
    ("silent", "came to its end with wrong results"),
    ("detected", "reported an error"),
    ("crash", "panicked, reset itself or locked up"),
    ("hang", "did not come to its end in time"),
    ("leaked", "printed wrong results before it stopped"),
];

pub struct ReportTable {
    pub header: Vec<String>,
    pub rows: Vec<Vec<String>>,
}

impl ReportTable {
    pub(crate) fn new(header: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> Self {
        let tidied = |row: Vec<String>| row.iter().map(|cell| sanitize_line(cell, 300)).collect();
        Self {
            header: header.iter().map(|name| sanitize_line(name, 80)).collect(),
            rows: rows.into_iter().map(tidied).collect(),
        }
    }

    /// Whether a column holds figures, which line up on the right. The first one names the rows.
    pub(crate) fn is_numeric(&self, column: usize) -> bool {
        let is_figure = |cell: &String| {
            // Such as "1 process killed".
            let is_prose = cell.split(|letter: char| !letter.is_alphabetic()).any(|word| word.len() > "never".len());
            cell.is_empty() || !is_prose && cell.starts_with(|first: char| first.is_ascii_digit() || first == '-')
        };
        column > 0 && self.rows.iter().filter_map(|row| row.get(column)).all(is_figure)
    }
}

fn interval([_, low, high]: [f64; 3]) -> String {
    format!("{} to {}", format_percent(low).trim_end_matches('%'), format_percent(high))
}

fn with_interval(estimate: [f64; 3]) -> String {
    format!("{} ({})", format_percent(estimate[0]), interval(estimate).trim_end_matches('%'))
}

pub(crate) fn estimate(summary: &NamedRow, name: &str) -> [f64; 3] {
    let share = summary.number(&format!("{name}_rate")).or(summary.number(name)).unwrap_or(0.0);
    [share, summary.number_or_zero(&format!("{name}_low")), summary.number_or_zero(&format!("{name}_high"))]
}

/// The few figures that matter most, each as a name, a value and a remark.
pub(crate) fn key_figures(run: &RunReport) -> Vec<[String; 3]> {
    let (summary, mut all) = (&run.summary, Vec::new());
    let mut add =
        |name: &str, value: Option<String>, remark: String| all.extend(value.map(|value| [name.into(), value, remark]));
    let share = |name| summary.number(&format!("{name}_low")).map(|_| format_percent(estimate(summary, name)[0]));
    let counted = |name| summary.number(name).map(format_count);
    if run.is_service {
        let latency = summary.number("p99_ms").map(|time| format_milliseconds(Some(time)));
        let recovery =
            summary.number("downtime_s").map(|_| summary.number("recovery_s").map_or("never".into(), format_seconds));
        let throughput = summary.number("throughput").filter(|_| summary.is_true("operations")).map(format_number);
        add("availability", share("availability"), interval(estimate(summary, "availability")));
        add("throughput", throughput, "ok a second".into());
        add("latency, p99", latency, format!("p50 {}", format_milliseconds(summary.number("p50_ms"))));
        add("downtime", summary.number("downtime_s").map(format_seconds), "the longest".into());
        add("recovery", recovery, "the slowest".into());
        add("lost writes", counted("lost_writes"), "were acknowledged".into());
        add("violations", counted("violations"), "of the data's rules".into());
        let is_linearizable = summary.number("linearizable").map(|it| if it == 1.0 { "yes" } else { "no" }.into());
        add("linearizable", is_linearizable, "by its history".into());
        if let Some(RunReportDetail::Service(service)) = &run.detail {
            for measure in &service.measures {
                let value = measure.number("value").map_or(sanitize_line(measure.text("value"), 40), format_number);
                let value = if value.is_empty() { "-".into() } else { value };
                add(
                    &sanitize_line(&measure.text("name").replace('_', " "), 40),
                    Some(value),
                    "the file's measure".into(),
                );
            }
        }
    } else if run.borderlines.is_empty() {
        add(
            "injected",
            Some(format_count(run.injected())),
            format!("of {} planned", format_count(summary.number_or_zero("planned"))),
        );
        add("silent", share("silent"), interval(estimate(summary, "silent")));
        add("fail-silent", share("fail_silent"), interval(estimate(summary, "fail_silent")));
        add("leaked", counted("leaked"), "wrong bytes, then a stop".into());
        add("damaged", counted("damaged").filter(|_| !run.is_machine()), "an existing file lost".into());
    }
    all
}

pub(crate) fn failure_label(run: &RunReport) -> &'static str {
    if run.is_finished() { "Fails the run" } else { "Went wrong" }
}

pub(crate) fn outcomes(run: &RunReport) -> ReportTable {
    let (summary, meanings) =
        (&run.summary, if run.is_machine() { &MACHINE_OUTCOME_MEANINGS[..] } else { &OUTCOME_MEANINGS });
    let row = |&name: &&str| {
        let (estimate, (_, meaning)) = (estimate(summary, name), meanings.iter().find(|(known, _)| *known == name)?);
        Some(vec![
            name.into(),
            format_count(summary.number_or_zero(name)),
            format_percent(estimate[0]),
            interval(estimate),
            (*meaning).into(),
        ])
    };
    ReportTable::new(
        &["outcome", "faults", "share", "95% interval", "meaning"],
        OUTCOMES.iter().chain(&["leaked", "damaged"]).filter_map(row),
    )
}

pub(crate) fn outcomes_by_group(column: &str, counts_by_key: &OrderedNameMap<OutcomeCounts>) -> ReportTable {
    let row = |(name, outcome_counts): (&String, &OutcomeCounts)| {
        let shares = (0..OUTCOMES.len()).map(|outcome| with_interval(outcome_counts.estimate(outcome)));
        [name.clone(), format_count(outcome_counts.total())].into_iter().chain(shares).collect()
    };
    let name = if column == "odc" { "type of defect" } else { column };
    ReportTable::new(&[&[name, "faults"][..], &OUTCOMES].concat(), counts_by_key.iter().take(60).map(row))
}

pub(crate) fn functions(campaign: &CampaignDigest) -> ReportTable {
    let row = |(name, outcome_counts): &(String, OutcomeCounts)| {
        vec![
            name.clone(),
            format_count(outcome_counts.silent()),
            format_count(outcome_counts.total()),
            with_interval(outcome_counts.estimate(SILENT)),
        ]
    };
    ReportTable::new(&["function", "silent", "faults", "silent rate"], campaign.functions.iter().map(row))
}

pub(crate) fn coverage(campaign: &CampaignDigest, injected: f64) -> ReportTable {
    let decades: Vec<_> =
        (1..=campaign.latency_decades()).filter(|decade| decade % 2 == campaign.latency_decades() % 2).collect();
    let limits: Vec<_> =
        decades.iter().map(|&decade| format!("within {}", format_count(10f64.powi(decade as i32)))).collect();
    let header = ["mechanism", "faults", "masked", "leaked"].into_iter().chain(limits.iter().map(String::as_str));
    let rows = campaign.mechanisms.iter().map(|(name, it)| {
        let caught = decades.iter().map(|decade| it.detected_within(decade * BUCKETS_PER_DECADE)).chain([it.faults]);
        let counts = [it.faults, it.masked, it.leaked].map(format_count);
        [name.clone()].into_iter().chain(counts).chain(caught.map(|faults| format_percent(faults / injected))).collect()
    });
    ReportTable::new(&header.chain(["in all"]).collect::<Vec<_>>(), rows)
}

pub(crate) fn borderlines(run: &RunReport) -> ReportTable {
    ReportTable::new(&["resource", "limit", "outcome", "remark"], run.borderlines.clone())
}

pub(crate) fn faults(run: &RunReport) -> ReportTable {
    let row = |firing: &NamedRow| {
        let downtime = firing.number("downtime_s");
        let recovery = downtime.map(|_| firing.number("recovery_s").map_or("- never".into(), format_seconds));
        let applied = if firing.is_true("applied") { "" } else { "NOT APPLIED: " };
        vec![
            firing_label(firing),
            format_targets(firing),
            format_period(firing),
            downtime.map(format_seconds).unwrap_or_default(),
            recovery.unwrap_or_default(),
            format!("{applied}{}", firing.text("evidence")),
        ]
    };
    ReportTable::new(
        &["fault", "nodes", "when", "downtime", "recovery", "evidence"],
        run.firings.iter().take(MAX_FIRINGS).map(row),
    )
}

/// What [`faults`] and [`phases`] leave out.
pub(crate) fn omitted_faults_note(run: &RunReport) -> Option<String> {
    let more = run.firings.len().saturating_sub(MAX_FIRINGS);
    (more > 0).then(|| format!("{} more are in the views faults and phases.", format_count(more as f64)))
}

fn firing_label(firing: &NamedRow) -> String {
    format!(
        "{}: {}{}",
        firing.number_or_zero("id"),
        firing.text("kind"),
        if firing.text("role") == "Fault" { "" } else { " (repair)" }
    )
}

pub(crate) fn phases(run: &RunReport, service: &ServiceDigest) -> ReportTable {
    let modes = ["error", "no_answer", "late", "wrong", "lost"];
    let modes: Vec<_> =
        modes.into_iter().filter(|mode| service.phases.iter().any(|phase| phase.is_true(mode))).collect();
    let of_firing = |firing: &NamedRow| {
        let own = service.phases.iter().filter(|phase| phase.number_or_zero("fault") == firing.number_or_zero("id"));
        let row = |(index, phase): (usize, &NamedRow)| {
            let start = [
                if index == 0 { firing_label(firing) } else { String::new() },
                phase.text("phase").into(),
                format_percent(phase.number_or_zero("availability")),
                format_number(phase.number_or_zero("throughput")),
                format_milliseconds(phase.number("p50_ms")),
                format_milliseconds(phase.number("p99_ms")),
            ];
            start.into_iter().chain(modes.iter().map(|mode| format_count(phase.number_or_zero(mode)))).collect()
        };
        own.enumerate().map(row).collect::<Vec<_>>()
    };
    let names: Vec<_> = modes.iter().map(|mode| mode.replace('_', " ")).collect();
    let header = ["fault", "phase", "availability", "ok a second", "p50", "p99"]
        .into_iter()
        .chain(names.iter().map(String::as_str));
    ReportTable::new(&header.collect::<Vec<_>>(), run.firings.iter().take(MAX_FIRINGS).flat_map(of_firing))
}

pub(crate) fn counterexample(service: &ServiceDigest) -> ReportTable {
    ReportTable::new(
        &["node", "operation", "sent", "answered"],
        service.counterexample.iter().take(100).map(|it| counterexample_cells(it).into()),
    )
}

pub(crate) fn client_errors(service: &ServiceDigest) -> ReportTable {
    let commonest = service.timeline.error_counts.iter().take(8);
    ReportTable::new(
        &["what the client saw", "operations"],
        commonest.map(|(detail, times)| vec![detail.clone(), format_count(*times)]),
    )
}

pub(crate) fn spread(service: &ServiceDigest) -> ReportTable {
    let row = |sign: &NamedRow| {
        vec![
            sign.text("node").into(),
            sign.text("sign").replace('_', " "),
            format_seconds(sign.number_or_zero("time_s")),
            format_count(sign.number_or_zero("fault")),
        ]
    };
    ReportTable::new(&["trouble spread to", "first sign", "at", "after fault"], service.spread.iter().map(row))
}

pub(crate) fn detections(service: &ServiceDigest) -> ReportTable {
    let row = |it: &NamedRow| {
        vec![it.text("name").into(), format_count(it.number_or_zero("reports")), it.text("nodes").replace(',', ", ")]
    };
    ReportTable::new(&["mechanism", "detections", "nodes"], service.detections.iter().map(row))
}

pub(crate) fn hosts(run: &RunReport) -> ReportTable {
    let row = |host: &NamedRow| {
        vec![
            host.text("host").to_owned() + if host.number("lost_s").is_some() { " (lost)" } else { "" },
            host.text("nodes").into(),
            format_number(host.number_or_zero("cores")),
            format!("{:.1} GiB", host.number_or_zero("memory") / f64::from(1 << 30)),
            format_milliseconds(host.number("delay_ms")),
            format_milliseconds(host.number("clock_error_ms")),
        ]
    };
    ReportTable::new(&["host", "nodes", "cores", "free memory", "real delay", "clock error"], run.hosts.iter().map(row))
}

/// What it takes to repeat a run, but for its command line and its [`experiment`].
pub(crate) fn reproduction_info(run: &RunReport) -> Vec<(&'static str, String)> {
    let (summary, fact) = (&run.summary, |name| run.fact(name).map(String::from));
    let joined = |parts: &[Option<String>]| parts.iter().flatten().cloned().collect::<Vec<_>>().join(", ");
    let vars: serde_json::Map<_, _> = serde_json::from_str(summary.text("vars")).unwrap_or_default();
    let vars = vars
        .iter()
        .map(|(name, value)| format!("{name} = {}", sanitize_line(&value.to_string(), 80)))
        .collect::<Vec<_>>()
        .join(", ");
    let machine = joined(&[fact("processor"), fact("cores").map(|cores| format!("{cores} cores")), fact("memory")]);
    let repeats = match summary.number("repeatable") {
        Some(1.0) => "yes: the same command gives the same rows",
        Some(_) => "no: the same command gives similar figures, but not the same rows",
        None => "",
    };
    let rows = [
        (if run.is_machine() { "target" } else { "program" }, summary.text("command").into()),
        ("seed", summary.text("seed").into()),
        ("variables", vars),
        ("repeatable", repeats.into()),
        ("instructions", summary.number("instructions").map(format_count).unwrap_or_default()),
        ("started", fact("started").unwrap_or_default()),
        (if run.is_service { "measured for" } else { "took" }, format_seconds(summary.number_or_zero("seconds"))),
        ("directory", fact("directory").unwrap_or_default()),
        ("results", run.path.clone()),
        ("faultload", summary.text("tool_version").into()),
        ("packages", fact("packages").unwrap_or_default()),
        ("system", joined(&[fact("system"), fact("kernel").map(|release| format!("Linux {release}"))])),
        (
            "shards",
            fact("shards").map(|shards| format!("{shards}, merged; the machine is the first's")).unwrap_or_default(),
        ),
        (
            if run.hosts.is_empty() { "machine" } else { "controller" },
            if machine.is_empty() { "not recorded in this file".into() } else { machine },
        ),
    ];
    rows.into_iter()
        .filter(|(_, value)| !value.is_empty())
        .map(|(name, value)| (name, sanitize_line(&value, 4000)))
        .collect()
}

/// The text of the run's file, if it had one.
pub(crate) fn experiment_text(run: &RunReport) -> Option<&str> {
    run.fact("experiment").or(Some(run.summary.text("experiment"))).filter(|text| !text.is_empty())
}

/// The outcome with its marks, the place, and the other faults that end so.
pub(crate) fn describe_finding(finding: &NamedRow) -> [String; 3] {
    let marks = ["leaked", "damaged"].into_iter().filter(|mark| finding.is_true(mark));
    let outcome = [finding.text("outcome")].into_iter().chain(marks).collect::<Vec<_>>().join(", ");
    let place = match (finding.text("function"), finding.text("file")) {
        ("", "") => format!("{} {}", crate::humanize::file_name(finding.text("object")), finding.text("address")),
        (function, "") => format!("{function} ({})", crate::humanize::file_name(finding.text("object"))),
        (function, file) => format!("{function} ({file}:{})", finding.number_or_zero("line")),
    };
    let kinds = if finding.text("kinds").is_empty() {
        String::new()
    } else {
        format!(": {}", finding.text("kinds").replace(',', ", "))
    };
    let alike = match finding.number_or_zero("faults") {
        ..=1.0 => String::new(),
        faults => format!("{} faults here end so{kinds}", format_count(faults)),
    };
    [outcome, sanitize_line(place.trim(), 300), sanitize_line(&alike, 300)]
}
