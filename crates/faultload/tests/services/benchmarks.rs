//! The experiments that `init` writes find what their systems are known to do.

use crate::experiments::ANSWERED_S;
use crate::support::{TestEnvironment, assert_contains_all, skip_without, skip_without_root};

#[test]
fn init_lists_its_experiments_and_never_replaces_one() {
    let env = TestEnvironment::new();
    for line in env.run("faultload init").assert_success().stdout.lines() {
        let name = line.split(' ').next().unwrap();
        env.run(&format!("faultload init {name}")).assert_success();
        env.assert_rejected(&format!("faultload init {name}"), &["is there already"]);
    }
    env.run("faultload validate etcd/experiment.toml && faultload validate redis-sentinel").assert_success();
    env.assert_rejected("faultload init etdc", &["etcd"]);
}

#[test]
fn an_etcd_leader_that_is_cut_off_gives_stale_reads_only_if_they_are_serializable() {
    if skip_without("etcd") {
        return;
    }
    let mut env = TestEnvironment::new();
    env.drop_root();
    let run = env.run("faultload init etcd && faultload run etcd/experiment.toml --out etcd.db").assert_success();
    assert_contains_all(&run.stdout, &["No order of these operations"]);
    let results = env.results("etcd.db");
    assert_eq!(
        results.query_column("SELECT variant || '=' || linearizable FROM summary"),
        "linearizable=1 serializable=0"
    );
    let was_leader = "SELECT value FROM samples AS s WHERE sensor = 'leader' AND time_s < f.start_s
        AND (s.node, s.variant) = (f.node, f.variant) ORDER BY time_s DESC";
    results.assert_each(&format!("(SELECT ({was_leader}) AS leader, * FROM faults AS f)"), "leader = 1 AND applied");
    assert!(results.query_number("SELECT count(*) FROM counterexample WHERE action = 'read'") >= 1.0);
    assert!(results.query_number("SELECT count(*) FROM counterexample") <= 5.0);
}

#[test]
fn redis_sentinel_loses_the_writes_that_a_master_took_while_it_was_cut_off() {
    if skip_without("redis-sentinel") {
        return;
    }
    let env = TestEnvironment::new();
    env.run("faultload init redis-sentinel && faultload run redis-sentinel --out redis.db").assert_success();
    let results = env.results("redis.db");
    results.assert_each("summary", "lost_writes >= 900");
    results.assert_each(
        "operations WHERE mode = 'lost'",
        &format!("node = 'redis-1' AND {ANSWERED_S} > (SELECT min(start_s) FROM faults) - 0.2"),
    );
}

#[test]
fn a_missing_server_gets_its_install_command_and_a_target_is_not_tampered_with() {
    let env = TestEnvironment::new();
    env.run("faultload init etcd && faultload init virtual-server && sed -i /^internal/d virtual-server/*")
        .assert_success();
    env.assert_rejected("faultload run etcd --set ETCD=/absent", &["sudo apt install etcd-server"]);
    env.assert_rejected("faultload validate virtual-server", &["web-1 is the benchmark's target", "internal = true"]);
    env.assert_rejected("faultload run etcd --variant serialisable", &["serializable"]);
}

const SMALL_OLTP: &str =
    "faultload run oltp --out oltp.db --set SCALE=1% --set TIME=3s --set AT=0.5s --set DETECTION=0.5s";

#[test]
fn oltp_loses_just_the_commits_after_a_dropped_table_and_stays_consistent() {
    if skip_without("pg_ctlcluster") || skip_without("/usr/sbin/mariadbd") {
        return;
    }
    let env = TestEnvironment::new();
    env.run(&format!("faultload init oltp && {SMALL_OLTP} --variant '*-baseline,*-table'")).assert_success();
    let results = env.results("oltp.db");
    results.assert_each("summary", "violations = 0 AND (lost_writes > 0) = (variant GLOB '*-table')");
    let [dropped_s, repaired_s] = ["NOT corrective", "corrective"]
        .map(|condition| format!("(SELECT min(start_s) FROM faults WHERE variant = lost.variant AND {condition})"));
    results.assert_each(&format!("(SELECT {dropped_s} AS dropped_s, {repaired_s} AS repaired_s, * FROM operations AS lost WHERE mode = 'lost')"),
&format!("action = 'payment' AND {ANSWERED_S} > dropped_s - 0.1 AND start_s < repaired_s + 0.5"));
    assert_eq!(results.query_number("SELECT count(DISTINCT action) FROM operations"), 5.0);
}

#[test]
fn the_tpcc_checks_catch_a_row_that_was_damaged_on_purpose() {
    if skip_without("pg_ctlcluster") {
        return;
    }
    let env = TestEnvironment::new();
    let damage = "UPDATE customer SET balance = balance + 1 WHERE (w, d, c) = (1, 2, 3)";
    env.write(
        "fault",
        format!("[[faults]]\nkind = 'command'\ntarget = 'db'\ncommand = \". /tmp/admin; sql '{damage}'\""),
    );
    let run = env.run(&format!(
        "faultload init oltp && cat fault >> oltp/experiment.toml && {SMALL_OLTP} --variant postgres-baseline"
    ));
    assert_contains_all(&run.assert_exit_code(1).stdout, &["condition 10", "condition 12"]);
    env.results("oltp.db").assert_each("summary", "violations = 2 AND lost_writes = 0");
}

#[test]
fn the_virtual_server_outlives_a_director_and_shows_which_faults_spread() {
    if skip_without_root() || skip_without("/usr/sbin/keepalived") || skip_without("/usr/sbin/apache2") {
        return;
    }
    let env = TestEnvironment::new();
    env.run("faultload init virtual-server").assert_success();
    env.run(
        "faultload run virtual-server --out web.db --variant ordering --set SLOT=4s --set LENGTH=3.9s --set TIME=28s",
    )
    .assert_success();
    let results = env.results("web.db");
    results.assert_each("phases WHERE fault = 1 AND phase = 'before'", "availability > 0.9");
    results.assert_each("summary", "faults = 6 AND lost_orders = 0");
    let reached = |name| {
        results.query_column(&format!("SELECT spread.node FROM spread JOIN faults ON id = fault WHERE name = '{name}'"))
    };
    assert_contains_all(&reached("a director is lost"), &["director-2", "workload"]);
    assert_contains_all(&reached("bad blocks under the database"), &["web-"]);
}

#[test]
fn both_overlays_find_every_value_until_nodes_fail_and_most_afterwards() {
    if skip_without("dhtnode") {
        return;
    }
    let env = TestEnvironment::new();
    let small = "--set NODES=12 --set KEYS=12 --set SETTLE=1 --set TIME=4s --set KILL=2s --set CHURN=2.1s";
    env.run(&format!("faultload init dht && faultload run dht --out dht.db {small}")).assert_success();
    let results = env.results("dht.db");
    results.assert_each("operations WHERE start_s < 1", "outcome = 'ok'");
    results.assert_each("summary", "availability > 0.8 AND consistency > 0.7 AND routes_at_the_end > 2 ");
    results.assert_each("(SELECT count(DISTINCT node) AS askers, count(DISTINCT start_s) AS times FROM operations GROUP BY variant, key)", "askers = 3 AND times = 1");
}
