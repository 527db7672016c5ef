//! Faults that meet on one node: random ones do not fail the run, and all are undone in any order.

use crate::experiments::{HTTP, LAST_FAULT_S, NGINX, idle, web};
use crate::support::{TestEnvironment, assert_contains_all, skip_without};

/// Returns a `[[faults]]` table on the group `a` for each list of keys, which are separated by `; `.
fn faults_on_a(tables: &[&str]) -> String {
    tables.iter().map(|keys| format!("\n[[faults]]\ntarget = 'a'\n{}\n", keys.replace("; ", "\n"))).collect()
}

#[test]
fn random_faults_that_collide_or_never_come_due_leave_notes_and_fixed_ones_fail() {
    let env = TestEnvironment::new();
    let kill = "kind = 'kill'; name = 'down'";
    let random = faults_on_a(&[
        kill,
        "kind = 'pause'; after = 'down'; random = '50ms'; for = '10ms'",
        "kind = 'open-files'; after = 'down'; random = '50ms'; for = '10ms'; limit = 50",
        "kind = 'kill'; after = 'down'",
        "kind = 'kill'; name = 'rare'; random = '700h'",
        "kind = 'restart'; on_fault = 'rare'",
    ]);
    assert_contains_all(
        &env.experiment(3.0, &(idle("a", 1) + &random)).notes(),
        &["(pause) found nothing to hit", "down all the time", "rare (kill) never fired", "(restart) never fired"],
    );
    let fixed = faults_on_a(&[kill, "kind = 'pause'; after = 'down'"]);
    env.attempt(2.0, &(idle("a", 1) + &fixed)).0.assert_exit_code(1);
}

#[test]
fn a_random_fault_that_cannot_work_does_not_pass() {
    let env = TestEnvironment::new();
    let harmless = "kind = 'open-files'; limit = 50";
    for (keys, status, piece) in [
        ("kind = 'command'; command = 'false'", 1, "could not be applied"),
        ("kind = 'delete'; path = 'absent'", 3, "no file with any data"),
        ("kind = 'syscall'; path = 'absent'; for = '50ms'", 3, "never found anything to act on"),
    ] {
        let faults = faults_on_a(&[harmless, &format!("{keys}; at = '0.2s'; random = '10ms'; times = 1")]);
        let (run, results) = env.attempt(2.0, &(idle("a", 1) + &faults));
        run.assert_exit_code(status);
        assert_contains_all(&results.notes(), &[piece]);
    }
}

#[test]
fn after_a_storm_of_random_faults_every_node_runs_with_its_files_whole() {
    let kinds = [
        "kind = 'kill'",
        "kind = 'stop'",
        "kind = 'pause'",
        "kind = 'pause'",
        "kind = 'syscall'; path = 'data'; calls = 'read'",
        "kind = 'delete'; path = 'data'",
        "kind = 'corrupt-file'; path = 'data'; truncate = '50%'",
        "kind = 'corrupt-file'; path = 'data'; bits = 3",
        "kind = 'device'; device = '/dev/zero'",
        "kind = 'open-files'; limit = 50",
    ];
    let mut tables = Vec::new();
    for (number, keys) in kinds.iter().enumerate() {
        tables.push(format!("{keys}; name = 'f{number}'; random = '200ms'; for = '150ms'; times = 10"));
        tables.push(format!("kind = 'command'; command = 'true'; after = 'f{number}'"));
    }
    let nodes = "[nodes.a]\ncount = 2\nsetup = 'echo 0123456789 > data'
        command = 'while sleep 0.05; do head -c 0 /dev/zero && [ $(ulimit -n) != 50 ] && cat data; done 2>&1'";
    let text = nodes.to_owned() + &faults_on_a(&Vec::from_iter(tables.iter().map(String::as_str)));
    let all_are_over = format!("faults WHERE kind = 'command' HAVING count(DISTINCT id) = {}", kinds.len());
    let all_are_whole =
        format!("logs WHERE line = '0123456789' AND time_s > {LAST_FAULT_S} + 0.2 HAVING count(DISTINCT node) = 2");
    let env = TestEnvironment::new();
    let results = env.experiment_until(0.0, &text, &[&all_are_over, &all_are_whole]);
    assert_contains_all(&results.notes(), &["bound to collide"]);
    // A node that one fault keeps down is not kept down by another too.
    let overlaps = "SELECT count(*) FROM faults AS down JOIN faults AS other USING (node)
        WHERE down.applied AND other.applied AND down.id < other.id AND down.kind = 'kill'
        AND other.kind IN ('kill', 'stop') AND other.start_s < down.start_s + 0.15";
    assert_eq!(results.query_number(overlaps), 0.0);
}

#[test]
fn file_faults_that_overlap_each_act_until_their_own_end() {
    let faults = faults_on_a(&[
        "kind = 'corrupt-file'; name = 'first'; path = 'data'; truncate = '50%'; for = '2s'",
        "kind = 'corrupt-file'; on_fault = 'first'; path = 'data'; truncate = '25%'; for = '1h'",
        "kind = 'command'; after = 'first'; command = 'cat data'",
    ]);
    let env = TestEnvironment::new();
    let text = format!("{}setup = 'printf 12345678 > data'{faults}", idle("a", 1));
    let results =
        env.experiment_until(0.0, &text, &["faults WHERE kind = 'command'", "faults HAVING sum(applied) = 3"]);
    results.assert_each("faults WHERE kind = 'command'", "evidence = '12'");
}

#[test]
fn a_run_is_inconclusive_if_the_workload_does_not_feel_the_faults_that_it_must() {
    if skip_without(NGINX) {
        return;
    }
    let env = TestEnvironment::new();
    let rest =
        format!("{}{}{HTTP}[[faults]]\nkind = 'kill'\ntarget = '$TARGET'\nat = '1s'\nfor = '1s'", idle("a", 1), web(1));
    let text = |target: &str| format!("vars.TARGET = '{target}'\nmust_affect_workload = ['{target}']{rest}");
    env.experiment(3.0, &text("web"));
    // The workload stops before the fault, so that not even a busy machine can make it seem to feel that.
    let unfelt = text("a").replace("at = '1s'", "after = 'silence'\nwait = '200ms'")
        + "\n[[faults]]\nkind = 'rate'\nname = 'silence'\nrate = 0\nat = '0.2s'";
    let (run, results) = env.attempt(3.0, &unfelt);
    run.assert_exit_code(3);
    assert_contains_all(&results.notes(), &["No fault on a-1 affected the workload", "path in [workload]"]);
}
