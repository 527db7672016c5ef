//! The `resource` model finds the least amount of each resource that a program needs, where that is known by
//! construction.

use crate::support::{TestEnvironment, assert_contains_all, count_cgroups, skip_without_root};

#[test]
fn each_borderline_is_where_the_program_was_written_to_have_it() {
    if skip_without_root() {
        return;
    }
    let env = TestEnvironment::new();
    env.compile("resource_user.c", "");
    let run = env.spawn("faultload inject --model resource --out ../results/r.db -- ./resource_user 40 20 20000");
    let tool = run.id();
    assert_contains_all(
        &run.wait().assert_success().stdout,
        &["Borderlines", "the least that it needs", "out of memory"],
    );
    assert_eq!(count_cgroups(tool), 0);
    let results = env.results("../results/r.db");
    let of = |resource: &str| format!("borderlines WHERE resource = '{resource}'");
    results.assert_each(
        &of("memory"),
        "works_at / (40.0 * 1024 * 1024) BETWEEN 1 AND 1.1 AND ending LIKE '%out-of-memory kill'",
    );
    results.assert_each(&of("heap"), "works_at / (40.0 * 1024 * 1024) BETWEEN 1 AND 1.1 AND outcome = 'detected'");
    results.assert_each(&of("disk"), "works_at / (20000.0 * 1024) BETWEEN 1 AND 1.03 AND outcome = 'silent'");
    results.assert_each(&of("descriptors"), "works_at = 24 AND fails_at = 23");
    results.assert_each(&of("cpu"), "fails_at ISNULL");
    let row = results.rows_where("kind = 'memory' AND outcome = 'crash'").pop().unwrap();
    assert_eq!(results.replay(&row["id"])["outcome"], "crash");
}

#[test]
fn a_program_with_a_deadline_has_a_borderline_for_the_processor() {
    if skip_without_root() {
        return;
    }
    let env = TestEnvironment::new();
    env.run("seq 200000 > f").assert_success();
    let results = env.inject("--model resource --resources cpu --timeout 500ms -- gzip -c f");
    results.assert_each("borderlines", "outcome = 'hang' AND fails_at BETWEEN 0.01 AND 0.9");
}

#[test]
fn an_ordinary_user_without_cgroups_is_told_which_resources_can_still_be_limited() {
    if skip_without_root() {
        return;
    }
    let mut env = TestEnvironment::new();
    env.compile("resource_user.c", "");
    env.drop_root();
    env.assert_rejected(
        "faultload inject --model resource -- ./resource_user 1 1 1",
        &["cgroup", "root", "--resources heap"],
    );
    let results = env.inject("--model resource --resources heap,disk,descriptors -- ./resource_user 1 1 64");
    assert_eq!(results.query_column("SELECT works_at FROM borderlines WHERE resource != 'heap' ORDER BY 1"), "5 65536");
    env.assert_rejected("faultload inject --model resource,reg -- ./resource_user 1 1 1", &["its own runs"]);
}

#[test]
fn a_file_that_is_opened_for_update_does_not_count_as_memory() {
    if skip_without_root() {
        return;
    }
    let env = TestEnvironment::new();
    env.run("head -c 30M /dev/zero > large; echo new > small").assert_success();
    let results = env.inject("--model resource --resources memory -- dd if=small of=large conv=notrunc status=none");
    results.assert_each("borderlines", "works_at < 8e6");
}

#[test]
fn cgroups_are_leased_even_if_flock_is_replaced_by_a_lock_on_bytes() {
    if skip_without_root() {
        return;
    }
    let env = TestEnvironment::new();
    env.compile("whole_file_flock.c", "-shared -fPIC");
    env.run("LD_PRELOAD=$PWD/whole_file_flock faultload inject --model resource --resources memory -- echo done")
        .assert_success();
}
