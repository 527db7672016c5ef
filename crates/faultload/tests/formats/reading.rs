//! Every command that reads results opens a format-1 file whole, and leaves its bytes as they were.

use crate::fixtures::{CAMPAIGNS, SERVICES, assert_unchanged, csv_rows, stored_format, with_old_files};
use crate::support::assert_contains_all;
use serde_json::Value;

#[test]
fn query_gives_the_summary_of_each_campaign() {
    let env = with_old_files();
    let sql = "SELECT faults, correct, silent, detected, crash, hang, planned FROM summary JOIN about USING (variant)";
    for (file, expected) in [
        ("bits.db", "48,19,13,0,14,2,48"),
        ("calls.db", "32,5,6,21,0,0,32"),
        ("timed.db", "16,2,14,0,0,0,16"),
        ("unfinished.db", "25,5,10,0,10,0,60"),
        ("shard-1.db", "6,2,2,0,2,0,6"),
        ("shard-2.db", "6,0,5,0,1,0,6"),
        ("machine.db", "12,3,7,1,0,1,12"),
    ] {
        assert_eq!(stored_format(&env, file), 1);
        assert_eq!(csv_rows(&env, file, sql), [expected], "{file}");
    }
    assert_unchanged(&env);
}

#[test]
fn findings_without_a_severity_are_listed_and_meet_no_condition_on_severities() {
    let env = with_old_files();
    assert_eq!(csv_rows(&env, "calls.db", "SELECT count(*) > 0, count(severity) FROM findings"), ["1,0"]);
    let merge = "faultload merge --out ../results/merged.db --overwrite shard-1.db shard-2.db";
    assert_ne!(env.run(&format!("{merge} --expect 'high + medium = 0'")).status, Some(0));
    assert_eq!(csv_rows(&env, "../results/merged.db", "SELECT silent, high ISNULL FROM summary"), ["7,1"]);
}

#[test]
fn query_gives_the_summary_of_each_service_run() {
    let env = with_old_files();
    let sql = "SELECT variant, operations, ok, lost_writes, linearizable, faults FROM summary ORDER BY variant";
    assert_eq!(csv_rows(&env, "service-variants.db", sql), ["logged,18,15,0,,1", "memory,18,15,7,,1"]);
    assert_eq!(csv_rows(&env, "service-register.db", sql), ["default,20,20,,0,0"]);
    assert_unchanged(&env);
}

#[test]
fn every_view_of_every_file_can_be_read_in_full() {
    let env = with_old_files();
    for file in CAMPAIGNS.into_iter().chain(SERVICES) {
        let views = csv_rows(&env, file, "SELECT name FROM sqlite_schema WHERE type = 'view'");
        assert!(views.len() >= 8, "{file}: {views:?}");
        for view in views {
            let count = env.results(file).query_number(&format!("SELECT count(*) FROM main.{view}"));
            assert_eq!(
                env.results(file).query(&format!("SELECT * FROM {view}")).len(),
                count as usize,
                "{file}: {view}"
            );
        }
    }
    assert_unchanged(&env);
}

#[test]
fn report_gives_each_file_its_verdict_and_finding_in_every_format() {
    let env = with_old_files();
    for (file, verdict, finding) in [
        ("bits.db", "measured", "13 of 48 faults (27.1%) made tally give wrong results"),
        ("calls.db", "measured", "6 of 32 faults"),
        ("timed.db", "measured", "14 of 16 faults"),
        ("unfinished.db", "unfinished", "10 of 25 faults (40.0%) made sorter give wrong results"),
        ("shard-1.db", "measured", "2 of 6 faults (33.3%) made tally give wrong results"),
        ("machine.db", "measured", "7 of 12 faults (58.3%) made machine give wrong results"),
        ("service-variants.db", "failed", "lost 7 acknowledged writes"),
        ("service-register.db", "failed", "was not linearizable"),
    ] {
        let report = |format| env.run(&format!("faultload report {file} --format {format}")).assert_success();
        assert_eq!(report("json").json()["verdict"], verdict, "{file}");
        for format in ["json", "html", "md", "junit"] {
            assert_contains_all(&report(format).stdout, &[finding]);
        }
    }
    assert_unchanged(&env);
}

#[test]
fn a_report_maps_every_register_and_memory_fault() {
    let env = with_old_files();
    for (file, registers, memory) in [("bits.db", 9.0, 15.0), ("machine.db", 4.0, 4.0)] {
        let report = env.run(&format!("faultload report {file} --format json")).assert_success().json();
        let faults = |map: &str| -> f64 {
            let bands: &Vec<Value> = report["runs"][0][map].as_array().unwrap();
            bands.iter().map(|band| band["faults"].as_f64().unwrap()).sum()
        };
        assert_eq!([faults("registers"), faults("memory")], [registers, memory], "{file}");
    }
}

#[test]
fn compare_sets_old_runs_side_by_side() {
    let env = with_old_files();
    for (files, figures) in [
        ("bits.db shard-1.db", &["27.1% (16.6 to 41.0)", "33.3% (9.7 to 70.0)", "2,708 (1,657 to 4,100)"][..]),
        ("machine.db unfinished.db", &["58.3% (32.0 to 80.7)", "40.0% (23.4 to 59.3)", "6,368,239"]),
        ("service-variants.db", &["83.3% (60.8 to 94.2)", "13,910,016", "13,891,584"]),
    ] {
        assert_contains_all(&env.run(&format!("faultload compare {files}")).assert_success().stdout, figures);
    }
    assert_unchanged(&env);
}

#[test]
fn merge_makes_a_current_file_from_old_shards() {
    let env = with_old_files();
    let merged = env.run("faultload merge --out merged.db shard-1.db shard-2.db").assert_success();
    assert_contains_all(&merged.stdout, &["12 faults, seed 1, in a run of 111,421 instructions"]);
    assert_eq!(stored_format(&env, "merged.db"), 2);
    let mut rows = [env.results("shard-1.db").rows(), env.results("shard-2.db").rows()].concat();
    rows.sort_by_key(|row| row["id"].as_u64());
    assert_eq!(env.results("merged.db").rows(), rows);
    let sql = "SELECT register, bit, opcode, signal FROM main.injections WHERE id <= 2";
    assert_eq!(csv_rows(&env, "merged.db", sql), ["eax,25,and,SIGSEGV", "rdi,48,add,SIGSEGV"]);
    assert_unchanged(&env);
}

#[test]
fn old_files_can_be_read_where_nothing_may_be_written() {
    let mut env = with_old_files();
    // Root could write in spite of the permissions.
    env.drop_root();
    let reading = "faultload query bits.db 'SELECT register FROM injections' \
        && faultload report bits.db machine.db --format md && faultload report service-variants.db --format md \
        && faultload compare bits.db timed.db && faultload merge --out ../results/merged.db shard-1.db shard-2.db";
    env.run("chmod a-w *.db . && ! touch new && ! test -w bits.db").assert_success();
    let result = env.run(reading);
    env.run("chmod u+w .").assert_success();
    assert_contains_all(&result.assert_success().stdout, &["rip", "lost 7 acknowledged writes", "12 faults, seed 1"]);
    assert_unchanged(&env);
}
