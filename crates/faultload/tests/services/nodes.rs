//! Nodes start in order, each on a host of its own.

use crate::experiments::idle;
use crate::support::{TestEnvironment, assert_contains_all, skip_without};

#[test]
fn each_node_has_its_own_name_address_files_and_processes() {
    for is_unprivileged in [false, true] {
        let mut env = TestEnvironment::new();
        env.write(
            "node.sh",
            r#"echo "$NODE $NODE_INDEX $(hostname) $GREETING $(cat own) $(cat "$EXPERIMENT_DIR/shared")"
            test "$PWD" = "$NODE_DIR" && getent hosts "$NODE" | grep -q "^$NODE_IP " && getent hosts a-2 >/dev/null &&
            echo "$(grep -slx sleep /proc/*/comm | wc -l) asleep"; exec sleep 999"#,
        );
        if is_unprivileged {
            env.drop_root();
        }
        // a-2 starts later, so that it would see a-1's sleep if they shared their processes.
        let nodes = r#"vars = { GREETING = "it's $PRICE" }
            [nodes.a]
            count = 2
            setup = ['echo $NODE > own', 'echo $NODE >> $EXPERIMENT_DIR/shared']
            command = 'sleep 0.$NODE_INDEX; . $EXPERIMENT_DIR/node.sh'
            ready = { log = 'asleep' }"#;
        let results = env.experiment(0.2, nodes);
        assert_eq!(results.log_of("a-2"), "a-2 2 a-2 it's $PRICE a-2 a-2 0 asleep");
        assert!(!env.path("shared").exists());
    }
}

#[test]
fn a_group_starts_when_those_before_it_are_ready() {
    let env = TestEnvironment::new();
    let nodes = "[nodes.app]\nafter = ['db']\ncommand = 'echo app; exec sleep 999'\nready.log = 'app'
        [nodes.db]\ncommand = 'sleep 0.5; echo db; touch up; exec sleep 999'\nready = { command = 'test -e up' }";
    assert_eq!(env.experiment(0.3, nodes).query_column("SELECT line FROM logs ORDER BY id"), "db app");
}

#[test]
fn a_node_that_never_gets_ready_is_reported_with_the_end_of_its_log() {
    let env = TestEnvironment::new();
    for (keys, pieces) in [
        (
            "command = 'seq 100; echo no config >&2; exec sleep 99'\nready = { port = 80, timeout = '2s' }",
            ["a-1 was not ready within 2s", "nothing listens on port 80", "100\n    no config"],
        ),
        ("command = 'no-such-server'\nready = { port = 80 }", ["a-1", "exit 127", "no-such-server: not found"]),
        ("command = 'sleep 9'\nsetup = 'echo disk full; exit 3'", ["a-1 could not be set up", "exit 3", "disk full"]),
        ("command = 'sleep 0.3; echo oops; exit 4'", ["a-1 ended with exit 4", "before any fault", "oops"]),
    ] {
        assert_contains_all(&env.attempt(20.0, &format!("[nodes.a]\n{keys}")).0.assert_exit_code(2).stderr, &pieces);
    }
}

#[test]
fn a_server_that_listens_only_on_its_loopback_is_told_so() {
    if skip_without("redis-server") {
        return;
    }
    let node = "[nodes.a]\ncommand = 'redis-server --bind 127.0.0.1'\nready = { port = 6379, timeout = '4s' }";
    assert_contains_all(&TestEnvironment::new().attempt(1.0, node).0.assert_exit_code(2).stderr, &["loopback only"]);
}

#[test]
fn restart_policies_go_by_how_a_node_ended() {
    let env = TestEnvironment::new();
    let node = |(name, policy, status)| {
        format!(
            "[nodes.{name}]\nrestart = '{policy}'\nrestart_delay = '50ms'
            command = 'echo life; test -e old && exec sleep 999; touch old; sleep 0.2; exit {status}'\n"
        )
    };
    let nodes = [("a", "always", 0), ("b", "on-failure", 1), ("c", "on-failure", 0), ("d", "never", 0)].map(node);
    let events = ["logs HAVING count(*) >= 6", "nodes HAVING sum(up = (node_group IN ('a', 'b'))) = 4"];
    let results = env.experiment_until(1.5, &nodes.concat(), &events);
    assert_eq!(results.query_column("SELECT count(*) FROM logs GROUP BY node"), "2 2 1 1");
    assert_eq!(results.query_column("SELECT up FROM nodes ORDER BY node"), "1 1 0 0");
}

#[test]
fn a_daemon_is_up_until_its_last_process_ends() {
    let env = TestEnvironment::new();
    let node = "[nodes.a]\ncommand = 'setsid sleep 999 &'\n[[faults]]\nkind = 'kill'\ntarget = 'a'\nat = '0.7s'";
    let results = env.experiment_until(
        0.0,
        node,
        &["faults WHERE applied", "samples WHERE sensor = 'up' AND value = 0 HAVING count(*) >= 2"],
    );
    results.assert_each("samples, faults WHERE sensor = 'up' AND time_s < start_s", "value = 1");
    results.assert_each("nodes", "up = 0");
}

#[test]
fn a_node_runs_as_its_user() {
    for is_unprivileged in [false, true] {
        let mut env = TestEnvironment::new();
        if is_unprivileged {
            env.drop_root();
        }
        let node = "[nodes.a]\nuser = 'daemon'\ncommand = 'touch mine && id -un && sleep 9'\nready = { log = '.' }";
        assert_eq!(env.experiment(0.1, node).log_of("a-1"), "daemon");
    }
}

#[test]
fn a_node_can_reach_no_other_network_and_change_no_real_file() {
    let env = TestEnvironment::new();
    env.write("precious", "data");
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let node = format!(
        "[nodes.a]\nready = {{ log = 'done' }}\ncommand = '''rm $EXPERIMENT_DIR/precious
        bash -c 'echo > /dev/tcp/127.0.0.1/{}'; grep -c 'eth0.00000000' /proc/net/route; echo done; sleep 9'''",
        listener.local_addr().unwrap().port()
    );
    assert_contains_all(&env.experiment(0.1, &node).log_of("a-1"), &["refused", "0 done"]);
    assert!(env.path("precious").exists());
}

#[test]
fn a_hundred_and_fifty_nodes_come_up() {
    let env = TestEnvironment::new();
    assert_eq!(env.experiment(0.1, &idle("n", 150)).query_number("SELECT sum(up) FROM nodes"), 150.0);
}
