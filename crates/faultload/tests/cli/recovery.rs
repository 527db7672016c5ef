//! Data that is judged by its content: `--state`, SQLite databases and git repositories.

use crate::support::{TestEnvironment, assert_contains_all, skip_without};

const WRITE_FAULTS: &str = "--model syscall --calls write --errors ENOSPC --persistence transient";
/// Appends a record in two writes. A record counts only once its line is complete.
const APPEND: &str = "printf 'b=' >> journal || exit; echo 2 >> journal";
const COMPLETE_RECORDS: &str = "--state 'while read -r record; do echo $record; done < journal'";

fn env_with_journal() -> TestEnvironment {
    let env = TestEnvironment::new();
    env.write("journal", "a=1\n");
    env
}

#[test]
fn the_state_must_be_old_or_new_and_new_after_a_claim_of_success() {
    let env = env_with_journal();
    let inject = |state: &str, script: &str| env.inject(&format!("{WRITE_FAULTS} {state} -- sh -c \"{script}\""));
    inject("", APPEND).assert_some("damaged AND severity = 'high'");
    inject(COMPLETE_RECORDS, APPEND).assert_all("outcome = 'detected' AND NOT damaged AND severity ISNULL");
    let unchecked = inject(COMPLETE_RECORDS, "echo b=2 2> /dev/null >> journal; true");
    unchecked.assert_all("outcome = 'silent' AND severity = 'high' AND difference LIKE '%old state'");
    assert_eq!(unchecked.replay(&1.into())["severity"], "high");
    inject(COMPLETE_RECORDS, "echo a=2 > journal").assert_all("damaged AND difference LIKE '%neither the old%'");
}

#[test]
fn a_state_command_that_fails_or_varies_is_refused() {
    let env = env_with_journal();
    for (state, piece) in [("cat absent", "No such file"), ("head -c 9 /dev/urandom", "same output")] {
        let line =
            format!("faultload inject {WRITE_FAULTS} --out ../results/r.db --state '{state}' -- sh -c \"{APPEND}\"");
        env.assert_rejected(&line, &["--state", piece]);
    }
}

#[test]
fn a_database_that_its_journal_or_log_restores_is_no_finding_but_one_without_is() {
    if skip_without("sqlite3") {
        return;
    }
    for (mode, is_safe) in [("delete", true), ("wal", true), ("off", false)] {
        let env = TestEnvironment::new();
        let mode = format!("PRAGMA journal_mode = {mode};");
        let rows = "INSERT INTO t VALUES (1, zeroblob(3000)), (2, zeroblob(3000)), (3, zeroblob(3000))";
        env.run(&format!("sqlite3 db '{mode} CREATE TABLE t (a, b); {rows}'")).assert_success();
        let options = "--model syscall --calls write,fsync,unlink --path 'db*' --errors EIO";
        let campaign = env.inject(&format!("{options} -- sqlite3 db '{mode} UPDATE t SET a = a + 1'"));
        campaign.assert_some("outcome = 'detected'");
        campaign.assert_each("summary", if is_safe { "high + medium + damaged + leaked = 0" } else { "high > 0" });
    }
}

/// Makes the repository `repo`, which has a commit that only the branch `topic/x` leads to.
fn env_with_repository() -> TestEnvironment {
    let env = TestEnvironment::new();
    env.write("../.gitconfig", "[user]\nname = a\nemail = a@b\n[init]\ndefaultBranch = main\ntemplateDir =\n");
    let commit = |name| format!("echo {name} > {name} && git add {name} && git commit -qm {name}");
    let (first, second) = (commit("a"), commit("b"));
    env.run(&format!(
        "git init -q repo && cd repo && {first} && git checkout -qb topic/x && {second} && git checkout -q main"
    ))
    .assert_success();
    env
}

#[test]
fn objects_that_are_pruned_because_a_branch_was_not_seen_are_a_high_finding() {
    if skip_without("git") {
        return;
    }
    let env = env_with_repository();
    env.run(
        "git init -q --bare bare && git -C repo push -q ../bare main topic/x && find bare -exec touch -d -40days {} +",
    )
    .assert_success();
    let options = "--model syscall --calls open --path bare/refs/heads/topic --errors EIO --persistence permanent";
    let campaign = env.inject(&format!("{options} -- git -C bare gc"));
    // A version of git that has mended this stops with an error instead.
    campaign.assert_some("(severity = 'high' AND difference LIKE 'bare is corrupt%') OR outcome = 'detected'");
    campaign.assert_all("outcome != 'silent' OR severity = 'high'");
}

#[test]
fn a_commit_that_fails_half_way_damages_nothing() {
    if skip_without("git") {
        return;
    }
    let env = env_with_repository();
    env.write("repo/a", "changed\n");
    let options = "--model syscall --calls write,rename,link --errors EIO --persistence transient";
    let campaign = env.inject(&format!("{options} -- git -C repo commit -am changed"));
    campaign.assert_some("outcome = 'detected'");
    campaign.assert_each("summary", "high + medium + damaged = 0");
    assert_contains_all(&env.run("git -C repo status --short").stdout, &[" M a"]);
}

#[test]
fn a_file_that_is_safe_in_the_stash_is_not_lost() {
    if skip_without("git") {
        return;
    }
    let env = env_with_repository();
    env.write("repo/a", "edited\n");
    env.inject(
        "--model syscall --calls write --path repo/a --errors ENOSPC --persistence permanent -- git -C repo stash -q",
    )
    .assert_all("outcome = 'detected' AND NOT damaged");
}
