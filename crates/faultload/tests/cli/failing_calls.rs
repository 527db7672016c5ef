//! The `syscall`, `param` and `call` models, on programs whose mistakes are known and on real ones.

use crate::support::{TestEnvironment, assert_contains_all, skip_without};

/// Builds `copier.c`, and gives it an input file of this length.
fn env_with_copier(bytes: usize) -> TestEnvironment {
    let env = TestEnvironment::new();
    env.compile("copier.c", "");
    env.write("in", (0..bytes).map(|index| (index % 251) as u8).collect::<Vec<_>>());
    env
}

fn env_with_numbers() -> TestEnvironment {
    let env = TestEnvironment::new();
    env.run("seq 20000 > f").assert_success();
    env
}

#[test]
fn a_careful_program_survives_what_it_can_and_reports_the_rest() {
    let env = env_with_copier(250);
    let campaign = env.inject_with_and_without_shortcuts("--model syscall -- ./copier");
    campaign.assert_implies("kind IN ('short', 'EINTR', 'delay')", "outcome = 'correct'");
    campaign.assert_implies(
        "kind NOT IN ('short', 'EINTR', 'delay')",
        "outcome = 'detected' AND NOT damaged AND NOT leaked",
    );
    // The file has three blocks, and a fourth read finds its end.
    for (call, kind, count) in
        [("read", "EIO", 8), ("writev", "ENOSPC", 6), ("writev", "short", 3), ("read", "EINTR", 4)]
    {
        assert_eq!(campaign.count(&format!("call = '{call}' AND kind = '{kind}'")), count, "{call} {kind}");
    }
    campaign.assert_all(
        "kind != 'EAGAIN' AND path IN ('in', 'out') AND function IN ('main', 'put') AND file LIKE '%copier.c'",
    );
}

#[test]
fn each_mistake_is_found_by_the_failure_that_it_mishandles_and_by_no_other() {
    let env = env_with_copier(250);
    for (mistake, failure) in [
        ("unchecked-write", "call = 'writev' AND kind IN ('ENOSPC', 'EDQUOT', 'EIO')"),
        ("no-loop", "call = 'writev' AND kind = 'short'"),
        ("no-retry", "call = 'writev' AND kind = 'EINTR'"),
        ("error-as-end", "call = 'read' AND kind = 'EIO'"),
        ("short-as-end", "call = 'read' AND kind = 'short'"),
        ("unchecked-close", "call = 'close' AND difference = 'out ends after 200 of 250 bytes'"),
        ("syncs-again", "call = 'fsync' AND difference = 'out ends after 200 of 250 bytes'"),
        ("gives-up", "kind = 'delay'"),
    ] {
        env.inject_with_and_without_shortcuts(&format!("--model syscall -- ./copier {mistake}"))
            .assert_implies("outcome = 'silent'", failure);
    }
}

#[test]
fn a_short_write_really_writes_its_share() {
    let env = env_with_copier(100);
    let campaign = env.inject("--model syscall --calls write --errors short -- ./copier no-loop");
    campaign.assert_all("fault LIKE '%50 of 100 bytes' AND difference = 'out ends after 50 of 100 bytes'");
}

#[test]
fn only_a_failure_that_lasts_hangs_a_program_that_tries_again() {
    let env = env_with_copier(100);
    let campaign = env.inject_with_and_without_shortcuts(
        "--model syscall --calls write --errors ENOSPC -- ./copier retries-for-ever",
    );
    campaign.assert_all("outcome = iif(fault LIKE '%from then on', 'hang', 'correct')");
    assert_eq!(
        env.inject("--model syscall --errors ENOSPC --persistence permanent -- ./copier").count("fault NOT LIKE '%on'"),
        0
    );
}

#[test]
fn a_lost_file_is_marked_as_damage_even_after_an_error_exit() {
    let env = env_with_copier(250);
    env.inject("--model syscall -- ./copier early-removal")
        .assert_implies("damaged", "call = 'close' AND outcome = 'detected'");
}

#[test]
fn a_failure_that_the_kernel_could_not_produce_is_not_injected() {
    let env = env_with_copier(250);
    assert_eq!(env.inject("--model syscall -- ./copier no-handler").count("kind = 'EINTR'"), 0);
    for options in [
        "--errors EAGAIN",
        "--calls read --errors ENOSPC",
        "--errors EINTR --persistence permanent",
        "--calls connect",
        "--path absent",
    ] {
        env.assert_rejected(&format!("faultload inject --model syscall {options} -- ./copier"), &["no site"]);
    }
}

#[test]
fn calls_are_chosen_by_family_path_and_caller_and_include_the_loaders_only_on_request() {
    let env = env_with_copier(250);
    env.inject("--model syscall --calls pwrite64 -- ./copier").assert_all("call = 'writev'");
    env.inject("--model syscall --calls io --path 'i*' -- ./copier").assert_all("path = 'in'");
    env.inject("--model syscall --in put -- ./copier").assert_all("call = 'writev'");
    env.inject("--model syscall --calls open --loader -- ./copier").assert_some("path LIKE '%libc.so.6'");
}

#[test]
fn five_hundred_failing_writes_are_one_finding_with_its_backtrace() {
    let env = env_with_copier(50_000);
    let line = "faultload inject --out r.db --model syscall --calls write --errors EIO --persistence transient";
    let summary = env.run(&format!("{line} -- ./copier unchecked-write")).assert_success().stdout;
    assert_contains_all(
        &summary,
        &["by call site: 1\n", "writev(out) fails with EIO", "500 faults", "at put (", "at main ("],
    );
}

#[test]
fn very_many_calls_are_sampled_by_call_site_including_the_first_and_the_last() {
    let env = env_with_copier(300_000);
    let campaign =
        env.inject("--model syscall --calls write --errors EIO --persistence transient -- ./copier unchecked-write");
    assert_eq!(campaign.count("outcome = 'silent'"), 16);
    campaign.assert_some("difference LIKE 'out differs at byte 0 %'");
    campaign.assert_some("difference LIKE 'out ends after 299900 %'");
    assert_eq!(env.inject("-n 100 --model syscall --calls write --errors EIO -- ./copier").count("1"), 100);
}

#[test]
fn lz4_loses_the_end_of_its_archive_and_removes_the_source() {
    if !skip_without("lz4") {
        let env = env_with_numbers();
        let campaign = env.inject("--model syscall -- lz4 --rm f f.lz4");
        campaign.assert_some("outcome = 'silent' AND call = 'write' AND path = 'f.lz4' AND kind = 'ENOSPC'");
    }
}

#[test]
fn perl_empties_a_file_that_it_cannot_read() {
    if !skip_without("perl") {
        let env = env_with_numbers();
        let campaign = env.inject("--model syscall -- perl -pi -e s/1/x/ f");
        campaign.assert_some(
            "outcome = 'silent' AND fault = 'read(f) fails with EIO' AND difference LIKE 'f ends after 0 %'",
        );
    }
}

#[test]
fn careful_real_programs_raise_no_alarm() {
    let env = env_with_numbers();
    for command in ["gzip -c", "gzip", "xz -c", "xz", "bzip2 -c", "bzip2", "sort", "sed s/1/x/", "sed -i s/1/x/"] {
        let campaign = env.inject(&format!("--model syscall --calls read,write -- {command} f"));
        campaign.assert_all("outcome IN ('correct', 'detected') AND NOT damaged");
        campaign.assert_some("outcome = 'detected'");
    }
}

#[test]
fn each_bit_and_each_invalid_value_of_a_parameter_has_its_effect() {
    let env = env_with_copier(100);
    let campaign = env.inject_with_and_without_shortcuts("--model param --calls read,unlink -- ./copier");
    // Each of two reads has a descriptor, a buffer and a count, and the one unlink has a path.
    assert_eq!(campaign.count("kind = 'bit flip'"), 2 * (32 + 64 + 64) + 64);
    campaign.assert_implies("fault GLOB '* fd is *' OR fault GLOB '* fd bit [1-3][0-9]'", "ending = 'exit 1'");
    campaign.assert_implies("fault GLOB '* path is *'", "ending = 'exit 1'");
    campaign.assert_implies("fault GLOB '* count bit [2-9]'", "outcome = 'correct'");
    let outcomes = |fault: &str| {
        campaign
            .rows_where(&format!("fault = 'read(in) {fault}'"))
            .iter()
            .map(|row| row["outcome"].clone())
            .collect::<Vec<_>>()
    };
    assert_eq!(outcomes("count is 0"), ["silent", "correct"]);
    assert_eq!(outcomes("buffer is NULL"), ["detected", "correct"]);
}

fn env_with_allocations() -> TestEnvironment {
    let env = TestEnvironment::new();
    env.compile("allocations.c", "");
    env
}

#[test]
fn each_allocation_fails_and_the_outcome_depends_on_how_its_caller_handles_that() {
    let env = env_with_allocations();
    let campaign = env.inject_with_and_without_shortcuts("--model call -- ./allocations");
    assert_eq!(campaign.count("1"), 8);
    campaign.assert_implies("function = 'trusts'", "outcome = 'crash' AND latency = 0");
    campaign.assert_implies("function = 'checks'", "call = 'calloc' AND ending = 'exit 12'");
    campaign.assert_implies("function = 'skips' AND fault NOT LIKE '%then on'", "outcome = 'silent'");
    campaign.assert_implies("function = 'retries'", "outcome = iif(fault LIKE '%then on', 'hang', 'correct')");
}

#[test]
fn a_named_function_returns_the_given_value_and_error() {
    let env = env_with_allocations();
    let campaign = env.inject_with_and_without_shortcuts(
        "--model call --calls quota --returns -1,7,8 --errors EDQUOT -- ./allocations",
    );
    campaign.assert_implies("kind LIKE '-1%'", "ending = 'exit 122'");
    campaign.assert_implies("kind LIKE '7%'", "outcome = 'correct'");
    campaign.assert_implies("kind LIKE '8%'", "outcome = 'silent'");
    env.inject("--model call --calls share --returns 0.25,0.5 -- ./allocations")
        .assert_all("outcome = iif(kind = '0.5', 'silent', 'correct')");
    env.assert_rejected("faultload inject --model call --calls qouta -- ./allocations", &["qouta", "quota"]);
}

#[test]
fn a_program_that_makes_no_such_call_has_no_site() {
    let env = TestEnvironment::new();
    env.compile("known_rates.s", "-static -nostdlib");
    env.assert_rejected("faultload inject --model call -- ./known_rates", &["no site", "malloc"]);
    env.assert_rejected("faultload inject --model reg,param --calls read -- ./known_rates", &["param finds no site"]);
}
