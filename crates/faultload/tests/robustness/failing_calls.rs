//! faultload under its own `--model syscall`: whichever call fails, it exits 0 only with the right results.

use crate::support::TestEnvironment;

fn prepared_env() -> TestEnvironment {
    let env = TestEnvironment::new();
    // Stripping saves each run from mapping the symbols, and each campaign from reading them.
    env.run("seq 200 > numbers && strip -o tool ../bin/faultload").assert_success();
    env.run("faultload inject -n 30 --out whole.db -- cat numbers").assert_success();
    env
}

#[track_caller]
fn assert_no_failure_goes_unnoticed(env: &TestEnvironment, options: &str, command: &str) {
    let sweep = env.inject(&format!("--model syscall --calls io {options} -- ./tool {command}"));
    sweep.assert_some("outcome = 'detected'");
    sweep.assert_all("outcome IN ('correct', 'detected') AND NOT damaged");
    sweep.assert_implies("outcome = 'detected'", "ending = 'exit 2' AND stderr LIKE 'faultload: %'");
}

#[test]
fn no_failing_call_of_the_query_command_goes_unnoticed() {
    assert_no_failure_goes_unnoticed(
        &prepared_env(),
        "",
        "query whole.db 'SELECT * FROM injections, summary' --format csv",
    );
}
