//! A `faultload run` that the page has started.

use crate::cli::FaultloadExecutable;
use crate::control_client::ControlApiClient;
use anyhow::{Context, Result};
use experiment::ExperimentFile;
use report::html::LiveRunView;
use results::{DEFAULT_DIRECTORY, ResultsFileSeries};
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

/// As the editor's form has it. What is left empty is not passed on.
#[derive(Deserialize)]
pub struct StartRunRequest {
    pub path: String,
    #[serde(default)]
    seed: String,
    #[serde(default)]
    repeat: String,
    /// Whether a service takes faults by hand, for which its network is emulated.
    #[serde(default)]
    by_hand: bool,
}

pub struct ExperimentSubprocess {
    pub name: String,
    pub experiment: String,
    pub results: String,
    pub is_service: bool,
    pub accepts_manual_faults: bool,
    pub live_view: Arc<Mutex<LiveRunView>>,
    pub is_stopping: Cell<bool>,
    child: RefCell<Child>,
    scratch: TempDir,
}

impl ExperimentSubprocess {
    /// The file has to be valid.
    pub fn start(
        cli: &FaultloadExecutable,
        StartRunRequest { path, seed, repeat, by_hand }: StartRunRequest,
    ) -> Result<Self> {
        let (file, scratch) = (ExperimentFile::load(Path::new(&path), &[])?, tempfile::tempdir()?);
        let is_service = !file.variants[0].is_campaign();
        fs::create_dir_all(DEFAULT_DIRECTORY).with_context(|| format!("cannot make {DEFAULT_DIRECTORY}"))?;
        let results = ResultsFileSeries::new(file.name.trim_start_matches('.')).next_path().display().to_string();
        let (mut command, output) = (cli.command("run"), File::create(scratch.path().join(OUTPUT_FILE))?);
        let control =
            if is_service && by_hand { scratch.path().join(CONTROL_FILE).display().to_string() } else { String::new() };
        let options = [("out", &results), ("seed", &seed), ("repeat", &repeat), ("control", &control)];
        command.args(
            options.iter().filter(|(_, value)| !value.is_empty()).map(|(name, value)| format!("--{name}={value}")),
        );
        command.args(["--", &path]).stdout(output.try_clone()?).stderr(output);
        Ok(Self {
            child: command.spawn().context("cannot start faultload run")?.into(),
            name: file.name,
            experiment: path,
            results,
            is_service,
            accepts_manual_faults: !control.is_empty(),
            live_view: Arc::default(),
            is_stopping: Cell::new(false),
            scratch,
        })
    }

    pub fn exit_status(&self) -> Option<ExitStatus> {
        self.child.borrow_mut().try_wait().ok().flatten()
    }

    /// The first time as Ctrl-C would, so that the results so far are measured. The second time at once.
    pub fn stop(&self) -> Result<()> {
        if self.exit_status().is_none() {
            let signal = if self.is_stopping.replace(true) { libc::SIGKILL } else { libc::SIGTERM };
            linux::process::send_signal(linux::process::Pid::from_raw(self.child.borrow().id() as i32), signal)?;
        }
        Ok(())
    }

    /// What it has printed.
    pub fn output(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.scratch.path().join(OUTPUT_FILE)).unwrap_or_default()).into()
    }

    pub fn control_client(&self) -> Result<ControlApiClient> {
        ControlApiClient::from_control_file(&self.scratch.path().join(CONTROL_FILE))
            .context("this run takes no faults by hand just now")
    }
}
