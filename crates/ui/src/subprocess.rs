//! Starts, watches and stops the `faultload run` or `faultload search` process behind the live page.

use crate::cli::FaultloadExecutable;
use crate::control_client::ControlApiClient;
use anyhow::{Context, Result};
use experiment::{ExperimentFile, ExperimentPurpose};
use report::html::LiveRunHtmlView;
use results::{DEFAULT_DIRECTORY, NumberedResultsFiles};
use serde::Deserialize;
use std::cell::{Cell, RefCell};
use std::fs;
use std::fs::File;
use std::path::Path;
use std::process::{Child, ExitStatus};
use std::sync::{Arc, Mutex};
use tempfile::TempDir;

const CONTROL_FILE: &str = "control.json";
const OUTPUT_FILE: &str = "output";

/// The options with which the editor's form starts a run. An empty field is not passed on to `faultload run`.
#[derive(Deserialize)]
pub struct StartRunRequest {
    pub path: String,
    #[serde(default)]
    seed: String,
    #[serde(default)]
    repeat: String,
    /// Whether a service experiment accepts manual faults. Its network is then emulated.
    #[serde(default)]
    by_hand: bool,
    /// The `--time` of a search, if one is to be started in place of a run.
    pub search_time: Option<String>,
}

/// How a `faultload run` process ended, going by its exit status.
#[derive(Clone, Copy, PartialEq)]
pub enum RunProcessExit {
    Finished,
    Failed,
    Inconclusive,
    CouldNotRun,
    /// The user stopped the run from the page.
    Stopped,
    /// Something other than the page interrupted or killed the run.
    CutShort,
}

/// A `faultload run` child process that the web page has started.
pub struct WebLaunchedRun {
    /// The name that the experiment file gives the experiment.
    pub name: String,
    /// The path of the experiment file, relative to the served directory.
    pub experiment_name: String,
    /// The path of the results file, or of a search's directory, relative to the served directory.
    pub results_name: String,
    pub is_service: bool,
    pub is_search: bool,
    pub accepts_manual_faults: bool,
    pub live_view: Arc<Mutex<LiveRunHtmlView>>,
    pub is_stopping: Cell<bool>,
    child: RefCell<Child>,
    /// The directory that holds the run's control file and its captured output.
    scratch: TempDir,
}

impl WebLaunchedRun {
    /// Starts a run or a search of an experiment file.
    pub fn start(cli: &FaultloadExecutable, request: StartRunRequest) -> Result<Self> {
        let StartRunRequest { path, seed, repeat, by_hand, search_time } = request;
        let is_search = search_time.is_some();
        let purpose = if is_search { ExperimentPurpose::Search } else { ExperimentPurpose::Run };
        let file = ExperimentFile::load(Path::new(&path), &[], purpose)?;
        let scratch = tempfile::tempdir()?;
        let is_service = !file.variants[0].is_campaign();
        let accepts_manual_faults = is_service && by_hand && !is_search;
        fs::create_dir_all(DEFAULT_DIRECTORY).with_context(|| format!("cannot make {DEFAULT_DIRECTORY}"))?;
        let (subcommand, results_path, own_option) = match &search_time {
            Some(time) => ("search", search::unused_directory(&file.name), ("time", time)),
            None => {
                ("run", NumberedResultsFiles::new(file.name.trim_start_matches('.')).next_path(), ("repeat", &repeat))
            }
        };
        let results_name = results_path.display().to_string();
        let output = File::create(scratch.path().join(OUTPUT_FILE))?;
        let mut command = cli.command(subcommand);
        for (name, value) in [("out", &results_name), ("seed", &seed), own_option] {
            if !value.is_empty() {
                command.arg(format!("--{name}={value}"));
            }
        }
        if accepts_manual_faults {
            command.arg(format!("--control={}", scratch.path().join(CONTROL_FILE).display()));
        }
        command.args(["--", &path]).stdout(output.try_clone()?).stderr(output);
        Ok(Self {
            child: command.spawn().context("cannot start faultload run")?.into(),
            name: file.name,
            experiment_name: path,
            results_name,
            is_service,
            is_search,
            accepts_manual_faults,
            live_view: Arc::default(),
            is_stopping: Cell::new(false),
            scratch,
        })
    }

    /// Returns how the process ended, or `None` while it is running.
    pub fn ending(&self) -> Option<RunProcessExit> {
        Some(match self.exit_status()?.code() {
            Some(0) => RunProcessExit::Finished,
            Some(1) => RunProcessExit::Failed,
            Some(2) => RunProcessExit::CouldNotRun,
            Some(3) => RunProcessExit::Inconclusive,
            _ if self.is_stopping.get() => RunProcessExit::Stopped,
            _ => RunProcessExit::CutShort,
        })
    }

    fn exit_status(&self) -> Option<ExitStatus> {
        // Polling our own child cannot fail, since nothing else reaps it.
        self.child.borrow_mut().try_wait().ok().flatten()
    }

    /// Stops the run. The first call acts like Ctrl-C, so the results so far are measured. A second call kills the run.
    pub fn stop(&self) -> Result<()> {
        if self.exit_status().is_none() {
            let signal = if self.is_stopping.replace(true) { libc::SIGKILL } else { libc::SIGTERM };
            linux::process::send_signal(linux::process::Pid::from_raw(self.child.borrow().id() as i32), signal)?;
        }
        Ok(())
    }

    /// Returns all that the run has written to stdout and stderr, or nothing if that cannot be read.
    pub fn output(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.scratch.path().join(OUTPUT_FILE)).unwrap_or_default()).into()
    }

    pub fn control_client(&self) -> Result<ControlApiClient> {
        ControlApiClient::from_control_file(&self.scratch.path().join(CONTROL_FILE))
            .context("this run takes no faults by hand just now")
    }
}
