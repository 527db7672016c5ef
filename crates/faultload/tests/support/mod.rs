//! What all the test suites share: a scratch directory to run command lines in, assertions on their output and their
//! results files, and ways to wait for an event or to skip a test.

#![allow(dead_code, reason = "each test program uses a part of it")]

pub mod guest;

use serde_json::Value;
use std::cell::Cell;
use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::io::Write;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};
use tempfile::TempDir;

const FAULTLOAD: &str = env!("CARGO_BIN_EXE_faultload");
const NOBODY_UID: u32 = 65534;
/// How long a test waits for an event. The limit only keeps a broken test from waiting for ever.
pub const EVENT_TIMEOUT: Duration = Duration::from_secs(120);

/// A temporary directory in which a test runs commands. They run in its subdirectory `work`. Beside that are `bin`,
/// which has `faultload`, and `results`, which keeps results files out of sight of the programs under test.
pub struct TestEnvironment {
    root: TempDir,
    /// The id of the user who runs the commands, if that is not the user who runs the tests.
    user: Option<u32>,
    /// The number of results files that have been named so far.
    results_file_count: Cell<u32>,
}

impl TestEnvironment {
    pub fn new() -> Self {
        let root = tempfile::Builder::new().prefix("faultload-test").tempdir().unwrap();
        for name in ["work", "results", "bin"] {
            fs::create_dir(root.path().join(name)).unwrap();
        }
        std::os::unix::fs::symlink(FAULTLOAD, root.path().join("bin/faultload")).unwrap();
        Self { root, user: None, results_file_count: Cell::new(0) }
    }

    /// If the tests run as root, hands the environment to the user `nobody`, who then runs all later commands.
    pub fn drop_root(&mut self) {
        if is_root() {
            // The build directory may be closed to others.
            self.run(&format!("cp --remove-destination '{FAULTLOAD}' ../bin/faultload")).assert_success();
            self.run(&format!("chown -R {NOBODY_UID}:{NOBODY_UID} ..")).assert_success();
            fs::set_permissions(self.root(), Permissions::from_mode(0o755)).unwrap();
            self.user = Some(NOBODY_UID);
        }
    }

    pub fn root(&self) -> &Path {
        self.root.path()
    }

    /// Returns the path of a file in the working directory.
    pub fn path(&self, name: &str) -> PathBuf {
        self.root().join("work").join(name)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::write(self.path(name), content).unwrap();
    }

    /// Returns the path of a file in `tests/programs`.
    pub fn program_source(name: &str) -> PathBuf {
        Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/programs").join(name)
    }

    /// Copies a file from `tests/programs` into the working directory.
    pub fn copy_program(&self, name: &str) {
        fs::copy(Self::program_source(name), self.path(name)).unwrap();
    }

    /// Writes `NAME.pem`, a certificate for this host, and its private key `NAME.key`. `options` of OpenSSL may name
    /// an authority to sign it.
    pub fn create_certificate(&self, name: &str, host: &str, options: &str) {
        self.run(&format!(
            "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN={name} {options} \
            -addext subjectAltName=DNS:{host} -out {name}.pem -keyout {name}.key && chmod a+r {name}.key"
        ))
        .assert_success();
    }

    /// Builds `programs/NAME.EXTENSION` as `./NAME`.
    pub fn compile(&self, source: &str, flags: &str) {
        let (name, extension) = source.split_once('.').unwrap();
        let compiler = match extension {
            "rs" => "rustc --edition 2024 -O",
            "cc" => "c++ -g -O1 -Wall -Werror",
            _ => "cc -g -O1 -Wall -Werror",
        };
        let mut words = compiler.split_whitespace();
        let mut command = Command::new(words.next().unwrap());
        command.args(words).arg(Self::program_source(source));
        command.args(flags.split_whitespace()).arg("-o").arg(self.path(name));
        FinishedCommand::from_output(source, command.output().expect("no compiler; scripts/test installs them"))
            .assert_success();
    }

    /// Prepares a command that runs in the working directory, in a process group of its own. It gets a small, fixed set
    /// of environment variables, because they affect a program's stack addresses and instruction count.
    pub fn command(&self, program: impl AsRef<Path>) -> Command {
        let (root, mut command) = (self.root().display(), Command::new(program.as_ref()));
        command.env_clear().env("PATH", format!("{root}/bin:{}", env::var("PATH").unwrap()));
        command.env("HOME", self.root()).env("LC_ALL", "C").env("PWD", self.root().join("work"));
        command.env("FAULTLOAD_STATE_DIR", self.root().join("results/state"));
        command.current_dir(self.root().join("work")).process_group(0);
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        if let Some(user) = self.user {
            command.uid(user).gid(user);
        }
        command
    }

    /// Runs a shell command line and waits for it to end.
    pub fn run(&self, line: &str) -> FinishedCommand {
        FinishedCommand::from_output(line, self.command("/bin/sh").args(["-c", line]).output().unwrap())
    }

    /// Starts one command in the background.
    pub fn spawn(&self, line: &str) -> BackgroundCommand {
        let child = self.command("/bin/sh").args(["-c", &format!("exec {line}")]).spawn().unwrap();
        BackgroundCommand { command_line: line.into(), child: Some(child) }
    }

    /// Returns a name for a results file that this environment has not used yet.
    pub fn next_results_name(&self) -> String {
        format!("{}.db", self.results_file_count.replace(self.results_file_count.get() + 1))
    }

    /// Runs a campaign that must succeed, and returns its new results file. `arguments` are as typed after `faultload
    /// inject`.
    pub fn inject(&self, arguments: &str) -> TestResultsFile<'_> {
        let file = format!("../results/{}", self.next_results_name());
        self.run(&format!("faultload inject --out {file} {arguments}")).assert_success();
        self.results(&file)
    }

    /// Runs a campaign as [`Self::inject`] does, and asserts that `--no-shortcuts` gives the same rows.
    #[track_caller]
    pub fn inject_with_and_without_shortcuts(&self, arguments: &str) -> TestResultsFile<'_> {
        let quick = self.inject(arguments);
        quick.assert_same_rows_as(&self.inject(&format!("--no-shortcuts {arguments}")), arguments);
        quick
    }

    pub fn results(&self, file: &str) -> TestResultsFile<'_> {
        TestResultsFile { env: self, file: file.into() }
    }

    /// Asserts that a command line exits 2, prints one error line that contains all of `pieces`, and changes no file.
    #[track_caller]
    pub fn assert_rejected(&self, line: &str, pieces: &[&str]) {
        let before = self.snapshot_files();
        let refusal = self.run(line).assert_exit_code(2);
        assert!(refusal.stdout.is_empty() && refusal.stderr.lines().count() == 1, "not one line: {refusal:#?}");
        assert_contains_all(&refusal.stderr, &["faultload: "]);
        assert_contains_all(&refusal.stderr, pieces);
        assert_eq!(self.snapshot_files(), before, "{line} wrote something");
    }

    /// Returns the owner, mode, size and ctime of every file outside `results`. Any write to a file changes these.
    pub fn snapshot_files(&self) -> BTreeMap<PathBuf, String> {
        let (mut found, mut waiting) = (BTreeMap::new(), vec![self.root().to_owned()]);
        while let Some(path) = waiting.pop() {
            let metadata = path.symlink_metadata().unwrap();
            if metadata.is_dir() {
                let entries = fs::read_dir(&path).unwrap().map(|entry| entry.unwrap().path());
                waiting.extend(entries.filter(|path| *path != self.root().join("results")));
            }
            let (owner, mode, size) = (metadata.uid(), metadata.mode(), metadata.size());
            found.insert(path, format!("{owner} {mode:o} {size} {}.{}", metadata.ctime(), metadata.ctime_nsec()));
        }
        found
    }

    /// Returns the names of the live processes whose working directory is in this environment, or in a sandbox's view
    /// of it.
    pub fn process_names(&self) -> Vec<String> {
        let name = self.root().file_name().unwrap();
        let all = fs::read_dir("/proc").unwrap().flatten().map(|entry| entry.path());
        all.filter(|process| fs::read_link(process.join("cwd")).is_ok_and(|cwd| cwd.iter().any(|part| part == name)))
            .filter_map(|process| Some(fs::read_to_string(process.join("comm")).ok()?.trim().to_owned()))
            .collect()
    }
}

/// The exit status and output of a command that has ended.
#[derive(Debug)]
pub struct FinishedCommand {
    pub command_line: String,
    /// The exit status, or `None` if a signal ended the command.
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl FinishedCommand {
    pub fn from_output(line: &str, output: Output) -> Self {
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        let (stdout, stderr) = (text(&output.stdout), text(&output.stderr));
        Self { command_line: line.into(), status: output.status.code(), stdout, stderr }
    }

    #[track_caller]
    pub fn assert_exit_code(self, status: i32) -> Self {
        assert_eq!(self.status, Some(status), "{}\n{}{}", self.command_line, self.stdout, self.stderr);
        self
    }

    #[track_caller]
    pub fn assert_success(self) -> Self {
        self.assert_exit_code(0)
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|error| panic!("{error}: {self:#?}"))
    }
}

/// A command that runs in the background. Dropping this value kills it, so that a failed test leaves no process.
pub struct BackgroundCommand {
    command_line: String,
    child: Option<Child>,
}

impl BackgroundCommand {
    pub fn id(&self) -> u32 {
        self.child.as_ref().unwrap().id()
    }

    pub fn is_alive(&mut self) -> bool {
        self.child.as_mut().unwrap().try_wait().unwrap().is_none()
    }

    /// Sends the command a signal, named as in `INT`, and waits for it to end.
    pub fn signal_and_wait(mut self, signal: &str) -> FinishedCommand {
        assert!(self.is_alive(), "{} has ended by itself", self.command_line);
        assert!(Command::new("sh").args(["-c", &format!("kill -{signal} {}", self.id())]).status().unwrap().success());
        self.wait()
    }

    pub fn wait(mut self) -> FinishedCommand {
        FinishedCommand::from_output(&self.command_line, self.child.take().unwrap().wait_with_output().unwrap())
    }
}

impl Drop for BackgroundCommand {
    fn drop(&mut self) {
        if let Some(child) = &mut self.child {
            // An error means that the process has already gone.
            let _ = child.kill().and_then(|()| child.wait());
        }
    }
}

/// A results file, read with `faultload query`.
pub struct TestResultsFile<'a> {
    env: &'a TestEnvironment,
    pub file: String,
}

impl TestResultsFile<'_> {
    /// Runs `faultload query`, for output in JSON, whether or not that succeeds.
    pub fn try_query(&self, sql: &str) -> FinishedCommand {
        let output = self.env.command("faultload").args(["query", &self.file, sql, "--format", "json"]).output();
        FinishedCommand::from_output(sql, output.unwrap())
    }

    /// Returns the rows of a query, each as a JSON object.
    pub fn query(&self, sql: &str) -> Vec<Value> {
        self.try_query(sql).assert_success().json().as_array().unwrap().clone()
    }

    /// Returns the first cell of a query's first row, which must be a number.
    #[track_caller]
    pub fn query_number(&self, sql: &str) -> f64 {
        let rows = self.query(sql);
        let cell = rows.first().and_then(|row| row.as_object()?.values().next()?.as_f64());
        cell.unwrap_or_else(|| panic!("{sql} gives {rows:?}"))
    }

    /// Returns the first cell of each row of a query, all of which must be numbers.
    #[track_caller]
    pub fn query_numbers(&self, sql: &str) -> Vec<f64> {
        let cells = self.query_column(sql);
        cells.split(' ').map(|cell| cell.parse().unwrap_or_else(|_| panic!("{sql} gives {cells:?}"))).collect()
    }

    /// Returns the first cell of each row of a query, joined by spaces.
    pub fn query_column(&self, sql: &str) -> String {
        let first = |row: &Value| row.as_object().unwrap().values().next().unwrap().clone();
        let text = |cell: Value| cell.as_str().map_or(cell.to_string(), String::from);
        self.query(sql).iter().map(first).map(text).collect::<Vec<_>>().join(" ")
    }

    /// Asserts that a view has rows, and that they all satisfy an SQL condition. `view` may end in a `WHERE` clause.
    #[track_caller]
    pub fn assert_each(&self, view: &str, condition: &str) {
        let rows = self.query(&format!("SELECT *, ({condition}) IS TRUE AS holds FROM (SELECT * FROM {view})"));
        assert!(!rows.is_empty(), "{view} has no rows");
        let other = rows.iter().find(|row| row["holds"] != 1);
        assert!(other.is_none(), "a row of {view} lacks {condition}: {}", other.unwrap());
    }

    pub fn summary(&self) -> Value {
        self.query("SELECT * FROM summary").remove(0)
    }

    /// Returns a campaign's rows of the `injections` view, in order.
    pub fn rows(&self) -> Vec<Value> {
        self.rows_where("1")
    }

    pub fn rows_where(&self, condition: &str) -> Vec<Value> {
        self.query(&format!("SELECT * FROM injections WHERE {condition} ORDER BY id"))
    }

    /// Counts the injections that satisfy an SQL condition.
    pub fn count(&self, condition: &str) -> usize {
        self.rows_where(condition).len()
    }

    /// Asserts that at least one injection satisfies an SQL condition.
    #[track_caller]
    pub fn assert_some(&self, condition: &str) {
        assert!(self.count(condition) > 0, "no row has {condition}: {}", self.summary());
    }

    /// Asserts that there are injections, and that an SQL condition is true, and not NULL, for all of them.
    #[track_caller]
    pub fn assert_all(&self, condition: &str) {
        self.assert_some(condition);
        let others = self.rows_where(&format!("({condition}) IS NOT TRUE"));
        assert!(others.is_empty(), "{} rows lack {condition}, such as {}", others.len(), others[0]);
    }

    /// Asserts that some injections satisfy the first SQL condition, and that all of those satisfy the second.
    #[track_caller]
    pub fn assert_implies(&self, first: &str, second: &str) {
        self.assert_some(first);
        self.assert_all(&format!("({first}) IS NOT TRUE OR ({second})"));
    }

    /// Asserts that two campaigns have the same injections. `how` names the comparison in the failure message.
    #[track_caller]
    pub fn assert_same_rows_as(&self, other: &Self, how: &str) {
        let (these, those) = (self.rows(), other.rows());
        assert!(!these.is_empty() && these.len() == those.len(), "{how}: {} rows and {}", these.len(), those.len());
        let unequal: Vec<_> = these.iter().zip(&those).filter(|(this, that)| this != that).collect();
        assert!(
            unequal.is_empty(),
            "{how}: {} rows differ, such as\n{}\n{}",
            unequal.len(),
            unequal[0].0,
            unequal[0].1
        );
    }

    /// Replays one injection, and returns what `faultload replay --json` prints.
    pub fn replay(&self, id: &Value) -> Value {
        self.env.run(&format!("faultload replay {} {id} --json", self.file)).assert_success().json()
    }
}

#[track_caller]
pub fn assert_contains_all(text: &str, pieces: &[&str]) {
    for piece in pieces {
        assert!(text.contains(piece), "{piece:?} is not in:\n{text}");
    }
}

/// Polls until `holds` returns true. `what` describes the awaited event for the failure message.
#[track_caller]
pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < EVENT_TIMEOUT, "gave up waiting until {what}");
        thread::sleep(Duration::from_millis(20));
    }
}

/// Returns the median of some numbers, which a few that a busy machine has distorted do not move.
pub fn median(mut numbers: Vec<f64>) -> f64 {
    numbers.sort_by(f64::total_cmp);
    numbers[numbers.len() / 2]
}

/// Returns the number in an environment variable, or 1 if the variable is not set.
pub fn env_number(name: &str) -> usize {
    env::var(name).map_or(1, |value| value.parse().unwrap())
}

/// Multiplies the number of faults, kills or inputs that a test tries by the environment variable `EFFORT`.
pub fn scale_by_effort(usual: usize) -> usize {
    usual * env_number("EFFORT")
}

/// Returns the directory in which Debian keeps the programs of the newest PostgreSQL.
pub fn postgres_bin_dir() -> String {
    let versions = fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten();
    versions.map(|version| version.path().join("bin")).max().unwrap_or_default().display().to_string()
}

pub fn is_root() -> bool {
    fs::metadata("/proc/self").unwrap().uid() == 0
}

/// Prints a message even if the test passes, in which case the test harness would hide the output of `eprintln!`.
pub fn print_uncaptured(text: &str) {
    let line = format!("\n*** {}: {text}\n", thread::current().name().unwrap_or("test"));
    std::io::stderr().write_all(line.as_bytes()).unwrap();
}

/// Reports that the current test cannot run on this machine. If `CI` is set, the test fails instead.
#[track_caller]
pub fn skip(reason: &str) {
    assert!(env::var_os("CI").is_none(), "cannot run in CI: {reason}");
    print_uncaptured(&format!("NOT RUN: {reason}"));
}

/// Returns true, and reports the test as skipped for this reason, unless `can_run` is true.
#[track_caller]
fn skip_unless(can_run: bool, reason: &str) -> bool {
    if !can_run {
        skip(reason);
    }
    !can_run
}

/// Returns true if a program is missing. The test is then reported as skipped, and should return.
#[track_caller]
pub fn skip_without(program: &str) -> bool {
    skip_unless(which::which(program).is_ok(), &format!("{program} is missing; scripts/test installs it"))
}

/// Returns true, and reports the test as skipped, unless it runs as root, which cgroups and FUSE need.
#[track_caller]
pub fn skip_without_root() -> bool {
    skip_unless(is_root(), "it needs root")
}

/// Returns true, and reports the test as skipped, if no Docker engine is running. `scripts/test` neither installs nor
/// starts one.
#[track_caller]
pub fn skip_without_docker() -> bool {
    let answers = Command::new("docker").arg("version").output().is_ok_and(|output| output.status.success());
    skip_unless(answers, "no Docker engine is running")
}

/// Counts the cgroups that belong to the faultload process with this id.
pub fn count_cgroups(tool: u32) -> usize {
    let found =
        Command::new("find").args(["/sys/fs/cgroup", "-name", &format!("faultload-{tool}-*")]).output().unwrap();
    found.stdout.iter().filter(|&&byte| byte == b'\n').count()
}

/// Returns the path of a file in the build directory, where `scripts/test` puts what it downloads.
pub fn target_path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../target").join(name)
}
