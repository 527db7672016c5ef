//! The proxy on its own: an engine, and the API in front of it.

use crate::api;
use crate::engine::{Engine, Refusal};
use crate::web;
use anyhow::{Context, Result};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{SigSet, Signal};
use std::net::{SocketAddr, TcpListener, ToSocketAddrs};
use std::path::Path;
use std::time::Duration;
use tokio::runtime::{Builder, Runtime};
use tokio::sync::oneshot;
use tokio::task::LocalSet;

pub struct Server {
    host: String,
    listener: TcpListener,
    engine: Engine,
    runtime: Runtime,
    signalled: oneshot::Receiver<()>,
}

impl Server {
    /// When this returns, the config file's proxies are listening. The caller must have one thread.
    pub fn start(host: &str, port: u16, config: Option<&Path>, seed: u64) -> Result<Self> {
        // A connection takes two.
        let (_, most_files) = getrlimit(Resource::RLIMIT_NOFILE)?;
        setrlimit(Resource::RLIMIT_NOFILE, most_files, most_files)?;
        let endings = SigSet::from_iter([Signal::SIGINT, Signal::SIGTERM]);
        endings.thread_block()?;
        let (tell, signalled) = oneshot::channel();
        std::thread::Builder::new().spawn(move || endings.wait().map(|_| tell.send(())))?;

        let addresses = (host.trim_matches(['[', ']']), port).to_socket_addrs().ok();
        let address = addresses.and_then(|addresses| addresses.min_by_key(SocketAddr::is_ipv6));
        let address = address.with_context(|| format!("--host: {host} is neither an address nor a known name"))?;
        let listener = TcpListener::bind(address)
            .with_context(|| format!("choose another --host or --port, since it cannot listen on {address}"))?;
        let (engine, runtime) = (Engine::start(seed)?, Builder::new_current_thread().enable_all().build()?);
        if let Some(path) = config {
            runtime.block_on(api::config::load(path, &engine)).with_context(|| path.display().to_string())?;
        }
        Ok(Self { host: host.into(), listener, engine, runtime, signalled })
    }

    pub fn address(&self) -> Result<SocketAddr> {
        Ok(self.listener.local_addr()?)
    }

    /// Until Ctrl-C or `SIGTERM`.
    pub fn serve(self) -> Result<()> {
        let Self { host, listener, engine, runtime, signalled } = self;
        let watched = engine.clone();
        LocalSet::new().block_on(&runtime, async {
            tokio::select! {
                _ = signalled => Ok(()),
                Err(error) = web::serve(listener, &host, async move |request| api::answer(&engine, request).await) => {
                    Err(error.into())
                }
                failure = failure_of(watched) => Err(failure.into()),
            }
        })
    }
}

/// An API that outlived its engine would look healthy.
async fn failure_of(engine: Engine) -> Refusal {
    loop {
        tokio::time::sleep(Duration::from_secs(1)).await;
        if let Err(failure) = engine.call(|_| Ok(())).await {
            return failure;
        }
    }
}
