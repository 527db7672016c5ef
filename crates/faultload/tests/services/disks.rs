//! Faults of a node's disk.

use crate::experiments::{postgres, redis, when_succeeded};
use crate::support::{TestEnvironment, TestResultsFile, assert_contains_all, skip_without, skip_without_root};

/// Returns a brief fault of the kind in the variable `KIND`, which fires after so many more successful operations.
fn crash(target: &str, successes: u32) -> String {
    format!("\n[[faults]]\nkind = '$KIND'\ntarget = '{target}'\nfor = '100ms'\n{}", when_succeeded(successes))
}

#[test]
fn redis_loses_writes_only_when_it_does_not_sync_and_the_power_fails() {
    if skip_without_root() || skip_without("redis-server") {
        return;
    }
    let env = TestEnvironment::new();
    let variants = "allow = 'lost_writes'\n[variants]
        kill-no.vars = { KIND = 'kill', SYNC = 'no' }\nkill-always.vars = { KIND = 'kill', SYNC = 'always' }
        power-no.vars = { KIND = 'power-loss', SYNC = 'no' }\npower-always.vars = { KIND = 'power-loss', SYNC = 'always' }";
    let (server, workload) = (
        redis("--appendonly yes --appendfsync $SYNC"),
        "[workload]\nkind = 'redis'\ntarget = 'redis'\nsettle = '1s'\nrate = 500",
    );
    let results = env.experiment(2.5, &format!("{variants}{server}{workload}{}", crash("redis", 350)));
    results.assert_each("summary", "iif(variant = 'power-no', lost_writes > 300, lost_writes = 0)");
}

#[test]
fn postgres_loses_commits_in_a_power_loss_only_without_synchronous_commit() {
    let Some(server) = postgres("-c synchronous_commit=$SYNC").filter(|_| !skip_without_root()) else { return };
    let env = TestEnvironment::new();
    let variants =
        "allow = 'lost_writes'\nvars.KIND = 'power-loss'\nvariants = { on.vars.SYNC = 'on', off.vars.SYNC = 'off' }";
    let workload = "[workload]\nkind = 'postgres'\ntarget = 'db'\nsettle = '1s'\nrate = 400";
    let faults =
        crash("db", 250) + "\nname = 'first'" + &crash("db", 100) + "\nafter = 'first'\ntear = true\nentries = true";
    let results = env.experiment(7.0, &format!("{variants}{server}{workload}{faults}"));
    results.assert_each("summary", "(lost_writes > 0) = (variant = 'off') AND ok > 300");
}

/// Returns the log of a node that runs the shell code `before`, loses power, and then runs `after`. `keys` are added to
/// the fault.
fn log_across_power_loss(keys: &str, before: &str, after: &str) -> String {
    let node = format!(
        "[nodes.a]\nsetup = 'echo old > config'\nready.log = '^up'
        command = '''if [ -e /tmp/old ]; then {after}; else {before}; fi; touch /tmp/old; echo up; sleep 99'''"
    );
    let env = TestEnvironment::new();
    env.experiment(0.6, &format!("{node}\n[[faults]]\nkind = 'power-loss'\ntarget = 'a'\nfor = '1ms'\n{keys}"))
        .log_of("a-1")
}

#[test]
fn every_way_to_sync_keeps_data_and_nothing_else_does() {
    if skip_without_root() {
        return;
    }
    let ways = "echo 1 > a; sync; echo 2 > b; sync -f .; echo 3 > c; sync c; echo 4 > d; sync -d d
        echo 5 | dd of=e oflag=dsync status=none; echo 6 > f; echo more >> a; echo new > config";
    assert_eq!(log_across_power_loss("", ways, "cat *; echo *"), "up 1 2 3 old 4 5 a b c config d e up");
}

#[test]
fn a_rename_needs_a_sync_of_its_file_and_then_of_its_directory() {
    if skip_without_root() {
        return;
    }
    let synced_rename = "echo new > next; sync next; mv next config";
    for (keys, before, expected) in [
        ("", synced_rename, "config:old next:new"),
        ("", &format!("{synced_rename}; sync ."), "config:new"),
        ("", "echo new > next; mv next config; sync .", "config:0000"),
        ("entries = true", synced_rename, "config:old"),
        ("entries = false", synced_rename, "config:new"),
    ] {
        let log = log_across_power_loss(keys, before, r#"for f in *; do echo $f:$(tr "\0" 0 < $f); done"#);
        assert_eq!(log, format!("up {expected} up"), "{keys} {before}");
    }
}

#[test]
fn a_file_that_is_truncated_and_written_can_be_left_empty() {
    if skip_without_root() {
        return;
    }
    assert_eq!(
        log_across_power_loss("", "echo new > config; touch other; sync other", "wc -c config"),
        "up 0 config up"
    );
    let rewrite = "for i in $(seq 99); do echo old > c$i; done; sync; for i in $(seq 99); do echo new > c$i; done";
    let log = log_across_power_loss("tear = true\nentries = true", rewrite, "find . -size 0 | grep -c c; sort -u c*");
    assert!(!log.starts_with("up 0 ") && log.contains("new") && log.contains("old"), "{log}");
}

#[test]
fn data_whose_fsync_failed_is_lost_although_the_next_fsync_succeeds() {
    if skip_without_root() {
        return;
    }
    let node = r#"[nodes.a]
        ready.log = '.'
        command = '''[ -e /tmp/old ] && echo after: $(tr "\0" 0 < f) && sleep 99; touch /tmp/old
            echo up; while echo data > f; sync f 2>/dev/null; do sleep 0.02; done; echo failed
            until sync f 2>/dev/null; do sleep 0.02; done; echo retried: $(cat f); sleep 99'''"#;
    let faults = "[[faults]]\nkind = 'disk-error'\ntarget = 'a'\non = 'sync'\nfor = '1.5s'
        [[faults]]\nkind = 'power-loss'\ntarget = 'a'\nfor = '1ms'\non_log = 'retried'";
    let env = TestEnvironment::new();
    let results = env.experiment_until(0.0, &format!("{node}\n{faults}"), &["logs WHERE line GLOB 'after:*'"]);
    assert_eq!(results.log_of("a-1"), "up failed retried: data after: 00000");
}

#[test]
fn a_torn_write_keeps_some_sectors_and_loses_others() {
    if skip_without_root() {
        return;
    }
    let write = "yes a | head -c 65536 > f; sync f; yes b | head -c 65536 | dd of=f conv=notrunc status=none";
    let log = log_across_power_loss("tear = true", write, "grep -c b f");
    let kept: usize = log.split(' ').nth(1).unwrap().parse().unwrap();
    assert!(kept.is_multiple_of(256) && (8192..24_576).contains(&kept), "{log}");
}

/// Runs a node that tries `command` again and again, with `data` open as descriptor 3, before, during and after a
/// fault. It logs the end of each try's output, prefixed with `after: ` if the try began after the fault was undone.
fn try_during_fault<'a>(env: &'a TestEnvironment, command: &str, fault: &str) -> TestResultsFile<'a> {
    let node = format!(
        "[nodes.a]\nsetup = 'seq 9999 > data; cp data other'\nready.log = '.'
        command = '''exec 3>> data; while sleep 0.03; do
            [ -e /tmp/over ] && phase=after:; echo $phase $( ({command}) 2>&1 | sed 's/.*: //'); done'''"
    );
    let faults = format!(
        "[[faults]]\nname = 'main'\ntarget = 'a'\nfor = '1.5s'\n{fault}
        [[faults]]\nkind = 'command'\ntarget = 'a'\ncommand = 'touch /tmp/over'\nafter = 'main'"
    );
    env.experiment_until(0.0, &format!("{node}\n{faults}"), &["logs WHERE line GLOB 'after:*' HAVING count(*) >= 5"])
}

#[test]
fn each_disk_fault_shows_while_it_lasts_and_spares_the_files_that_it_does_not_name() {
    if skip_without_root() {
        return;
    }
    let env = TestEnvironment::new();
    for (fault, command, during) in [
        ("'disk-full'", "cat data > /dev/null && cat other >> big && echo ok", "No space left on device"),
        ("'disk-full'\nlimit = '10kB'", "exec 4> gone; rm gone; cat other >&4 && echo ok", "No space left on device"),
        ("'read-only'", "cat data > /dev/null && /bin/echo >&3 && echo ok", "Read-only file system"),
        ("'lost-disk'", "cat $NODE_DIR/data > /dev/null && echo ok", "Input/output error"),
        (
            "'disk-error'\npath = 'da*'\non = 'sync'\nerrors = 'EDQUOT'",
            "sync other && cat data >/dev/null && sync data && echo ok",
            "Disk quota exceeded",
        ),
        (
            "'bad-blocks'\npath = 'data'",
            "head -c 1 /dev/zero | cat other - data > /dev/null && echo ok",
            "Input/output error",
        ),
        (
            "'corrupt-reads'\npath = 'data'",
            "seq 9999 | cmp - other && cmp -s data other && echo ok || echo differs",
            "differs",
        ),
        ("'slow-disk'\ndelay = '1s'\non = 'sync'", "timeout 0.8 sync data && echo ok || echo slow", "slow"),
        ("'io'\nlimit = '40kB/s'", "timeout 0.8 cat data >/dev/null && echo ok || echo slow", "slow"),
    ] {
        let results = try_during_fault(&env, command, &format!("kind = {fault}"));
        let lines = |times: &str| results.query_column(&format!("SELECT DISTINCT line FROM logs WHERE {times}"));
        assert_contains_all(&lines("line NOT GLOB 'after:*'"), &[during]);
        assert_eq!(lines("time_s < (SELECT min(start_s) FROM faults)"), "ok", "{fault}");
        assert_eq!(lines("line GLOB 'after:*'"), "after: ok", "{fault}");
        results.assert_each("faults WHERE name = 'main'", "applied AND evidence GLOB '*[1-9]* accesses*'");
    }
}

#[test]
fn a_file_that_stays_open_is_affected_by_a_fault_and_keeps_its_modification_time() {
    if skip_without_root() {
        return;
    }
    // Only `probe` is opened again, and tells when the fault has begun and ended.
    let node = r#"[nodes.a]
        setup = 'echo old | tee data > probe; touch -d 2001-02-03 probe'
        command = '''exec perl -e '$| = 1; open F, "data"; for $is_sound (1, 0, 1) {
            select undef, undef, undef, 0.02 until (`cat probe` eq "old\n") == $is_sound;
            sysseek F, 0, 0; sysread F, $_, 4; print $_ eq "old\n" ? "sound " : "corrupt ", `date -r probe +%N` } sleep 99' '''
        ready.log = 'sound'"#;
    let fault = "[[faults]]\ntarget = 'a'\nkind = 'corrupt-reads'\nfor = '2s'";
    let events = ["faults WHERE end_s NOTNULL", "logs HAVING count(*) >= 3"];
    let log = TestEnvironment::new().experiment_until(0.0, &format!("{node}\n{fault}"), &events).log_of("a-1");
    assert_eq!(log, "sound 000000000 corrupt 000000000 sound 000000000");
}

#[test]
fn an_error_that_no_access_meets_makes_the_run_inconclusive() {
    if skip_without_root() {
        return;
    }
    let text = "[nodes.a]\ncommand = 'sleep 99'\n[[faults]]\nkind = 'disk-error'\ntarget = 'a'";
    assert_contains_all(
        &TestEnvironment::new().attempt(0.2, text).0.assert_exit_code(3).stderr,
        &["no evidence", "no such access"],
    );
}

#[test]
fn a_disk_fault_that_would_miss_the_data_makes_the_run_inconclusive() {
    if skip_without_root() || skip_without("redis-server") {
        return;
    }
    let (env, server) = (TestEnvironment::new(), redis("--appendonly yes --dir /tmp"));
    for kind in ["'power-loss'", "'io'\nlimit = '1MB/s'"] {
        let run = env.attempt(0.3, &format!("{server}[[faults]]\ntarget = 'redis'\nkind = {kind}")).0;
        assert_contains_all(&run.assert_exit_code(3).stderr, &["it writes to /tmp/", "keep its data there"]);
    }
}

#[test]
fn the_disk_behaves_as_the_usual_directory_does() {
    if skip_without_root() || skip_without("sqlite3") {
        return;
    }
    let env = TestEnvironment::new();
    env.write(
        "work.sh",
        "mkdir -p a/b c; seq 50000 > a/b/f; ln a/b/f hard; ln -s a/b/f soft; mkfifo pipe; rmdir a; mv a c/; chmod 600 hard
        truncate -s 100 hard; truncate -s 9000 hard; fallocate -l 5000 room; touch -d 2001-02-03 room; cp /bin/true t; ./t
        exec 3< hard; rm c/a/b/f hard; cksum <&3; for i in $(seq 700); do : > c/file$i; done; rm -r c
        sqlite3 db 'PRAGMA journal_mode = wal; CREATE TABLE t AS SELECT * FROM generate_series(1, 9999); SELECT count(*) FROM t'
        stat -c '%n %A %h %s' * ; date -r room +%F; echo done; sleep 99",
    );
    let node = |name| format!("[nodes.{name}]\ncommand = 'sh $EXPERIMENT_DIR/work.sh'\nready.log = '^done'\n");
    let faults =
        "[[faults]]\nkind = 'power-loss'\ntarget = 'cached'\n[[faults]]\nkind = 'read-only'\ntarget = 'direct'";
    let results = env.experiment(0.1, &(["usual", "cached", "direct"].map(node).concat() + faults));
    assert_contains_all(&results.log_of("usual-1"), &["9999", "2001-02-03"]);
    assert_eq!(["cached-1", "direct-1"].map(|node| results.log_of(node)), [0; 2].map(|_| results.log_of("usual-1")));
}
