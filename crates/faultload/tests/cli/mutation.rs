//! The `mutate` model, which emulates programming mistakes in machine code.

use crate::support::{TestEnvironment, assert_contains_all};

fn prepared_env(flags: &str) -> TestEnvironment {
    let env = TestEnvironment::new();
    env.compile("mutation_sites.c", flags);
    env
}

#[test]
fn each_mistake_has_the_outcome_of_the_same_mistake_in_the_source() {
    let env = prepared_env("-O0");
    let campaign = env.inject_with_and_without_shortcuts("--model mutate -- ./mutation_sites");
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
    let env = prepared_env("-O0 -static");
    env.inject("--model mutate -- ./mutation_sites").assert_all("file LIKE '%mutation_sites.c'");
    env.inject("-n 6 --model mutate --in _IO_file_write -- ./mutation_sites").assert_all("function LIKE '%file_write'");
}

#[test]
fn code_that_is_never_executed_has_no_site() {
    prepared_env("-O0")
        .assert_rejected("faultload inject --model mutate --in never_run -- ./mutation_sites", &["no site"]);
}

#[test]
fn a_stripped_real_program_gives_the_same_rows_without_shortcuts_and_a_summary_by_type() {
    let env = TestEnvironment::new();
    env.run("seq 2000 > input").assert_success();
    let campaign = env.inject_with_and_without_shortcuts("-n 100 --model mutate -- gzip input");
    campaign.assert_all("object LIKE '%/gzip' AND outcome != 'not_injected'");
    let summary = env.run(&format!("faultload inject --out {} -n 100 --model mutate -- gzip input", campaign.file));
    assert_contains_all(&summary.assert_success().stdout, &["ODC", "checking", "missing assignment"]);
}
