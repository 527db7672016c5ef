//! The web page: write, run, watch and query experiments.
//!
//! [`pages`] are made on the server. A run is a `faultload run` of its own, a [`job`], which takes faults through its
//! control API. Whoever gets past the [`gate`] can run any command, as an experiment can.

#![forbid(unsafe_code)]

mod auth;
mod cli;
mod control_client;
mod pages;
mod routes;
mod subprocess;
mod workspace;

use anyhow::{Context, Result};
use cli::FaultloadExecutable;
use std::cell::RefCell;
use std::io::ErrorKind;
use std::net::{Ipv4Addr, TcpListener};
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;
use subprocess::ExperimentSubprocess;
use web::AuthToken;
use workspace::ServedDirectory;

const DEFAULT_PORT: u16 = 8470;
const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// What all requests share.
struct WebAppState {
    token: AuthToken,
    cli: FaultloadExecutable,
    workspace: Arc<ServedDirectory>,
    /// The latest. There is one at a time, since two would spoil each other's figures.
    latest_run: RefCell<Option<Rc<ExperimentSubprocess>>>,
}

impl WebAppState {
    fn latest_run(&self) -> Option<Rc<ExperimentSubprocess>> {
        self.latest_run.borrow().clone()
    }

    fn active_run(&self) -> Option<Rc<ExperimentSubprocess>> {
        self.latest_run().filter(|job| job.exit_status().is_none())
    }
}

/// Work that would hold up other requests.
async fn run_blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await?
}

pub struct WebUiServer {
    listener: TcpListener,
    site: Rc<WebAppState>,
}

impl WebUiServer {
    /// Makes `directory` the process's own. Without a port it takes the usual one, or else any.
    pub fn start(directory: &Path, port: Option<u16>) -> Result<Self> {
        let (cli, workspace) = (FaultloadExecutable::current()?, Arc::new(ServedDirectory::enter(directory)?));
        let bind = |port| TcpListener::bind((Ipv4Addr::LOCALHOST, port));
        let listener = match bind(port.unwrap_or(DEFAULT_PORT)) {
            Err(error) if port.is_none() && error.kind() == ErrorKind::AddrInUse => bind(0),
            bound => bound,
        };
        let listener = listener.with_context(|| {
            format!("cannot listen on port {}; choose another --port", port.unwrap_or(DEFAULT_PORT))
        })?;
        Ok(Self {
            listener,
            site: Rc::new(WebAppState { token: AuthToken::new()?, cli, workspace, latest_run: RefCell::default() }),
        })
    }

    /// With the token in it.
    pub fn url(&self) -> Result<String> {
        Ok(format!("http://{}{}", self.listener.local_addr()?, pages::link(&self.site, "/", &[])))
    }

    /// Until Ctrl-C or `SIGTERM`, which also stop the run that is going on.
    pub fn serve(self) -> Result<()> {
        let (Self { listener, site: app }, interrupted) = (self, linux::process::catch_interrupts()?);
        let (runtime, shared) = (tokio::runtime::Builder::new_current_thread().enable_all().build()?, app.clone());
        let answer = async move |request| routes::handle_request(&shared, request).await;
        let end = async {
            while !interrupted.load(Ordering::Relaxed) {
                tokio::time::sleep(POLL_INTERVAL).await;
            }
            app.active_run().map(|job| job.stop()).transpose()?;
            interrupted.store(false, Ordering::Relaxed);
            while app.active_run().is_some() && !interrupted.load(Ordering::Relaxed) {
                tokio::time::sleep(POLL_INTERVAL).await;
            }
            app.active_run().map(|job| job.stop()).transpose().map(drop)
        };
        let ended = tokio::task::LocalSet::new().block_on(&runtime, async {
            tokio::select! {
                Err(error) = web::serve_with_filter(listener, auth::rejection_reason, auth::SECURITY_HEADERS, answer) => Err(error.into()),
                ended = end => ended,
            }
        });
        runtime.shutdown_background();
        ended
    }
}
