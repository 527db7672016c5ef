//! The standalone proxy server: an engine with the HTTP API in front of it.

use crate::api::{self, ProxyApi};
use crate::engine::{ProxyApiError, ProxyEngineHandle};
use anyhow::{Context, Result};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{SigSet, Signal};
use std::net::{SocketAddr, TcpListener, ToSocketAddrs};
use std::path::Path;
use std::time::Duration;
use tls::CertificateAuthority;
use tokio::runtime::{Builder, Runtime};
use tokio::sync::oneshot;
use tokio::task::LocalSet;

/// The settings of the standalone server.
pub struct ProxyServerOptions<'a> {
    /// The name or address on which the API listens.
    pub host: &'a str,
    pub port: u16,
    /// The file with the proxies to create at the start.
    pub config: Option<&'a Path>,
    pub seed: u64,
    /// Whether a request is refused if a part of it would be ignored.
    pub is_strict: bool,
}

/// The standalone, Toxiproxy-compatible server behind `faultload proxy`.
pub struct ProxyApiServer {
    host: String,
    listener: TcpListener,
    api: ProxyApi,
    runtime: Runtime,
    shutdown: oneshot::Receiver<()>,
}

impl ProxyApiServer {
    /// Binds the API's port and starts the config file's proxies, which are listening when this returns.
    ///
    /// The process must have only one thread, because new threads inherit the signal mask that is set here.
    pub fn start(options: ProxyServerOptions) -> Result<Self> {
        let ProxyServerOptions { host, port, config, seed, is_strict } = options;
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
        let authority = CertificateAuthority::generate("faultload proxy")?.into();
        let api = ProxyApi { engine: ProxyEngineHandle::start(seed)?, is_strict, authority };
        let runtime = Builder::new_current_thread().enable_all().build()?;
        if let Some(path) = config {
            runtime.block_on(api::config::load(path, &api)).with_context(|| path.display().to_string())?;
        }
        Ok(Self { host: host.into(), listener, api, runtime, shutdown })
    }

    /// Returns the address on which the API listens.
    pub fn address(&self) -> Result<SocketAddr> {
        Ok(self.listener.local_addr()?)
    }

    /// Serves the API until Ctrl-C or `SIGTERM`.
    pub fn serve(self) -> Result<()> {
        let Self { host, listener, api, runtime, shutdown } = self;
        let watched = api.engine.clone();
        LocalSet::new().block_on(&runtime, async {
            tokio::select! {
                _ = shutdown => Ok(()),
                Err(error) = web::serve(listener, &host, async move |request| api.handle_request(request).await) => {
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
