//! The standalone proxy server: an engine with the HTTP API in front of it.

use crate::api;
use crate::engine::{ProxyApiError, ProxyEngineHandle};
use anyhow::{Context, Result};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{SigSet, Signal};
use std::net::{SocketAddr, TcpListener, ToSocketAddrs};
use std::path::Path;
use std::time::Duration;
use tokio::runtime::{Builder, Runtime};
use tokio::sync::oneshot;
use tokio::task::LocalSet;

/// The standalone, Toxiproxy-compatible server behind `faultload proxy`.
pub struct ProxyApiServer {
    host: String,
    listener: TcpListener,
    engine: ProxyEngineHandle,
    runtime: Runtime,
    shutdown: oneshot::Receiver<()>,
}

impl ProxyApiServer {
    /// Binds the API's port and starts the config file's proxies, which are listening when this returns.
    ///
    /// The process must have only one thread, because new threads inherit the signal mask that is set here.
    pub fn start(host: &str, port: u16, config: Option<&Path>, seed: u64) -> Result<Self> {
        // Each connection takes two file descriptors, so the limit is raised as far as it goes.
        let (_, max_files) = getrlimit(Resource::RLIMIT_NOFILE)?;
        setrlimit(Resource::RLIMIT_NOFILE, max_files, max_files)?;
        let shutdown_signals = SigSet::from_iter([Signal::SIGINT, Signal::SIGTERM]);
        shutdown_signals.thread_block()?;
        let (shutdown_sender, shutdown) = oneshot::channel();
        std::thread::Builder::new().spawn(move || shutdown_signals.wait().map(|_| shutdown_sender.send(())))?;

        let addresses = (host.trim_matches(['[', ']']), port).to_socket_addrs().ok();
        let address = addresses.and_then(|addresses| addresses.min_by_key(SocketAddr::is_ipv6));
        let address = address.with_context(|| format!("--host: {host} is neither an address nor a known name"))?;
        let listener = TcpListener::bind(address)
            .with_context(|| format!("choose another --host or --port, since it cannot listen on {address}"))?;
        let engine = ProxyEngineHandle::start(seed)?;
        let runtime = Builder::new_current_thread().enable_all().build()?;
        if let Some(path) = config {
            runtime.block_on(api::config::load(path, &engine)).with_context(|| path.display().to_string())?;
        }
        Ok(Self { host: host.into(), listener, engine, runtime, shutdown })
    }

    /// Returns the address on which the API listens.
    pub fn address(&self) -> Result<SocketAddr> {
        Ok(self.listener.local_addr()?)
    }

    /// Serves the API until Ctrl-C or `SIGTERM`.
    pub fn serve(self) -> Result<()> {
        let Self { host, listener, engine, runtime, shutdown } = self;
        let watched = engine.clone();
        LocalSet::new().block_on(&runtime, async {
            tokio::select! {
                _ = shutdown => Ok(()),
                Err(error) = web::serve(listener, &host, async move |request| api::handle_request(&engine, request).await) => {
                    Err(error.into())
                }
                failure = wait_for_engine_failure(watched) => Err(failure.into()),
            }
        })
    }
}

/// Returns once the engine has stopped answering. An API that outlived its engine would look healthy.
async fn wait_for_engine_failure(engine: ProxyEngineHandle) -> ProxyApiError {
    loop {
        tokio::time::sleep(Duration::from_secs(1)).await;
        if let Err(failure) = engine.call(|_| Ok(())).await {
            return failure;
        }
    }
}
