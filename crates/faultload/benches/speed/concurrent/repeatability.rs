//! Checks that campaigns give the same rows each time and without shortcuts, and that their golden runs are right.

use super::{ConcurrencyOptions, ConcurrentSubject, campaign};
use anyhow::{Result, ensure};
use results::ResultsFile;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{fs, hint, thread};

const MODELS: &str = "reg,mem,syscall";
/// The most rows that are printed when two campaigns differ.
const MAX_SHOWN_ROWS: usize = 3;

/// What the campaigns on one program have shown.
struct RepeatabilityResult {
    is_repeatable: bool,
    threads_with_rows: f64,
    is_golden_run_right: bool,
    rows_differing_between_campaigns: usize,
    rows_differing_from_plain: usize,
}

impl RepeatabilityResult {
    fn is_good(&self) -> bool {
        self.is_repeatable
            && self.threads_with_rows >= 2.0
            && self.is_golden_run_right
            && self.rows_differing_between_campaigns + self.rows_differing_from_plain == 0
    }
}

/// Calls `work` while some threads spin.
fn with_busy_threads<T>(count: usize, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let is_done = AtomicBool::new(false);
    thread::scope(|scope| {
        for _ in 0..count {
            scope.spawn(|| {
                while !is_done.load(Ordering::Relaxed) {
                    hint::spin_loop();
                }
            });
        }
        let result = work();
        is_done.store(true, Ordering::Relaxed);
        result
    })
}

fn rows(file: &ResultsFile) -> Result<Vec<String>> {
    Ok(file.query("SELECT * FROM injections ORDER BY id")?.rows.iter().map(|row| format!("{row:?}")).collect())
}

/// Counts the rows that differ between two campaigns, and prints the first few.
fn count_differing(expected: &[String], actual: &[String]) -> usize {
    let unequal: Vec<_> = expected.iter().zip(actual).filter(|(one, other)| one != other).collect();
    for (one, other) in unequal.iter().take(MAX_SHOWN_ROWS) {
        eprintln!("{one}\n{other}");
    }
    unequal.len() + expected.len().abs_diff(actual.len())
}

/// Returns whether the golden run has a native run's results. A campaign is refused if its `--check` rejects the golden run.
fn is_golden_run_right(subject: &ConcurrentSubject, scratch: &Path) -> Result<bool> {
    let expected = subject.directory.join("native-results");
    fs::write(&expected, subject.median_native_run(1)?.results)?;
    let check = format!("{{ cat; {}; }} | cmp -s - native-results", subject.print_files);
    let is_accepted = campaign(subject, &["--model", "reg", "-n", "1", "-j", "1", "--check", &check], scratch).is_ok();
    fs::remove_file(expected)?;
    Ok(is_accepted)
}

fn check(name: &'static str, options: &ConcurrencyOptions, scratch: &Path) -> Result<RepeatabilityResult> {
    let subject = ConcurrentSubject::new(name, crate::RUN_TIME / 10, &options.python, scratch)?;
    let inject = |faults: u32, more: &[&str]| {
        let faults = faults.to_string();
        anyhow::Ok(campaign(&subject, &[&["--model", MODELS, "-n", &faults], more].concat(), scratch)?.1)
    };
    let is_golden_run_right = is_golden_run_right(&subject, scratch)?;
    let busy_threads = options.busy_threads.unwrap_or(thread::available_parallelism()?.get());
    let repeated = with_busy_threads(busy_threads, || {
        let rows_with = |workers: usize| rows(&inject(options.campaign_faults, &["-j", &workers.to_string()])?);
        (0..options.campaigns).map(|index| rows_with(1 + index % 3)).collect::<Result<Vec<_>>>()
    })?;
    let (figures, with_shortcuts) = {
        let file = inject(options.plain_faults, &[])?;
        let query = "SELECT repeatable, (SELECT count(DISTINCT thread) FROM injections) AS threads FROM summary";
        (file.query(query)?, rows(&file)?)
    };
    let plain = rows(&inject(options.plain_faults, &["--no-shortcuts"])?)?;
    Ok(RepeatabilityResult {
        is_repeatable: figures.number(0, "repeatable") == Some(1.0),
        threads_with_rows: figures.number(0, "threads").unwrap_or(0.0),
        is_golden_run_right,
        rows_differing_between_campaigns: repeated.iter().map(|rows| count_differing(&repeated[0], rows)).sum(),
        rows_differing_from_plain: count_differing(&plain, &with_shortcuts),
    })
}

/// Prints a row for each program, and fails at the end if any check did.
pub fn run(chosen: &[&'static str], options: &ConcurrencyOptions, scratch: &Path) -> Result<()> {
    println!(
        "\n{MODELS} with --cores 2.\n\n| program | repeatable | threads with rows | golden run equals native \
        | rows that differ in {} campaigns of {} faults | rows of {} that differ from --no-shortcuts |\n\
        |---|---|---|---|---|---|",
        options.campaigns, options.campaign_faults, options.plain_faults
    );
    let mut failed = Vec::new();
    for &name in chosen {
        let result = check(name, options, scratch);
        match &result {
            Ok(result) => println!(
                "| {name} | {} | {} | {} | {} | {} |",
                result.is_repeatable,
                result.threads_with_rows,
                result.is_golden_run_right,
                result.rows_differing_between_campaigns,
                result.rows_differing_from_plain
            ),
            Err(error) => println!("| {name} | {error:#} |"),
        }
        failed.extend((!result.is_ok_and(|result| result.is_good())).then_some(name));
    }
    ensure!(failed.is_empty(), "the checks fail for {}", failed.join(", "));
    Ok(())
}
