//! Each workload and its consistency checks, on a server that keeps acknowledged writes and on one that loses them.

use crate::experiments::{
    ANSWERED_S, HTTP, LONG_TIMEOUT, NGINX, SHORT_SETTLE, crash, postgres, redis, web, when_succeeded,
};
use crate::support::{TestEnvironment, assert_contains_all, skip_without};

/// Two variants, in which Redis has an append-only file or is allowed to lose its data.
const AOF_VARIANTS: &str =
    "variants = { no = { vars.AOF = 'no', allow = ['lost_writes', 'linearizable'] }, yes.vars.AOF = 'yes' }";

#[test]
fn http_tells_a_wrong_body_from_an_error_and_leaves_out_what_is_masked() {
    if skip_without(NGINX) {
        return;
    }
    let env = TestEnvironment::new();
    let change = |command, trigger: &str| {
        format!("\n[[faults]]\nkind = 'command'\ntarget = 'web'\ncommand = '{command}'\n{trigger}")
    };
    let faults = [
        change("sed -i s/h/j/ index.html", &format!("name = 'masked'\n{}", when_succeeded(20))),
        change("sed -i s/o/O/ index.html", &format!("name = 'wrong'\nafter = 'masked'\n{}", when_succeeded(80))),
        change("rm index.html", "when = \"SELECT wrong > 20 FROM summary\""),
    ];
    let text = format!("{}{HTTP}{LONG_TIMEOUT}mask = '^[hj]'{}", web(1), faults.concat());
    let results = env.experiment_until(0.0, &text, &["operations WHERE detail = 'status 403' HAVING count(*) > 20"]);
    let outcomes =
        "SELECT DISTINCT outcome || ':' || ifnull(detail, '') FROM operations WHERE detail IS NOT 'status 404'";
    assert_eq!(results.query_column(outcomes), "ok: wrong:the body differs at byte 3 failed:status 403");
    results.assert_each(
        &format!("operations WHERE {ANSWERED_S} < (SELECT start_s FROM faults WHERE name = 'wrong')"),
        "outcome = 'ok'",
    );
}

#[test]
fn a_workload_that_cannot_keep_up_says_so() {
    if skip_without(NGINX) {
        return;
    }
    let env = TestEnvironment::new();
    let (run, results) = env.attempt(1.0, &(web(1) + &HTTP.replace("200", "9000000")));
    assert_contains_all(&run.stdout, &["could not keep up"]);
    results.assert_each("summary", "NOT kept_up AND abs(operations + unsent - 9000000) < 10");
    let faults = "[[faults]]\nkind = 'pause'\ntarget = 'web'\nfor = '0.5s'";
    let slow = env.experiment(1.0, &format!("{}{HTTP}{LONG_TIMEOUT}connections = 2\n{faults}", web(1)));
    slow.assert_each("summary", "unsent = 0 AND p99_ms > 300");
}

#[test]
fn redis_loses_writes_in_a_crash_unless_it_has_an_append_only_file() {
    if skip_without("redis-server") {
        return;
    }
    let env = TestEnvironment::new();
    let text = format!(
        "{AOF_VARIANTS}{}[workload]\nkind = 'redis'\ntarget = 'redis'\nrate = 400\n{SHORT_SETTLE}",
        redis("--appendonly $AOF")
    );
    let sets = env.experiment(2.5, &format!("{text}{}", crash("redis", 280)));
    let before = sets.query_number(
        "SELECT count(*) FROM operations WHERE variant = 'no' AND outcome = 'ok'
        AND sent_s < (SELECT start_s + 0.1 FROM faults WHERE variant = 'no')",
    );
    sets.assert_each("summary", &format!("iif(variant = 'no', abs(lost_writes - {before}) < 20, lost_writes = 0)"));
    let registers = env.experiment(3.0, &format!("{text}check = 'register'\nkeys = 20{}", crash("redis", 280)));
    registers.assert_each("summary", "linearizable = (variant = 'yes') AND lost_writes ISNULL");
}

#[test]
fn writes_that_cannot_be_read_at_the_end_are_not_counted_as_kept() {
    if skip_without("redis-server") {
        return;
    }
    let env = TestEnvironment::new();
    let rest = "[workload]\nkind = 'redis'\ntarget = 'redis'\n[[faults]]\nkind = 'kill'\ntarget = 'redis'\nat = '0.3s'";
    let (run, results) = env.attempt(0.5, &format!("expect = 'lost_writes = 0'{}{rest}", redis("")));
    assert_contains_all(&run.assert_exit_code(3).stdout, &["no target is left", "redis-1 was killed for good"]);
    results.assert_each("summary", "lost_writes ISNULL");
}

#[test]
fn postgres_keeps_its_commits_through_a_crash() {
    let Some(server) = postgres("") else { return };
    for (check, verdict) in [("set", "lost_writes = 0"), ("register", "linearizable")] {
        let mut env = TestEnvironment::new();
        if check == "set" {
            env.drop_root();
        }
        let workload = format!("[workload]\nkind = 'postgres'\ntarget = 'db'\ncheck = '{check}'");
        let results = env.experiment(5.0, &format!("{server}{workload}\n{LONG_TIMEOUT}{}", crash("db", 60)));
        results.assert_each("summary", &format!("{verdict} AND failed > 0 AND recovery_s NOTNULL"));
    }
}

#[test]
fn etcd_keeps_its_writes_through_a_crash() {
    if skip_without("etcd") {
        return;
    }
    let env = TestEnvironment::new();
    let server = "[nodes.etcd]\nready = { port = 2379 }
        command = '''etcd --election-timeout 100 --heartbeat-interval 10 \\
            --listen-client-urls http://0.0.0.0:2379 --advertise-client-urls http://etcd:2379'''";
    let workloads = "[workloads.set]\nkind = 'etcd'\ntarget = 'etcd'
        [workloads.cas]\nkind = 'etcd'\ntarget = 'etcd'\ncheck = 'register'\ncas = true";
    let results = env.experiment(3.0, &format!("{server}\n{workloads}{}", crash("etcd", 60)));
    results.assert_each("summary", "lost_writes = 0 AND linearizable AND failed > 0 AND ok > 60");
    assert!(results.query_number("SELECT count(*) FROM operations WHERE action = 'cas' AND outcome = 'ok'") > 0.0);
}

/// A shell client for the `command` workload, which performs each request with `redis-cli`.
/// Without `-e`, the refusal of a server that is still loading its data would pass for an acknowledgement.
const CLIENT: &str = r#"
while read -r request; do
    eval "$(echo "$request" | sed 's/[{}"]//g; s/,/ /g; s/:/=/g')"
    case $f in
    add) answer=$(redis-cli -e -h "$TARGET" sadd set "$value") ;;
    members) answer=$(redis-cli -e -h "$TARGET" smembers set) && answer="[$(echo $answer | tr ' ' ,)]" ;;
    write) answer=$(redis-cli -e -h "$TARGET" set "$key" "$value") && answer=null ;;
    read) answer=$(redis-cli -e -h "$TARGET" get "$key") ;;
    esac && echo "{\"type\": \"ok\", \"value\": ${answer:-null}}" || echo '{"type": "info", "error": "no server"}'
done"#;

#[test]
fn a_client_of_the_users_own_gets_the_same_checks() {
    if skip_without("redis-server") {
        return;
    }
    let env = TestEnvironment::new();
    env.write("client.sh", CLIENT);
    let workload =
        "[workload]\nkind = 'command'\ntarget = 'redis'\nrate = 40\ncommand = 'sh $EXPERIMENT_DIR/client.sh'";
    for (check, verdict) in [("set", "lost_writes = 0"), ("register", "linearizable")] {
        let text = format!(
            "{AOF_VARIANTS}{}{workload}\n{SHORT_SETTLE}check = '{check}'{}",
            redis("--appendonly $AOF"),
            crash("redis", 20)
        );
        env.experiment(3.0, &text)
            .assert_each("summary", &format!("({verdict}) = (variant = 'yes') AND ok < operations"));
    }
}

#[test]
fn several_workloads_on_one_redis_each_get_their_own_check_and_measures() {
    if skip_without("redis-server") {
        return;
    }
    let env = TestEnvironment::new();
    let workload = |check, more| {
        format!(
            "[workloads.{check}]\nkind = 'redis'\ntarget = 'redis'\ncheck = '{check}'\n{SHORT_SETTLE}{LONG_TIMEOUT}{more}\n"
        )
    };
    let workloads =
        [workload("counter", ""), workload("queue", ""), workload("set", ""), workload("register", "cas = true")]
            .concat();
    let run = |options, faults: &str| env.attempt(3.0, &format!("{}{workloads}{faults}", redis(options)));

    let halve = "[[faults]]\nkind = 'rate'\nworkload = 'set'\nfactor = 0.5";
    let (intact, results) = run("", halve);
    intact.assert_success();
    results
        .assert_each("workloads", "ifnull(lost_writes = 0, linearizable) AND (operations < 250) = (workload = 'set')");
    results.assert_each("summary", "operations = (SELECT sum(operations) FROM workloads)");
    env.assert_rejected("faultload export ../results/run.db", &["--workload", "counter, queue, set, register"]);
    for check in ["counter", "queue", "set", "register"] {
        let line =
            format!("faultload export ../results/run.db --workload {check} > h.edn && faultload judge --json h.edn");
        assert_contains_all(&env.run(&line).assert_success().stdout, &[check]);
    }

    let (crashed, results) = run("", &crash("redis", 400));
    crashed.assert_exit_code(1);
    results.assert_each("workloads WHERE workload != 'register'", "lost_writes > 0");
    results.assert_each("summary", "lost_writes = (SELECT sum(lost_writes) FROM workloads)");
}
