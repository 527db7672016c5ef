//! The state that the engine's thread owns, and the handle through which other threads reach it.

use super::error::ProxyApiError;
use super::instance::ProxyInstance;
use super::pipeline::ConnectionFaultPipeline;
use super::resources::ProxyEventLoopResources;
use super::tcp::ProxiedTcpConnection;
use super::udp::UdpProxySession;
use mio::Waker;
use slab::Slab;
use std::sync::{Arc, mpsc};
use std::time::Instant;
use tokio::sync::oneshot;

/// All proxies of an engine, with their open connections. A method that changes a proxy has applied the change to those
/// connections by the time it returns.
pub struct ProxyRegistry {
    pub(super) entries: Slab<ProxyInstance>,
    pub(super) links: Slab<ProxiedClientConnection>,
    /// The engine's own handle, through which DNS lookups send their results back.
    pub(super) engine: ProxyEngineHandle,
    pub(super) resources: ProxyEventLoopResources,
    pub(super) seed: u64,
}

/// The TCP connection or UDP session that carries a link's traffic.
pub enum ProxyLinkTransport {
    Tcp(ProxiedTcpConnection),
    Udp(UdpProxySession),
}

/// One client of a proxy, with its connection to the upstream server.
pub struct ProxiedClientConnection {
    /// The key of the link's proxy in the registry.
    pub proxy: usize,
    /// A number that no other link ever has. A link's key, in contrast, is reused once the link closes.
    pub serial: u64,
    /// The deadline under which the link is entered in the timer queue.
    pub timer: Option<Instant>,
    pub transport: ProxyLinkTransport,
}

impl ProxiedClientConnection {
    pub fn pipeline(&mut self) -> &mut ConnectionFaultPipeline {
        match &mut self.transport {
            ProxyLinkTransport::Tcp(connection) => &mut connection.pipeline,
            ProxyLinkTransport::Udp(session) => &mut session.pipeline,
        }
    }
}

/// A closure that another thread sends to be run on the engine's thread.
pub type ProxyEngineTask = Box<dyn FnOnce(&mut ProxyRegistry) + Send>;

/// A handle through which any thread can run code on the proxy's event loop. The loop runs until the process ends.
#[derive(Clone)]
pub struct ProxyEngineHandle {
    pub(super) tasks: mpsc::Sender<ProxyEngineTask>,
    pub(super) waker: Arc<Waker>,
}

impl ProxyEngineHandle {
    /// Queues a task for the engine's thread, and does not wait for it.
    pub(super) fn send(&self, task: impl FnOnce(&mut ProxyRegistry) + Send + 'static) {
        // If the engine has stopped, the task is dropped, and so its caller gets an error.
        let _ = (self.tasks.send(Box::new(task)), self.waker.wake());
    }

    /// Runs `work` on the engine's thread, and returns its result.
    pub async fn call<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut ProxyRegistry) -> Result<T, ProxyApiError> + Send + 'static,
    ) -> Result<T, ProxyApiError> {
        let (sender, receiver) = oneshot::channel();
        // Sending the result fails only if the caller has stopped waiting for it.
        self.send(|proxies| drop(sender.send(work(proxies))));
        receiver.await.unwrap_or_else(|_| Err(ProxyApiError::new(500, "the proxy has failed")))
    }
}
