//! `mutate`.

use crate::support::{TestEnvironment, assert_contains_all};

fn lab(flags: &str) -> TestEnvironment {
    let env = TestEnvironment::new();
    env.compile("ledger.c", flags);
    env
}

#[test]
fn each_mistake_has_the_outcome_of_the_same_mistake_in_the_source() {
    let env = lab("-O0");
    let campaign = env.inject_with_and_without_shortcuts("--model mutate -- ./ledger");
    let found = campaign.query(
        "SELECT printf('%d %s (%s): %s', line, kind, odc, outcome) AS it FROM injections WHERE line BETWEEN 12 AND 16",
    );
    let expected = [
        "12 missing call (algorithm): silent",
        "13 missing call (algorithm): correct",
        "14 missing assignment (assignment): correct",
        "14 wrong constant (assignment): correct",
        "15 wrong constant (checking): silent",
        "15 wrong branch condition (checking): silent",
        "15 wrong branch condition (checking): correct",
        "15 missing if (checking): correct",
        "15 missing if and its statements (algorithm): silent",
        "16 missing assignment (assignment): silent",
        "16 wrong constant (assignment): silent",
    ];
    assert_eq!(found.iter().map(|row| row["it"].as_str().unwrap()).collect::<Vec<_>>(), expected);
    campaign.assert_all("function IN ('main', 'deposit')");
}

#[test]
fn the_library_inside_a_static_program_is_left_alone_unless_it_is_named() {
    let env = lab("-O0 -static");
    env.inject("--model mutate -- ./ledger").assert_all("file LIKE '%ledger.c'");
    env.inject("-n 6 --model mutate --in _IO_file_write -- ./ledger").assert_all("function LIKE '%file_write'");
}

#[test]
fn code_that_is_never_executed_has_no_site() {
    lab("-O0").assert_rejected("faultload inject --model mutate --in never_run -- ./ledger", &["no site"]);
}

#[test]
fn a_stripped_real_program_gives_the_same_rows_both_ways_and_a_summary_by_type() {
    let env = TestEnvironment::new();
    env.run("seq 2000 > input").assert_success();
    let campaign = env.inject_with_and_without_shortcuts("-n 100 --model mutate -- gzip input");
    campaign.assert_all("object LIKE '%/gzip' AND outcome != 'not_injected'");
    let summary = env.run(&format!("faultload inject --out {} -n 100 --model mutate -- gzip input", campaign.file));
    assert_contains_all(&summary.assert_success().stdout, &["ODC", "checking", "missing assignment"]);
}
