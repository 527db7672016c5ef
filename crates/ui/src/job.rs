//! A `faultload run` that the page has started.

use crate::remote::Remote;
use crate::tool::Tool;
use anyhow::{Context, Result};
use report::html::Watch;
use results::{DEFAULT_DIRECTORY, Series};
use serde::Deserialize;
use std::cell::{Cell, RefCell};
use std::fs::{self, File};
use std::path::Path;
use std::process::{Child, ExitStatus};
use std::sync::{Arc, Mutex};
use tempfile::TempDir;
use testbed::ExperimentFile;

const CONTROL: &str = "control.json";
const OUTPUT: &str = "output";

/// As the editor's form has it. What is left empty is not passed on.
#[derive(Deserialize)]
pub struct Order {
    pub path: String,
    #[serde(default)]
    seed: String,
    #[serde(default)]
    repeat: String,
    /// Whether a service takes faults by hand, for which its network is emulated.
    #[serde(default)]
    by_hand: bool,
}

pub struct Job {
    pub name: String,
    pub experiment: String,
    pub results: String,
    pub is_service: bool,
    pub takes_faults: bool,
    pub watch: Arc<Mutex<Watch>>,
    pub is_stopping: Cell<bool>,
    child: RefCell<Child>,
    scratch: TempDir,
}

impl Job {
    /// The file has to be valid.
    pub fn start(tool: &Tool, Order { path, seed, repeat, by_hand }: Order) -> Result<Self> {
        let (file, scratch) = (ExperimentFile::load(Path::new(&path), &[])?, tempfile::tempdir()?);
        let is_service = !file.variants[0].is_campaign();
        fs::create_dir_all(DEFAULT_DIRECTORY).with_context(|| format!("cannot make {DEFAULT_DIRECTORY}"))?;
        let results = Series::named(file.name.trim_start_matches('.')).next_path().display().to_string();
        let (mut command, output) = (tool.command("run"), File::create(scratch.path().join(OUTPUT))?);
        let control =
            if is_service && by_hand { scratch.path().join(CONTROL).display().to_string() } else { String::new() };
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
            takes_faults: !control.is_empty(),
            watch: Arc::default(),
            is_stopping: Cell::new(false),
            scratch,
        })
    }

    pub fn ending(&self) -> Option<ExitStatus> {
        self.child.borrow_mut().try_wait().ok().flatten()
    }

    /// The first time as Ctrl-C would, so that the results so far are measured. The second time at once.
    pub fn stop(&self) -> Result<()> {
        if self.ending().is_none() {
            let signal = if self.is_stopping.replace(true) { libc::SIGKILL } else { libc::SIGTERM };
            linux::process::send_signal(linux::process::Pid::from_raw(self.child.borrow().id() as i32), signal)?;
        }
        Ok(())
    }

    /// What it has printed.
    pub fn output(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.scratch.path().join(OUTPUT)).unwrap_or_default()).into()
    }

    pub fn remote(&self) -> Result<Remote> {
        Remote::of(&self.scratch.path().join(CONTROL)).context("this run takes no faults by hand just now")
    }
}
