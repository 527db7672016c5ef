//! The models `kill` and `power-loss`.

use crate::support::{TestEnvironment, TestResultsFile, assert_contains_all, skip_without};
use std::fs;

const POWER_LOSS: &str = "-j1 --model power-loss";
const KILL: &str = "-j1 --model kill";
const NO_FINDING: &str = "high + medium + low = 0 AND faults > 3";
const EVERYWHERE: &str = "ext4, xfs, btrfs, posix";

fn env_with_savers() -> TestEnvironment {
    let env = TestEnvironment::new();
    env.compile("crash_savers.c", "-pthread -O0");
    env.write("data", "o".repeat(6000));
    env.write("source", "n".repeat(6000));
    env
}

/// Returns the number of the line of `crash_savers.c` that ends in a comment.
fn marked_line(mark: &str) -> usize {
    let source = fs::read_to_string(TestEnvironment::program_source("crash_savers.c")).unwrap();
    source.lines().position(|line| line.ends_with(&format!("// {mark}"))).unwrap() + 1
}

/// Asserts that a campaign has exactly one high or medium finding, which satisfies an SQL condition.
#[track_caller]
fn assert_one_finding(campaign: &TestResultsFile, condition: &str) {
    campaign.assert_each("findings WHERE severity != 'low'", condition);
    campaign.assert_each("summary", "high + medium = 1");
}

#[test]
fn each_safe_way_to_save_has_no_finding() {
    let env = env_with_savers();
    let ways = "fsync fdatasync sync syncfs O_SYNC RWF_DSYNC mapped mprotect O_TMPFILE exchange fallocate sendfile \
                copy_file_range splice threads child append archive";
    for way in ways.split(' ') {
        let campaign = env.inject(&format!("{POWER_LOSS} --durable -- ./crash_savers {way}"));
        campaign.assert_each("summary", &format!("{NO_FINDING} AND '{way}' NOTNULL"));
    }
    assert_eq!(fs::read(env.path("data")).unwrap(), [b'o'; 6000]);
}

#[test]
fn each_unsafe_way_to_save_is_one_finding_at_its_line() {
    let env = env_with_savers();
    for (model, way, severity, mark, words) in [
        (
            POWER_LOSS,
            "unsynced",
            "high",
            "renamed",
            "rename(data.new, data) at % before write(data.new) at %; fsync the file first",
        ),
        (POWER_LOSS, "sync_file_range", "high", "renamed", "rename%"),
        (POWER_LOSS, "mapped-unsynced", "high", "renamed", "rename%"),
        (POWER_LOSS, "overwrite", "medium", "written", "write(data) at % can reach the disk in part%"),
        (POWER_LOSS, "archive-unnamed", "medium", "archived", "unlink(data) at % before %; fsync the %directory%"),
        (KILL, "truncate", "high", "opened", "a kill can come after openat(data) at % and before write(data)%"),
        (KILL, "rename-first", "high", "too early", "%flush and fsync the new file%"),
        (KILL, "unlink-first", "medium", "unlinked", "%rename the new file over the old one%"),
    ] {
        let campaign = env.inject(&format!("{model} -- ./crash_savers {way}"));
        let line = marked_line(mark);
        assert_one_finding(&campaign, &format!("severity = '{severity}' AND line = {line} AND fault LIKE '{words}'"));
    }
    env.inject(&format!("{KILL} -- ./crash_savers unsynced")).assert_each("summary", NO_FINDING);
}

#[test]
fn a_finding_holds_on_the_file_systems_that_can_show_it() {
    let env = env_with_savers();
    let inject = |rest: &str| env.inject(&format!("{POWER_LOSS} {rest}"));
    assert_one_finding(&inject("-- ./crash_savers unsynced"), &format!("file_systems = '{EVERYWHERE}'"));
    assert_one_finding(&inject("--filesystem posix -- ./crash_savers unsynced"), "severity = 'medium'");
    assert_one_finding(&inject("-- ./crash_savers archive-unnamed"), "file_systems = 'posix'");
    inject("--filesystem ext4,xfs -- ./crash_savers archive-unnamed").assert_each("summary", NO_FINDING);
    inject("-- ./crash_savers directory-unsynced").assert_each("summary", "(high, medium, low, silent) = (0, 0, 1, 0)");
    assert_one_finding(
        &inject("--durable -- ./crash_savers directory-unsynced"),
        "severity = 'high' AND NOT damaged AND fault LIKE '%after the exit; fsync the working directory first'",
    );
}

#[test]
fn replay_writes_the_recorded_state_even_if_the_program_writes_other_bytes_each_time() {
    let env = env_with_savers();
    env.run(&format!("faultload inject {POWER_LOSS} --out ../results/r.db -- ./crash_savers clock")).assert_success();
    let campaign = env.results("../results/r.db");
    let replay = |condition: &str, name: &str| {
        let id = &campaign.rows_where(condition)[0]["id"];
        let shown =
            env.run(&format!("faultload replay ../results/r.db {id} --into ../results/{name}")).assert_success();
        assert!(env.path(&format!("../results/{name}/source")).exists());
        (shown.stdout, fs::read(env.path(&format!("../results/{name}/data"))).unwrap())
    };
    let (shown, data) = replay("difference LIKE 'data is empty%'", "empty");
    assert_contains_all(&shown, &["> lost      write(data.new)", "> on disk   rename(data.new, data)", "the crash"]);
    assert!(data.is_empty());
    let whole = "kind = 'in order' AND call = 'exit'";
    let (first, second) = (replay(whole, "first").1, replay(whole, "second").1);
    assert!(first == second && first.len() == 6000 && first.ends_with(b"nnn"));
    env.assert_rejected("faultload replay ../results/r.db 1 --into ../results/first", &["--into", "not empty"]);
    let page = env.run("faultload report ../results/r.db --out ../results/r.html && cat ../results/r.html");
    assert_contains_all(&page.assert_success().stdout, &["torn blamed", "\"saved blamed", EVERYWHERE]);
}

#[test]
fn shards_workers_and_a_baseline_agree_with_one_campaign() {
    let env = env_with_savers();
    let whole =
        env.inject(&format!("{POWER_LOSS} --baseline ../results/known --update-baseline -- ./crash_savers unsynced"));
    for shard in [1, 2] {
        let options = format!(
            "--model power-loss -j2 --shard {shard}/2 --out ../results/s{shard}.db --baseline ../results/known"
        );
        env.run(&format!("faultload inject {options} -- ./crash_savers unsynced")).assert_success();
    }
    env.run("faultload merge ../results/s1.db ../results/s2.db --out ../results/merged.db").assert_success();
    whole.assert_same_rows_as(&env.results("../results/merged.db"), "shards");
    let other = format!(
        "faultload inject {POWER_LOSS} --out ../results/o.db --baseline ../results/known -- ./crash_savers truncate"
    );
    env.run(&other).assert_exit_code(1);
}

#[test]
fn an_unfinished_campaign_resumes_with_its_own_recording() {
    if skip_without("sqlite3") {
        return;
    }
    let env = env_with_savers();
    let line = format!("faultload inject {POWER_LOSS} --out ../results/r.db -- ./crash_savers clock");
    env.run(&format!("{line} && cp ../results/r.db ../results/whole.db")).assert_success();
    env.run(&format!("sqlite3 ../results/r.db 'DELETE FROM injection WHERE id > 5' && {line}")).assert_success();
    env.results("../results/whole.db").assert_same_rows_as(&env.results("../results/r.db"), "resuming");
}

/// Appends two records, and acknowledges each. `$1` is the command that makes a record durable.
const LOGGER: &str = "for record in b c; do echo $record >> journal; $1; echo $record; done";

#[test]
fn a_command_sees_what_was_printed_and_so_finds_an_acknowledged_loss() {
    let env = TestEnvironment::new();
    env.write("journal", "a\n");
    env.write("logger", LOGGER);
    let check = "--check 'while read record; do grep -qa $record journal || exit 1; done'";
    let state = "--durable --state 'grep -ax [abc] journal'";
    for judge in [check, state] {
        let inject = |sync| env.inject(&format!("{POWER_LOSS} --filesystem xfs {judge} -- sh logger {sync}"));
        inject("sync").assert_each("summary", NO_FINDING);
        assert_one_finding(&inject("true"), "severity = 'high' AND fault LIKE 'write(journal) % after the print%'");
    }
    let at_exit = "--filesystem xfs --check '[ $EXITED = 0 ] || grep -q c journal'";
    assert_one_finding(&env.inject(&format!("{POWER_LOSS} {at_exit} -- sh logger true")), "fault LIKE '%the exit%'");
    let both = "--state 'cat journal copy; true' -- sh -c 'echo b >> journal; echo b >> copy'";
    assert_one_finding(&env.inject(&format!("{KILL} {both}")), "difference LIKE '%neither the old state%'");
}

#[test]
fn options_that_would_have_no_effect_are_refused() {
    let env = TestEnvironment::new();
    for (arguments, piece) in [
        ("--model kill --durable -- touch f", "--durable needs --model power-loss"),
        ("--model syscall --filesystem xfs -- touch f", "--filesystem needs --model power-loss"),
        ("--model kill,reg -- touch f", "alone"),
        ("--model power-loss --mask x -- touch f", "--state"),
        ("--model power-loss -- echo text", "changes no file"),
        ("--model power-loss --check 'test -e f' -- touch f", "before the run"),
    ] {
        env.assert_rejected(&format!("faultload inject --out ../results/r.db {arguments}"), &[piece]);
    }
}

#[test]
fn compressors_and_sed_lose_a_file_unless_they_sync() {
    if skip_without("zstd") {
        return;
    }
    let env = TestEnvironment::new();
    env.run("seq 500 > f").assert_success();
    for command in ["gzip f", "zstd -q --rm f", "sed -i s/1/x/ f"] {
        let campaign = env.inject(&format!("{POWER_LOSS} -- {command}"));
        assert_one_finding(&campaign, &format!("severity = 'high' AND file_systems = '{EVERYWHERE}'"));
    }
    env.inject(&format!("{POWER_LOSS} -- gzip --synchronous f")).assert_each("summary", NO_FINDING);
}

#[test]
fn sqlite_is_as_safe_as_its_settings_promise() {
    if skip_without("sqlite3") {
        return;
    }
    for (journal, synchronous, expected) in [
        ("delete", "OFF", "high > 0"),
        ("delete", "FULL", "(high, medium, low) = (0, 0, 1)"),
        ("delete", "EXTRA", NO_FINDING),
        ("wal", "FULL", NO_FINDING),
    ] {
        let env = TestEnvironment::new();
        let rows = "CREATE TABLE t (a, b); INSERT INTO t VALUES (1, zeroblob(900)), (2, zeroblob(900))";
        env.run(&format!("sqlite3 db 'PRAGMA page_size = 1024; PRAGMA journal_mode = {journal}; {rows}'"))
            .assert_success();
        let commits = format!("PRAGMA synchronous = {synchronous}; UPDATE t SET a = a + 1; UPDATE t SET a = a + 1");
        env.inject(&format!("{POWER_LOSS} -n 300 -- sqlite3 db '{commits}'")).assert_each("summary", expected);
    }
}

#[test]
fn git_corrupts_a_repository_on_ext4_unless_it_syncs() {
    if skip_without("git") {
        return;
    }
    let env = TestEnvironment::new();
    env.write("../.gitconfig", "[user]\nname = a\nemail = a@b\n[init]\ntemplateDir =\n");
    env.run("git init -q . && echo 1 > a && git add a && git commit -qm 1 && echo 2 > a && git add a").assert_success();
    let inject = |settings| env.inject(&format!("{POWER_LOSS} --filesystem ext4 -n 60 -- git {settings} commit -qm 2"));
    inject("").assert_some("severity = 'high' AND difference LIKE '.git is corrupt%'");
    let synced = inject("-c core.fsync=all");
    synced.assert_each("summary", "high + medium = 0");
    synced.assert_some("severity = 'low' AND difference LIKE 'the lock .git/%'");
}

#[test]
fn a_state_command_confirms_the_torn_stores_of_gdbm() {
    if skip_without("gdbmtool") {
        return;
    }
    let env = TestEnvironment::new();
    env.run("for key in $(seq 300); do echo store key$key value$key; done | gdbmtool -q db").assert_success();
    let inject = |judge| env.inject(&format!("{POWER_LOSS} {judge} -- gdbmtool db store key7 a-much-longer-value"));
    assert_one_finding(&inject(""), "severity = 'medium' AND call = 'store'");
    assert_one_finding(&inject("--state 'gdbmtool -r db list | sort'"), "severity = 'high' AND call = 'store'");
}

/// Returns whether a shell script that starts with a file `f` has high findings, and whether it has medium ones.
fn findings_of(options: &str, setup: &str, script: &str) -> [bool; 2] {
    let env = TestEnvironment::new();
    env.write("../.gitconfig", "[user]\nname = a\nemail = a@b\n[init]\ntemplateDir =\ndefaultBranch = main\n");
    env.run(&format!("seq 10000 12000 > f; {setup}")).assert_success();
    env.write("../script", script);
    let summary = env.inject(&format!("{options} -- sh -e ../script")).summary();
    ["high", "medium"].map(|severity| summary[severity].as_u64() > Some(0))
}

const HIGH: [bool; 2] = [true, false];
const MEDIUM: [bool; 2] = [false, true];
const NONE: [bool; 2] = [false, false];

#[test]
fn data_that_moves_to_another_file_must_arrive_before_it_leaves() {
    let ext4 = &format!("{POWER_LOSS} --filesystem ext4");
    let failed_open = "--model syscall --calls openat --errors ENOSPC --path g";
    for (options, setup, script, expected) in [
        (&**ext4, "", "cp f f.1; : > f", HIGH),
        (ext4, "", "cp f f.1; sync; : > f", NONE),
        (ext4, "", "mv f f.1; touch f; gzip f.1", HIGH),
        (ext4, "mv f app.log; gzip app.log", "gunzip app.log.gz", HIGH),
        (ext4, "", "gzip --synchronous -k f; echo done >> history.txt; rm f; sync", MEDIUM),
        (KILL, "", "x=$(cat f); : > f; echo $x > g", HIGH),
        (KILL, "", ": > f; echo unrelated > g", NONE),
        (KILL, "echo junk > f.part2", "echo new > f.part2; mv f.part2 f", NONE),
        (KILL, "seq 20000 22000 > new", "dd if=new of=f bs=4k conv=notrunc oflag=sync", MEDIUM),
        (failed_open, "", "x=$(cat f); rm f; echo $x > g", HIGH),
        (failed_open, "", "x=$(cat f); : > f; echo $x > g", HIGH),
        (failed_open, "", "rm f; echo unrelated > g", NONE),
        (failed_open, "mv f stale.pid", "cat stale.pid > /dev/null; rm stale.pid; echo new > g", NONE),
        (failed_open, "", "cat f > g; : > f", NONE),
    ] {
        assert_eq!(findings_of(options, setup, script), expected, "{options}: {script}");
    }
}

#[test]
fn data_that_moves_into_a_store_is_judged_by_the_stores_content() {
    if skip_without("git") || skip_without("sqlite3") {
        return;
    }
    let repository = "git init -q .; git add f; git commit -qm 1; echo edit >> f";
    let topic = &format!("{repository}; git checkout -qb topic; git commit -qam 2; git checkout -q main");
    for (setup, script, expected) in [
        (repository, "git stash -q", NONE),
        (topic, "git branch -m topic renamed", HIGH),
        (topic, "git branch renamed topic; git branch -qD topic", NONE),
        ("sqlite3 db 'CREATE TABLE t (a)'", "x=$(tail -n1 f); rm f; sqlite3 db \"INSERT INTO t VALUES ($x)\"", HIGH),
    ] {
        assert_eq!(findings_of(KILL, setup, script), expected, "{script}");
    }
}

#[test]
fn neither_a_progress_message_nor_a_failing_check_hides_a_broken_state() {
    let rewrite = "{ echo saving >&3; echo new; } 3>&1 > f";
    assert_eq!(findings_of(&format!("{KILL} --state 'cat f'"), "", rewrite), HIGH);
    assert_eq!(findings_of(&format!("{KILL} --check '[ -s f ] || exit 4'"), "", rewrite), HIGH);
}
