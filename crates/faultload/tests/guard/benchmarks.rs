//! The benchmarks whose programs are inside faultload.

use crate::support::{TestEnvironment, TestResultsFile, assert_contains_all};

/// Runs a standard benchmark from a copy of faultload in a directory of its own, and returns the summary and the
/// results.
fn run<'a>(env: &'a TestEnvironment, name: &str, options: &str) -> (String, TestResultsFile<'a>) {
    env.run(&format!("mkdir 'my tools' && cp -L ../bin/faultload 'my tools/fl' && 'my tools/fl' init {name}"))
        .assert_success();
    let run = env.run(&format!("'my tools/fl' run {name} --out ../results/run.db {options}")).assert_success();
    (run.stdout, env.results("../results/run.db"))
}

#[test]
fn fail_silent_hits_its_own_code_and_hardening_leaves_no_violation() {
    let env = TestEnvironment::new();
    let (shown, results) = run(&env, "fail-silent", "--set FAULTS=150 --set CYCLES=1");
    results.assert_all("function LIKE '%fail_silent::%' OR function LIKE '%faultload_guard::%'");
    results.assert_implies("outcome IN ('crash', 'detected')", "latency NOTNULL");
    results.assert_implies("variant IN ('base', 'matmult')", "mechanism ISNULL");
    results.assert_some("variant = 'abft' AND mechanism = 'abft'");
    results.assert_some("variant = 'hardened' AND mechanism = 're-execution'");
    results.assert_each("summary WHERE variant = 'base'", "silent > 10");
    // Most wrong addresses are unmapped, and no handler may try them again.
    assert!(
        results
            .query_number("SELECT avg(outcome = 'crash') FROM injections WHERE kind = 'address' AND variant = 'base'")
            > 0.4
    );
    results.assert_each("summary WHERE variant = 'hardened'", "fail_silent = 1");
    assert_contains_all(&shown, &["Detections by mechanism", "Significant differences from base"]);
    env.assert_rejected("faultload benchmark fail-silent bass 1", &["base, asserted"]);
}

#[test]
fn three_replicas_mask_the_faults_that_make_one_give_wrong_results() {
    let env = TestEnvironment::new();
    let (_, results) = run(&env, "fft-tmr", "");
    results.assert_each("summary WHERE variant = 'triple'", "ok = operations AND ok > 400 AND faults > 50");
    // The flips in the tables come first, and then those in messages.
    let [crash_s, messages_s, loss_s] = ["kill", "command", "loss"].map(|kind| {
        results.query_number(&format!("SELECT min(start_s) FROM faults WHERE variant = 'single' AND kind = '{kind}'"))
    });
    for time in [format!("start_s < {crash_s}"), format!("start_s BETWEEN {messages_s} - 0.1 AND {loss_s}")] {
        assert!(
            results.query_number(&format!("SELECT count(*) FROM operations WHERE outcome = 'wrong' AND {time}")) > 0.0
        );
    }
    results
        .assert_each("events WHERE event = 'detected'", "variant = 'triple' AND detail LIKE 'number 1 is outvoted%'");
}

#[test]
fn the_satellite_misses_deadlines_and_loses_its_pointing_accuracy_in_a_deadlock() {
    let env = TestEnvironment::new();
    env.run("faultload init satellite").assert_success();
    let text = std::fs::read_to_string(env.path("satellite/experiment.toml")).unwrap();
    let (stressful, short) = (
        ["none.", "deadlock."],
        text.replace("\"4s\"", "\"500ms\"").replace("\"1s\"", "\"50ms\"").replace("\"2s\"", "\"300ms\""),
    );
    let only = |text: &str, is_wanted: bool| {
        let is_kept =
            |line: &&str| !line.contains(".vars.") || stressful.iter().any(|name| line.starts_with(name)) == is_wanted;
        text.lines().filter(is_kept).collect::<Vec<_>>().join("\n")
    };
    env.write("long.toml", only(&text, true));
    env.write("short.toml", only(&short, false));
    env.run("faultload run long.toml --out long.db && faultload run short.toml --out short.db").assert_success();
    let results = env.results("long.db");
    let most = |variant, sensor| {
        results.query_number(&format!(
            "SELECT max(value) FROM samples WHERE variant = '{variant}' AND sensor = '{sensor}'"
        ))
    };
    // Two seconds have 32 periods of one task and 4 of the other.
    assert!(most("deadlock", "misses") >= 32.0 && most("deadlock", "jitter_ms") > 1500.0);
    assert!(most("deadlock", "pointing_deg") > 3.0 * most("none", "pointing_deg"));
    assert_eq!(
        env.results("short.db").query_number("SELECT count(*) FROM faults WHERE applied AND evidence GLOB '*: [1-9]*'"),
        7.0
    );
}

#[test]
fn the_ecu_has_one_trace_as_a_loop_and_as_threads_and_its_faults_land_in_its_memory() {
    let env = TestEnvironment::new();
    let trace = |structure| env.run(&format!("faultload benchmark ecu {structure} 4800 2000")).assert_success().stdout;
    // Sixteen revolutions, with two injections each.
    assert!((32..=33).contains(&trace("loop").lines().count()) && trace("loop") == trace("threads"));
    let (_, results) = run(&env, "ecu", "--set FAULTS=80 --variant loop-top,loop-top-lines");
    results.assert_each("summary", "faults > not_injected AND repeatable");
    env.run("'my tools/fl' run ecu --out ../results/threads.db --set FAULTS=12 --variant threads-top").assert_success();
    env.results("../results/threads.db").assert_each("summary", "faults > not_injected AND repeatable");
    let region = "iif(variant LIKE '%lines', fault LIKE '%SENSOR_LINES+%', fault LIKE '%ENGINE_STATUS+%' OR fault LIKE '%CALIBRATION+%')";
    results.assert_implies(
        "model = 'mem' AND outcome != 'not_injected'",
        &format!("({region}) AND function LIKE '%::ecu::%'"),
    );
    for some in
        ["model = 'mem' AND outcome = 'silent'", "mechanism = 'assertion'", "model = 'param' AND outcome = 'detected'"]
    {
        results.assert_some(some);
    }
}
