//! A run ends with its verdict, the user can take a safety measure over, and repeats are summed up safety first.

use crate::experiments::{LONG_TIMEOUT, idle};
use crate::support::{TestEnvironment, assert_contains_all};

/// Returns a service whose client answers request 5 wrongly if the shell condition holds, and all others correctly.
fn wrong_if(condition: &str) -> String {
    let reply = format!(
        r#"if {condition} && echo "$request" | grep -q 5; then echo '{{"type": "wrong", "error": "41"}}'; else echo '{{"type": "ok"}}'; fi"#
    );
    let client = format!("command = '''while read request; do {reply}; done'''");
    format!("{}[workload]\nkind = 'command'\ntarget = 'a'\ncheck = 'none'\n{client}\n{LONG_TIMEOUT}", idle("a", 1))
}

#[test]
fn a_wrong_answer_fails_each_variant_that_does_not_take_it_over() {
    let env = TestEnvironment::new();
    let variants = "[variants]\nplain = {}\nallowed.allow = 'wrong'\nother.allow = ['lost_writes']
        expected.expect = 'wrong > 0'\nunchecked = { allow = 'wrong', expect = 'lost_writes = 0' }";
    let (run, results) = env.attempt(0.1, &format!("{variants}{}", wrong_if("true")));
    let run = run.assert_exit_code(1);
    assert_eq!(
        results.query_column("SELECT variant || '=' || verdict FROM summary ORDER BY variant"),
        "allowed=pass expected=pass other=fail plain=fail unchecked=inconclusive"
    );
    assert!(run.stdout.rsplit("\n\n").next().unwrap().starts_with("Verdict: fail\n"), "{}", run.stdout);
    assert_contains_all(&run.stderr, &["1 wrong answer", "as lost_writes was not observed"]);

    let alone = |variant: &str| env.run(&format!("faultload run experiment.toml --variant {variant} 2>&1"));
    let ending = |output: &str| output.rsplit("\n\n").next().unwrap().to_owned();
    let plain = alone("plain").assert_exit_code(1).stdout;
    assert_contains_all(&ending(&plain), &["Verdict: fail\n  Violation", "a-1 gave 1 wrong answer", " 0.05 s", "41"]);
    assert_eq!(plain.matches("gave 1 wrong answer").count(), 1, "{plain}");
    assert_contains_all(&ending(&alone("allowed").assert_success().stdout), &["Verdict: pass\n  Allowed", "(wrong)"]);
    assert_contains_all(&ending(&alone("unchecked").assert_exit_code(3).stdout), &["Verdict: inconclusive"]);
}

#[test]
fn allow_takes_only_safety_measures_and_only_for_a_service() {
    let env = TestEnvironment::new();
    let service = format!("duration = '1s'{}", idle("a", 1));
    for (text, pieces) in [
        (format!("allow = ['wrong', 'lost_write']\n{service}"), &["lost_write;", "lost_writes"][..]),
        (format!("variants.x.allow = 'availability'\n{service}"), &["no safety measure availability", "linearizable"]),
        ("variants.x.allow = 'wrong'\nprogram.command = ['true']".into(), &["allow is for a service"]),
    ] {
        env.write("experiment.toml", text);
        env.assert_rejected("faultload validate experiment.toml", pieces);
    }
}

#[test]
fn repeats_go_on_after_a_run_that_cannot_start_and_are_summed_up_safety_first() {
    let env = TestEnvironment::new();
    // A node's FAULTLOAD_SEED follows from the run's seed. One run finds those of the seeds that are to misbehave.
    env.write(
        "seeds.toml",
        "duration = '10ms'\nnodes.a = { command = 'echo $FAULTLOAD_SEED; sleep 99', ready.log = '.' }",
    );
    env.run("faultload run seeds.toml --repeat 2 --out seeds.db").assert_success();
    let first = env.results("seeds.db").query_column("SELECT line FROM logs WHERE variant = 'default#1'");
    let flaky = format!("[nodes.a]\nsetup = 'test $FAULTLOAD_SEED != {first} -a $CAN_START = yes'");
    let service = wrong_if("test $IS_WRONG = yes").replace("[nodes.a]", &flaky);
    env.write("flaky.toml", format!("duration = '0.1s'\nvars = {{ IS_WRONG = 'no', CAN_START = 'yes' }}\n{service}"));
    let repeat =
        |options: &str| env.run(&format!("faultload run flaky.toml --repeat 3 --out a.db --overwrite {options}"));

    let run = repeat("").assert_exit_code(3);
    let tally =
        "2 of 3 runs passed, and none showed a safety violation; 1 inconclusive, of which 1 could not start (seed 1)";
    assert!(run.stdout.ends_with(&format!("Verdict: inconclusive\n  {tally}\n")), "{}", run.stdout);
    assert_contains_all(&run.stdout, &["2 of 3 runs)"]);
    assert_eq!(env.results("a.db").query_column("SELECT verdict FROM summary"), "inconclusive pass pass");

    let run = repeat("--set IS_WRONG=yes").assert_exit_code(1);
    assert_contains_all(&run.stdout, &["Verdict: fail\n  2 of 3 runs gave wrong answers (seeds 2, 3); 1 inconclusive"]);
    repeat("--set CAN_START=no").assert_exit_code(2);
}
