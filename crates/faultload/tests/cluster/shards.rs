//! `--shard` and `merge` for campaigns on a program.

use crate::support::{TestEnvironment, assert_contains_all, skip_without};

fn environment_with_input() -> TestEnvironment {
    let env = TestEnvironment::new();
    env.run("seq 3000 > input").assert_success();
    env
}

/// Runs a campaign in shards, whose results are `../results/NAME-1.db` and so on.
fn run_shards(env: &TestEnvironment, name: &str, count: u32, arguments: &str) {
    for number in 1..=count {
        // These variables differ between the tasks of a user's own job array.
        let task = format!("HOSTNAME=node{0} SLURM_ARRAY_TASK_ID={0}", 5u32.pow(number));
        let out = format!("--out ../results/{name}-{number}.db");
        env.run(&format!("{task} faultload inject --shard {number}/{count} {out} {arguments}")).assert_success();
    }
}

#[test]
fn four_merged_shards_are_one_unsharded_run() {
    let env = environment_with_input();
    for (name, arguments) in [
        ("bits", "-n 101 --model reg,mem -- gzip -c input"),
        ("calls", "--model syscall --calls write,close -- gzip input"),
    ] {
        run_shards(&env, name, 4, arguments);
        env.run(&format!("faultload merge $(ls -r ../results/{name}-*) --out ../results/{name}.db")).assert_success();
        let (merged, whole) = (env.results(&format!("../results/{name}.db")), env.inject(arguments));
        merged.assert_same_rows_as(&whole, name);
        assert_eq!(merged.summary(), whole.summary());
        let about = "SELECT command, seed, planned, notes, run_length FROM about";
        assert_eq!(merged.query(about), whole.query(about));
        let last = env.results(&format!("../results/{name}-3.db")).rows().pop().unwrap();
        assert_eq!(merged.replay(&last["id"])["fault"], last["fault"]);
        assert_eq!(env.results(&format!("../results/{name}-3.db")).replay(&last["id"])["fault"], last["fault"]);
    }
    env.run("faultload merge ../results/bits-* --out ../results/bits.db --overwrite --expect 'faults = 100'")
        .assert_exit_code(1);
}

#[test]
fn run_shards_a_campaign_file_but_not_a_service() {
    let env = environment_with_input();
    env.write("cat.toml", "[program]\ncommand = ['cat', 'input']\nn = 21");
    for (number, options) in ["--shard 1/2", "--shard 2/2", ""].into_iter().enumerate() {
        env.run(&format!("faultload run cat.toml {options} --out ../results/{number}.db")).assert_success();
    }
    env.run("faultload merge ../results/[01].db --out ../results/merged.db").assert_success();
    env.results("../results/merged.db").assert_same_rows_as(&env.results("../results/2.db"), "merged");
    env.assert_rejected("faultload run cat.toml --shard 1/2 --repeat 2", &["--shard splits one campaign"]);
    env.assert_rejected("faultload run cat.toml --out cat.toml --overwrite", &["the experiment itself"]);

    env.write("service.toml", "duration = '1s'\n[nodes.idle]\ncommand = 'sleep 9'");
    env.assert_rejected("faultload run service.toml --shard 1/2", &["--shard is for a campaign", "service"]);
}

#[test]
fn a_shard_may_be_empty() {
    let env = environment_with_input();
    run_shards(&env, "few", 3, "-n 2 -- cat input");
    assert_eq!(env.run("faultload merge ../results/few-* --out all.db --json").assert_success().json()["faults"], 2);
}

#[test]
fn merge_names_what_is_missing_and_replaces_nothing_unasked() {
    let env = environment_with_input();
    run_shards(&env, "s", 4, "-n 12 -- cat input");
    env.run("cp ../results/s-?.db . && echo precious > notes && faultload inject -n 3 --out whole.db -- echo")
        .assert_success();
    env.assert_rejected("faultload merge s-1.db s-2.db s-4.db --out all.db", &["shard 3 of 4 is missing"]);
    env.assert_rejected("faultload merge s-3.db --out all.db", &["shards 1-2,4 of 4 are missing"]);
    env.assert_rejected("faultload merge s-?.db ../results/s-2.db --out all.db", &["both shard 2/4"]);
    env.assert_rejected("faultload merge s-?.db whole.db --out all.db", &["whole.db is not a shard"]);
    env.assert_rejected("faultload merge s-?.db notes --out all.db", &["notes is not a faultload results file"]);
    env.assert_rejected("faultload merge s-?.db --out notes", &["is there already", "--overwrite"]);
    env.assert_rejected("faultload merge s-?.db --out s-1.db --overwrite", &["one of the files to be merged"]);
    env.assert_rejected("faultload inject --shard 1/4 --out s-2.db -n 12 -- cat input", &["another campaign"]);
    for shard in ["0/4", "5/4", "2", "1/0"] {
        env.assert_rejected(&format!("faultload inject --shard {shard} -- cat input"), &["I/N"]);
    }
    env.assert_rejected("faultload inject --shard 1/2 --model resource -- cat input", &["leave out --shard"]);

    env.run("sqlite3 s-2.db 'DELETE FROM injection WHERE id = 6'").assert_success();
    env.assert_rejected("faultload merge s-?.db --out all.db", &["s-2.db (shard 2/4) lacks 1 of its faults"]);
    let resumed = env.run("faultload inject --shard 2/4 --out s-2.db -n 12 -- cat input").assert_success();
    assert_contains_all(&resumed.stderr, &["has 2 of 3"]);
    env.run("faultload merge s-?.db --out all.db").assert_success();
}

#[test]
fn shards_whose_golden_runs_differ_are_refused() {
    let env = environment_with_input();
    let shard = |before: &str, options: &str| {
        env.run(&format!("{before} faultload inject -n 4 --overwrite {options} -- cat input")).assert_success();
    };
    shard("", "--shard 1/2 --out one.db");
    for (before, options, why) in [
        ("", "2/3", "one of 2 shards"),
        ("", "2/2 --seed 2", "seeds differ"),
        ("", "2/2 --cpu x86-64-v2", "options differ"),
        ("EXTRA=1", "2/2", "variables that differ, which `env -i` avoids: EXTRA"),
        ("echo more >> input;", "2/2", "read files that differ"),
    ] {
        shard(before, &format!("--out two.db --shard {options}"));
        env.assert_rejected("faultload merge one.db two.db --out all.db", &[why]);
    }
}

#[test]
fn no_failing_call_makes_merge_pass_with_a_wrong_file_or_lose_the_old_one() {
    if skip_without("sqlite3") {
        return;
    }
    let env = environment_with_input();
    run_shards(&env, "s", 2, "-n 40 -- cat input");
    env.run("cp ../results/s-?.db . && echo precious > all.db").assert_success();
    let check = r#"test "$(cat all.db | cksum)" = "$(cat "$GOLDEN/all.db" | cksum)""#;
    let merge = "faultload merge s-1.db s-2.db --out all.db --overwrite";
    let sweep = env.inject(&format!(
        "--model syscall --calls pwrite64,fsync,rename --errors EIO,short --check '{check}' -- {merge}"
    ));
    sweep.assert_some("call = 'pwrite64' AND outcome = 'detected'");
    sweep.assert_some("call LIKE 'rename%' AND outcome = 'detected'");
    sweep.assert_all("outcome IN ('correct', 'detected') AND NOT damaged");
}
