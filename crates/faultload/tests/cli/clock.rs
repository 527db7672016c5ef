//! The instruction clock, which counts by dynamic binary translation, agrees with single-stepping and is invisible to
//! the program.

use crate::support::{TestEnvironment, print_uncaptured, skip_without};

/// Asserts that a campaign gives the same rows with the instruction clock as with `--single-step`. A step takes some 25
/// µs, and each fault steps through much of the run again, so `faults` should be small.
fn assert_equals_stepping(source: &str, flags: &str, faults: u32) {
    let (env, name) = (TestEnvironment::new(), source.split('.').next().unwrap());
    env.compile(source, flags);
    env.run(&format!("./{name} > expected")).assert_success();
    let arguments = |seed| format!("-n {faults} --seed {seed} -j 1 --check 'cmp - expected' -- ./{name}");
    // Stepping through a hang or a stack overflow would take hours.
    let (seed, clocked) = (1..)
        .map(|seed| (seed, env.inject(&arguments(seed))))
        .find(|(_, campaign)| campaign.count("outcome IN ('hang', 'crash') AND latency ISNULL") == 0)
        .unwrap();
    let stepped = env.inject(&format!("--single-step {}", arguments(seed)));
    assert!(clocked.summary()["instructions"].as_u64() > Some(1000));
    assert_eq!(clocked.summary()["repeatable"], 1);
    assert_eq!(clocked.summary(), stepped.summary());
    clocked.assert_same_rows_as(&stepped, "single-stepping");
}

#[test]
fn equals_stepping_on_a_static_program() {
    assert_equals_stepping("words.c", "-static", 5);
}

#[test]
fn equals_stepping_on_a_static_pie() {
    assert_equals_stepping("words.c", "-fPIE -static-pie", 5);
}

#[test]
fn equals_stepping_on_a_stripped_dynamic_pie() {
    assert_equals_stepping("words.c", "-fPIE -pie -s", 1);
}

#[test]
fn equals_stepping_on_a_dynamic_program_at_a_fixed_address() {
    assert_equals_stepping("words.c", "-fno-PIE -no-pie", 1);
}

#[test]
fn equals_stepping_on_cpp_with_exceptions() {
    assert_equals_stepping("exceptions.cc", "-fPIE -static-pie", 1);
}

#[test]
fn equals_stepping_on_rust_that_unwinds() {
    assert_equals_stepping("unwinding.rs", "-C target-feature=+crt-static", 1);
}

#[test]
fn equals_stepping_on_wide_vectors() {
    let has_avx512 = is_x86_feature_detected!("avx512f");
    if !has_avx512 {
        print_uncaptured("AVX-512 IS NOT TESTED, as this processor lacks it; using AVX2");
    }
    assert_equals_stepping("vectors.c", if has_avx512 { "-static -mavx512f" } else { "-static -mavx2" }, 5);
}

#[test]
fn equals_stepping_through_signal_handlers() {
    assert_equals_stepping("signals.c", "-static", 5);
}

#[test]
fn equals_stepping_through_longjmp_and_other_stacks() {
    assert_equals_stepping("jumps.c", "-static", 5);
}

#[test]
fn equals_stepping_on_rep_and_other_odd_instructions() {
    assert_equals_stepping("odd_instructions.c", "-static -mno-red-zone", 5);
}

#[test]
fn equals_stepping_on_threads_that_lock_wait_and_spin() {
    assert_equals_stepping("handover.c", "-static -pthread", 3);
}

/// Asserts that a real program prints the same under translation as natively. The campaign compares its translated runs
/// with its native golden run, and the check compares that with a run outside the sandbox.
fn assert_gives_native_output(command: &str) {
    if skip_without(command.split(' ').next().unwrap()) {
        return;
    }
    let env = TestEnvironment::new();
    env.write("input", (0..3000).map(|n| format!("{{\"n\": {}}}\n", n * 7919 % 10007)).collect::<String>());
    env.run(&format!("{command} > expected && test -s expected")).assert_success();
    let summary = env.inject(&format!("-n 10 -j 1 --check 'cmp - expected' -- {command}")).summary();
    assert_eq!((&summary["faults"], &summary["repeatable"]), (&10.into(), &1.into()), "{summary}");
    assert!(summary["instructions"].as_u64() > Some(500_000), "{summary}");
}

#[test]
fn gzip_gives_its_native_output() {
    assert_gives_native_output("gzip -c input");
}

#[test]
fn xz_gives_its_native_output() {
    assert_gives_native_output("xz -T1 -1 -c input");
}

#[test]
fn bzip2_gives_its_native_output() {
    assert_gives_native_output("bzip2 -c input");
}

#[test]
fn sort_gives_its_native_output() {
    assert_gives_native_output("sort --parallel=1 input");
}

#[test]
fn sha256sum_gives_its_native_output() {
    assert_gives_native_output("sha256sum input");
}

#[test]
fn sqlite3_gives_its_native_output() {
    let sql =
        "SELECT line % 7, count(*), avg(json_extract(text, '\\$.n')) FROM (SELECT rowid AS line, * FROM t) GROUP BY 1";
    assert_gives_native_output(&format!("sqlite3 :memory: 'CREATE TABLE t (text)' '.import input t' \"{sql}\""));
}

#[test]
fn jq_gives_its_native_output() {
    assert_gives_native_output("jq -s 'map(.n) | sort | [add, .[100:110]]' input");
}

#[test]
fn python_gives_its_native_output() {
    let script = "import json; print(sorted({json.loads(line)['n'] % 97 for line in open('input')}))";
    assert_gives_native_output(&format!("/usr/bin/python3 -c \"{script}\""));
}
