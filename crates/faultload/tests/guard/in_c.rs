//! The guard library's C interface.

use crate::support::{TestEnvironment, assert_contains_all};
use crate::{GUARD, mechanisms, on_node};

/// Builds a C program with the guard library, optimised as far as the compiler goes. Cargo leaves the library beside
/// the test executable.
fn env_with(source: &str) -> TestEnvironment {
    let (env, test_program) = (TestEnvironment::new(), std::env::current_exe().unwrap());
    let libraries = test_program.parent().unwrap().display();
    let linking = format!("-L{libraries} -Wl,-rpath,{libraries} -lfaultload_guard");
    env.compile(source, &format!("-O3 -flto -Wextra -I{GUARD}/include {linking}"));
    env
}

#[test]
fn each_check_passes_what_is_right_and_reports_what_is_wrong_as_the_handling_says() {
    let (env, right) = (env_with("guarded.c"), "1 49 3.25 8.5 12 2\n");
    for handling in ["flush", "hold"] {
        let run = env.run(&format!("./guarded checks {handling}")).assert_success();
        assert_eq!(run.stdout, format!("{right}0 passed\n"));
        assert_eq!(mechanisms(&run), "vote, re-execution, vote, abft, control-flow, assertion, own. check");
    }
    let stopped = env.run("./guarded checks").assert_exit_code(70);
    assert_eq!((&*stopped.stdout, &*mechanisms(&stopped)), (right, "vote, re-execution"));
    assert_eq!(["flush", "hold"].map(|how| mechanisms(&env.run(&format!("./guarded killed {how}")))), ["own", ""]);
    assert_eq!(mechanisms(&env.run("./guarded watchdog").assert_exit_code(70)), "watchdog");
    assert_eq!(mechanisms(&env.run("./guarded watchdog hold").assert_success()), "watchdog");
}

#[test]
fn the_guard_recovers_from_a_fatal_signal_inside_an_attempt_and_stops_the_program_anywhere_else() {
    let env = env_with("guarded.c");
    let run = env.run("./guarded signals hold").assert_exit_code(70);
    assert_eq!(run.stdout, "locked 11\nunlocked 0\noverflow 11\nabort 6\ninner 11\nouter 11\n");
    assert_eq!(mechanisms(&run), "write-protection, signal, signal, signal, signal, signal");
    assert_eq!(mechanisms(&env.run("./guarded signals").assert_exit_code(70)), "write-protection");
}

#[test]
fn the_optimiser_keeps_an_assertion_that_it_could_have_proved() {
    let env = env_with("guarded.c");
    let campaign = env.inject("--model bus --pins data --in main -n 300 -- ./guarded assertion");
    campaign.assert_implies("mechanism = 'assertion'", "outcome = 'detected' AND ending = 'exit 70'");
}

#[test]
fn a_report_is_credited_whether_the_program_stops_goes_on_or_masks_the_error() {
    let env = env_with("audited.c");
    env.write("faults.csv", "function,hit,fault\nbegin,1,balance bit 3\n");
    let with = |rest: &str| env.inject_with_and_without_shortcuts(&format!("--faults faults.csv {rest}"));
    let stopped = "outcome = 'detected' AND mechanism = 'audit' AND NOT leaked";
    with("-- ./audited").assert_all(&format!("{stopped} AND latency ISNULL"));
    with("-- ./audited on").assert_all("outcome = 'detected' AND mechanism = 'audit' AND leaked AND latency ISNULL");
    with("-- ./audited vote").assert_all("outcome = 'correct' AND mechanism = 'vote'");
    let counted = with("--full-latency -- ./audited");
    counted.assert_all(&format!("{stopped} AND latency > 300000"));
    assert_eq!(counted.rows()[0]["latency"], counted.replay(&1.into())["instructions_after"]);
    let summary = env.run("faultload inject --faults faults.csv --full-latency -- ./audited").assert_success().stdout;
    let row = summary.lines().find(|line| line.starts_with("  audit ")).unwrap();
    assert!(row.split_whitespace().eq("audit 1 0 0 0.0% 0.0% 0.0% 0.0% 100.0% 100.0%".split(' ')), "{summary}");
}

#[test]
fn a_requested_fault_is_injected_at_once_in_an_experiment_and_never_outside_one() {
    let env = env_with("guarded.c");
    let outside = env.run("./guarded requests && ./guarded marks").assert_success();
    assert!(outside.stdout.starts_with("0 bits, answer 42\n") && outside.stderr.is_empty(), "{outside:?}");

    let (run, results) = on_node(&env, 4, "$EXPERIMENT_DIR/guarded requests; sleep 9", "");
    run.assert_success();
    assert_eq!(results.query_column("SELECT line FROM logs WHERE line LIKE '% bits, %'"), "3 bits, answer 43");
    let places = results.query_column("SELECT evidence FROM faults WHERE name = 'requested' AND applied ORDER BY id");
    let places: Vec<_> = places.split(' ').collect();
    let names: Vec<_> = places.chunks(4).map(|place| place[0]).collect();
    assert_eq!(names, ["value:", "value:", "value:", "address:", "code:", "static:", "heap:", "stack:"]);
    let [code, fixed, heap, stack] =
        [4, 5, 6, 7].map(|flip| u64::from_str_radix(&places[4 * flip + 1][2..], 16).unwrap());
    let bounds = results.query_column("SELECT substr(line, 8) FROM logs WHERE line LIKE 'bounds %'");
    let bounds: Vec<u64> = bounds.split(' ').map(|bound| bound.parse().unwrap()).collect();
    let order =
        [bounds[0], code, bounds[1], fixed, bounds[2], heap, bounds[3] - (1 << 16), stack, bounds[3] + (1 << 16)];
    assert!(order.is_sorted(), "{order:x?}");

    let (run, _) = on_node(&env, 3, "$EXPERIMENT_DIR/guarded miss; sleep 9", "");
    assert_contains_all(&run.assert_exit_code(1).stderr, &["A fault that app-1 asked for could not be applied"]);
}

#[test]
fn a_mark_fires_the_faults_that_wait_for_just_that_name() {
    let env = env_with("guarded.c");
    let faults = "[[faults]]\nkind = 'kill'\non_mark = 'commit'\n[[faults]]\nkind = 'pause'\non_mark = 'commit.beg'";
    let (run, results) = on_node(&env, 4, "exec $EXPERIMENT_DIR/guarded marks", faults);
    assert_contains_all(&run.assert_exit_code(1).stderr, &["(pause) never fired: no node made that mark"]);
    let first = "(SELECT min(time_s) FROM events WHERE event = 'mark' AND name = 'commit')";
    results.assert_each("faults WHERE kind != 'command'", &format!("kind = 'kill' AND applied AND start_s >= {first}"));
    assert_eq!(results.query_number("SELECT count(*) FROM events WHERE name = 'commit.begin'"), 10.0);
}
