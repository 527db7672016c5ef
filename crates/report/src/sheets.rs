//! The tables that HTML and Markdown have in common.

use crate::digest::campaign::{Campaign, STEPS_PER_DECADE};
use crate::digest::service::Service;
use crate::digest::tally::{ByName, OUTCOMES, SILENT, Tally};
use crate::digest::{Detail, Fields, Run};
use crate::service::{milliseconds, period, told, victims};
use crate::summary::ROWS;
use crate::words::{count, figure, line, percent, seconds};

const MOST_FIRINGS: usize = 50;
const ON_A_MACHINE: [(&str, &str); 6] = [
    ("correct", "came to its end with the same console"),
    ("silent", "came to its end with wrong results"),
    ("detected", "reported an error"),
    ("crash", "panicked, reset itself or locked up"),
    ("hang", "did not come to its end in time"),
    ("leaked", "printed wrong results before it stopped"),
];

pub struct Sheet {
    pub header: Vec<String>,
    pub rows: Vec<Vec<String>>,
}

impl Sheet {
    pub(crate) fn new(header: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> Self {
        let tidied = |row: Vec<String>| row.iter().map(|cell| line(cell, 300)).collect();
        Self {
            header: header.iter().map(|name| line(name, 80)).collect(),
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
    format!("{} to {}", percent(low).trim_end_matches('%'), percent(high))
}

fn with_interval(estimate: [f64; 3]) -> String {
    format!("{} ({})", percent(estimate[0]), interval(estimate).trim_end_matches('%'))
}

pub(crate) fn estimate(summary: &Fields, name: &str) -> [f64; 3] {
    let share = summary.number(&format!("{name}_rate")).or(summary.number(name)).unwrap_or(0.0);
    [share, summary.total(&format!("{name}_low")), summary.total(&format!("{name}_high"))]
}

/// The few figures that matter most, each as a name, a value and a remark.
pub(crate) fn headlines(run: &Run) -> Vec<[String; 3]> {
    let (summary, mut all) = (&run.summary, Vec::new());
    let mut add =
        |name: &str, value: Option<String>, remark: String| all.extend(value.map(|value| [name.into(), value, remark]));
    let share = |name| summary.number(&format!("{name}_low")).map(|_| percent(estimate(summary, name)[0]));
    let counted = |name| summary.number(name).map(count);
    if run.is_service {
        let latency = summary.number("p99_ms").map(|time| milliseconds(Some(time)));
        let recovery =
            summary.number("downtime_s").map(|_| summary.number("recovery_s").map_or("never".into(), seconds));
        let throughput = summary.number("throughput").filter(|_| summary.is("operations")).map(figure);
        add("availability", share("availability"), interval(estimate(summary, "availability")));
        add("throughput", throughput, "ok a second".into());
        add("latency, p99", latency, format!("p50 {}", milliseconds(summary.number("p50_ms"))));
        add("downtime", summary.number("downtime_s").map(seconds), "the longest".into());
        add("recovery", recovery, "the slowest".into());
        add("lost writes", counted("lost_writes"), "were acknowledged".into());
        add("violations", counted("violations"), "of the data's rules".into());
        let is_linearizable = summary.number("linearizable").map(|it| if it == 1.0 { "yes" } else { "no" }.into());
        add("linearizable", is_linearizable, "by its history".into());
        if let Some(Detail::Service(service)) = &run.detail {
            for measure in &service.measures {
                let value = measure.number("value").map_or(line(measure.text("value"), 40), figure);
                let value = if value.is_empty() { "-".into() } else { value };
                add(&line(&measure.text("name").replace('_', " "), 40), Some(value), "the file's measure".into());
            }
        }
    } else if run.borderlines.is_empty() {
        add("injected", Some(count(run.injected())), format!("of {} planned", count(summary.total("planned"))));
        add("silent", share("silent"), interval(estimate(summary, "silent")));
        add("fail-silent", share("fail_silent"), interval(estimate(summary, "fail_silent")));
        add("leaked", counted("leaked"), "wrong bytes, then a stop".into());
        add("damaged", counted("damaged").filter(|_| !run.is_machine()), "an existing file lost".into());
    }
    all
}

pub(crate) fn objection_label(run: &Run) -> &'static str {
    if run.is_finished() { "Fails the run" } else { "Went wrong" }
}

pub(crate) fn outcomes(run: &Run) -> Sheet {
    let (summary, meanings) = (&run.summary, if run.is_machine() { &ON_A_MACHINE[..] } else { &ROWS });
    let row = |&name: &&str| {
        let (estimate, (_, meaning)) = (estimate(summary, name), meanings.iter().find(|(known, _)| *known == name)?);
        Some(vec![name.into(), count(summary.total(name)), percent(estimate[0]), interval(estimate), (*meaning).into()])
    };
    Sheet::new(
        &["outcome", "faults", "share", "95% interval", "meaning"],
        OUTCOMES.iter().chain(&["leaked", "damaged"]).filter_map(row),
    )
}

pub(crate) fn group(column: &str, tallies: &ByName<Tally>) -> Sheet {
    let row = |(name, tally): (&String, &Tally)| {
        let shares = (0..OUTCOMES.len()).map(|outcome| with_interval(tally.estimate(outcome)));
        [name.clone(), count(tally.total())].into_iter().chain(shares).collect()
    };
    let name = if column == "odc" { "type of defect" } else { column };
    Sheet::new(&[&[name, "faults"][..], &OUTCOMES].concat(), tallies.iter().take(60).map(row))
}

pub(crate) fn functions(campaign: &Campaign) -> Sheet {
    let row = |(name, tally): &(String, Tally)| {
        vec![name.clone(), count(tally.silent()), count(tally.total()), with_interval(tally.estimate(SILENT))]
    };
    Sheet::new(&["function", "silent", "faults", "silent rate"], campaign.functions.iter().map(row))
}

pub(crate) fn coverage(campaign: &Campaign, injected: f64) -> Sheet {
    let decades: Vec<_> = (1..=campaign.decades()).filter(|decade| decade % 2 == campaign.decades() % 2).collect();
    let limits: Vec<_> = decades.iter().map(|&decade| format!("within {}", count(10f64.powi(decade as i32)))).collect();
    let header = ["mechanism", "faults", "masked", "leaked"].into_iter().chain(limits.iter().map(String::as_str));
    let rows = campaign.mechanisms.iter().map(|(name, it)| {
        let caught = decades.iter().map(|decade| it.within(decade * STEPS_PER_DECADE)).chain([it.faults]);
        let counts = [it.faults, it.masked, it.leaked].map(count);
        [name.clone()].into_iter().chain(counts).chain(caught.map(|faults| percent(faults / injected))).collect()
    });
    Sheet::new(&header.chain(["in all"]).collect::<Vec<_>>(), rows)
}

pub(crate) fn borderlines(run: &Run) -> Sheet {
    Sheet::new(&["resource", "limit", "outcome", "remark"], run.borderlines.clone())
}

pub(crate) fn faults(run: &Run) -> Sheet {
    let row = |firing: &Fields| {
        let downtime = firing.number("downtime_s");
        let recovery = downtime.map(|_| firing.number("recovery_s").map_or("- never".into(), seconds));
        let applied = if firing.is("applied") { "" } else { "NOT APPLIED: " };
        vec![
            named(firing),
            victims(firing),
            period(firing),
            downtime.map(seconds).unwrap_or_default(),
            recovery.unwrap_or_default(),
            format!("{applied}{}", firing.text("evidence")),
        ]
    };
    Sheet::new(
        &["fault", "nodes", "when", "downtime", "recovery", "evidence"],
        run.firings.iter().take(MOST_FIRINGS).map(row),
    )
}

/// What [`faults`] and [`phases`] leave out.
pub(crate) fn more_faults(run: &Run) -> Option<String> {
    let more = run.firings.len().saturating_sub(MOST_FIRINGS);
    (more > 0).then(|| format!("{} more are in the views faults and phases.", count(more as f64)))
}

fn named(firing: &Fields) -> String {
    format!(
        "{}: {}{}",
        firing.total("id"),
        firing.text("kind"),
        if firing.text("role") == "Fault" { "" } else { " (repair)" }
    )
}

pub(crate) fn phases(run: &Run, service: &Service) -> Sheet {
    let modes = ["error", "no_answer", "late", "wrong", "lost"];
    let modes: Vec<_> = modes.into_iter().filter(|mode| service.phases.iter().any(|phase| phase.is(mode))).collect();
    let of_firing = |firing: &Fields| {
        let own = service.phases.iter().filter(|phase| phase.total("fault") == firing.total("id"));
        let row = |(index, phase): (usize, &Fields)| {
            let start = [
                if index == 0 { named(firing) } else { String::new() },
                phase.text("phase").into(),
                percent(phase.total("availability")),
                figure(phase.total("throughput")),
                milliseconds(phase.number("p50_ms")),
                milliseconds(phase.number("p99_ms")),
            ];
            start.into_iter().chain(modes.iter().map(|mode| count(phase.total(mode)))).collect()
        };
        own.enumerate().map(row).collect::<Vec<_>>()
    };
    let names: Vec<_> = modes.iter().map(|mode| mode.replace('_', " ")).collect();
    let header = ["fault", "phase", "availability", "ok a second", "p50", "p99"]
        .into_iter()
        .chain(names.iter().map(String::as_str));
    Sheet::new(&header.collect::<Vec<_>>(), run.firings.iter().take(MOST_FIRINGS).flat_map(of_firing))
}

pub(crate) fn counterexample(service: &Service) -> Sheet {
    Sheet::new(
        &["node", "operation", "sent", "answered"],
        service.counterexample.iter().take(100).map(|it| told(it).into()),
    )
}

pub(crate) fn complaints(service: &Service) -> Sheet {
    let commonest = service.timeline.complaints.iter().take(8);
    Sheet::new(
        &["what the client saw", "operations"],
        commonest.map(|(detail, times)| vec![detail.clone(), count(*times)]),
    )
}

pub(crate) fn spread(service: &Service) -> Sheet {
    let row = |sign: &Fields| {
        vec![
            sign.text("node").into(),
            sign.text("sign").replace('_', " "),
            seconds(sign.total("time_s")),
            count(sign.total("fault")),
        ]
    };
    Sheet::new(&["trouble spread to", "first sign", "at", "after fault"], service.spread.iter().map(row))
}

pub(crate) fn detections(service: &Service) -> Sheet {
    let row =
        |it: &Fields| vec![it.text("name").into(), count(it.total("reports")), it.text("nodes").replace(',', ", ")];
    Sheet::new(&["mechanism", "detections", "nodes"], service.detections.iter().map(row))
}

pub(crate) fn hosts(run: &Run) -> Sheet {
    let row = |host: &Fields| {
        vec![
            host.text("host").to_owned() + if host.number("lost_s").is_some() { " (lost)" } else { "" },
            host.text("nodes").into(),
            figure(host.total("cores")),
            format!("{:.1} GiB", host.total("memory") / f64::from(1 << 30)),
            milliseconds(host.number("delay_ms")),
            milliseconds(host.number("clock_error_ms")),
        ]
    };
    Sheet::new(&["host", "nodes", "cores", "free memory", "real delay", "clock error"], run.hosts.iter().map(row))
}

/// What it takes to repeat a run, but for its command line and its [`experiment`].
pub(crate) fn setting(run: &Run) -> Vec<(&'static str, String)> {
    let (summary, fact) = (&run.summary, |name| run.fact(name).map(String::from));
    let joined = |parts: &[Option<String>]| parts.iter().flatten().cloned().collect::<Vec<_>>().join(", ");
    let vars: serde_json::Map<_, _> = serde_json::from_str(summary.text("vars")).unwrap_or_default();
    let vars = vars
        .iter()
        .map(|(name, value)| format!("{name} = {}", line(&value.to_string(), 80)))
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
        ("instructions", summary.number("instructions").map(count).unwrap_or_default()),
        ("started", fact("started").unwrap_or_default()),
        (if run.is_service { "measured for" } else { "took" }, seconds(summary.total("seconds"))),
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
    rows.into_iter().filter(|(_, value)| !value.is_empty()).map(|(name, value)| (name, line(&value, 4000))).collect()
}

/// The text of the run's file, if it had one.
pub(crate) fn experiment(run: &Run) -> Option<&str> {
    run.fact("experiment").or(Some(run.summary.text("experiment"))).filter(|text| !text.is_empty())
}

/// The outcome with its marks, the place, and the other faults that end so.
pub(crate) fn about_finding(finding: &Fields) -> [String; 3] {
    let marks = ["leaked", "damaged"].into_iter().filter(|mark| finding.is(mark));
    let outcome = [finding.text("outcome")].into_iter().chain(marks).collect::<Vec<_>>().join(", ");
    let place = match (finding.text("function"), finding.text("file")) {
        ("", "") => format!("{} {}", crate::words::file_name(finding.text("object")), finding.text("address")),
        (function, "") => format!("{function} ({})", crate::words::file_name(finding.text("object"))),
        (function, file) => format!("{function} ({file}:{})", finding.total("line")),
    };
    let kinds = if finding.text("kinds").is_empty() {
        String::new()
    } else {
        format!(": {}", finding.text("kinds").replace(',', ", "))
    };
    let alike = match finding.total("faults") {
        ..=1.0 => String::new(),
        faults => format!("{} faults here end so{kinds}", count(faults)),
    };
    [outcome, line(place.trim(), 300), line(&alike, 300)]
}
