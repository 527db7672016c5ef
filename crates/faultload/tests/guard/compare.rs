use crate::support::{Lab, assert_mentions};
use serde_json::Value;

fn significant(comparison: &Value, name: &str) -> Vec<String> {
    let all = comparison["significant"].as_array().unwrap().iter();
    all.filter(|found| found["name"] == name).map(|found| found["measure"].as_str().unwrap().into()).collect()
}

#[test]
fn half_the_rate_in_twice_the_time_is_no_gain() {
    let lab = Lab::new();
    lab.compile("dawdler.c", "");
    lab.write(
        "experiment.toml",
        "vars = { ROUNDS = 20000, WORDS = 2 }
        variants = { plain.vars = {}, twin.vars = {}, slow.vars = { ROUNDS = 40000, WORDS = 1 } }
        [program]\ncommand = ['./dawdler', '$ROUNDS', '$WORDS']\nmodel = 'mem'\nregion = 'table'\nin = 'main'\nn = 300",
    );
    let run = lab.run("faultload run experiment.toml --out a.db").succeeded();
    assert!(run.stdout.ends_with(&lab.run("faultload compare a.db").succeeded().stdout), "{}", run.stdout);

    let comparison = lab.run("faultload compare a.db --json").succeeded().json();
    let figure = |run: usize, measure: &str| comparison["runs"][run][measure].as_f64().unwrap();
    assert!((figure(2, "instructions") / figure(0, "instructions") - 2.0).abs() < 0.01);
    assert!((figure(2, "weighted_violations") / figure(2, "silent") / 20_000.0 - 1.0).abs() < 0.01);
    assert!(figure(0, "time") > 0.0 && figure(0, "memory") > 0.0);
    let low = lab.results("a.db").number("SELECT silent_low FROM summary WHERE variant = 'slow'");
    assert!((figure(2, "silent_low") - low).abs() < 1e-12);
    assert_eq!(significant(&comparison, "slow"), ["correct", "silent", "violations"]);
    assert_eq!(significant(&comparison, "twin"), [""; 0]);

    lab.run("faultload inject --out b.db -n 5 -- ./dawdler 1 1").succeeded();
    let chosen =
        lab.run("faultload compare a.db b.db --only b.db,a.db:slow --baseline a.db:slow --json").succeeded().json();
    assert_eq!([&chosen["baseline"], &chosen["runs"][1]["name"]], ["a.db:slow", "b.db"]);
    lab.assert_refuses("faultload compare b.db", &["just one run"]);
    lab.assert_refuses("faultload compare a.db --baseline plane", &["plain, twin, slow"]);
    lab.assert_refuses("faultload compare a.db experiment.toml", &["not a faultload results file"]);
}

#[test]
fn the_repeats_of_a_service_are_its_observations() {
    let lab = Lab::new();
    lab.write(
        "experiment.toml",
        "duration = '200ms'\nvariants = { low.vars.LEVEL = 1, high.vars.LEVEL = 5 }
        nodes.app.command = 'exec sleep 9'
        sensors = { level = { command = 'echo $LEVEL', every = '50ms' }, same = { command = 'echo 2', every = '50ms' } }",
    );
    let run = lab.run("faultload run experiment.toml --repeat 3 --out a.db").succeeded();
    assert_mentions(&run.stdout, &["Sensors, as means of the runs", "Significant differences from low"]);
    let comparison = lab.run("faultload compare a.db --json").succeeded().json();
    assert_eq!(comparison["runs"][1]["level_mean"], 5.0);
    let found = significant(&comparison, "high");
    assert!(found.contains(&"level_mean".into()) && !found.contains(&"same_mean".into()), "{found:?}");

    lab.run("faultload inject --out b.db -n 1 -- echo").succeeded();
    lab.assert_refuses("faultload compare a.db b.db", &["files of one kind"]);
}
