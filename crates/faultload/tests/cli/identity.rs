//! Tests that rows are resumed or merged only if nothing that can change them has changed.

use crate::support::{TestEnvironment, assert_contains_all};

fn with_check_script() -> TestEnvironment {
    let env = TestEnvironment::new();
    env.write("input", "some text\n");
    env.write("check.sh", ". ./rules.sh\n");
    env.write("rules.sh", "cmp -s - \"$BEFORE/expected\"\n");
    env.write("expected", "some text\n");
    env
}

#[test]
fn a_change_to_what_a_judging_command_reads_is_refused_by_name() {
    let env = with_check_script();
    env.write("diagnose.sh", "exit 1\n");
    for (index, (option, edited)) in [
        ("--check 'sh check.sh'", "rules.sh"),
        ("--check 'sh check.sh || sh diagnose.sh'", "diagnose.sh"),
        ("--state 'BEFORE=. sh check.sh < input'", "rules.sh"),
    ]
    .into_iter()
    .enumerate()
    {
        let line = format!("faultload inject -n 2 --out ../results/{index}.db {option} -- cat input");
        env.run(&line).assert_success();
        assert_contains_all(&env.run(&line).assert_success().stderr, &["has 2 of 2"]);
        env.run(&format!("echo '# edited' >> {edited}")).assert_success();
        env.assert_rejected(&line, &[&format!("{edited} has changed"), "--overwrite"]);
    }
}

#[test]
fn a_file_that_the_program_would_now_replace_is_refused_by_name() {
    let env = with_check_script();
    let line = "faultload inject -n 2 --out ../results/r.db -- sh -c 'echo new > saved'";
    env.run(line).assert_success();
    env.write("saved", "precious");
    env.assert_rejected(line, &["saved is now used"]);
}

#[test]
fn a_changed_variable_is_refused_by_name_unless_it_differs_between_jobs() {
    let env = with_check_script();
    for mode in ["", "--timed"] {
        let line = format!("faultload inject -n 2 --model syscall --out ../results/r{mode}.db {mode} -- cat input");
        env.run(&format!("MODE=safe GITHUB_RUN_ID=1 CI_JOB_ID=1 {line}")).assert_success();
        let next_job =
            env.run(&format!("MODE=safe GITHUB_RUN_ID=22 SLURM_JOB_ID=345 TMPDIR=/tmp/job345 {line}")).assert_success();
        assert_contains_all(&next_job.stderr, &["has 2 of 2"]);
        env.assert_rejected(&format!("MODE=fast {line}"), &["MODE has changed"]);
        env.assert_rejected(&format!("EXTRA=1 {line}"), &["EXTRA is new, MODE is no longer set"]);
        env.run(&format!("grep -c MODE=safe ../results/r{mode}.db")).assert_exit_code(1);
    }
}

#[test]
fn shards_that_differ_in_a_variable_or_a_script_are_not_merged() {
    let env = with_check_script();
    env.write("job.sh", "cat input\n");
    let shard = |variables: &str, number: u32| {
        let options = format!("--shard {number}/2 --overwrite --out ../results/{number}.db --check 'sh check.sh'");
        env.run(&format!(
            "{variables} faultload inject --model syscall --calls write --errors EIO,ENOSPC -n 2 {options} -- sh job.sh"
        ))
        .assert_success();
    };
    let merge = "faultload merge ../results/1.db ../results/2.db --out ../results/all.db";
    shard("MODE=safe BUILD_NUMBER=1", 1);
    shard("MODE=fast", 2);
    env.assert_rejected(merge, &["variables that differ", ": MODE"]);
    for script in ["job.sh", "rules.sh"] {
        env.run(&format!("cp {script} ../results/kept; echo '# edited' >> {script}")).assert_success();
        shard("MODE=safe", 2);
        env.assert_rejected(merge, &["files that differ", script]);
        env.run(&format!("cp ../results/kept {script}")).assert_success();
    }
    shard("MODE=safe BUILD_NUMBER=2", 2);
    env.run(merge).assert_success();
    assert_eq!(env.results("../results/all.db").count("1"), 2);
}

#[test]
fn a_file_that_was_cut_short_is_refused_by_every_command() {
    let env = TestEnvironment::new();
    env.run("faultload inject -n 40 --shard 1/1 --out whole.db -- echo").assert_success();
    let whole = std::fs::read(env.path("whole.db")).unwrap();
    for lost_bytes in [1, 1000, 4096, whole.len() - 200] {
        env.write("cut.db", &whole[..whole.len() - lost_bytes]);
        for command in [
            "query cut.db 'SELECT 1'",
            "report cut.db --format md",
            "compare whole.db cut.db",
            "merge --out merged.db cut.db",
            "replay cut.db 1",
            "inject -n 40 --shard 1/1 --out cut.db -- echo",
        ] {
            env.assert_rejected(&format!("faultload {command}"), &["cut.db was cut short"]);
        }
    }
}

#[test]
fn results_files_work_where_flock_locks_every_byte() {
    let env = TestEnvironment::new();
    env.compile("whole_file_flock.c", "-shared -fPIC");
    let line = "LD_PRELOAD=$PWD/whole_file_flock faultload inject -n 3 --out ../results/r.db";
    env.run(&format!("{line} -- echo")).assert_success();
    assert_contains_all(&env.run(&format!("{line} -- echo")).assert_success().stderr, &["has 3 of 3"]);
    env.run(&format!("{line} --overwrite -- echo again")).assert_success();
}
