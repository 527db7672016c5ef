//! The experiments that `init` writes find what their systems are known to do.

use crate::support::{Lab, assert_mentions, lacks};

#[test]
fn init_lists_its_experiments_and_never_replaces_one() {
    let lab = Lab::new();
    for line in lab.run("faultload init").succeeded().stdout.lines() {
        let name = line.split(' ').next().unwrap();
        lab.run(&format!("faultload init {name}")).succeeded();
        lab.assert_refuses(&format!("faultload init {name}"), &["is there already"]);
    }
    lab.run("faultload validate etcd/experiment.toml && faultload validate redis-sentinel").succeeded();
    lab.assert_refuses("faultload init etdc", &["etcd"]);
}

#[test]
fn an_etcd_leader_that_is_cut_off_gives_stale_reads_only_if_they_are_serializable() {
    if lacks("etcd") {
        return;
    }
    let mut lab = Lab::new();
    lab.drop_root();
    let run = lab.run("faultload init etcd && faultload run etcd/experiment.toml --out etcd.db").succeeded();
    assert_mentions(&run.stdout, &["No order of these operations"]);
    let results = lab.results("etcd.db");
    assert_eq!(results.column("SELECT variant || '=' || linearizable FROM summary"), "linearizable=1 serializable=0");
    let was_leader = "SELECT value FROM samples AS s WHERE sensor = 'leader' AND time_s < f.start_s
        AND (s.node, s.variant) = (f.node, f.variant) ORDER BY time_s DESC";
    results.assert_each(&format!("(SELECT ({was_leader}) AS leader, * FROM faults AS f)"), "leader = 1 AND applied");
    assert!(results.number("SELECT count(*) FROM counterexample WHERE action = 'read'") >= 1.0);
    assert!(results.number("SELECT count(*) FROM counterexample") <= 5.0);
}

#[test]
fn redis_sentinel_loses_the_writes_that_a_master_took_while_it_was_cut_off() {
    if lacks("redis-sentinel") {
        return;
    }
    let lab = Lab::new();
    lab.run("faultload init redis-sentinel && faultload run redis-sentinel --out redis.db").succeeded();
    let results = lab.results("redis.db");
    results.assert_each("summary", "lost_writes >= 900");
    results.assert_each("operations WHERE mode = 'lost'", "node = 'redis-1' AND start_s > 1.8");
}
