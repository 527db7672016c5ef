//! Clients of the user's own: the manual's example, and one with a planted bug for each check.

use crate::experiments::idle;
use crate::experiments::{LONG_TIMEOUT, crash, example_in_manual, redis};
use crate::support::{TestEnvironment, skip_without};

/// The name of each workload, which is that of its bug, with its check and the measure that it must violate.
const PLANTED_BUGS: [(&str, &str, &str); 16] = [
    ("good-lists", "append", ""),
    ("lost-append", "append", "lost_writes"),
    ("garbage-read", "append", "anomalies"),
    ("good-bank", "bank", ""),
    ("half-transfer", "bank", "anomalies"),
    ("good-counter", "counter", ""),
    ("lost-increment", "counter", "lost_writes"),
    ("double-increment", "counter", "anomalies"),
    ("good-queue", "queue", ""),
    ("lost-message", "queue", "lost_writes"),
    ("double-message", "queue", "duplicated_values"),
    ("reordered-message", "queue", "reordered_messages"),
    ("double-message-permitted", "queue", ""),
    ("reordered-message-permitted", "queue", ""),
    ("good-register", "register", ""),
    ("blind-cas", "register", "linearizable"),
];

#[test]
fn each_check_catches_a_bug_that_strikes_once_and_passes_a_correct_store() {
    let env = TestEnvironment::new();
    env.copy_program("planted_client.py");
    let workloads = PLANTED_BUGS.map(|(name, check, _)| {
        format!(
            "[workloads.{name}]\nkind = 'command'\ntarget = 'store'\ncheck = '{check}'\nconnections = 1\nsettle = '1s'
            command = 'exec /usr/bin/python3 -S $EXPERIMENT_DIR/planted_client.py'\n{LONG_TIMEOUT}{}\n",
            match name {
                "double-message-permitted" => "redelivers = true",
                "reordered-message-permitted" => "ordered = false",
                _ if check == "register" => "cas = true\nkeys = 1",
                _ => "",
            }
        )
    });
    let (run, results) = env.attempt(1.5, &(idle("store", 1) + &workloads.concat()));
    run.assert_exit_code(1);
    for (name, _, measure) in PLANTED_BUGS {
        let violated =
            results.query_column(&format!("SELECT measure FROM safety_violations WHERE workload = '{name}'"));
        assert!(violated.contains(measure) && violated.is_empty() == measure.is_empty(), "{name}: {violated}");
    }
}

#[test]
fn the_manuals_client_finds_redis_strictly_serializable_only_if_it_keeps_its_data() {
    if skip_without("redis-server") {
        return;
    }
    let env = TestEnvironment::new();
    env.write("client.py", example_in_manual("A client of your own", "python"));
    let workload = example_in_manual("A client of your own", "toml");
    let attempt = |options| {
        let text =
            format!("{}{workload}{LONG_TIMEOUT}connections = 2\nsettle = '3s'{}", redis(options), crash("redis", 50));
        env.attempt(3.0, &text)
    };
    let (run, results) = attempt("--appendonly yes");
    run.assert_success();
    results.assert_each("summary", "strongest_level = 'strict-serializable' AND faults = 1");
    let (run, results) = attempt("");
    run.assert_exit_code(1);
    results.assert_each("summary", "lost_writes > 0");
}
