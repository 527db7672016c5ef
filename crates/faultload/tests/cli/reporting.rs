//! Tests of what `inject`, `query` and `doctor` print.

use crate::support::{TestEnvironment, assert_contains_all, skip_without};
use serde_json::json;

fn environment_with_tally() -> TestEnvironment {
    let env = TestEnvironment::new();
    env.compile("tally.c", "");
    env
}

#[test]
fn the_summary_has_rates_latency_places_and_commands_that_work() {
    let env = environment_with_tally();
    let finished = env.run("faultload inject --in weigh --out 'my results.db' -- ./tally").assert_success();
    // On a busy machine, there is time for a line about the progress.
    assert!(finished.stderr.lines().all(|line| line.starts_with("after ")), "{finished:?}");
    let pieces =
        ["1,000 faults", "95% interval", "leaked", "damaged", "Detection latency", "weigh (tally)", "tally.c:10"];
    assert_contains_all(&finished.stdout, &pieces);
    let summary = env.results("my results.db").summary();
    for outcome in ["correct", "silent", "detected", "crash", "hang"] {
        let line = finished.stdout.lines().find(|line| line.trim_start().starts_with(outcome)).unwrap();
        assert_contains_all(line, &[&format!(" {} ", summary[outcome]), "% to "]);
    }
    let offered = |start: &str| finished.stdout[finished.stdout.find(start).unwrap()..].lines().next().unwrap();
    assert_contains_all(&env.run(offered("faultload replay")).assert_success().stdout, &["silent", "stdout differs"]);
    assert_eq!(env.run(offered("faultload query")).assert_success().stdout.lines().count() - 1, summary["silent"]);
}

#[test]
fn json_has_every_column_of_the_summary_and_they_add_up() {
    let env = environment_with_tally();
    let printed = env.run("faultload inject -n 100 --json --out here.db -- ./tally").assert_success().json();
    let campaign = env.results("here.db");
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
    if skip_without("script") {
        return;
    }
    let env = TestEnvironment::new();
    env.compile("known_outcomes.c", "-Wno-unused-result");
    let slow = "faultload inject -n 30 -j 1 --model mem --region guard --in linger -- ./known_outcomes spin";
    let screen =
        env.run(&format!("TERM=xterm script -qec 'stty cols 120 rows 40; {slow}' /dev/null")).assert_success().stdout;
    assert_contains_all(&screen, &[" of 30 faults  about ", " left", "95% interval"]);
}

#[test]
fn query_prints_a_table_csv_or_json() {
    let env = environment_with_tally();
    let file = env.inject("-n 2 -- ./tally").file;
    let line = format!("faultload query {file} \"SELECT id, model || ',' AS name, NULL AS gap FROM injections\"");
    let printed = |format: &str| env.run(&format!("{line} {format}")).assert_success();
    assert_eq!(printed("").stdout, "id  name   gap\n 1  reg,  NULL\n 2  reg,  NULL\n");
    assert_eq!(printed("--format csv").stdout, "id,name,gap\n1,\"reg,\",\n2,\"reg,\",\n");
    assert_eq!(printed("--format json").json(), json!([1, 2].map(|id| json!({"id": id, "name": "reg,", "gap": null}))));
}

#[test]
fn query_explains_a_mistake_and_changes_nothing() {
    let env = TestEnvironment::new();
    env.run("faultload inject -n 2 --out here.db -- echo").assert_success();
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
        env.assert_rejected(&format!("faultload query here.db \"{sql}\""), &[piece]);
    }
    env.assert_rejected("faultload query absent.db 'SELECT 1'", &["absent.db"]);
}

#[test]
fn sqlite3_reads_the_public_views() {
    if skip_without("sqlite3") {
        return;
    }
    let env = environment_with_tally();
    let campaign = env.inject("-n 20 -- ./tally");
    let sql = "SELECT injections.*, faults, CAST(1e6 * silent_high AS INTEGER) FROM injections, summary ORDER BY id";
    let theirs = env.run(&format!("sqlite3 -json {} '{sql}'", campaign.file)).assert_success().json();
    assert_eq!(theirs.as_array().unwrap().len(), 20);
    assert_eq!(theirs, json!(campaign.query(sql)));
}

#[test]
fn doctor_finds_a_sandbox_for_root_and_for_others() {
    let mut env = TestEnvironment::new();
    assert!(env.run("faultload doctor").assert_success().stdout.starts_with("ok       sandbox"));
    env.drop_root();
    let findings = env.run("faultload doctor --json").assert_success().json();
    assert!(findings[0]["subject"] == "sandbox" && findings[0]["works"] == true, "{findings}");
}

#[test]
fn doctor_gives_the_fix_for_what_is_missing() {
    let printed = TestEnvironment::new().run("PATH=../bin faultload doctor").assert_success().stdout;
    assert_contains_all(&printed, &["limited  gdb", "fix: sudo apt install gdb"]);
}
