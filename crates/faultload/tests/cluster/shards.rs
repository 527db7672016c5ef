//! `--shard` and `merge`.

use crate::support::{Lab, assert_mentions, lacks};

fn lab() -> Lab {
    let lab = Lab::new();
    lab.run("seq 3000 > input").succeeded();
    lab
}

/// As `../results/NAME-1.db` and so on.
fn shards(lab: &Lab, name: &str, count: u32, arguments: &str) {
    for number in 1..=count {
        // As the tasks of a user's own job array would have it.
        let task = format!("HOSTNAME=node{0} SLURM_ARRAY_TASK_ID={0}", 5u32.pow(number));
        let out = format!("--out ../results/{name}-{number}.db");
        lab.run(&format!("{task} faultload inject --shard {number}/{count} {out} {arguments}")).succeeded();
    }
}

#[test]
fn four_merged_shards_are_one_unsharded_run() {
    let lab = lab();
    for (name, arguments) in [
        ("bits", "-n 101 --model reg,mem -- gzip -c input"),
        ("calls", "--model syscall --calls write,close -- gzip input"),
    ] {
        shards(&lab, name, 4, arguments);
        lab.run(&format!("faultload merge $(ls -r ../results/{name}-*) --out ../results/{name}.db")).succeeded();
        let (merged, whole) = (lab.results(&format!("../results/{name}.db")), lab.inject(arguments));
        merged.assert_same_rows_as(&whole, name);
        assert_eq!(merged.summary(), whole.summary());
        let about = "SELECT command, seed, planned, notes, run_length FROM about";
        assert_eq!(merged.query(about), whole.query(about));
        let last = lab.results(&format!("../results/{name}-3.db")).rows().pop().unwrap();
        assert_eq!(merged.replay(&last["id"])["fault"], last["fault"]);
        assert_eq!(lab.results(&format!("../results/{name}-3.db")).replay(&last["id"])["fault"], last["fault"]);
    }
    lab.run("faultload merge ../results/bits-* --out ../results/bits.db --overwrite --expect 'faults = 100'").exited(1);
}

#[test]
fn a_shard_may_be_empty() {
    let lab = lab();
    shards(&lab, "few", 3, "-n 2 -- cat input");
    assert_eq!(lab.run("faultload merge ../results/few-* --out all.db --json").succeeded().json()["faults"], 2);
}

#[test]
fn merge_names_what_is_missing_and_replaces_nothing_unasked() {
    let lab = lab();
    shards(&lab, "s", 4, "-n 12 -- cat input");
    lab.run("cp ../results/s-?.db . && echo precious > notes && faultload inject -n 3 --out whole.db -- echo")
        .succeeded();
    lab.assert_refuses("faultload merge s-1.db s-2.db s-4.db --out all.db", &["shard 3 of 4 is missing"]);
    lab.assert_refuses("faultload merge s-3.db --out all.db", &["shards 1-2,4 of 4 are missing"]);
    lab.assert_refuses("faultload merge s-?.db ../results/s-2.db --out all.db", &["both shard 2/4"]);
    lab.assert_refuses("faultload merge s-?.db whole.db --out all.db", &["whole.db is not a shard"]);
    lab.assert_refuses("faultload merge s-?.db notes --out all.db", &["notes is not a faultload results file"]);
    lab.assert_refuses("faultload merge s-?.db --out notes", &["is there already", "--overwrite"]);
    lab.assert_refuses("faultload merge s-?.db --out s-1.db --overwrite", &["one of the files to be merged"]);
    lab.assert_refuses("faultload inject --shard 1/4 --out s-2.db -n 12 -- cat input", &["another campaign"]);
    for shard in ["0/4", "5/4", "2", "1/0"] {
        lab.assert_refuses(&format!("faultload inject --shard {shard} -- cat input"), &["I/N"]);
    }
    lab.assert_refuses("faultload inject --shard 1/2 --model resource -- cat input", &["leave out --shard"]);

    lab.run("sqlite3 s-2.db 'DELETE FROM injection WHERE id = 6'").succeeded();
    lab.assert_refuses("faultload merge s-?.db --out all.db", &["s-2.db (shard 2/4) lacks 1 of its faults"]);
    let resumed = lab.run("faultload inject --shard 2/4 --out s-2.db -n 12 -- cat input").succeeded();
    assert_mentions(&resumed.stderr, &["has 2 of 3"]);
    lab.run("faultload merge s-?.db --out all.db").succeeded();
}

#[test]
fn shards_whose_golden_runs_differ_are_refused() {
    let lab = lab();
    let shard = |before: &str, options: &str| {
        lab.run(&format!("{before} faultload inject -n 4 --overwrite {options} -- cat input")).succeeded();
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
        lab.assert_refuses("faultload merge one.db two.db --out all.db", &[why]);
    }
}

#[test]
fn no_failing_call_makes_merge_pass_with_a_wrong_file_or_lose_the_old_one() {
    if lacks("sqlite3") {
        return;
    }
    let lab = lab();
    shards(&lab, "s", 2, "-n 40 -- cat input");
    lab.run("cp ../results/s-?.db . && echo precious > all.db").succeeded();
    let check = r#"test "$(cat all.db | cksum)" = "$(cat "$GOLDEN/all.db" | cksum)""#;
    let merge = "faultload merge s-1.db s-2.db --out all.db --overwrite";
    let sweep = lab.inject(&format!(
        "--model syscall --calls pwrite64,fsync,rename --errors EIO,short --check '{check}' -- {merge}"
    ));
    sweep.assert_some("call = 'pwrite64' AND outcome = 'detected'");
    sweep.assert_some("call LIKE 'rename%' AND outcome = 'detected'");
    sweep.assert_all("outcome IN ('correct', 'detected') AND NOT damaged");
}
