//! Starts the web server and shuts it down.

use crate::cli::FaultloadExecutable;
use crate::state::WebAppState;
use crate::workspace::WebUiWorkspace;
use crate::{auth, pages, routes};
use anyhow::{Context, Result};
use std::cell::RefCell;
use std::io::ErrorKind;
use std::net::{Ipv4Addr, TcpListener};
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use web::HttpAuthToken;

const DEFAULT_PORT: u16 = 8470;
const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// The HTTP server behind `faultload ui`, which listens on loopback only.
pub struct WebUiServer {
    listener: TcpListener,
    app: Rc<WebAppState>,
}

impl WebUiServer {
    /// Changes the process's working directory to `directory`, and binds the port. Without a `port` the server takes
    /// the default one, or any free port if that is in use.
    pub fn start(directory: &Path, port: Option<u16>) -> Result<Self> {
        let cli = FaultloadExecutable::current()?;
        let workspace = Arc::new(WebUiWorkspace::enter(directory)?);
        let bind = |port| TcpListener::bind((Ipv4Addr::LOCALHOST, port));
        let wanted_port = port.unwrap_or(DEFAULT_PORT);
        let listener = match bind(wanted_port) {
            Err(error) if port.is_none() && error.kind() == ErrorKind::AddrInUse => bind(0),
            bound => bound,
        };
        let listener =
            listener.with_context(|| format!("cannot listen on port {wanted_port}; choose another --port"))?;
        let app = WebAppState { token: HttpAuthToken::new()?, cli, workspace, latest_run: RefCell::default() };
        Ok(Self { listener, app: Rc::new(app) })
    }

    /// Returns the address of the start page, including the access token.
    pub fn url(&self) -> Result<String> {
        Ok(format!("http://{}{}", self.listener.local_addr()?, pages::link(&self.app, "/", &[])))
    }

    /// Answers requests until Ctrl-C or `SIGTERM`, either of which also stops the active run.
    pub fn serve(self) -> Result<()> {
        let Self { listener, app } = self;
        let interrupted = linux::process::catch_interrupts()?;
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let handler_app = app.clone();
        let handler = async move |request| routes::handle_request(&handler_app, request).await;
        let serving = web::serve_with_filter(listener, auth::rejection_reason, auth::SECURITY_HEADERS, handler);
        let ended = tokio::task::LocalSet::new().block_on(&runtime, async {
            tokio::select! {
                Err(error) = serving => Err(error.into()),
                ended = shut_down_on_interrupt(&app, interrupted) => ended,
            }
        });
        runtime.shutdown_background();
        ended
    }
}

/// Waits for an interrupt, and then lets the active run stop gracefully. A second interrupt kills the run.
async fn shut_down_on_interrupt(app: &WebAppState, interrupted: &AtomicBool) -> Result<()> {
    while !interrupted.load(Ordering::Relaxed) {
        tokio::time::sleep(POLL_INTERVAL).await;
    }
    if let Some(run) = app.active_run() {
        run.stop()?;
    }
    interrupted.store(false, Ordering::Relaxed);
    while app.active_run().is_some() && !interrupted.load(Ordering::Relaxed) {
        tokio::time::sleep(POLL_INTERVAL).await;
    }
    if let Some(run) = app.active_run() {
        run.stop()?;
    }
    Ok(())
}
