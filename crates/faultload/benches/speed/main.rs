//! The speed benchmarks, which measure faultload against comparable tools in the same run. See docs/speed.md.

mod append;
mod concurrent;
mod correct_services;
mod crashes;
mod guard;
mod history;
mod hosts;
mod proxy;
mod report;
mod scale;
mod schedules;
mod search;
mod services;
mod strace;
mod subjects;
mod tools;
mod transactions;

use anyhow::Result;
use clap::builder::PossibleValuesParser;
use clap::{Parser, ValueEnum};
use std::path::{Path, PathBuf};
use std::time::Duration;
use subjects::SubjectProgram;

/// ZOFI's speed on programs of about 100 ms, in faults per native run time.
const ZOFI_BASELINE: f64 = 0.9;
const RUN_TIME: Duration = Duration::from_millis(100);
/// The run time of [`subjects::FURTHER_NAMES`].
const SHORTER_RUN_TIME: Duration = Duration::from_millis(60);

/// The command line of the speed benchmarks.
#[derive(Parser)]
struct BenchmarkOptions {
    /// The parts to run [default: all]
    #[arg(value_enum)]
    parts: Vec<BenchmarkPart>,
    /// A ZOFI binary to measure; without one, its known rate is used
    #[arg(long)]
    zofi: Option<PathBuf>,
    /// A toxiproxy-server binary to measure
    #[arg(long)]
    toxiproxy: Option<PathBuf>,
    /// Measure only these programs
    #[arg(long, value_delimiter = ',', value_parser = PossibleValuesParser::new(subjects::NAMES.into_iter().chain(subjects::FURTHER_NAMES).chain(concurrent::names())))]
    only: Vec<String>,
    /// Run only the jobs of `scale`, or the services of `verdicts` or `search`, whose names contain this
    #[arg(long)]
    job: Option<String>,
    /// How many runs `verdicts` makes of each service
    #[arg(long, default_value_t = 50)]
    seeds: usize,
    #[arg(long, default_value_t = 1000)]
    faults: u32,
    #[arg(long, default_value_t = 300)]
    zofi_faults: u32,
    #[command(flatten)]
    concurrency: concurrent::ConcurrencyOptions,
    #[command(flatten)]
    search: search::SearchBenchmarkOptions,
    #[command(flatten)]
    schedules: schedules::ScheduleBenchmarkOptions,
    /// Ignored; Cargo passes it to every benchmark
    #[arg(long, hide = true)]
    bench: bool,
}

impl BenchmarkOptions {
    fn programs(&self) -> Vec<&'static str> {
        self.chosen(subjects::NAMES.into_iter())
    }

    fn chosen(&self, names: impl Iterator<Item = &'static str>) -> Vec<&'static str> {
        names.filter(|name| self.only.is_empty() || self.only.iter().any(|only| only == name)).collect()
    }
}

/// A part of the speed benchmarks that can be run on its own.
#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum BenchmarkPart {
    Reg,
    Mem,
    Rows,
    Threads,
    ThreadRows,
    Syscall,
    Sweep,
    Crashes,
    Races,
    RaceSpeed,
    RaceAlarms,
    Scale,
    Workers,
    Memory,
    History,
    Transactions,
    Report,
    Proxy,
    Links,
    StartUp,
    Workload,
    Append,
    Disks,
    Overlay,
    Guard,
    Hosts,
    Verdicts,
    Search,
}

fn main() -> Result<()> {
    let options = BenchmarkOptions::parse();
    let directory = tempfile::tempdir()?;
    let needs_subjects =
        |part: &BenchmarkPart| matches!(part, BenchmarkPart::Reg | BenchmarkPart::Mem | BenchmarkPart::Workers);
    let is_needed = options.parts.is_empty() || options.parts.iter().any(needs_subjects);
    let names = options.programs().into_iter().filter(|_| is_needed);
    let subjects =
        names.map(|name| SubjectProgram::new(name, RUN_TIME, directory.path())).collect::<Result<Vec<_>>>()?;
    let concurrent_programs = options.chosen(concurrent::names());
    let bench = SpeedBenchmark { options, subjects, directory: directory.path() };
    for part in BenchmarkPart::value_variants()
        .iter()
        .filter(|part| bench.options.parts.is_empty() || bench.options.parts.contains(part))
    {
        match part {
            BenchmarkPart::Reg => bench.registers()?,
            BenchmarkPart::Mem => bench.memory_faults()?,
            BenchmarkPart::Rows => bench.rows()?,
            BenchmarkPart::Threads => concurrent::speed(
                &concurrent_programs,
                bench.options.faults,
                &bench.options.concurrency,
                bench.directory,
            )?,
            BenchmarkPart::ThreadRows => {
                concurrent::repeatability(&concurrent_programs, &bench.options.concurrency, bench.directory)?
            }
            BenchmarkPart::Syscall => bench.system_calls()?,
            BenchmarkPart::Sweep => bench.sweep()?,
            BenchmarkPart::Crashes => crashes::run(bench.directory)?,
            BenchmarkPart::Races => bench.options.schedules.compare_strategies(bench.directory)?,
            BenchmarkPart::RaceSpeed => bench.options.schedules.measure_speed(bench.directory)?,
            BenchmarkPart::RaceAlarms => bench.options.schedules.count_false_alarms(bench.directory)?,
            BenchmarkPart::Scale => scale::run(bench.options.job.as_deref(), bench.directory)?,
            BenchmarkPart::Workers => bench.workers()?,
            BenchmarkPart::Memory => bench.own_memory()?,
            BenchmarkPart::Guard => guard::run(bench.directory)?,
            BenchmarkPart::Hosts => hosts::run(bench.directory)?,
            BenchmarkPart::Verdicts => {
                correct_services::run(bench.options.seeds, bench.options.job.as_deref(), bench.directory)?
            }
            BenchmarkPart::Search => search::run(&bench.options.search, bench.options.job.as_deref(), bench.directory)?,
            BenchmarkPart::History => history::run(bench.directory)?,
            BenchmarkPart::Transactions => transactions::run()?,
            BenchmarkPart::Report => report::run(bench.directory)?,
            BenchmarkPart::Proxy => proxy::run(bench.options.toxiproxy.as_deref(), bench.directory)?,
            BenchmarkPart::Links => services::links(bench.directory)?,
            BenchmarkPart::StartUp => services::start_up(bench.directory)?,
            BenchmarkPart::Disks => services::disks(bench.directory)?,
            BenchmarkPart::Overlay => services::overlay(bench.directory)?,
            BenchmarkPart::Append => append::run(bench.directory)?,
            BenchmarkPart::Workload => services::workload(bench.directory)?,
        }
    }
    Ok(())
}

/// What the benchmarks of campaigns share: the options, the programs to inject into, and a scratch directory.
struct SpeedBenchmark<'a> {
    options: BenchmarkOptions,
    subjects: Vec<SubjectProgram>,
    directory: &'a Path,
}

impl SpeedBenchmark<'_> {
    fn inject(&self, subject: &SubjectProgram, model: &str, workers: &str) -> Result<tools::CampaignSpeed> {
        tools::faultload(
            subject,
            &["--model", model, "-j", workers, "-n", &self.options.faults.to_string()],
            self.directory,
        )
    }

    /// Prints a table with a row for each program, and the geometric mean of its first figure. `row` gets the program
    /// and its native time in seconds, and returns that figure and the other cells.
    fn table(
        &self,
        title: &str,
        columns: &[&str],
        row: impl Fn(&SubjectProgram, f64) -> Result<(f64, String)>,
    ) -> Result<()> {
        self.table_of(&self.subjects, title, columns, row)
    }

    fn table_of(
        &self,
        subjects: &[SubjectProgram],
        title: &str,
        columns: &[&str],
        row: impl Fn(&SubjectProgram, f64) -> Result<(f64, String)>,
    ) -> Result<()> {
        if subjects.is_empty() {
            return Ok(());
        }
        println!(
            "\n{title}\n\n| program | native, ms | {} |\n|---|---|{}",
            columns.join(" | "),
            "---|".repeat(columns.len())
        );
        let mut logarithms = 0.0;
        for subject in subjects {
            let native = subject.native_time(self.directory)?.as_secs_f64();
            let (figure, cells) = row(subject, native)?;
            println!("| {} | {:.0} | {figure:.2} | {cells} |", subject.name, 1e3 * native);
            logarithms += figure.ln();
        }
        println!("| geometric mean | | {:.2} |", (logarithms / subjects.len() as f64).exp());
        Ok(())
    }

    fn further_subjects(&self) -> Result<Vec<SubjectProgram>> {
        self.sized(&self.options.chosen(subjects::FURTHER_NAMES.into_iter()), SHORTER_RUN_TIME)
    }

    fn registers(&self) -> Result<()> {
        self.registers_of(&self.subjects)?;
        self.registers_of(&self.further_subjects()?)
    }

    fn registers_of(&self, subjects: &[SubjectProgram]) -> Result<()> {
        let title = match self.options.zofi {
            Some(_) => "reg, one worker. Shares are correct / silent / stopped / hang, in percent.".into(),
            None => format!(
                "reg, one worker. Without --zofi, a baseline of {ZOFI_BASELINE} faults per native run time stands in."
            ),
        };
        self.table_of(
            subjects,
            &title,
            &[
                "times ZOFI",
                "limit that silent faults set",
                "faults/s",
                "shares",
                "reruns",
                "ZOFI, faults/s",
                "ZOFI's shares",
            ],
            |subject, native| {
                let ours = self.inject(subject, "reg", "1")?;
                let (peer, shares) = match &self.options.zofi {
                    Some(binary) => {
                        tools::zofi(&binary.canonicalize()?, subject, self.options.zofi_faults, self.directory)?
                    }
                    None => (ZOFI_BASELINE / native, "baseline".into()),
                };
                Ok((
                    ours.per_second / peer,
                    format!(
                        "{:.1} | {:.1} | {} | {:.1}% | {peer:.1} | {shares}",
                        ours.silent_limit() / native / peer,
                        ours.per_second,
                        ours.shares,
                        100.0 * ours.reruns
                    ),
                ))
            },
        )
    }

    fn memory_faults(&self) -> Result<()> {
        let subjects = [self.subjects.clone(), self.further_subjects()?].concat();
        self.table_of(
            &subjects,
            "mem, one worker.",
            &["faults per native run time", "shares", "reruns"],
            |subject, native| {
                let ours = self.inject(subject, "mem", "1")?;
                Ok((ours.per_second * native, format!("{} | {:.1}%", ours.shares, 100.0 * ours.reruns)))
            },
        )
    }

    /// Runs each campaign with and without shortcuts, and fails if any row of the results differs.
    fn rows(&self) -> Result<()> {
        println!(
            "\nreg and mem, with and without shortcuts.\n\n| program | faults | leapt | rows that differ |\n|---|---|---|---|"
        );
        let mut differing = 0;
        for subject in self.sized(&self.options.programs(), RUN_TIME / 10)? {
            let campaign = |more: &[&str]| {
                tools::faultload(&subject, &[&["--model", "reg,mem", "-n", "1600"], more].concat(), self.directory)?;
                let file = results::ResultsFile::open(&self.directory.join(tools::RESULTS))?;
                let leapt =
                    file.query("SELECT total(faults) AS leapt FROM routes WHERE route = 'leapt'")?.number(0, "leapt");
                anyhow::Ok((file.query("SELECT * FROM injections ORDER BY id")?.rows, leapt.unwrap_or(0.0)))
            };
            let (rows, leapt) = campaign(&[])?;
            let (plain, _) = campaign(&["--no-shortcuts"])?;
            let unequal = rows.iter().zip(&plain).filter(|(one, other)| one != other);
            let unequal = unequal.inspect(|(one, other)| eprintln!("{one:?}\n{other:?}")).count();
            println!("| {} | {} | {leapt} | {unequal} |", subject.name, rows.len());
            differing += unequal + rows.len().abs_diff(plain.len());
        }
        anyhow::ensure!(differing == 0, "shortcuts changed {differing} rows");
        Ok(())
    }

    /// Prepares programs for another run time than the usual, in a directory of their own.
    fn sized(&self, names: &[&'static str], run_time: Duration) -> Result<Vec<SubjectProgram>> {
        let directory = tempfile::tempdir_in(self.directory)?.keep();
        names.iter().map(|name| SubjectProgram::new(name, run_time, &directory)).collect()
    }

    fn system_calls(&self) -> Result<()> {
        for run_time in [Duration::from_millis(6), RUN_TIME] {
            let names = if run_time < RUN_TIME { vec!["gzip", "bzip2", "xz", "sed"] } else { self.options.programs() };
            let subjects = self.sized(&names, run_time)?;
            let title = format!("syscall, one worker, on programs of {run_time:?}.");
            self.table_of(
                &subjects,
                &title,
                &["times strace", "faults", "faults/s", "strace, faults/s"],
                |subject, _| {
                    let ours =
                        tools::faultload(subject, &[&strace::OPTIONS[..], &["-j", "1"]].concat(), self.directory)?;
                    let peer = strace::repeat(&self.directory.join(tools::RESULTS), subject, self.directory)?;
                    Ok((ours.per_second / peer, format!("{} | {:.0} | {peer:.0}", ours.faults, ours.per_second)))
                },
            )?;
        }
        Ok(())
    }

    fn sweep(&self) -> Result<()> {
        let command =
            ["dd", "if=/usr/bin/dd", "of=copy", "bs=1", "count=50000", "status=none"].map(String::from).into();
        let subjects = [SubjectProgram { name: "dd", command }];
        let title = "syscall with its defaults and one worker, on a program that makes 100,000 calls.";
        self.table_of(&subjects, title, &["seconds", "faults"], |subject, _| {
            let ours = tools::faultload(subject, &["--model", "syscall", "-j", "1"], self.directory)?;
            Ok((ours.faults / ours.per_second, ours.faults.to_string()))
        })
    }

    fn workers(&self) -> Result<()> {
        self.table("reg, two workers against one.", &["times one worker", "faults/s"], |subject, _| {
            let (one, two) = (self.inject(subject, "reg", "1")?, self.inject(subject, "reg", "2")?);
            Ok((two.per_second / one.per_second, format!("{:.1}", two.per_second)))
        })
    }

    /// Prints faultload's peak memory. The program's run is short, so that 100,000 faults take only minutes.
    fn own_memory(&self) -> Result<()> {
        println!(
            "\nPeak memory with two workers, on gzip, with all its forks and stored states.\n\n| faults | MB |\n|---|---|"
        );
        let subject = &self.sized(&["gzip"], RUN_TIME / 20)?[0];
        for faults in ["1000", "100000"] {
            let mut command = tools::tool(self.directory);
            command.args(["inject", "--model", "reg,mem", "-j", "2", "-n", faults, "--"]).args(&subject.command);
            println!("| {faults} | {:.0} |", tools::ResourceUsage::counting(&mut command, |_| true)?.peak_memory);
        }
        Ok(())
    }
}
