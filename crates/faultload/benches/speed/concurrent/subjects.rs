//! The programs with threads, child processes or generated code, each sized on this machine to a given CPU time.

use crate::subjects::{SubjectProgram, in_path, text};
use anyhow::{Result, ensure};
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

/// The programs that are one process with threads.
pub const THREADED: [&str; 9] =
    ["zstd-T2", "xz-T2", "openmp", "go", "rayon", "tokio", "thread-pool", "asyncio", "numpy"];
/// The programs that start child processes or generate code.
pub const TREES_AND_RUNTIMES: [&str; 7] = ["pipeline", "make", "git", "tar", "subprocess", "node", "java"];

const SOURCES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/benches/speed/concurrent/programs");
/// Where the programs in Rust are built, so that the next benchmark finds them there.
const RUST_BUILD: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/concurrent-programs");

/// A program with threads or child processes, and the directory that holds its input.
pub struct ConcurrentSubject {
    pub program: SubjectProgram,
    /// The program's working directory, which no run changes.
    pub directory: PathBuf,
    /// A shell command that prints the results that the program leaves in files, without their dates.
    pub print_files: &'static str,
}

/// The times and the results of a run without faultload.
pub struct NativeRun {
    pub elapsed: Duration,
    pub cpu_time: Duration,
    /// The standard output, followed by what `print_files` prints.
    pub results: Vec<u8>,
}

fn shell(script: &str, directory: &Path) -> Result<Vec<u8>> {
    let mut command = Command::new("sh");
    command.args(["-ec", script]).env("SOURCES", SOURCES).env("RUST_BUILD", RUST_BUILD).current_dir(directory);
    let output = command.stderr(Stdio::inherit()).output()?;
    ensure!(output.status.success(), "`{script}` fails");
    Ok(output.stdout)
}

fn cpu_time_of_children() -> Result<Duration> {
    let usage = getrusage(UsageWho::RUSAGE_CHILDREN)?;
    Ok(Duration::from_micros((usage.user_time() + usage.system_time()).num_microseconds().try_into()?))
}

/// Returns the shell script that builds a program in its working directory.
fn build_script(name: &str) -> String {
    match name {
        "openmp" => r#"cc -O2 -g -fopenmp -o openmp "$SOURCES/stencil.c""#.into(),
        "go" => r#"go build -o trees "$SOURCES/trees.go""#.into(),
        "rayon" | "tokio" => format!(
            r#"cargo build -q --release --locked --manifest-path "$SOURCES/rust/Cargo.toml" --target-dir "$RUST_BUILD"
            cp "$RUST_BUILD/release/{name}" ."#
        ),
        "java" => r#"javac -d . "$SOURCES/Hashes.java""#.into(),
        _ => r#"cp "$SOURCES"/*.py "$SOURCES"/*.js "$SOURCES/Makefile" ."#.into(),
    }
}

impl ConcurrentSubject {
    /// Prepares a program's input and command. Apart from its start, its time is roughly proportional to `work`.
    /// Even a `work` of 1 keeps all its threads busy.
    fn sized(name: &'static str, work: f64, python: &str, directory: &Path) -> Result<Self> {
        let count = |unit: f64| format!("{:.0}", work * unit);
        let (input_lines, command) = match name {
            "zstd-T2" => (8e4, "zstd -q -T2 -B1M -c input".into()),
            "xz-T2" => (1e4, "xz -T2 -1 --block-size=100000 -c input".into()),
            "openmp" => (0.0, format!("./openmp {}", count(20.0))),
            "go" => (0.0, format!("./trees {}", count(10.0))),
            "rayon" => (0.0, format!("./rayon {}", count(5e5))),
            "tokio" => (0.0, format!("./tokio {}", count(100.0))),
            "thread-pool" => (0.0, format!("python thread_pool.py {}", count(8.0))),
            "asyncio" => (0.0, format!("python event_loop.py {}", count(8.0))),
            "numpy" => (0.0, format!("python matrices.py {}", count(4.0))),
            "pipeline" => (1e4, "sh -c 'cat input | tr a-z A-Z | cut -d\" \" -f2- | sort | uniq -c | cksum'".into()),
            "make" => (2e3, "make -s -j4".into()),
            "git" => (1e4, "git commit -qam second".into()),
            "tar" => (1e4, "tar czf output.tgz input".into()),
            "subprocess" => (1e4, "python child_process.py".into()),
            "node" => (1e4, "node compress.js".into()),
            _ => (0.0, format!("java Hashes {}", count(1e7))),
        };
        fs::write(directory.join("input"), text((work * input_lines) as u64))?;
        if name == "git" {
            shell(
                "rm -rf .git; git init -q; git config user.name bench; git config user.email bench@example.org
                git add -N input; git commit -qm first --allow-empty",
                directory,
            )?;
        }
        let mut command = shlex::split(&command).expect("the commands are quoted properly");
        command[0] = match command[0].as_str() {
            "python" => in_path(python)?,
            built if built.starts_with("./") => built.into(),
            installed => in_path(installed)?,
        };
        let print_files = match name {
            "make" => "cat sum",
            "git" => "git log --format='%s %T'; git fsck",
            "tar" => "tar xzOf output.tgz",
            _ => "true",
        };
        Ok(Self { program: SubjectProgram { name, command }, directory: directory.into(), print_files })
    }

    /// Builds a program in a new directory under `parent`, and adjusts its input until it takes about `cpu_time`.
    pub fn new(name: &'static str, cpu_time: Duration, python: &str, parent: &Path) -> Result<Self> {
        let directory = tempfile::tempdir_in(parent)?.keep();
        shell(&build_script(name), &directory)?;
        let mut work = 1.0;
        for _ in 0..4 {
            let taken = Self::sized(name, work, python, &directory)?.median_native_run(3)?.cpu_time;
            work = (work * cpu_time.div_duration_f64(taken)).max(1.0);
        }
        Self::sized(name, work, python, &directory)
    }

    /// Runs the program without faultload, in a copy of its directory.
    fn native_run(&self) -> Result<NativeRun> {
        let copy = tempfile::tempdir()?;
        let copied = Command::new("cp").arg("-a").arg(self.directory.join(".")).arg(copy.path()).status()?;
        ensure!(copied.success(), "cannot copy {}", self.directory.display());
        let stdout = tempfile::NamedTempFile::new()?;
        let mut command = Command::new(copy.path().join(&self.program.command[0]));
        command.args(&self.program.command[1..]).current_dir(&copy).stdout(stdout.reopen()?);
        let (start, cpu_before) = (Instant::now(), cpu_time_of_children()?);
        ensure!(command.status()?.success(), "{} fails", self.program.name);
        let (elapsed, cpu_time) = (start.elapsed(), cpu_time_of_children()? - cpu_before);
        let results = [fs::read(stdout.path())?, shell(self.print_files, copy.path())?].concat();
        Ok(NativeRun { elapsed, cpu_time, results })
    }

    /// Makes several runs without faultload, and returns the one with the median CPU time.
    pub fn median_native_run(&self, count: usize) -> Result<NativeRun> {
        let mut runs = (0..count).map(|_| self.native_run()).collect::<Result<Vec<_>>>()?;
        runs.sort_by_key(|run| run.cpu_time);
        Ok(runs.swap_remove(count / 2))
    }
}
