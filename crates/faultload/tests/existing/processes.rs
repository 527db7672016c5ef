//! Experiments on a process that is already running, in the machine's own network namespace.

use crate::experiments::when_succeeded;
use crate::harness::{fault, has_empty_journal, process_state, start_run};
use crate::support::{TestEnvironment, assert_contains_all, skip_without, skip_without_root, wait_until};
use std::net::TcpListener;

/// A Redis server on the loopback, which is killed when this value is dropped.
pub struct Redis<'a> {
    env: &'a TestEnvironment,
    pub port: u16,
    pub command: String,
}

impl<'a> Redis<'a> {
    /// Chooses the server's port and command line, without starting it. Returns `None` if the test has to be skipped.
    pub fn new(env: &'a TestEnvironment) -> Option<Self> {
        let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        let pid_file = env.path("redis.pid").display().to_string();
        let command = format!(
            "redis-server --bind 127.0.0.1 --port {port} --appendonly yes --daemonize yes --pidfile {pid_file}"
        );
        (!skip_without_root() && !skip_without("redis-server")).then_some(Self { env, port, command })
    }

    fn started(env: &'a TestEnvironment) -> Option<Self> {
        let redis = Self::new(env)?;
        env.run(&redis.command).assert_success();
        redis.wait_until_started();
        Some(redis)
    }

    pub fn wait_until_started(&self) {
        wait_until("it answers", || self.cli("ping") == "PONG");
    }

    /// Sends the server a command with `redis-cli`, and returns the reply.
    pub fn cli(&self, words: &str) -> String {
        self.env.run(&format!("redis-cli -p {} {words}", self.port)).stdout.trim().into()
    }

    pub fn pid(&self) -> String {
        std::fs::read_to_string(self.env.path("redis.pid")).unwrap().trim().into()
    }

    /// Returns the end of the server's `[nodes]` table, followed by a `[workload]` table that targets it.
    pub fn workload(&self) -> String {
        format!("\nready.port = {0}\n[workload]\nkind = 'redis'\ntarget = 'redis'\nport = {0}\n", self.port)
    }
}

impl Drop for Redis<'_> {
    fn drop(&mut self) {
        self.env.run("kill -9 $(cat redis.pid)");
    }
}

#[test]
fn writes_fail_in_a_running_redis_which_runs_normally_afterwards() {
    let env = TestEnvironment::new();
    let Some(redis) = Redis::started(&env) else { return };
    let (pid, before) = (redis.pid(), process_state(&env, &redis.pid()));
    let node = format!("[nodes.redis]\npid = {pid}{}", redis.workload());
    let failing = fault("syscall", "redis", "calls = 'write'; path = '*.aof'; errors = 'ENOSPC'");
    let results = env.experiment(3.0, &format!("{node}{failing}at = '0.5s'\nfor = '1s'"));
    results.assert_each("faults", "applied AND evidence LIKE '%calls failed, the first write(%.aof) with ENOSPC'");
    assert_contains_all(&results.query_column("SELECT DISTINCT detail FROM operations"), &["MISCONF"]);
    results.assert_each("summary", "lost_writes = 0 AND ok > 0");
    let is_normal = || {
        wait_until("it takes writes", || redis.cli("set key value") == "OK");
        assert_eq!((redis.pid(), process_state(&env, &pid)), (pid.clone(), before.clone()));
        env.run(&format!("! grep 'TracerPid:.[1-9]' /proc/{pid}/task/*/status")).assert_success();
    };
    is_normal();

    let limits = fault("cpu", "redis", "limit = '50%'") + &fault("memory", "redis", "limit = '1GiB'");
    let run = start_run(&env, &format!("duration = '1h'\n{node}{failing}{limits}"), 3);
    wait_until("it assert_refused writes", || redis.cli("set key value").contains("MISCONF"));
    assert_contains_all(&process_state(&env, &pid), &["/redis-1\n", "1073741824"]);
    run.signal_and_wait("KILL");
    is_normal();
    assert!(has_empty_journal(&env));
}

#[test]
fn a_process_with_a_pid_file_is_killed_and_started_again_and_outlives_the_run() {
    let env = TestEnvironment::new();
    let Some(redis) = Redis::started(&env) else { return };
    let (first, before) = (redis.pid(), process_state(&env, &redis.pid()));
    let node = format!("[nodes.redis]\npid_file = 'redis.pid'\ncommand = '{}'{}", redis.command, redis.workload());
    let faults = fault("kill", "redis", "at = '0.3s'; for = '0.5s'") + &fault("cpu", "redis", "limit = '90%'");
    let results = env.experiment(2.0, &(node + &faults));
    results.assert_each("faults WHERE kind = 'kill'", "evidence = '1 process killed; started' AND downtime_s >= 0.5");
    results.assert_each("summary", "lost_writes = 0");
    assert!(redis.pid() != first && redis.cli("ping") == "PONG");
    assert_eq!(process_state(&env, &redis.pid()), before);
}

#[test]
fn the_data_of_an_earlier_run_neither_hides_a_lost_write_nor_spoils_a_history() {
    let env = TestEnvironment::new();
    let Some(redis) = Redis::started(&env) else { return };
    let node = format!("[nodes.redis]\npid = {}{}", redis.pid(), redis.workload());
    for _ in 0..2 {
        env.experiment(0.5, &format!("{node}check = 'register'\nkeys = 8")).assert_each("summary", "linearizable");
    }
    env.experiment(1.0, &node).assert_each("summary", "lost_writes = 0 AND ok > 0");
    redis.cli("copy faultload:set backup");
    let restore =
        format!("{}; command = 'redis-cli -p {} copy backup faultload:set replace'", when_succeeded(40), redis.port);
    let text = format!("allow = 'lost_writes'\n{node}settle = '1s'\n{}", fault("command", "redis", &restore));
    env.experiment(2.5, &text).assert_each("summary", "lost_writes > 0 AND unexpected_values = 0");
}

#[test]
fn a_process_that_dies_of_a_limit_leaves_the_run_to_finish() {
    if skip_without_root() {
        return;
    }
    let env = TestEnvironment::new();
    let sleeper = env.spawn("sleep 999");
    let faults = fault("oom", "it", "after = 'files'") + &fault("open-files", "it", "name = 'files'; limit = 9");
    let results = env.experiment(3.0, &format!("[nodes.it]\npid = {}{faults}", sleeper.id()));
    assert_eq!(sleeper.wait().status, None);
    // A small victim frees so little that the kernel may go on to the process that takes the memory.
    results.assert_each("faults WHERE kind = 'oom'", "evidence GLOB '*oom_kill rose by [12]*'");
    results.assert_each("about", "finished");
    assert!(has_empty_journal(&env));
}
