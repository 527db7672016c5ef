//! Measures what the guard library costs: a mark, a bit flip that a program requests, and the checks of `fail-silent`.

use anyhow::{Context, Result, ensure};
use std::collections::BTreeMap;
use std::path::Path;
use std::process::Command;
use std::time::Instant;

const FAULTLOAD: &str = env!("CARGO_BIN_EXE_faultload");
const ROOT: &str = env!("CARGO_MANIFEST_DIR");
const CYCLES: u32 = 1000;

/// The experiment that times requested bit flips. Each flip from C is the first of its process. The log line is written
/// after the flip, and wakes its reader, so all rows but one discard it.
const EXPERIMENT: &str = r#"
duration = "100ms"
[nodes.app]
command = "exec sleep 9"
setup = """
for round in $(seq 200); do
    for region in code static heap stack "heap grows"; do "$EXPERIMENT_DIR/requests" $region 2>/dev/null || true; done
    "$EXPERIMENT_DIR/requests" static | sed "s/static/static, until its line is in the log/"
done
for round in $(seq 20); do java -cp "$EXPERIMENT_DIR" Requests 2>/dev/null; done
"""
ready = { command = "true", timeout = "5m" }
"#;

/// Runs a program to its end, and returns its stdout.
fn output(directory: &Path, program: &str, arguments: &[&str]) -> Result<String> {
    let ran = Command::new(program).args(arguments).current_dir(directory).output().context(program.to_owned())?;
    ensure!(ran.status.success(), "{program} failed: {}", String::from_utf8_lossy(&ran.stderr));
    Ok(String::from_utf8(ran.stdout)?)
}

pub fn run(directory: &Path) -> Result<()> {
    requests(directory).and_then(|()| checks(directory))
}

/// Prints how long a requested bit flip and a mark take, from C and from Java.
fn requests(directory: &Path) -> Result<()> {
    let run = |program, arguments: &[&str]| output(directory, program, arguments);
    // Cargo leaves the library beside this program.
    let library = std::env::current_exe()?.with_file_name("libfaultload_guard.so").display().to_string();
    let [c, java, include, guard] = [
        "benches/speed/programs/requests.c",
        "benches/speed/programs/Requests.java",
        "../guard/include",
        "../guard/java/faultload/Guard.java",
    ]
    .map(|path| format!("{ROOT}/{path}"));
    run("cc", &["-O2", "-Wall", "-Wextra", "-Werror", "-I", &include, &c, &library, "-o", "requests"])?;
    run("javac", &["-Xlint:all", "-Werror", "-d", ".", &guard, &java])?;
    std::fs::write(directory.join("requests.toml"), EXPERIMENT)?;
    run(FAULTLOAD, &["run", "requests.toml", "--out", "requests.db"])?;

    let logs = run(FAULTLOAD, &["query", "requests.db", "SELECT line FROM logs"])?;
    let mut times = BTreeMap::<_, Vec<f64>>::new();
    for (what, time) in logs.lines().filter_map(parse_timing) {
        times.entry(what).or_default().push(time);
    }
    println!("\nFrom asking for a fault until it has landed, in µs.\n");
    println!("| region | faults | median | 99th percentile | longest |\n|---|---|---|---|---|");
    for (what, mut times) in times {
        times.sort_by(f64::total_cmp);
        let [median, p99, longest] = [50, 99, 100].map(|percent| times[(times.len() * percent).div_ceil(100) - 1]);
        println!("| {what} | {} | {median:.0} | {p99:.0} | {longest:.0} |", times.len());
    }
    let marks = run("./requests", &["C mark"])? + &run("java", &["-cp", ".", "Requests"])?;
    for (what, time) in marks.lines().filter_map(parse_timing) {
        println!("\nA {what} outside an experiment: {:.2} ns", 1e3 * time);
    }
    Ok(())
}

/// Parses a line of the form `took WHAT: MICROSECONDS`.
fn parse_timing(line: &str) -> Option<(&str, f64)> {
    let (what, time) = line.strip_prefix("took ")?.split_once(": ")?;
    Some((what, time.trim().parse().ok()?))
}

/// Prints the overhead of each variant of `fail-silent`. There are enough cycles that start-up does not count, and the
/// variants are run in turn.
fn checks(directory: &Path) -> Result<()> {
    // Each variant comes with the index of the variant that it is compared with.
    let variants = [("base", 0), ("asserted", 0), ("assert-locked", 0), ("hardened", 0), ("matmult", 4), ("abft", 4)];
    let mut best = [f64::MAX; 6];
    for turn in 0..15 * variants.len() {
        let index = turn % variants.len();
        let start = Instant::now();
        output(directory, FAULTLOAD, &["benchmark", "fail-silent", variants[index].0, &CYCLES.to_string()])?;
        best[index] = best[index].min(start.elapsed().as_secs_f64());
    }
    println!("\nfail-silent without faults.\n\n| variant | µs a cycle | overhead |\n|---|---|---|");
    for ((name, baseline), time) in variants.into_iter().zip(best) {
        println!("| {name} | {:.1} | {:+.1}% |", 1e6 * time / f64::from(CYCLES), 100.0 * (time / best[baseline] - 1.0));
    }
    Ok(())
}
