//! Limits on a node's processor, memory, processes, open files and devices, on this machine's own cgroups.

use crate::cleanup::{count_run_processes, interfaces_and_mounts};
use crate::experiments::{LAST_FAULT_S, idle};
use crate::support::{TestEnvironment, assert_contains_all, count_cgroups, skip_without_root, wait_until};

/// The `command` of a node that uses all the processor time that it can get.
pub const BUSY_COMMAND: &str = "command = 'while :; do :; done'\n";
/// The group `a`: two nodes that hold 20 MB of memory each.
pub const LARGE_NODES: &str = r#"
    [nodes.a]
    count = 2
    command = '''exec awk 'BEGIN { for (x = "x"; length(x) < 1e6; x = x x); for (i = 0; i < 20; i++) all[i] = x i
        print "full"; fflush(); system("exec sleep 999") }' '''
    ready = { log = "full", timeout = "2m" }
    "#;

/// The `command` of a node that uses all the processor time that it can get, and logs each change of its quota.
const QUOTA_REPORTER: &str = "command = '. $EXPERIMENT_DIR/own_cgroup.sh; report_cpu_share'\nready.log = '.'\n";

// A busy machine can give a node any amount less than its quota. So these tests bound the time that a node gets only
// from above, and otherwise read the quota that is in force and the kernel's count of throttling.

#[test]
fn a_cpu_limit_of_20_percent_holds_its_node_to_that_and_does_not_limit_another() {
    if skip_without_root() {
        return;
    }
    let env = TestEnvironment::new();
    env.copy_program("own_cgroup.sh");
    // The neighbour has a cgroup too, for a fault that never fires.
    let faults = "[[faults]]\nkind = 'cpu'\ntarget = 'a-1'\nlimit = '20%'\nfor = '3.2s'
        [[faults]]\nkind = 'cpu'\ntarget = 'a-2'\nlimit = '20%'\nat = '1h'\noptional = true";
    let text = format!("[nodes.a]\ncount = 2\n{QUOTA_REPORTER}{faults}");
    let results = env.experiment_until(
        0.0,
        &text,
        &["faults WHERE end_s NOTNULL", "logs WHERE node = 'a-1' HAVING count(*) = 3"],
    );
    assert_eq!([results.log_of("a-1"), results.log_of("a-2")], ["unlimited 20% unlimited", "unlimited"]);
    let mean = results.query_number(
        "SELECT avg(value) FROM samples JOIN faults USING (node) WHERE sensor = 'cpu' AND time_s < start_s + 3.1
        AND time_s > (SELECT time_s + 0.7 FROM logs WHERE line = '20%')",
    );
    assert!(mean < 0.22, "{mean}");
    results.assert_each("faults", "evidence GLOB 'limited to 20% of a core; *nr_throttled rose by [1-9]*'");
}

#[test]
fn a_cpu_limit_ramps_in_steps_and_added_load_uses_up_the_nodes_own_quota() {
    if skip_without_root() {
        return;
    }
    let env = TestEnvironment::new();
    env.copy_program("own_cgroup.sh");
    let faults = "[[faults]]\nkind = 'cpu'\ntarget = 'a-1'\nfrom = '30%'\nlimit = '10%'\nover = '4s'\nsteps = 2
        [[faults]]\nkind = 'cpu-load'\ntarget = 'a-2'\nlimit = '30%'\nworkers = 9";
    let samples_at_the_limit =
        "samples WHERE sensor = 'cpu' AND time_s > (SELECT time_s + 0.7 FROM logs WHERE line = '10%')";
    let results = env.experiment_until(
        0.0,
        &format!("[nodes.a]\ncount = 2\n{QUOTA_REPORTER}{faults}"),
        &[&format!("{samples_at_the_limit} AND node = 'a-1' HAVING count(*) >= 3")],
    );
    assert_eq!([results.log_of("a-1"), results.log_of("a-2")], ["unlimited 30% 20% 10%", "unlimited 30%"]);
    results.assert_each(
        "logs JOIN faults USING (node) WHERE node = 'a-1' AND line != 'unlimited'",
        "time_s - start_s >= (30 - CAST(line AS INT)) / 5",
    );
    let mean =
        |node| results.query_number(&format!("SELECT avg(value) FROM {samples_at_the_limit} AND node = '{node}'"));
    assert!(mean("a-1") < 0.13 && mean("a-2") < 0.12, "{} and {}", mean("a-1"), mean("a-2"));
}

/// The keys of three faults that each make the kernel's out-of-memory killer end one of the [`LARGE_NODES`].
pub const FATAL_MEMORY_FAULTS: [&str; 3] = [
    "kind = 'memory'\nfrom = '60MiB'\nlimit = '8MiB'\nover = '1s'",
    "kind = 'leak'\nlimit = '60MiB'\nspeed = '60MiB'",
    "kind = 'oom'",
];

#[test]
fn a_shrinking_limit_a_leak_and_exhaustion_kill_the_target_alone() {
    if skip_without_root() {
        return;
    }
    let env = TestEnvironment::new();
    for fault in FATAL_MEMORY_FAULTS {
        let results = env.experiment(3.5, &format!("{LARGE_NODES}[[faults]]\ntarget = 'a-1'\n{fault}"));
        results.assert_each("faults", "applied AND evidence GLOB '*oom_kill rose by [12]'");
        results.assert_each("nodes", "iif(node = 'a-1', ifnull(memory, 0) < 5e6, up AND memory > 20e6)");
    }
    for fault in
        ["kind = 'oom'", "kind = 'leak'\nlimit = '24MiB'\nspeed = '200MiB'", "kind = 'memory'\nlimit = '64KiB'"]
    {
        let tiny = env.experiment(2.0, &format!("{}[[faults]]\ntarget = 'a'\nat = '0.1s'\n{fault}", idle("a", 1)));
        tiny.assert_each("nodes, faults", "applied AND NOT up");
    }
    let results =
        env.experiment(0.5, &format!("{LARGE_NODES}[[faults]]\ntarget = 'a'\nkind = 'memory'\nlimit = '60MiB'"));
    results.assert_each("faults", "evidence LIKE '%oom_kill rose by 0'");
}

#[test]
fn processes_and_open_files_are_refused_while_their_limits_last() {
    if skip_without_root() {
        return;
    }
    let env = TestEnvironment::new();
    let node = r#"[nodes.a]
        command = '''exec perl -e '$| = 1; while (1) { select undef, undef, undef, 0.05; my $child = fork; exit if $child eq 0;
            wait; my @all = grep { $_ } map { open my $file, "/dev/null"; fileno $file && $file } 1..20;
            print defined $child ? "forks" : "barren", " ", 0 + @all, "\n" }' '''
        ready = { log = "forks" }
        [[faults]]
        kind = "processes"
        target = "a"
        limit = 1
        name = "first"
        for = "1s"
        [[faults]]
        kind = "open-files"
        target = "a"
        limit = 10
        after = "first"
        on_log = "^forks"
        for = "1s""#;
    let recovered = format!("logs WHERE line = 'forks 20' AND time_s > {LAST_FAULT_S}");
    let results = env.experiment_until(0.0, node, &["faults HAVING count(end_s) = 2", &recovered]);
    let changes =
        "SELECT line FROM (SELECT line, lag(line) OVER (ORDER BY id) AS last FROM logs) WHERE line IS NOT last";
    assert_eq!(results.query_column(changes), "forks 20 barren 20 forks 20 forks 7 forks 20");
}

#[test]
fn a_device_comes_and_goes_for_an_ordinary_user_too() {
    let mut env = TestEnvironment::new();
    env.drop_root();
    let rest = "[sensors.there]\nevery = '50ms'\ncommand = 'head -c 1 /dev/urandom | wc -c'
        [[faults]]\nkind = 'device'\ntarget = 'a-1'\ndevice = '/dev/urandom'
        at = '0.5s'\nevery = '1.6s'\nfor = '0.8s'\ntimes = 2";
    let is_back = format!("samples WHERE sensor = 'there' AND node = 'a-1' AND value = 1 AND time_s > {LAST_FAULT_S}");
    let results = env.experiment_until(0.0, &(idle("a", 2) + rest), &["faults HAVING count(end_s) = 2", &is_back]);
    let changes = "SELECT value FROM (SELECT value, lag(value) OVER (ORDER BY time_s) AS last FROM samples
        WHERE sensor = 'there' AND node = 'a-1') WHERE value IS NOT last";
    assert_eq!(results.query_column(changes), "1 0 1 0 1");
    results.assert_each("samples WHERE sensor = 'there' AND node = 'a-2'", "value = 1");
    assert_contains_all(&results.query_column("SELECT evidence FROM faults"), &["No such device"]);
}

#[test]
fn a_fault_that_needs_more_than_the_user_has_stops_the_run_before_it_starts() {
    if skip_without_root() {
        return;
    }
    let mut env = TestEnvironment::new();
    for (name, fault) in [("cpu", "kind = 'cpu'\nlimit = 0.5"), ("disk", "kind = 'power-loss'")] {
        env.write(name, format!("duration = '1s'{}[[faults]]\ntarget = 'a'\n{fault}", idle("a", 1)));
    }
    env.drop_root();
    env.assert_rejected("faultload run cpu", &["line 5", "cgroup", "as root"]);
    if env.run("test -w /dev/fuse").status != Some(0) {
        env.assert_rejected("faultload run disk", &["line 5", "/dev/fuse", "as root"]);
    }
}

#[test]
fn no_cgroup_or_mount_is_left_after_a_run_or_after_sigkill_of_its_whole_group() {
    if skip_without_root() {
        return;
    }
    let (env, before) = (TestEnvironment::new(), interfaces_and_mounts());
    let faults = [
        "'cpu'\nlimit = 0.1",
        "'leak'\nlimit = '1GiB'\nspeed = '1MiB'",
        "'slow-disk'\ndelay = '1h'",
        "'clock'\njump = '1s'",
    ];
    let faults = faults.map(|kind| format!("[[faults]]\ntarget = 'a'\nkind = {kind}\n")).concat();
    let node = "[nodes.a]\ncount = 2\ncommand = 'while :; do date > now; done'";
    env.write("experiment.toml", format!("vars.TIME = '1m'\nduration = '$TIME'\n{node}\n{faults}"));
    // The delays wait for no event: they spread the kills over the start of a run.
    for delay in [5, 15, 30, 60, 120, 600] {
        let run = env.spawn("faultload run experiment.toml");
        std::thread::sleep(std::time::Duration::from_millis(delay));
        let tool = run.id();
        wait_until("it has cgroups", || delay < 600 || count_cgroups(tool) > 0);
        env.run(&format!("kill -KILL -{tool}")).assert_success();
        wait_until("all is gone", || count_run_processes(&env) == 0);
        assert_eq!((count_cgroups(tool), interfaces_and_mounts()), (0, before.clone()));
    }
    let run = env.spawn("faultload run experiment.toml --set TIME=300ms");
    let tool = run.id();
    run.wait().assert_success();
    assert_eq!(count_cgroups(tool), 0);
}

#[test]
fn a_node_that_raises_its_limit_on_open_files_is_held_to_the_fault_again() {
    let node = "[nodes.a]\ncommand = '''await() { until [ $(ulimit -n) $1 30 ]; do sleep 0.02; done; }
        await =; ulimit -Sn 900; await =; ulimit -n; await !=; ulimit -n; sleep 99'''";
    let fault = "[[faults]]\nkind = 'open-files'\ntarget = 'a'\nlimit = 30\nfor = '2s'";
    let env = TestEnvironment::new();
    let results = env.experiment_until(0.0, &format!("{node}\n{fault}"), &["logs HAVING count(*) = 2"]);
    assert_eq!(results.log_of("a-1"), "30 900");
}

#[test]
fn a_ramp_that_the_run_cuts_short_says_how_far_it_came() {
    let fault = "[[faults]]\nkind = 'open-files'\ntarget = 'a'\nfrom = 900\nlimit = 100\nover = '1m'\nsteps = 2";
    let env = TestEnvironment::new();
    let results = env.experiment(0.2, &(idle("a", 1) + fault));
    results.assert_each("faults", "evidence LIKE '%had come only to 900 open files'");
}

#[test]
fn commands_run_while_the_null_device_is_missing() {
    let faults = "[[faults]]\nkind = 'device'\ntarget = 'a'\nname = 'main'\ndevice = '/dev/null'
        [[faults]]\nkind = 'command'\ntarget = 'a'\nafter = 'main'\ncommand = '! cat /dev/null'";
    TestEnvironment::new().experiment(2.0, &(idle("a", 1) + faults)).assert_each("faults", "applied");
}
