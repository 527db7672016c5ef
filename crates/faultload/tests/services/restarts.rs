//! A fault follows its node through restarts and reaches processes that come later, or else its row ends.

use crate::experiments::{APPLIED_MARKER, APPLIED_S, idle};
use crate::support::{TestEnvironment, skip_without, skip_without_root};
use AtRestart::{Acts, Ends, IsOver, StaysMember};

/// What a kind of fault does when its node is restarted.
enum AtRestart {
    /// The fault still acts; holds a shell command that succeeds on the node only while it does.
    Acts(&'static str),
    /// The fault's row ends with the restart.
    Ends,
    /// The fault takes no time, so that its row has ended anyway.
    IsOver,
    /// The node, which was spare, runs again, and the fault's row goes on.
    StaysMember,
}

/// Every kind of fault, with its keys and what a restart does to it.
const KINDS: &[(&str, &str, AtRestart)] = &[
    ("cpu", "limit = '50%'", Acts("cpu_share; [ $share = 50% ]")),
    (
        "cpu-load",
        "limit = '20%'; workers = 1",
        Acts("sed 's|.*|/proc/&/comm|' $(cgroup_dir cpu)/cgroup.procs | xargs grep -sqx faultload"),
    ),
    ("memory", "limit = '100MiB'", Acts("[ $(cgroup_value memory memory.limit_in_bytes memory.max) = 104857600 ]")),
    ("oom", "for = '1h'", Ends),
    ("leak", "limit = '1GiB'; speed = '1KiB'", Ends),
    ("device", "device = '/dev/zero'", Acts("! head -c 1 /dev/zero > /dev/null")),
    ("io", "limit = '4KiB/s'", Acts("is_slow dd if=/dev/zero of=new bs=4096 count=1")),
    ("processes", "limit = 50", Acts("[ $(cgroup_value pids pids.max none) = 50 ]")),
    ("open-files", "limit = 64", Acts("[ $(ulimit -n) = 64 ]")),
    ("disk-full", "", Acts("rm -f new; sync; ! head -c 99999 /dev/zero > new || ! rm new")),
    ("read-only", "", Acts("! touch new")),
    ("slow-disk", "delay = '1s'; on = 'write'", Acts("is_slow dd if=/dev/zero of=new bs=4096 count=1")),
    ("disk-error", "path = 'data'", Acts("! cat data")),
    ("bad-blocks", "path = 'data'", Acts("! cat data")),
    ("corrupt-reads", "", Acts("! grep -qx hello data")),
    ("lost-disk", "", Acts("! cat $NODE_DIR/data")),
    ("power-loss", "for = '1h'", Ends),
    ("clock", "offset = '+100h'", Acts("[ $(date +%s) -gt $(($(stat -c %Y data) + 99 * 3600)) ]")),
    ("delete", "path = 'data'; for = '1h'", Acts("! cat data")),
    ("corrupt-file", "path = 'data'; for = '1h'", Acts("! grep -qx hello data")),
    ("misconfigure", "path = 'data'; replace = 'hello'; with = 'bye'; for = '1h'", Acts("grep -qx bye data")),
    ("restart", "", IsOver),
    ("kill", "for = '1h'", Ends),
    ("stop", "for = '1h'", Ends),
    ("pause", "for = '1h'", Ends),
    ("join", "for = '1h'", StaysMember),
    ("leave", "for = '1h'", Ends),
    ("churn", "", IsOver),
    ("partition", "peers = 'echo'", Acts("link silent")),
    ("delay", "peers = 'echo'; delay = '300ms'", Acts("link slow")),
    ("jitter", "peers = 'echo'; jitter = '500ms'", Acts("link slow")),
    ("loss", "peers = 'echo'; loss = '100%'", Acts("link silent")),
    ("duplication", "peers = 'echo'; duplication = '100%'", Acts("link duplicated")),
    ("reordering", "peers = 'echo'; reordering = '50%'; delay = '20ms'", Acts("link reordered")),
    ("corruption", "peers = 'echo'; corruption = '100%'", Acts("link silent")),
    ("bandwidth", "peers = 'echo'; bandwidth = '100kbit'", Acts("link slow")),
    ("congestion", "peers = 'echo'; bandwidth = '200kbit'; traffic = '80%'", Acts("link slow")),
    ("rate", "rate = 0", Acts("before=$(wc -l < requests); sleep 1; [ $(wc -l < requests) = $before ]")),
    ("flip", "", IsOver),
    ("syscall", "calls = 'write'; path = 'data'", Acts("! echo more >> data")),
    ("message", "port = 80; protocol = 'http'; action = 'delay'; delay = '500ms'", Acts("link slow-request")),
    ("tls", "port = 80; problem = 'stall'; delay = '500ms'", Acts("link slow-hello")),
    ("dns", "problem = 'no-such-name'", Acts("! getent hosts echo")),
    ("command", "command = 'touch made'; undo = 'rm made'", Acts("test -e made")),
];

/// The script of each node, which defines `probe` first. In its first life it waits until the probe fails, and prints
/// `calm`. In a later one it prints `restarted`, waits until the probe succeeds, and prints `acts`.
const NODE_SCRIPT: &str = r#"
. $EXPERIMENT_DIR/own_cgroup.sh
link() { /usr/bin/python3 -S $EXPERIMENT_DIR/link_probe.py $1; }
is_slow() { start=$(date +%s%N); "$@"; [ $(($(date +%s%N) - start)) -gt 900000000 ]; }
[ $NODE = on-rate-1 ] && { /usr/bin/python3 -m http.server 80 2>> requests & touch requests; }
if mkdir /run/has-run 2> /dev/null; then
    while probe > /dev/null 2>&1; do sleep 0.1; done
    echo calm
else
    echo restarted
    until probe > /dev/null 2>&1; do sleep 0.5; done
    echo acts
fi
exec sleep 999
"#;

#[test]
fn every_kind_of_fault_has_a_row_in_the_table_of_restarts() {
    assert_eq!(Vec::from_iter(KINDS.iter().map(|(kind, ..)| *kind)), Vec::from_iter(experiment::fault_kind_names()));
}

#[test]
fn every_kind_of_fault_still_acts_after_a_restart_or_its_row_ends() {
    if skip_without_root() || skip_without("/usr/bin/python3") {
        return;
    }
    let env = TestEnvironment::new();
    env.copy_program("own_cgroup.sh");
    env.copy_program("link_probe.py");
    let mut text = format!(
        "sample_every = '5s'
        [nodes.echo]\ncommand = 'exec /usr/bin/python3 $EXPERIMENT_DIR/link_probe.py serve'\nready.log = 'serving'
        [workload]\nkind = 'http'\ntarget = 'on-rate'\nrate = 5
        [[faults]]\nkind = 'command'\nname = 'begin'\ntarget = 'echo'\ncommand = 'true'
        when = \"SELECT count(*) = {} FROM logs WHERE line = 'calm'\"\n",
        KINDS.len()
    );
    let mut events = Vec::new();
    for (kind, keys, at_restart) in KINDS {
        let probe = if let Acts(probe) = at_restart { probe } else { "false" };
        env.write(&format!("{kind}.sh"), format!("probe() {{ {probe}; }}\n{NODE_SCRIPT}"));
        let is_spare = matches!(at_restart, StaysMember);
        let node = format!("on-{kind}-{}", 1 + u8::from(is_spare));
        let (target, ready) = if *kind == "rate" {
            (String::new(), "ready = { port = 80, timeout = '2m' }")
        } else {
            (format!("target = '{node}'"), "")
        };
        text += &format!(
            "[nodes.on-{kind}]\nspare = {}\nafter = 'echo'\nsetup = 'echo hello > data'\n{ready}
            command = '. $EXPERIMENT_DIR/{kind}.sh'
            [[faults]]\nkind = '{kind}'\nname = '{kind}'\n{target}\nafter = 'begin'\n{}
            [[faults]]\nkind = 'restart'\nname = 'after {kind}'\ntarget = '{node}'\non_fault = '{kind}'\n",
            u8::from(is_spare),
            keys.replace("; ", "\n")
        );
        let (line, row) = match at_restart {
            Acts(_) => ("line = 'acts'", "fault.end_s ISNULL"),
            Ends => ("line = 'restarted'", "fault.end_s BETWEEN restart.start_s AND time_s"),
            IsOver => ("line = 'restarted'", "fault.end_s NOTNULL"),
            StaysMember => ("line IN ('calm', 'restarted')", "fault.end_s ISNULL"),
        };
        events.push(format!(
            "logs, faults AS fault, faults AS restart WHERE fault.name = '{kind}' AND restart.name = 'after {kind}'
            AND fault.applied AND restart.applied AND logs.node = '{node}' AND time_s > restart.start_s AND {line} AND {row}"
        ));
    }
    env.experiment_until(0.0, &text, &Vec::from_iter(events.iter().map(String::as_str)));
}

#[test]
fn not_one_call_succeeds_between_a_restart_and_the_return_of_a_syscall_fault() {
    let mut env = TestEnvironment::new();
    env.drop_root();
    let text = format!(
        "[nodes.a]\nrestart = 'on-failure'\nrestart_delay = '10ms'\nready.log = 'first'
        command = 'echo x >> data && echo first; while echo x >> data; do sleep 0.05; done 2>&-; echo failed; exit 1'
        [[faults]]\nkind = 'syscall'\nname = 'main'\ntarget = 'a'\ncalls = 'write'\npath = 'data'{APPLIED_MARKER}"
    );
    let results = env.experiment_until(
        0.0,
        &text,
        &[&format!("logs WHERE line = 'failed' AND time_s > {APPLIED_S} HAVING count(*) > 10")],
    );
    assert_eq!(results.query_number("SELECT count(*) FROM logs WHERE line = 'first'"), 1.0);
}

#[test]
fn what_a_fault_command_leaves_running_comes_under_the_nodes_faults() {
    if skip_without_root() {
        return;
    }
    let env = TestEnvironment::new();
    env.copy_program("own_cgroup.sh");
    // The daemon leaves its session, and reports through a file once each of three faults has reached it.
    env.write(
        "daemon.sh",
        ". $EXPERIMENT_DIR/own_cgroup.sh; echo $$ > pid
        until [ $(cgroup_value pids pids.max none) = 50 ] && [ $(ulimit -n) = 64 ] && ! echo x >> data; do sleep 0.05; done
        touch reached; exec sleep 999",
    );
    let faults = [
        "kind = 'processes'\nname = '1'\nlimit = 50",
        "kind = 'open-files'\nname = '2'\nafter = '1'\nlimit = 64",
        "kind = 'syscall'\nname = '3'\nafter = '2'\ncalls = 'write'\npath = 'data'",
        "kind = 'command'\nafter = '3'\ncommand = 'setsid sh $EXPERIMENT_DIR/daemon.sh > /dev/null 2>&1 &'",
        "kind = 'kill'\nwhen = 'SELECT daemon = 2 FROM nodes'\nwait = '100ms'",
    ];
    let faults = faults.map(|keys| format!("[[faults]]\ntarget = 'a'\n{keys}\n")).concat();
    let sensor = "[sensors.daemon]\nevery = '100ms'\ncommand = 'ls -d reached /proc/$(cat pid)/cwd 2>&- | wc -l'
        [[faults]]\nkind = 'command'\nname = 'is gone'\ntarget = 'a'\nwhen = 'SELECT NOT up FROM nodes'
        command = 'while kill -0 $(cat pid); do sleep 0.05; done'\n";
    env.experiment_until(0.0, &(idle("a", 1) + sensor + &faults), &["faults WHERE name = 'is gone' AND applied"]);
}

#[test]
fn a_fault_at_the_very_start_finds_every_node_running() {
    let kinds = ["kill", "stop", "pause", "flip", "restart"];
    let text = kinds.map(|kind| format!("{}[[faults]]\nkind = '{kind}'\ntarget = '{kind}'\n", idle(kind, 6))).concat();
    let env = TestEnvironment::new();
    env.experiment_until(0.0, &text, &["faults HAVING count(*) = 30"]).assert_each("faults", "applied");
}
