//! The web page: write, run, watch and query experiments.
//!
//! [`pages`] are made on the server. A run is a `faultload run` of its own, a [`job`], which takes faults through its
//! control API. Whoever gets past the [`gate`] can run any command, as an experiment can.

#![forbid(unsafe_code)]

mod gate;
mod job;
mod pages;
mod remote;
mod routes;
mod tool;
mod workspace;

use anyhow::{Context, Result};
use job::Job;
use proxy::web::{self, Token};
use std::cell::RefCell;
use std::io::ErrorKind;
use std::net::{Ipv4Addr, TcpListener};
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;
use tool::Tool;
use workspace::Workspace;

const USUAL_PORT: u16 = 8470;
const TICK: Duration = Duration::from_millis(100);

/// What all requests share.
struct Site {
    token: Token,
    tool: Tool,
    workspace: Arc<Workspace>,
    /// The latest. There is one at a time, since two would spoil each other's figures.
    job: RefCell<Option<Rc<Job>>>,
}

impl Site {
    fn job(&self) -> Option<Rc<Job>> {
        self.job.borrow().clone()
    }

    fn running(&self) -> Option<Rc<Job>> {
        self.job().filter(|job| job.ending().is_none())
    }
}

/// Work that would hold up other requests.
async fn aside<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await?
}

pub struct Server {
    listener: TcpListener,
    site: Rc<Site>,
}

impl Server {
    /// Makes `directory` the process's own. Without a port it takes the usual one, or else any.
    pub fn start(directory: &Path, port: Option<u16>) -> Result<Self> {
        let (tool, workspace) = (Tool::this()?, Arc::new(Workspace::enter(directory)?));
        let bind = |port| TcpListener::bind((Ipv4Addr::LOCALHOST, port));
        let listener = match bind(port.unwrap_or(USUAL_PORT)) {
            Err(error) if port.is_none() && error.kind() == ErrorKind::AddrInUse => bind(0),
            bound => bound,
        };
        let listener = listener
            .with_context(|| format!("cannot listen on port {}; choose another --port", port.unwrap_or(USUAL_PORT)))?;
        Ok(Self { listener, site: Rc::new(Site { token: Token::new()?, tool, workspace, job: RefCell::default() }) })
    }

    /// With the token in it.
    pub fn url(&self) -> Result<String> {
        Ok(format!("http://{}{}", self.listener.local_addr()?, pages::link(&self.site, "/", &[])))
    }

    /// Until Ctrl-C or `SIGTERM`, which also stop the run that is going on.
    pub fn serve(self) -> Result<()> {
        let (Self { listener, site }, interrupted) = (self, linux::process::catch_interrupts()?);
        let (runtime, shared) = (tokio::runtime::Builder::new_current_thread().enable_all().build()?, site.clone());
        let answer = async move |request| routes::answer(&shared, request).await;
        let end = async {
            while !interrupted.load(Ordering::Relaxed) {
                tokio::time::sleep(TICK).await;
            }
            site.running().map(|job| job.stop()).transpose()?;
            interrupted.store(false, Ordering::Relaxed);
            while site.running().is_some() && !interrupted.load(Ordering::Relaxed) {
                tokio::time::sleep(TICK).await;
            }
            site.running().map(|job| job.stop()).transpose().map(drop)
        };
        let ended = tokio::task::LocalSet::new().block_on(&runtime, async {
            tokio::select! {
                Err(error) = web::serve_behind(listener, gate::objection, gate::HEADERS, answer) => Err(error.into()),
                ended = end => ended,
            }
        });
        runtime.shutdown_background();
        ended
    }
}
