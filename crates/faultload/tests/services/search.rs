//! `faultload search` on real servers. A busy machine makes fewer runs, so no test counts on how many there are.

use crate::experiments::{SHORT_SETTLE, idle, redis};
use crate::support::{TestEnvironment, assert_contains_all, wait_until};
use serde_json::{Value, json};
use std::fs;

const WORKLOAD: &str = "[workload]\nkind = 'redis'\ntarget = 'redis'\ntimeout = '5s'\n";
const DURABLE: &str = "--appendonly yes --appendfsync always";

fn summary(env: &TestEnvironment, directory: &str) -> Value {
    let text = fs::read(env.path(&format!("{directory}/summary.json"))).unwrap_or_default();
    serde_json::from_slice(&text).unwrap_or_default()
}

#[test]
fn a_lost_write_is_found_shrunk_and_written_as_an_experiment_that_runs_from_anywhere() {
    let env = TestEnvironment::new();
    // The server syncs only when it is told to, so a kill loses nothing and a power loss does.
    env.write("options", "--appendonly yes --appendfsync no");
    let text = format!(
        "expect = 'lost_writes >= 0'\nvars.TOKEN = ''{}{WORKLOAD}{SHORT_SETTLE}
        [search]\nmax_length = '400ms'\n[[faults]]\nkind = 'pause'\ntarget = 'redis'",
        redis("$(cat $EXPERIMENT_DIR/options)")
    );
    env.write("redis.toml", text);
    let search = "faultload search redis.toml --faults kill,pause,power-loss --max-failures 1 -j 6 --out found --set TOKEN=s3cr3t-t0ken-1";
    let printed = env.run(search).assert_exit_code(1).stdout;
    assert_contains_all(&printed, &["Failure 1: The service lost writes", "power-loss", "of 20 runs", "Verdict: fail"]);
    let failure = &summary(&env, "found")["failures"][0];
    assert_eq!((failure["faults"].as_array().unwrap().len(), &failure["symptom"]), (1, &json!("lost_writes")));
    assert!(failure["failed_runs"].as_u64() >= Some(10), "{failure}");
    env.results("found/failure-1.db").assert_each("summary", "lost_writes > 0");
    env.run("grep -q 'lost writes' found/report.html && grep -q 'acknowledged write' found/failure-1.html")
        .assert_success();
    env.run("grep -r s3cr3t found").assert_exit_code(1);

    let rerun = "mkdir -p elsewhere && cp found/failure-1.toml elsewhere && cd elsewhere && TOKEN=x faultload run failure-1.toml --repeat 3";
    assert_contains_all(&env.run(rerun).assert_exit_code(1).stdout, &["lost writes"]);
    // The same command finds its search done, and another one leaves it alone.
    assert_contains_all(&env.run(search).assert_exit_code(1).stderr, &["resuming"]);
    assert_contains_all(&env.run(&format!("{search} --seed 2")).assert_exit_code(2).stderr, &["--overwrite"]);
}

#[test]
fn a_correct_service_passes_and_its_search_survives_ctrl_c_and_a_kill() {
    let env = TestEnvironment::new();
    env.write("redis.toml", format!("{}{WORKLOAD}[search]\nmax_length = '500ms'", redis(DURABLE)));
    let search = "faultload search redis.toml --faults kill,power-loss,disk-full,pause -j 4 --out found";
    let passed = || summary(&env, "found")["passed"].as_u64().unwrap_or(0);
    let first = env.spawn(&format!("{search} --time 1h"));
    wait_until("four schedules have passed", || passed() >= 4);
    assert_contains_all(&env.run(search).assert_exit_code(2).stderr, &["another search"]);
    assert_contains_all(
        &first.signal_and_wait("INT").assert_exit_code(130).stdout,
        &["Verdict: inconclusive", "resumes"],
    );

    let before = passed();
    let second = env.spawn(&format!("{search} --time 1h"));
    wait_until("more schedules have passed", || passed() >= before + 4);
    wait_until("each kind has been applied", || summary(&env, "found")["missed_kinds"] == json!([]));
    second.signal_and_wait("KILL");
    env.run("printf '{\"stream\":' >> found/search.jsonl").assert_success();

    // The time counts from the search's beginning, so this one has none left.
    let finished = env.run(&format!("{search} --time 5s --json")).assert_success().json();
    assert!(
        finished["passed"].as_u64() >= Some(before + 4) && finished["max_failure_rate"].as_f64() < Some(0.32),
        "{finished}"
    );
    assert_eq!((&finished["verdict"], &finished["failures"]), (&json!("pass"), &json!([])));
    assert!(finished["kinds"]["power-loss"]["applied"].as_u64() > Some(0));
    wait_until("no server is left", || !env.process_names().iter().any(|name| name.contains("redis")));
    assert_eq!(fs::read_dir(env.path("found/.runs")).unwrap().count(), 0);
}

#[test]
fn every_schedule_of_every_fault_is_a_valid_experiment() {
    let env = TestEnvironment::new();
    env.write(
        "idle.toml",
        format!(
            "{}spare = 1\nverify = 'true'{}[sensors.leader]\nlog = 'x'\n[search]\nmax_length = '200ms'",
            idle("a", 3),
            idle("b", 1)
        ),
    );
    let search =
        env.spawn("faultload search idle.toml --faults default,leave,churn,corruption -j 8 --time 1h --out found");
    wait_until("many runs have ended", || summary(&env, "found")["runs"].as_u64() >= Some(50));
    search.signal_and_wait("INT").assert_exit_code(130);
    let journal = fs::read_to_string(env.path("found/search.jsonl")).unwrap();
    assert_eq!(journal.lines().find(|line| line.contains("CouldNotRun")), None);
    assert!(summary(&env, "found")["inapplicable_kinds"]["message"].is_string());
}

#[test]
fn a_search_whose_faults_never_take_effect_is_inconclusive() {
    let env = TestEnvironment::new();
    env.write(
        "idle.toml",
        format!("{}verify = 'true'\n[search]\nfaults = 'disk-error'\nmax_length = '100ms'", idle("a", 1)),
    );
    let printed = env.run("faultload search idle.toml --time 8s").assert_exit_code(3).stdout;
    assert_contains_all(&printed, &["Verdict: inconclusive", "faultload-results/idle-search-1"]);
}

#[test]
fn what_cannot_be_searched_is_refused_with_the_fix() {
    let env = TestEnvironment::new();
    let judged = format!("{}verify = 'true'\n", idle("a", 1));
    env.run("mkdir taken && echo mine > taken/report.html").assert_success();
    for (text, options, pieces) in [
        (idle("a", 1), "", &["add a [workload]"][..]),
        ("[program]\ncommand = ['true']".into(), "", &["faultload run"]),
        (judged.clone(), "--faults kil", &["did you mean kill"]),
        (judged.clone(), "--faults join", &["join", "spare"]),
        (judged.clone(), "--faults misconfigure", &["give the file one such fault"]),
        (judged.clone(), "--time 10", &["unit"]),
        (judged.clone(), "--faults kill --out taken", &["report.html", "--overwrite"]),
        (format!("{judged}[search]\nfaults = ['paus']"), "", &["line 7", "did you mean pause"]),
        (format!("{judged}[search]\nmax_down = 'few'"), "", &["line 7", "minority"]),
        (format!("{judged}[search]\nleader = 'boss'"), "", &["line 7", "sensor"]),
        (format!("{judged}[variants.x]\nvars.A = 1\n[variants.y]"), "", &["x, y", "--variant"]),
    ] {
        env.write("it.toml", text);
        env.assert_rejected(&format!("faultload search it.toml {options}"), pieces);
    }
    env.write("it.toml", "[nodes.a]\ncommand = 'echo no such option; exit 9'\nready.log = 'up'\nverify = 'true'");
    let stopped = env.run("faultload search it.toml --faults kill").assert_exit_code(2);
    assert_contains_all(&stopped.stderr, &["even without faults", "no such option"]);
}
