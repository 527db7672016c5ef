//! `run --shard` and `merge` for campaigns on a whole machine.

use crate::bare_metal::{PROGRAM, QEMU, firmware_environment};
use crate::support::{TestEnvironment, assert_contains_all};

/// Runs `machine.toml` in shards, whose results are `../results/shard-1.db` and so on.
fn run_shards(env: &TestEnvironment, count: u32) {
    for number in 1..=count {
        env.run(&format!("faultload run machine.toml --shard {number}/{count} --out ../results/shard-{number}.db"))
            .assert_success();
    }
}

#[test]
fn merged_shards_have_the_rows_of_an_unsharded_run() {
    let Some(env) = firmware_environment() else { return };
    let keys = "model = ['reg', 'mem', 'mutate']\nin = 'sum'\nn = 4\nregisters = ['r0', 'r9']\nregion = 'guard'";
    let whole = env.machine("whole", &format!("{QEMU}{PROGRAM}{keys}"));
    run_shards(&env, 3);
    assert_eq!(env.results("../results/shard-2.db").query_column("SELECT id FROM injections"), "2 5 8 11");
    env.assert_rejected("faultload merge ../results/shard-[12].db --out all.db", &["shard 3 of 3 is missing"]);

    // A shard is resumed like any other campaign.
    env.run("sqlite3 ../results/shard-2.db 'DELETE FROM injection WHERE id = 5'").assert_success();
    let resumed = env.run("faultload run machine.toml --shard 2/3 --out ../results/shard-2.db").assert_success();
    assert_contains_all(&resumed.stderr, &["has 3 of 4"]);

    env.run("faultload merge $(ls -r ../results/shard-*.db) --out ../results/merged.db").assert_success();
    let merged = env.results("../results/merged.db");
    merged.assert_same_rows_as(&whole, "merged");
    let about = "SELECT command, seed, planned, notes FROM about";
    assert_eq!(merged.query(about), whole.query(about));
    merged.assert_implies("model = 'reg'", "fault GLOB 'bit ' || bit || ' of ' || register || ',*'");
    merged.assert_implies("model = 'mem'", "variable = 'guard' AND memory_address GLOB '0x2000004?'");
    merged.assert_implies("model = 'mutate'", "instr(fault, '`' || opcode)");
}

/// Each shard spreads its faults over the duration of its own golden run, so the shards' plans differ in their times.
#[test]
fn a_merged_fault_with_a_random_time_is_replayed_as_its_shard_injected_it() {
    let Some(env) = firmware_environment() else { return };
    let variants = "[variants.only]\n[variants.other]";
    env.write("machine.toml", format!("[machine]\n{QEMU}{PROGRAM}registers = 'r9'\nn = 2\n{variants}"));
    env.assert_rejected("faultload run machine.toml --shard 1/2", &["--shard", "--variant"]);
    for number in [1, 2] {
        env.run(&format!("faultload run machine.toml --variant only --shard {number}/2 --out {number}.db"))
            .assert_success();
    }
    // The run is so short that every fault may come too late, which is no concern of this test.
    env.run("faultload merge 1.db 2.db --out merged.db");
    let merged = env.results("merged.db");
    merged.assert_all("variant = 'only' AND time_s > 0");
    for row in merged.rows() {
        assert_eq!(merged.replay(&row["id"])["fault"], row["fault"]);
    }
}

#[test]
fn shards_of_different_campaigns_are_not_merged() {
    let Some(env) = firmware_environment() else { return };
    env.write("machine.toml", format!("[machine]\n{QEMU}{PROGRAM}registers = 'r9'\nin = 'sum'\nn = 2"));
    env.run("faultload run machine.toml --shard 1/2 --out one.db").assert_success();
    for (command, reason) in [
        ("faultload run machine.toml --seed 2", "their seeds differ"),
        ("echo >> 'firm ware'; faultload run machine.toml", "files that differ: firm ware"),
    ] {
        env.run(&format!("{command} --shard 2/2 --overwrite --out two.db")).assert_success();
        env.assert_rejected("faultload merge one.db two.db --out all.db", &[reason]);
    }
    env.run("faultload inject --shard 2/2 -n 2 --out program.db -- echo").assert_success();
    env.assert_rejected("faultload merge one.db program.db --out all.db", &["not shards of one campaign"]);
}
