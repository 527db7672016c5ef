//! `--baseline` and `--update-baseline`, with `inject`, `merge` and `run`.

use crate::support::{FinishedCommand, TestEnvironment, assert_contains_all};
use std::fs;

const CAMPAIGN: &str = "--model syscall --calls write --errors EIO -- ./savers";

/// Builds `savers.c`, with `prefix` put before its source.
fn build(env: &TestEnvironment, prefix: &str) {
    let source = fs::read_to_string(TestEnvironment::program_source("savers.c")).unwrap();
    env.write("savers.c", format!("{prefix}{source}"));
    env.run("cc -g -o savers savers.c").assert_success();
}

fn inject(env: &TestEnvironment, options: &str) -> FinishedCommand {
    env.run(&format!("faultload inject --overwrite --out ../results/r.db {options} {CAMPAIGN}"))
}

#[test]
fn a_known_finding_passes_after_its_code_has_moved_and_a_new_one_fails() {
    let env = TestEnvironment::new();
    build(&env, "");
    inject(&env, "--baseline known --update-baseline").assert_success();
    let written = fs::read_to_string(env.path("known")).unwrap();
    env.write("known", format!("\u{feff}# ours\r\n{}  # best effort\r\n", written.trim_end().replace('\n', "\r\n")));
    build(&env, "int unrelated(int number) {\n    return number + 1;\n}\n");
    inject(&env, "--baseline known").assert_success();
    let verdict = || env.run("faultload report ../results/r.db --format json").json()["verdict"].clone();
    assert_eq!(verdict(), "passed");

    build(&env, "#define SECOND_BUG\n");
    let refusal = inject(&env, "--baseline known").assert_exit_code(1).stderr;
    assert!(refusal.contains("save_second") && !refusal.contains("save_first"), "{refusal}");
    assert_eq!(verdict(), "failed");
    let (complaint, offered_line) = refusal.split_once('\n').unwrap();
    assert_contains_all(complaint, &["a new high finding at ", "savers.c:", "this line in known"]);
    env.write("pasted", written + offered_line);
    inject(&env, "--baseline pasted").assert_success();
    inject(&env, "--baseline known --update-baseline").assert_success();
    assert_contains_all(
        &fs::read_to_string(env.path("known")).unwrap(),
        &["# ours\r\n", "# best effort\r\n", "save_second"],
    );
    inject(&env, "--baseline known").assert_success();
}

#[test]
fn merge_and_a_campaign_file_take_a_baseline_too() {
    let env = TestEnvironment::new();
    build(&env, "#define SECOND_BUG\n");
    for shard in 1..=2 {
        env.run(&format!("faultload inject --shard {shard}/2 --out ../results/{shard}.db {CAMPAIGN}")).assert_success();
    }
    let merge = "faultload merge --overwrite --out ../results/all.db ../results/1.db ../results/2.db --baseline known";
    env.write("known", "");
    env.run(merge).assert_exit_code(1);
    env.run(&format!("{merge} --update-baseline")).assert_success();
    let table = "[program]\ncommand = ['./savers']\nmodel = 'syscall'\ncalls = 'write'\nbaseline = 'known'\n";
    env.write("experiment.toml", table);
    let run = "cd ../results && faultload run ../work/experiment.toml";
    env.run(run).assert_success();
    env.write("known", "# none\n");
    env.run(run).assert_exit_code(1);
    env.run(&format!("{run} --update-baseline && faultload run ../work/experiment.toml")).assert_success();
}

#[test]
fn a_baseline_that_cannot_be_used_is_refused_before_the_campaign() {
    let env = TestEnvironment::new();
    env.write("notes", "# fine\nnot a finding\n");
    for (options, pieces) in [
        ("--baseline absent", ["absent", "--update-baseline"]),
        ("--baseline notes --update-baseline", ["notes", "line 2"]),
        ("--update-baseline", ["needs", "--baseline"]),
        ("--baseline new --update-baseline --shard 1/2", ["shard", "merge"]),
    ] {
        env.assert_rejected(&format!("faultload inject {options} --model syscall -- true"), &pieces);
    }
}
