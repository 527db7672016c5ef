//! The summary of a campaign.

use crate::coverage::coverage_text;
use crate::findings::{ORDER_WORST_FIRST, findings_text};
use crate::humanize::{escape_control, file_name, format_count, format_percent};
use crate::tables::align_columns;
use crate::to_json;
use anyhow::Result;
use results::{QueryResult, ResultsFile};
use serde_json::{Value as Json, json};

pub(crate) const OUTCOME_MEANINGS: [(&str, &str); 7] = [
    ("correct", "same exit status and results"),
    ("silent", "same exit status, wrong results"),
    ("detected", "stopped itself"),
    ("crash", "killed by a signal"),
    ("hang", "passed its budget"),
    ("leaked", "put out wrong bytes before it stopped"),
    ("damaged", "lost a file that was there before"),
];

/// The `summary` view's row, with the campaign's particulars and the file's name.
pub fn summary_json(file: &ResultsFile) -> Result<Json> {
    let mut summary =
        to_json(&file.query("SELECT * FROM summary JOIN about USING (variant)")?).pop().unwrap_or_default();
    if !file.is_service() {
        let borderlines = to_json(&file.query("SELECT * FROM borderlines")?);
        summary.extend((!borderlines.is_empty()).then(|| ("borderlines".into(), json!(borderlines))));
    }
    summary.insert("file".into(), json!(file.path().to_string_lossy()));
    Ok(summary.into())
}

pub fn summary_text(file: &ResultsFile) -> Result<String> {
    let summary = file.query("SELECT * FROM summary JOIN about USING (variant)")?;
    let borderlines = crate::borderlines::borderlines_text(file)?;
    // The levels were chosen and not drawn, so their shares would mean nothing.
    if !borderlines.is_empty() {
        return Ok([heading(&summary), borderlines, footer(file, &summary)?].join("\n"));
    }
    let sections = [
        heading(&summary),
        rates(&summary),
        rates_by(file, "By model", "model")?,
        rates_by(file, "By kind of fault", "kind")?,
        rates_by(file, "By type of defect (ODC)", "odc")?,
        crashes(file)?,
        latency(file, &summary)?,
        coverage_text(file, &summary)?,
        silent_hotspots(file)?,
        findings_text(file)?,
        footer(file, &summary)?,
    ];
    Ok(sections.into_iter().filter(|section| !section.is_empty()).collect::<Vec<_>>().join("\n"))
}

fn number(table: &QueryResult, column: &str) -> f64 {
    table.number(0, column).unwrap_or(0.0)
}

fn heading(summary: &QueryResult) -> String {
    let [faults, planned, seconds] = ["faults", "planned", "seconds"].map(|column| number(summary, column));
    let text = |column| escape_control(summary.text(0, column).unwrap_or_default());
    let mut heading = format!("{}\n{} faults, seed {}", text("command"), format_count(faults), text("seed"));
    if let Some(instructions) = summary.number(0, "instructions") {
        heading += &format!(", in a run of {} instructions", format_count(instructions));
    }
    if seconds > 0.0 {
        heading += &format!("; {seconds:.1} s, {:.1} faults a second", faults / seconds);
    }
    if faults < planned {
        heading += &format!(
            "\nUnfinished: {} faults are still to come, and these lean to the start of the run.",
            format_count(planned - faults)
        );
    }
    heading + "\n"
}

fn rates(summary: &QueryResult) -> String {
    if summary.number(0, "fail_silent").is_none() {
        return String::new();
    }
    let share = |name: &str, rate: &str| {
        let [rate, low, high] = [rate, &format!("{name}_low"), &format!("{name}_high")]
            .map(|column| format_percent(number(summary, column)));
        [rate, format!("{low} to {high}")]
    };
    let row = |name: &str, faults, [rate, interval]: [String; 2], meaning: &str| {
        vec![format!("  {name}"), faults, rate, interval, meaning.into()]
    };
    let mut rows = vec![row("", "faults".into(), ["share".into(), "95% interval".into()], "")];
    rows.extend(OUTCOME_MEANINGS.map(|(name, meaning)| {
        row(name, format_count(number(summary, name)), share(name, &format!("{name}_rate")), meaning)
    }));
    rows.insert(6, Vec::new());
    rows.push(row("fail-silent", String::new(), share("fail_silent", "fail_silent"), "neither silent nor leaked"));
    let [not_injected, no_effect] = ["not_injected", "no_effect"].map(|column| number(summary, column));
    for (name, faults, meaning) in [
        ("no effect", no_effect, "changed nothing; left out of every share"),
        ("not injected", not_injected - no_effect, "never met; left out of every share"),
    ] {
        rows.extend((faults > 0.0).then(|| row(name, format_count(faults), Default::default(), meaning)));
    }
    align_columns(&rows, |column| (1..=3).contains(&column))
}

/// A titled table of a query's rows: a count, then names.
fn ranking(title: &str, table: &QueryResult, names: impl Fn(usize) -> String) -> String {
    let row = |index| {
        vec![format!("  {}", format_count(table.number(index, "faults").unwrap_or(0.0))), escape_control(&names(index))]
    };
    let rows: Vec<_> = (0..table.rows.len()).map(row).collect();
    if rows.is_empty() { String::new() } else { format!("{title}\n{}", align_columns(&rows, |column| column == 0)) }
}

/// The outcomes for each value of a column, if it has several.
fn rates_by(file: &ResultsFile, title: &str, column: &str) -> Result<String> {
    let outcomes = OUTCOME_MEANINGS[..5].iter().map(|(name, _)| *name);
    let shares: Vec<_> = outcomes.clone().map(|name| format!("avg(outcome = '{name}') AS {name}")).collect();
    let table = file.query(&format!(
        "SELECT {column} AS name, count(*) AS faults, {} FROM injections
        WHERE outcome != 'not_injected' AND {column} NOTNULL GROUP BY {column}",
        shares.join(", ")
    ))?;
    let line = |row| {
        let cell = |name| table.number(row, name).unwrap_or(0.0);
        let start = [
            format!("  {}", escape_control(table.text(row, "name").unwrap_or_default())),
            format_count(cell("faults")),
        ];
        start.into_iter().chain(outcomes.clone().map(|name| format_percent(cell(name)))).collect()
    };
    let header = [title, "faults"].into_iter().chain(outcomes.clone()).map(String::from).collect();
    let rows: Vec<_> = [header].into_iter().chain((0..table.rows.len()).map(line)).collect();
    Ok(if table.rows.len() > 1 { align_columns(&rows, |column| column > 0) } else { String::new() })
}

fn crashes(file: &ResultsFile) -> Result<String> {
    // What follows a comma is about another process.
    let table = file.query(
        "SELECT substr(ending, 1, instr(ending || ',', ',') - 1) AS signal, count(*) AS faults FROM injections
        WHERE outcome = 'crash' GROUP BY signal ORDER BY faults DESC, signal",
    )?;
    Ok(ranking("Crashes, by the check that caught them", &table, |row| {
        table.text(row, "signal").unwrap_or_default().into()
    }))
}

fn latency(file: &ResultsFile, summary: &QueryResult) -> Result<String> {
    let stopped = "FROM injections WHERE outcome IN ('crash', 'detected')";
    let shares = file.query(&format!(
        "SELECT count(*) AS stopped, avg(ifnull(latency <= 10, 0)) AS ten, avg(ifnull(latency <= 1000, 0)) AS thousand,
            avg(ifnull(latency <= 100000, 0)) AS window {stopped}"
    ))?;
    let total = number(&shares, "stopped") as u64;
    if total == 0 || summary.number(0, "instructions").is_none() {
        return Ok(String::new());
    }
    let median = file
        .query(&format!("SELECT latency {stopped} ORDER BY latency NULLS LAST LIMIT 1 OFFSET {}", (total - 1) / 2))?;
    let beyond = if number(summary, "full_latency") == 1.0 { "unknown" } else { "over 100,000" };
    let [ten, thousand, window] = ["ten", "thousand", "window"].map(|column| format_percent(number(&shares, column)));
    Ok(format!(
        "Detection latency, in instructions from the fault to the crash or the stop\n  \
         median {}; {ten} within 10, {thousand} within 1,000, {window} within 100,000\n",
        median.number(0, "latency").map_or(beyond.into(), format_count)
    ))
}

fn silent_hotspots(file: &ResultsFile) -> Result<String> {
    let worst = |columns: &str, known: &str| {
        file.query(&format!(
            "SELECT {columns}, sum(outcome = 'silent') AS faults, count(*) AS landed FROM injections
            WHERE outcome != 'not_injected' AND call ISNULL AND {known} GROUP BY {columns} HAVING faults > 0
            ORDER BY faults DESC, {columns} LIMIT 5"
        ))
    };
    let (functions, lines) = (worst("object, function", "1")?, worst("file, line", "file NOTNULL")?);
    // Without a name or a line, an address is all that leads the user to the code.
    let addresses = worst("object, address", "function ISNULL AND file ISNULL AND address NOTNULL")?;
    let object = |table: &QueryResult, row| file_name(table.text(row, "object").unwrap_or("generated code")).to_owned();
    let of = |table: &QueryResult, row, place: String| {
        format!("of {} in {place}", format_count(table.number(row, "landed").unwrap_or(0.0)))
    };
    let function = |row| match functions.text(row, "function") {
        Some(name) => format!("{name} ({})", object(&functions, row)),
        None => format!("code without symbols ({})", object(&functions, row)),
    };
    let line =
        |row| format!("{}:{}", lines.text(row, "file").unwrap_or_default(), lines.number(row, "line").unwrap_or(0.0));
    let address =
        |row| format!("{} at {}", object(&addresses, row), addresses.text(row, "address").unwrap_or_default());
    let is_mostly_stripped = functions.text(0, "function").is_none();
    Ok([
        ranking("Functions with most silent faults", &functions, |row| of(&functions, row, function(row))),
        ranking("Source lines with most silent faults", &lines, |row| of(&lines, row, line(row))),
        if is_mostly_stripped {
            ranking("Instructions with most silent faults (build with -g to see lines)", &addresses, |row| {
                of(&addresses, row, address(row))
            })
        } else {
            String::new()
        },
    ]
    .into_iter()
    .filter(|section| !section.is_empty())
    .collect::<Vec<_>>()
    .join("\n"))
}

fn footer(file: &ResultsFile, summary: &QueryResult) -> Result<String> {
    let path = file.path().to_string_lossy();
    let path = escape_control(&shlex::try_quote(&path)?);
    let mut text: String = summary
        .text(0, "notes")
        .unwrap_or_default()
        .lines()
        .map(|note| format!("Note: {}\n", escape_control(note)))
        .collect();
    let routes = file.query("SELECT 1.0 * sum(iif(route = 'plain', faults, 0)) / sum(faults) AS plain FROM routes")?;
    if let share @ 0.05.. = number(&routes, "plain") * number(summary, "shortcuts") {
        text += &format!(
            "Note: {} of the faults had a run of their own from the start, which is slower.\n",
            format_percent(share)
        );
    }
    let denied = file.query("SELECT count(*) AS runs FROM injections WHERE ending LIKE '%it was denied%'")?;
    if let runs @ 1.0.. = number(&denied, "runs") {
        text += &format!(
            "Note: {} of the faults led to a process, a thread or a timer, which was denied; --timed allows them.\n",
            format_count(runs)
        );
    }
    let worst = file.query(&format!(
        "SELECT id, outcome FROM injections WHERE outcome NOT IN ('correct', 'not_injected')
        ORDER BY {ORDER_WORST_FIRST} LIMIT 1"
    ))?;
    let mut rows = vec![vec!["Results".to_owned(), path.clone()]];
    if let Some((id, outcome)) = worst.number(0, "id").zip(worst.text(0, "outcome")) {
        rows.push(vec![format!("Replay one ({outcome})"), format!("faultload replay {path} {id}")]);
        rows.push(vec![
            "List them".into(),
            format!(
                "faultload query {path} \"SELECT id, fault, function FROM injections WHERE outcome = '{outcome}'\""
            ),
        ]);
    }
    Ok(text + &align_columns(&rows, |_| false))
}
