//! Comparisons of variants, and which of their differences count as significant.

use crate::support::{TestEnvironment, assert_contains_all};
use serde_json::Value;

/// Returns the measures in which the variant with this name differs significantly from the baseline.
fn significant(comparison: &Value, name: &str) -> Vec<String> {
    let all = comparison["significant"].as_array().unwrap().iter();
    all.filter(|found| found["name"] == name).map(|found| found["measure"].as_str().unwrap().into()).collect()
}

#[test]
fn half_the_rate_in_twice_the_time_is_no_gain() {
    let env = TestEnvironment::new();
    env.compile("tunable.c", "");
    env.write(
        "experiment.toml",
        "vars = { ROUNDS = 20000, WORDS = 2 }
        variants = { plain.vars = {}, twin.vars = {}, slow.vars = { ROUNDS = 40000, WORDS = 1 } }
        [program]\ncommand = ['./tunable', '$ROUNDS', '$WORDS']\nmodel = 'mem'\nregion = 'table'\nin = 'main'\nn = 300",
    );
    let run = env.run("faultload run experiment.toml --out a.db").assert_success();
    assert!(run.stdout.ends_with(&env.run("faultload compare a.db").assert_success().stdout), "{}", run.stdout);

    let comparison = env.run("faultload compare a.db --json").assert_success().json();
    let figure = |run: usize, measure: &str| comparison["runs"][run][measure].as_f64().unwrap();
    assert!((figure(2, "instructions") / figure(0, "instructions") - 2.0).abs() < 0.01);
    assert!((figure(2, "weighted_violations") / figure(2, "silent") / 20_000.0 - 1.0).abs() < 0.01);
    assert!(figure(0, "time") > 0.0 && figure(0, "memory") > 0.0);
    let low = env.results("a.db").query_number("SELECT silent_low FROM summary WHERE variant = 'slow'");
    assert!((figure(2, "silent_low") - low).abs() < 1e-12);
    assert_eq!(significant(&comparison, "slow"), ["correct", "silent", "violations"]);
    assert_eq!(significant(&comparison, "twin"), [""; 0]);

    env.run("faultload inject --out b.db -n 5 -- ./tunable 1 1").assert_success();
    let chosen = env
        .run("faultload compare a.db b.db --only b.db,a.db:slow --baseline a.db:slow --json")
        .assert_success()
        .json();
    assert_eq!([&chosen["baseline"], &chosen["runs"][1]["name"]], ["a.db:slow", "b.db"]);
    env.assert_rejected("faultload compare b.db", &["just one run"]);
    env.assert_rejected("faultload compare a.db --baseline plane", &["plain, twin, slow"]);
    env.assert_rejected("faultload compare a.db experiment.toml", &["not a faultload results file"]);
}

#[test]
fn the_repeats_of_a_service_are_its_observations() {
    let env = TestEnvironment::new();
    env.write(
        "experiment.toml",
        "duration = '200ms'\nvariants = { low.vars.LEVEL = 1, high.vars.LEVEL = 5 }
        nodes.app.command = 'exec sleep 9'
        sensors = { level = { command = 'echo $LEVEL', every = '50ms' }, same = { command = 'echo 2', every = '50ms' } }",
    );
    let run = env.run("faultload run experiment.toml --repeat 3 --out a.db").assert_success();
    assert_contains_all(&run.stdout, &["Sensors, as means of the runs", "Significant differences from low"]);
    let comparison = env.run("faultload compare a.db --json").assert_success().json();
    assert_eq!(comparison["runs"][1]["level_mean"], 5.0);
    let found = significant(&comparison, "high");
    assert!(found.contains(&"level_mean".into()) && !found.contains(&"same_mean".into()), "{found:?}");

    env.run("faultload inject --out b.db -n 1 -- echo").assert_success();
    env.assert_rejected("faultload compare a.db b.db", &["files of one kind"]);
}
