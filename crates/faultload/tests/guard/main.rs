//! The guard library as used from C, Java and Rust, the standard benchmarks that use it, and `faultload compare`.

#[path = "../support/mod.rs"]
mod support;

mod benchmarks;
mod compare;
mod in_c;
mod in_java;
mod in_rust;

use support::{FinishedCommand, TestEnvironment, TestResultsFile};

const GUARD: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../guard");

/// Runs an experiment with one node, `app`, that starts `command` once the measured time has begun. `rest` is appended
/// to the experiment file.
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

/// Lists the detection mechanism of each report that the guard printed, in order.
fn mechanisms(run: &FinishedCommand) -> String {
    let reports =
        run.stderr.lines().filter_map(|line| line.strip_prefix("faultload-guard: detected ")?.split(':').next());
    reports.collect::<Vec<_>>().join(", ")
}
