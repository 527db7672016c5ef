//! What `inject`, `query` and `doctor` print.

use crate::support::{Lab, assert_mentions, lacks};
use serde_json::json;

fn lab() -> Lab {
    let lab = Lab::new();
    lab.compile("tally.c", "");
    lab
}

#[test]
fn the_summary_has_rates_latency_places_and_commands_that_work() {
    let lab = lab();
    let finished = lab.run("faultload inject --in weigh --out 'my results.db' -- ./tally").succeeded();
    assert_eq!(finished.stderr, "");
    let pieces =
        ["1,000 faults", "95% interval", "leaked", "damaged", "Detection latency", "weigh (tally)", "tally.c:10"];
    assert_mentions(&finished.stdout, &pieces);
    let summary = lab.results("my results.db").summary();
    for outcome in ["correct", "silent", "detected", "crash", "hang"] {
        let line = finished.stdout.lines().find(|line| line.trim_start().starts_with(outcome)).unwrap();
        assert_mentions(line, &[&format!(" {} ", summary[outcome]), "% to "]);
    }
    let offered = |start: &str| finished.stdout[finished.stdout.find(start).unwrap()..].lines().next().unwrap();
    assert_mentions(&lab.run(offered("faultload replay")).succeeded().stdout, &["silent", "stdout differs"]);
    assert_eq!(lab.run(offered("faultload query")).succeeded().stdout.lines().count() - 1, summary["silent"]);
}

#[test]
fn json_has_every_column_of_the_summary_and_they_add_up() {
    let lab = lab();
    let printed = lab.run("faultload inject -n 100 --json --out here.db -- ./tally").succeeded().json();
    let campaign = lab.results("here.db");
    for (column, value) in campaign.summary().as_object().unwrap() {
        assert_eq!(printed[column], *value, "{column}");
    }
    let outcomes = ["correct", "silent", "detected", "crash", "hang", "not_injected"];
    for outcome in outcomes {
        assert_eq!(printed[outcome], campaign.count(&format!("outcome = '{outcome}'")));
        let [low, rate, high] =
            ["low", "rate", "high"].map(|end| printed[format!("{outcome}_{end}")].as_f64().unwrap());
        assert!(0.0 <= low && low <= rate && rate <= high && high <= 1.0, "{printed}");
    }
    assert_eq!(outcomes.iter().map(|outcome| printed[outcome].as_u64().unwrap()).sum::<u64>(), 100);
}

#[test]
fn a_terminal_gets_a_progress_bar_with_the_time_left() {
    if lacks("script") {
        return;
    }
    let lab = Lab::new();
    lab.compile("sentinel.c", "-Wno-unused-result");
    let slow = "faultload inject -n 20 -j 1 --model mem --region guard --in linger -- ./sentinel spin";
    let screen =
        lab.run(&format!("TERM=xterm script -qec 'stty cols 120 rows 40; {slow}' /dev/null")).succeeded().stdout;
    assert_mentions(&screen, &[" of 20 faults, about ", " left", "95% interval"]);
}

#[test]
fn query_prints_a_table_csv_or_json() {
    let lab = lab();
    let file = lab.inject("-n 2 -- ./tally").file;
    let line = format!("faultload query {file} \"SELECT id, model || ',' AS name, NULL AS gap FROM injections\"");
    let printed = |format: &str| lab.run(&format!("{line} {format}")).succeeded();
    assert_eq!(printed("").stdout, "id  name   gap\n 1  reg,  NULL\n 2  reg,  NULL\n");
    assert_eq!(printed("--format csv").stdout, "id,name,gap\n1,\"reg,\",\n2,\"reg,\",\n");
    assert_eq!(printed("--format json").json(), json!([1, 2].map(|id| json!({"id": id, "name": "reg,", "gap": null}))));
}

#[test]
fn query_explains_a_mistake_and_changes_nothing() {
    let lab = Lab::new();
    lab.run("faultload inject -n 2 --out here.db -- echo").succeeded();
    for (sql, piece) in [
        ("SELECT * FROM injektions", "injections(id, "),
        ("SELEC 1", "syntax error"),
        ("", "SELECT"),
        ("DELETE FROM injection RETURNING id", "never changed"),
        ("VACUUM INTO 'copy.db'", "never changed"),
        ("ATTACH 'other.db' AS other", "never changed"),
        ("PRAGMA journal_mode = WAL", "never changed"),
        ("SELECT 1; SELECT 2", "one SQL statement"),
    ] {
        lab.assert_refuses(&format!("faultload query here.db \"{sql}\""), &[piece]);
    }
    lab.assert_refuses("faultload query absent.db 'SELECT 1'", &["absent.db"]);
}

#[test]
fn sqlite3_reads_the_public_views() {
    if lacks("sqlite3") {
        return;
    }
    let lab = lab();
    let campaign = lab.inject("-n 20 -- ./tally");
    let sql = "SELECT injections.*, faults, CAST(1e6 * silent_high AS INTEGER) FROM injections, summary ORDER BY id";
    let theirs = lab.run(&format!("sqlite3 -json {} '{sql}'", campaign.file)).succeeded().json();
    assert_eq!(theirs.as_array().unwrap().len(), 20);
    assert_eq!(theirs, json!(campaign.query(sql)));
}

#[test]
fn doctor_finds_a_sandbox_for_root_and_for_others() {
    let mut lab = Lab::new();
    assert!(lab.run("faultload doctor").succeeded().stdout.starts_with("ok       sandbox"));
    lab.drop_root();
    let findings = lab.run("faultload doctor --json").succeeded().json();
    assert!(findings[0]["subject"] == "sandbox" && findings[0]["works"] == true, "{findings}");
}

#[test]
fn doctor_gives_the_fix_for_what_is_missing() {
    let said = Lab::new().run("PATH=../bin faultload doctor").succeeded().stdout;
    assert_mentions(&said, &["limited  gdb", "fix: sudo apt install gdb"]);
}
