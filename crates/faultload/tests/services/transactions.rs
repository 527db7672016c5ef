//! Transactions on PostgreSQL and MariaDB show the anomalies that each isolation level is known for, and no others.

use crate::experiments::{LONG_TIMEOUT, SHORT_SETTLE, crash, example_in_manual, mariadb, postgres};
use crate::support::{TestEnvironment, TestResultsFile, assert_contains_all};

/// Returns a workload on the group `db`, with these further keys.
fn workload(name: &str, kind: &str, keys: &str) -> String {
    format!("\n[workloads.{name}]\nkind = '{kind}'\ntarget = 'db'\nconnections = 8\nrate = 200\n{LONG_TIMEOUT}{keys}\n")
}

fn append(name: &str, kind: &str, isolation: &str) -> String {
    workload(name, kind, &format!("check = 'append'\nisolation = '{isolation}'"))
}

/// Returns which of read skew and write skew a workload has shown.
fn skews(results: &TestResultsFile, workload: &str) -> String {
    results.query_column(&format!(
        "SELECT name FROM anomalies WHERE workload = '{workload}' AND name IN ('G-single', 'G2-item') ORDER BY name"
    ))
}

#[test]
fn postgres_keeps_what_it_documents_for_each_level_through_a_crash() {
    let Some(server) = postgres("") else { return };
    let env = TestEnvironment::new();
    let workloads = [
        append("committed", "postgres", "read committed"),
        append("repeatable", "postgres", "REPEATABLE READ"),
        append("serial", "postgres", "serializable"),
        workload("bank", "postgres", "check = 'bank'"),
        workload("counter", "postgres", "check = 'counter'"),
        workload("cas", "postgres", "check = 'register'\ncas = true"),
    ];
    let results = env.experiment(5.0, &format!("{server}{}{}", workloads.concat(), crash("db", 2000)));
    assert_eq!(
        ["committed", "repeatable", "serial"].map(|name| skews(&results, name)),
        ["G-single G2-item", "G2-item", ""]
    );
    results.assert_each("workloads WHERE workload = 'repeatable'", "strongest_level LIKE '%snapshot-isolation%'");
    results.assert_each("workloads", "ok > 50 AND ifnull(anomalies = 0, linearizable)");

    let judge =
        "faultload export ../results/run.db --workload repeatable > h.edn && faultload judge h.edn --consistency";
    env.run(&format!("{judge} snapshot-isolation")).assert_success();
    assert_contains_all(&env.run(&format!("{judge} serializable")).assert_exit_code(1).stdout, &["G2-item"]);
}

#[test]
fn mariadb_has_read_skew_at_repeatable_read_unless_it_has_snapshot_isolation() {
    let env = TestEnvironment::new();
    let Some(server) = mariadb("--innodb-snapshot-isolation=OFF") else { return };
    let workloads = [
        append("repeatable", "mysql", "repeatable read"),
        append("serial", "mysql", "serializable"),
        workload("bank", "mysql", "check = 'bank'"),
        workload("weak-bank", "mysql", "check = 'bank'\nisolation = 'read committed'"),
        workload("counter", "mysql", "check = 'counter'"),
        workload("set", "mysql", ""),
    ];
    let (run, results) = env.attempt(3.0, &(server.clone() + &workloads.concat()));
    assert_contains_all(
        &run.assert_exit_code(1).stdout,
        &["G-single in repeatable", "would have to come before itself"],
    );
    assert_eq!(["repeatable", "serial"].map(|name| skews(&results, name)), ["G-single G2-item", ""]);
    assert_eq!(
        results.query_column("SELECT DISTINCT workload FROM safety_violations ORDER BY 1"),
        "repeatable weak-bank"
    );

    let results = env.experiment(3.0, &(server.replace("=OFF", "=ON") + &workloads[0]));
    assert_eq!(skews(&results, "repeatable"), "G2-item");
}

#[test]
fn the_manuals_doctors_break_their_invariant_unless_they_are_serializable() {
    let Some(server) = postgres("") else { return };
    let env = TestEnvironment::new();
    let example = example_in_manual("Your own SQL", "toml").replacen("target =", "rate = 400\ntarget =", 1);
    let results = env.experiment(2.0, &format!("{server}{example}"));
    results.assert_each("summary", "violations = 0 AND lost_writes = 0");
    assert_eq!(results.query_column("SELECT DISTINCT action FROM operations ORDER BY 1"), "invariant leave return");

    let (run, _) = env.attempt(4.0, &(server.clone() + &example.replace("serializable", "repeatable read")));
    assert_contains_all(&run.assert_exit_code(1).stdout, &["FROM doctors WHERE on_call first gave false"]);

    let (run, _) = env.attempt(1.0, &(server + &example.replace("SET on_call = true", "SET on_cal = true")));
    assert_contains_all(&run.assert_exit_code(2).stderr, &["the transaction return", "on_cal"]);
}

#[test]
fn each_check_sees_the_commits_that_postgres_has_lost() {
    let Some(server) = postgres("") else { return };
    let env = TestEnvironment::new();
    let own = "transactions.nothing.sql = 'SELECT :number'";
    let workloads = [("append", "check = 'append'"), ("counter", "check = 'counter'"), ("own", own)]
        .map(|(name, keys)| workload(name, "postgres", &format!("{SHORT_SETTLE}{keys}")));
    let fault = "[[faults]]\nkind = 'command'\ntarget = 'db'
        command = 'psql -c \"TRUNCATE faultload_list_append, faultload_counter_counter, faultload_set_own\"'
        when = 'SELECT min(ok) > 50 FROM workloads'";
    let (run, results) = env.attempt(3.0, &format!("{server}{}{fault}", workloads.concat()));
    run.assert_exit_code(1);
    results.assert_each("workloads", "lost_writes > 0");
}

#[test]
fn a_column_keeps_its_type_and_an_invariant_that_raises_an_error_is_false() {
    for (kind, server) in [("postgres", postgres("")), ("mysql", mariadb(""))] {
        let Some(server) = server else { continue };
        let env = TestEnvironment::new();
        let client = if kind == "mysql" { "mariadb --no-defaults -h db test -e" } else { "psql -h db -U postgres -c" };
        let codes = "CREATE TABLE codes (code varchar(9), uses int); INSERT INTO codes VALUES ('7', 0), ('007', 0)";
        let keys = format!(
            "before_workload = \"\"\"{client} \"{codes}\" \"\"\"
            transactions.use.sql = \"\"\"SELECT code, 1 AS one FROM codes WHERE code = '7';
                UPDATE codes SET uses = uses + (:one + :one) WHERE code = :code\"\"\"
            invariant = [\"SELECT uses = 0 FROM codes WHERE code = '007'\", 'SELECT (SELECT 1 FROM codes WHERE uses > 0 OR length(code) = 3) = 1']"
        );
        let (run, results) = env.attempt(0.5, &(server + &workload("own", kind, &keys)));
        run.assert_exit_code(1);
        results
            .assert_each("safety_violations", "detail LIKE '%gave the error%more than%' AND detail NOT LIKE '%007%'");
    }
}
