//! Bad input gets one clear line and exit 2, and nothing is written.

use crate::support::{TestEnvironment, skip};
use std::fs;

fn prepared_env(source: &str) -> TestEnvironment {
    let env = TestEnvironment::new();
    env.compile(source, "");
    env
}

#[test]
fn a_missing_program_is_named() {
    let env = prepared_env("tally.c");
    env.assert_rejected("faultload inject -- no-such-program", &["no program no-such-program"]);
    env.assert_rejected("faultload inject -- ./absent", &["no program ./absent"]);
    env.assert_rejected("faultload inject -- tally", &["write ./tally"]);
    env.assert_rejected("faultload inject -- 'gzip -c file'", &["separate words"]);
    env.assert_rejected("faultload inject", &["PROGRAM"]);
}

#[test]
fn a_file_that_is_not_an_x86_64_program_is_refused_with_the_reason() {
    const MACHINE: usize = 18;
    const AARCH64: u8 = 183;
    let env = prepared_env("tally.c");
    let mut program = fs::read(env.path("tally")).unwrap();
    env.write("unmarked", &program);
    env.write("cut", &program[..100]);
    program[MACHINE] = AARCH64;
    env.write("foreign", program);
    env.write("prose", "not a program");
    env.write("orphan", "#!/no/such/interpreter\n");
    env.run("mkdir folder && chmod +x foreign prose orphan cut").assert_success();
    for (name, reason) in [
        ("foreign", "x86-64 ones only"),
        ("prose", "neither an x86-64"),
        ("cut", "cut"),
        ("unmarked", "chmod +x"),
        ("orphan", "interpreter"),
        ("folder", "not a file"),
    ] {
        env.assert_rejected(&format!("faultload inject -- ./{name}"), &[name, reason]);
    }
}

#[test]
fn an_unknown_function_or_variable_gets_similar_names_suggested() {
    let env = prepared_env("tally.c");
    env.assert_rejected("faultload inject --in wiegh -- ./tally", &["wiegh", "weigh"]);
    env.assert_rejected("faultload inject --model mem --region histogam -- ./tally", &["histogam", "histogram"]);
    env.assert_rejected("faultload inject --model mem --region stak -- ./tally", &["stak", "stack"]);
    env.assert_rejected("faultload inject --in never_called -- ./tally", &["executes no instruction of never_called"]);
}

#[test]
fn a_golden_run_that_crashes_is_refused_with_its_stderr() {
    prepared_env("no_golden_run.c")
        .assert_rejected("faultload inject -- ./no_golden_run crash", &["golden run", "SIGSEGV", "about to fall"]);
}

#[test]
fn a_golden_run_that_never_ends_is_refused() {
    let env = prepared_env("no_golden_run.c");
    env.assert_rejected(
        "faultload inject --golden-timeout 300ms -- ./no_golden_run spin",
        &["did not end within 300ms"],
    );
    env.assert_rejected("faultload inject -- ./no_golden_run wait", &["never ends"]);
}

#[test]
fn a_nondeterministic_golden_run_is_refused_unless_the_varying_part_is_excluded() {
    if !is_x86_feature_detected!("rdrand") {
        return skip("the processor has no rdrand");
    }
    let env = prepared_env("no_golden_run.c");
    env.assert_rejected(
        "faultload inject -- ./no_golden_run vary",
        &["differs from itself", "stdout", "drew", "--mask"],
    );
    env.assert_rejected(
        "faultload inject -- ./no_golden_run vary-file",
        &["differs from itself", "lottery", "--ignore"],
    );
    for rest in [
        "--mask 'drew .*' -- ./no_golden_run vary",
        "--check 'grep done' -- ./no_golden_run vary",
        "--ignore lottery -- ./no_golden_run vary-file",
    ] {
        env.inject(&format!("-n 20 -j 2 {rest}")).assert_some("outcome = 'correct'");
    }
}

#[test]
fn a_check_must_pass_on_the_golden_run() {
    let env = TestEnvironment::new();
    env.assert_rejected("faultload inject --check 'echo no good; false' -- echo", &["golden run", "no good"]);
    env.assert_rejected("faultload inject --check no-such-command -- echo", &["--check", "not found"]);
}

#[test]
fn a_bad_option_is_named() {
    let env = TestEnvironment::new();
    for (options, piece) in [
        ("--modle reg", "--model"),
        ("--model rge", "reg"),
        ("-n 0", "faults"),
        ("-n many", "whole number"),
        ("-n 5 --margin 1%", "--margin"),
        ("--margin 0", "--margin"),
        ("--margin 150%", "--margin"),
        ("-j 0", "-j"),
        ("--seed x", "--seed"),
        ("--region stack", "--model mem"),
        ("--model mem --pc", "--model reg"),
        ("--model reg:0", "weight"),
        ("--model reg:2,reg:3", "two weights"),
        ("--calls read", "--model syscall"),
        ("--model syscall --calls raed", "read"),
        ("--model syscall --errors ENOSPACE", "ENOSPC"),
        ("--model syscall --path '['", "--path"),
        ("--model mutate --per-run 2", "--per-run"),
        ("--model syscall --bits 2", "--bits"),
        ("--model call --returns nothing", "--returns"),
        ("--model bus --persistence permanent", "bus"),
        ("--model mem --region java-heap", "HotSpot"),
        ("--bits 65", "--bits"),
        ("--stuck-at 2", "--stuck-at"),
        ("--every 5", "intermittent"),
        ("--faults absent.csv", "absent.csv"),
        ("--timeout soon", "--timeout"),
        ("--timeout 0s", "--timeout"),
        ("--mask '('", "--mask"),
        ("--ignore '['", "--ignore"),
        ("--tolerance nan", "--tolerance"),
        ("--expect 'slient = 0'", "slient"),
        ("--stdin absent", "--stdin"),
        ("--stdin .", "--stdin"),
        ("--out absent/results.db", "--out"),
        ("--out .", "--out"),
    ] {
        env.assert_rejected(&format!("faultload inject {options} -- echo"), &[piece]);
    }
}

#[test]
fn a_directory_that_cannot_take_results_is_refused_beforehand() {
    let mut env = TestEnvironment::new();
    env.drop_root();
    env.run("chmod a-w .").assert_success();
    env.assert_rejected("faultload inject -- echo", &["cannot write results", "--out"]);
    env.inject("-n 5 -- echo");
}
