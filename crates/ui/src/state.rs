//! The state that all request handlers share.

use crate::cli::FaultloadExecutable;
use crate::subprocess::WebLaunchedRun;
use crate::workspace::WebUiWorkspace;
use anyhow::{Context, Result};
use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;
use web::HttpAuthToken;

/// The web server's state, which all request handlers share.
pub struct WebAppState {
    pub token: HttpAuthToken,
    pub cli: FaultloadExecutable,
    pub workspace: Arc<WebUiWorkspace>,
    /// The run that was started last. Only one runs at a time, since two would distort each other's measurements.
    pub latest_run: RefCell<Option<Rc<WebLaunchedRun>>>,
}

impl WebAppState {
    pub fn latest_run(&self) -> Option<Rc<WebLaunchedRun>> {
        self.latest_run.borrow().clone()
    }

    /// Returns the latest run if its process has not exited yet.
    pub fn active_run(&self) -> Option<Rc<WebLaunchedRun>> {
        self.latest_run().filter(|run| run.ending().is_none())
    }

    pub fn require_active_run(&self) -> Result<Rc<WebLaunchedRun>> {
        self.active_run().context("no run is going on")
    }

    /// Returns whether the active run is writing to the results file with this name.
    pub fn is_being_written(&self, results_name: &str) -> bool {
        self.active_run().is_some_and(|run| run.results_name == results_name)
    }
}
