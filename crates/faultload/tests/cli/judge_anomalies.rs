//! Tests `faultload judge` on the kinds of history other than registers, and on the text columns.

use crate::judge::{edn, judge};
use crate::support::{FinishedCommand, TestEnvironment, assert_contains_all, print_uncaptured};
use std::path::PathBuf;

const WRITE_SKEW: &str = "0 invoke txn [[:r :x nil] [:append :y 1]] | 1 invoke txn [[:r :y nil] [:append :x 1]]
    | 0 ok txn [[:r :x []] [:append :y 1]] | 1 ok txn [[:r :y nil] [:append :x 1]]";

/// Builds a history of one process from calls such as `add 1` or `read nil > [1]`. A call may start with its outcome.
fn calls(calls: &str) -> String {
    let entries = calls.split('|').map(|call| {
        let call = call.trim();
        let (outcome, call) = call.split_once(' ').filter(|it| matches!(it.0, "fail" | "info")).unwrap_or(("ok", call));
        let (function, values) = call.split_once(' ').unwrap();
        let (argument, result) = values.split_once(" > ").unwrap_or((values, values));
        format!("0 invoke {function} {argument} | 0 {outcome} {function} {result}")
    });
    edn(&Vec::from_iter(entries).join("|"))
}

#[test]
fn a_cycle_is_explained_and_judged_by_the_level() {
    let expected = "Not a valid list-append history at strict-serializable. Operations: 2, unknown: 0, failed: 0.
Strongest level that holds: strong-snapshot-isolation.

G2-item, 1 time: transactions missed each other's writes (write skew).
  T1 (process 0, lines 1 and 3): read key :x as [], append 1 to key :y
  T2 (process 1, lines 2 and 4): read key :y as [], append 1 to key :x
  T1 comes before T2, as T1 read key :x without T2's 1 (read-write).
  T2 comes before T1, as T2 read key :y without T1's 1 (read-write).
  So T1 would have to come before itself.
";
    assert_eq!(judge(&edn(WRITE_SKEW), "").assert_exit_code(1).stdout, expected);
    let permitted = judge(&edn(WRITE_SKEW), "--consistency snapshot-isolation").assert_success().stdout.clone();
    assert_contains_all(&permitted, &["A valid list-append history at snapshot-isolation", "permitted: G2-item (1)"]);
}

#[test]
fn each_kind_is_recognised_and_gets_its_verdict() {
    for (history, options, status, expected) in [
        ("txn [[:append 1 1]] | txn [[:r 1 nil]] > [[:r 1 [1]]]", "", 0, "list-append"),
        ("txn [[:append 1 1]] | txn [[:r 1 nil]]", "", 1, "list-append G-single-process"),
        ("txn [[:append 1 1]] | txn [[:r 1 nil]]", "--allow g-single-process", 0, "list-append"),
        ("fail txn [[:append 1 1]]", "", 3, "list-append"),
        ("txn [[:r 1 nil]] > [[:r 1 0]] | txn [[:w 1 5]]", "", 1, "rw-register garbage-read"),
        ("txn [[:r 1 nil]] > [[:r 1 0]] | txn [[:w 1 5]]", "--initial 0", 0, "rw-register"),
        ("add 1 | info add 2 | fail add 3 | read nil > #{1} | add 4", "", 0, "set"),
        ("add 1 | info add 2 | read nil > #{1 2} | read nil > #{1}", "", 1, "set lost"),
        ("add 1 | fail add 2 | read nil > [1 1 2 3]", "", 1, "set unexpected duplicated failed-but-present"),
        ("add 1 | read nil > [] | read nil > [1]", "", 0, "set"),
        ("add 1 | read nil > [] | read nil > [1]", "--consistency strict-serializable", 1, "set stale-read"),
        ("add [:a 1] | add [:b 2] | read [:a nil] > [:a #{1}] | read [:b nil] > [:b #{2}]", "", 0, "set"),
        ("add 1 | add 2", "", 3, "set"),
        ("add 1 | info add 2 | read nil > 3 | add -1 | read nil > 0", "", 0, "counter"),
        ("add 1 | read nil > 0 | fail add 2 | read nil > 3", "", 1, "counter count-too-low count-too-high"),
        ("add [:a 1] | add [:b 2] | read [:a nil] > [:a 6]", "--initial 5", 0, "counter"),
        ("read nil > {0 5, 1 5} | transfer {} | read nil > {1 11, 0 -1}", "", 1, "bank negative-balance"),
        ("read nil > {0 5, 1 5} | read nil > {1 11, 0 -1}", "--allow negative-balance", 0, "bank"),
        ("read nil > {0 5, 1 5}", "--total 11", 1, "bank wrong-total"),
        ("enqueue 1 | enqueue 2 | dequeue nil > 1 | drain nil > [2]", "", 0, "queue"),
        ("enqueue 1 | enqueue 2 | enqueue 3 | drain nil > [2 1 1]", "", 1, "queue lost duplicated reordered"),
        ("enqueue 1 | enqueue 2 | dequeue nil > 1", "", 3, "queue"),
        ("acquire nil | info release nil | acquire nil", "", 0, "mutex"),
        ("acquire nil | fail release nil | acquire nil", "", 1, "mutex"),
    ] {
        let verdict = judge(&calls(history), &format!("--json {options}")).assert_exit_code(status).json();
        let forbidden = verdict["anomalies"].as_array().into_iter().flatten().filter(|it| it["forbidden"] == true);
        let names = [&verdict["model"]].into_iter().chain(forbidden.map(|anomaly| &anomaly["name"]));
        assert_eq!(Vec::from_iter(names.map(|name| name.as_str().unwrap())).join(" "), expected, "{history}");
    }
}

#[test]
fn columns_are_read_from_a_table_and_from_a_log() {
    let table = "0\t:invoke\t:write\t1\n:nemesis\t:info\t:start\tCut off {n1\n0\t:ok\t:write\t1\n\n2 :invoke :cas [1 2]
2\t:fail\t:cas\t[1 2]\tit's \"gone\n1\t:invoke\t:read\tnil\n1\t:ok\t:read\t2\n";
    let log = String::from_iter(table.lines().map(|line| format!("[main] INFO  jepsen.util - {line}\r\n")));
    for history in [table.into(), log + "INFO  jepsen.core - Run complete\n"] {
        assert_contains_all(&judge(&history, "").assert_exit_code(1).stdout, &["read 2", "line 7", "left out: 1"]);
    }
}

#[test]
fn bad_input_of_each_kind_gets_its_cause() {
    let env = TestEnvironment::new();
    for (history, options, pieces) in [
        (calls("txn [[:append 1 1]] | txn [[:append 1 1]]"), "", ["lines 3 and 4", "each value to a key once"]),
        (calls("txn [[:append 1 1]] > [[:append 1 2]]"), "", ["line 2:", "invocation on line 1"]),
        (calls("txn [[:append 1 1] [:w 1 2]]"), "", ["line 1:", "[:append key value]"]),
        (calls("txn [[:append 1 1] [:r 1 nil]] > [[:append 1 1] [:r 1 1]]"), "", ["line 2:", "a list or nil"]),
        (calls("add 1 | read nil > 1 | add :x"), "", ["line 5:", "whole number"]),
        (calls("add 1 | write 1"), "--model set", ["line 3:", "only add, read"]),
        (calls("enqueue 1 | enqueue 1"), "", ["lines 3 and 4", "a value of its own"]),
        (calls("write 1"), "--consistency serializable", ["--consistency", "cas-register"]),
        (calls("add 1"), "--model tree", ["--model", "list-append"]),
        (calls("add 1"), "--consistency high", ["--consistency", "snapshot-isolation"]),
        ("0 :invoke :read nil\n0 :ok\n".into(), "", ["line 2:", "columns"]),
    ] {
        env.write("history", history);
        env.assert_rejected(&format!("faultload judge history {options}"), &pieces);
    }
}

#[test]
fn the_histories_of_elle_get_their_published_verdicts() {
    let Some(folder) = std::env::var_os("FAULTLOAD_ELLE").map(PathBuf::from) else {
        return print_uncaptured(
            "NOT RUN: set FAULTLOAD_ELLE to a folder with clones of jepsen-io/elle and ligurio/elle-cli",
        );
    };
    let env = TestEnvironment::new();
    for (file, level, status) in [
        ("elle/histories/huge-scc.edn", "strong-snapshot-isolation", 1),
        ("elle/histories/paper-example.edn", "", 1),
        ("elle/histories/si-without-g-single.edn", "snapshot-isolation", 0),
        ("elle/histories/si-without-g-single.edn", "repeatable-read", 1),
        ("elle-cli/histories/elle/paper-example.json", "", 1),
        ("elle-cli/histories/elle/list-append-gh-30.edn", "serializable", 1),
        // Elle passes this one, as it does not look for a register's value that nobody wrote.
        ("elle-cli/histories/elle/rw-register.edn", "", 1),
        ("elle-cli/histories/jepsen/bank.edn", "", 0),
        ("elle-cli/histories/jepsen/bank.json", "", 0),
        ("elle-cli/histories/jepsen/bank-neg.edn", "", 0),
        ("elle-cli/histories/jepsen/bank-negative-balances.json", "", 1),
        ("elle-cli/histories/jepsen/bank-tidb.edn", "", 1),
        ("elle-cli/histories/jepsen/counter.edn", "", 0),
        ("elle-cli/histories/jepsen/counter.json", "", 0),
        ("elle-cli/histories/jepsen/set.edn", "", 0),
        ("elle-cli/histories/jepsen/set_full.edn", "", 1),
        ("elle-cli/histories/jepsen/set_full.json", "", 1),
        ("elle-cli/histories/knossos/mutex/bad/etcd.edn", "", 1),
        ("elle-cli/histories/knossos/mutex/bad/etcd.json", "", 1),
    ] {
        let mut command = env.command("faultload");
        command.arg("judge").arg(folder.join(file)).args((!level.is_empty()).then(|| format!("--consistency={level}")));
        FinishedCommand::from_output(file, command.output().unwrap()).assert_exit_code(status);
    }
}
