//! Tests what keeps a campaign from passing on nothing: a golden run that fails, input that is lost, and a condition
//! that cannot be false.

use crate::support::{TestEnvironment, assert_contains_all};
use std::io::Write;
use std::process::Stdio;

#[test]
fn a_golden_run_with_another_status_than_the_expected_one_is_refused() {
    let env = TestEnvironment::new();
    let inject = "faultload inject --out ../results/refused.db --model syscall -n 3";
    for mode in ["", "--timed"] {
        env.assert_rejected(
            &format!("{inject} {mode} --expect 'silent + damaged = 0' -- gzip nosuchfile"),
            &["exit 1", "--golden-status 1", "gzip: nosuchfile: No such file or directory"],
        );
    }
    env.assert_rejected(&format!("{inject} --golden-status 2 -- gzip nosuchfile"), &["exit 1, and not with the 2"]);
    env.assert_rejected(&format!("{inject} --golden-status 1 -- echo"), &["exit 0, and not with the 1"]);
    assert!(!env.path("../results/refused.db").exists());

    env.write("failing.toml", "[program]\ncommand = ['gzip', 'nosuchfile']\nn = 3\ngolden_status = 1\n");
    env.run("faultload run failing.toml --out ../results/expected.db").assert_success();
    let campaign = env.results("../results/expected.db");
    assert_eq!(campaign.replay(&1.into())["outcome"], campaign.rows()[0]["outcome"]);
}

#[test]
fn redirected_and_piped_input_give_the_rows_of_the_option() {
    let env = TestEnvironment::new();
    env.run("seq 2000 > f; (echo header; cat f) > with-header").assert_success();
    let named = env.inject("-n 20 --stdin f -- gzip -n");
    named.assert_some("outcome = 'silent'");
    named.assert_same_rows_as(&env.inject("-n 20 -- gzip -n < f"), "redirected");

    let inject = |name| format!("faultload inject -n 20 --out ../results/{name}.db -- gzip -n");
    env.run(&format!("cat f | {}", inject("piped"))).assert_success();
    env.run(&format!("(read line; {}) < with-header", inject("rest"))).assert_success();
    let piped = env.results("../results/piped.db");
    named.assert_same_rows_as(&piped, "piped");
    named.assert_same_rows_as(&env.results("../results/rest.db"), "the rest of a file");
    assert_eq!(piped.replay(&7.into())["fault"], named.rows()[6]["fault"]);

    assert_contains_all(&env.run(&format!("cat f | {}", inject("piped"))).assert_success().stderr, &["has 20 of 20"]);
    assert_contains_all(&env.run(&format!("seq 9 | {}", inject("piped"))).assert_exit_code(2).stderr, &["input"]);
}

#[test]
fn input_that_a_child_reads_by_another_name_is_noticed() {
    let env = TestEnvironment::new();
    env.run("echo wanted | faultload inject --model syscall -n 1 -- sh -c 'cat /dev/stdin | grep wanted'")
        .assert_success();
}

#[test]
fn input_that_the_program_does_not_read_is_left_for_others() {
    let env = TestEnvironment::new();
    env.write("list", "one\ntwo\n");
    let each = "while read word; do faultload inject -n 2 --out ../results/$word.db --overwrite -- echo $word >&2; echo $word; done";
    assert_eq!(env.run(&format!("{each} < list; cat list | {each}")).assert_success().stdout, "one\ntwo\none\ntwo\n");
    env.results("../results/one.db").assert_same_rows_as(&env.inject("-n 2 -- echo one"), "without input");
}

#[test]
fn a_pipe_that_never_closes_matters_only_if_the_program_reads_it() {
    let env = TestEnvironment::new();
    let (reader, mut writer) = std::io::pipe().unwrap();
    writer.write_all(b"the start").unwrap();
    let inject = |arguments: &str| {
        let mut command = env.command("faultload");
        command.args(["inject", "-n", "2"]).args(arguments.split(' '));
        command.stdin(Stdio::from(reader.try_clone().unwrap())).output().unwrap()
    };
    assert!(inject("-- echo").status.success());
    assert!(inject("--stdin /dev/null -- cat").status.success());
    let refused = inject("--golden-timeout 5s -- cat");
    assert_eq!(refused.status.code(), Some(2));
    assert_contains_all(
        &String::from_utf8_lossy(&refused.stderr),
        &["reads its standard input", "did not end within 5s"],
    );
}

#[test]
fn a_percentage_is_understood_and_a_condition_that_cannot_fail_is_refused() {
    let env = TestEnvironment::new();
    env.run("seq 2000 > f").assert_success();
    let inject =
        |condition| format!("faultload inject -n 30 --out ../results/r.db --expect \"{condition}\" -- gzip -c f");
    for (condition, status) in [("silent_rate < '1%'", 1), ("silent_rate < 1%", 1), ("silent_rate < 99%", 0)] {
        env.run(&inject(condition)).assert_exit_code(status);
    }
    env.assert_rejected(&inject("silent < 'ten'"), &["silent is a number and 'ten' is text"]);
    env.assert_rejected(&inject("silent_rate < 5"), &["write 5%"]);
    env.assert_rejected(&inject("silent >= 0"), &["can never be false"]);
    env.write("c.toml", "expect = [\"crash < '3'\"]\n[program]\ncommand = ['true']\n");
    env.assert_rejected("faultload run c.toml", &["c.toml: line 1", "is text"]);

    let campaign = env.results("../results/r.db");
    assert_eq!(campaign.query_column("SELECT silent_rate BETWEEN 1% AND 99% FROM summary"), "1");
    env.assert_rejected(
        "faultload query ../results/r.db \"SELECT id FROM injections WHERE latency < '1k'\"",
        &["is text"],
    );
}
