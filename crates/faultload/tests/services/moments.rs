//! The triggers that aim a fault at a moment: a node's start, a sensor's change, and a file operation.

use crate::experiments::idle;
use crate::support::TestEnvironment;

/// A node that saves a file, syncs it, renames it, empties another and removes a third, and prints each step. After a
/// restart it prints what its directory holds. The fault that fires on the `start` line makes it begin.
const SAVER: &str = r#"
[nodes.a]
setup = "echo old > kept; echo old > emptied; echo old > removed"
command = """
if ! mkdir /run/has-run 2>&-; then echo found $(grep '' * | sort) $(find . -empty -type f); exec sleep 999; fi
until [ -e /run/go ]; do sleep 0.05; done
echo new > draft; echo wrote
sync draft; echo synced
mv draft kept; echo renamed
: > emptied; echo truncated
rm removed; echo removed
exec sleep 999"""
[[faults]]
kind = "command"
target = "a"
at = "500ms"
command = "touch /run/go"
"#;

#[test]
fn a_crash_within_a_file_operation_comes_before_the_next_step_of_the_program() {
    let env = TestEnvironment::new();
    for (kind, trigger, log) in [
        ("kill", "on_disk = 'write'", "found draft:new emptied:old kept:old removed:old"),
        // However long the sync is held up, it never takes effect.
        (
            "power-loss",
            "on_disk = 'sync'\ndisk_path = 'dra*'\nwait = '300ms'",
            "wrote found emptied:old kept:old removed:old",
        ),
        ("kill", "on_disk = 'rename'\ndisk_path = 'kept'", "wrote synced found emptied:old kept:new removed:old"),
        ("kill", "on_disk = 'truncate'", "wrote synced renamed found kept:new removed:old ./emptied"),
        ("kill", "on_disk = 'remove'", "wrote synced renamed truncated found kept:new ./emptied"),
        ("kill", "on_disk = 'sync'\noperations_later = 2", "wrote synced renamed found kept:new removed:old ./emptied"),
    ] {
        let text = format!("{SAVER}[[faults]]\nkind = '{kind}'\nfor = '10ms'\n{trigger}");
        assert_eq!(
            env.experiment_until(0.0, &text, &["logs WHERE line LIKE 'found%'"]).log_of("a-1"),
            log,
            "{trigger}"
        );
    }
}

#[test]
fn no_thread_of_a_killed_node_sees_its_held_sync_fail() {
    let env = TestEnvironment::new();
    // The main thread waits for the disk behind the sync, and so cannot stop the process.
    let node = r#"
[nodes.a]
command = '''exec /usr/bin/python3 -uc "
import ctypes, os, threading, time
if os.path.exists('log'): print('restarted'); time.sleep(999)
log = os.open('log', os.O_CREAT | os.O_WRONLY)
print('started')
while not os.path.exists('/run/go'): time.sleep(0.05)
threading.Timer(0.1, lambda: print('returned', ctypes.CDLL(None).fsync(log))).start()
while True: os.statvfs('.'); time.sleep(0.01)
"'''
ready.log = "started"
[[faults]]
kind = "command"
target = "a"
at = "500ms"
command = "touch /run/go"
"#;
    for fault in ["kind = 'kill'", "kind = 'power-loss'\nentries = false"] {
        let text = format!("{node}[[faults]]\n{fault}\nfor = '10ms'\non_disk = 'sync'\nwait = '300ms'");
        let results = env.experiment_until(0.0, &text, &["logs WHERE line = 'restarted'"]);
        assert_eq!(results.log_of("a-1"), "started restarted", "{fault}");
    }
}

#[test]
fn a_held_operation_goes_on_after_a_fault_that_spares_the_node_and_is_counted() {
    let env = TestEnvironment::new();
    let faults = "[[faults]]\nkind = 'delay'\ndelay = '1ms'\non_disk = 'sync'\nwait = '400ms'
        [[faults]]\nkind = 'kill'\nname = 'other file'\non_disk = 'sync'\ndisk_path = 'other'\noptional = true";
    let results = env.experiment(8.0, &format!("{SAVER}{faults}{}", idle("b", 1)));
    assert_eq!(results.log_of("a-1"), "wrote synced renamed truncated removed");
    assert!(
        results.query_number(
            "SELECT time_s - (SELECT start_s FROM faults WHERE kind = 'delay') FROM logs WHERE line = 'synced'"
        ) > 0.0
    );
    assert!(results.notes().contains("no node made such an operation"));
    assert_eq!(
        results.query_column("SELECT operation || ':' || path FROM disk_operations WHERE node = 'a-1' AND count = 1 AND first_s > 0.5 ORDER BY first_s"),
        "sync:draft rename:kept truncate:emptied remove:removed"
    );
}

#[test]
fn faults_follow_the_exit_the_start_and_the_readiness_of_a_watched_node() {
    let env = TestEnvironment::new();
    let follow = |event| {
        format!("[[faults]]\nkind = 'delay'\ndelay = '1ms'\nname = '{event}'\non_node = '{event}'\non_nodes = 'a'\n")
    };
    let text = format!(
        "[nodes.a]\ncount = 2\ncommand = 'sleep 0.3; echo up; exec sleep 999'\nready.log = 'up'{}{}
        [[faults]]\nkind = 'kill'\nname = 'other'\ntarget = 'b'\nfor = '10ms'
        [[faults]]\nkind = 'kill'\nname = 'crash'\ntarget = 'a-2'\nafter = 'other'\nfor = '100ms'",
        idle("b", 1),
        ["exit", "start", "ready"].map(follow).concat()
    );
    let results = env.experiment_until(0.0, &text, &["faults WHERE name = 'ready'"]);
    let order = results.query_column("SELECT name || ':' || node FROM faults ORDER BY id");
    assert_eq!(order, "other:b-1 crash:a-2 exit:a-2 start:a-2 ready:a-2");
    let since_start = "SELECT max(start_s) - min(start_s) FROM faults WHERE name IN ('start', 'ready')";
    assert!(results.query_number(since_start) > 0.0);
}

#[test]
fn a_fault_hits_the_node_that_has_just_become_the_leader_and_not_one_that_already_was() {
    let env = TestEnvironment::new();
    let text = format!(
        "{}setup = '[ $NODE != a-1 ] || touch leads'
        [sensors.leader]\ncommand = 'ls | wc -l'\nevery = '50ms'\ntimeout = '1m'
        [[faults]]\nkind = 'pause'\non_change = 'leader'
        [[faults]]\nkind = 'command'\nname = 'depose'\ntarget = 'a-1'\nat = '500ms'\ncommand = 'rm leads'
        [[faults]]\nkind = 'command'\ntarget = 'a-3'\nafter = 'depose'\nwait = '300ms'\ncommand = 'touch leads'",
        idle("a", 3)
    );
    let results = env.experiment_until(0.0, &text, &["faults WHERE kind = 'pause'"]);
    assert_eq!(results.query_column("SELECT node FROM faults WHERE kind = 'pause'"), "a-3");
}

#[test]
fn a_node_that_a_fault_keeps_from_getting_ready_has_its_time_once_the_fault_is_lifted() {
    let env = TestEnvironment::new();
    let text = "[nodes.a]\ncommand = 'until [ ! -e /run/blocked ]; do sleep 0.05; done; sleep 0.3; echo up; exec sleep 999'
        ready = { log = 'up', timeout = '4s' }
        [[faults]]\nkind = 'command'\nname = 'block'\ntarget = 'a'\ncommand = 'touch /run/blocked'\nundo = 'rm /run/blocked'
        [[faults]]\nkind = 'kill'\ntarget = 'a'\nafter = 'block'\nfor = '10ms'";
    assert_eq!(env.experiment(6.0, text).log_of("a-1"), "up up");
}

#[test]
fn mistakes_in_these_triggers_name_their_line() {
    let env = TestEnvironment::new();
    for (keys, piece) in [
        ("on_disk = 'flush'", "sync"),
        ("on_node = 'boot'", "start"),
        ("on_change = 'memry'", "did you mean memory"),
        ("on_nodes = 'b'\non_node = 'exit'", "b"),
        ("disk_path = '/etc/passwd'\non_disk = 'sync'", "only the node's directory"),
    ] {
        env.write(
            "experiment.toml",
            format!("duration = '1s'\nnodes.a.command = 'true'\n[[faults]]\nkind = 'kill'\n{keys}"),
        );
        env.assert_rejected("faultload validate experiment.toml", &["line 5", piece]);
    }
}
