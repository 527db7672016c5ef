//! The guard library from C and Java, the standard benchmarks that use it, and `compare`.

#[path = "../support/mod.rs"]
mod support;

mod benchmarks;
mod compare;
mod in_c;
mod in_java;
mod in_rust;

use support::{FinishedCommand, TestEnvironment, TestResultsFile};

const GUARD: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../guard");

/// Runs an experiment whose node `app` has this command, once the measured time has begun and it is told to.
fn on_node<'a>(
    env: &'a TestEnvironment,
    seconds: u32,
    command: &str,
    rest: &str,
) -> (FinishedCommand, TestResultsFile<'a>) {
    let node = format!("[nodes.app]\ncommand = 'until [ -e go ]; do sleep 0.02; done; {command}'");
    let go = "[[faults]]\nkind = 'command'\ntarget = 'app'\ncommand = 'touch go'";
    env.write("experiment.toml", format!("duration = '{seconds}s'\n{node}\n{go}\n{rest}"));
    (env.run("faultload run experiment.toml --out ../results/run.db --overwrite"), env.results("../results/run.db"))
}

/// The mechanism of each report, in order.
fn mechanisms(run: &FinishedCommand) -> String {
    let reports =
        run.stderr.lines().filter_map(|line| line.strip_prefix("faultload-guard: detected ")?.split(':').next());
    reports.collect::<Vec<_>>().join(", ")
}
