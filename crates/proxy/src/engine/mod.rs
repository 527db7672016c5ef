//! The event loop: one thread that owns every socket and waits for them with `epoll`.
//!
//! The thread never blocks on a socket, so a connection cannot delay an API request. Other threads reach it by sending
//! closures through a [`ProxyEngineHandle`].

mod error;
mod instance;
mod links;
mod pipeline;
mod pipes;
mod proxies;
mod registry;
mod relay;
mod resources;
mod syn_filter;
mod tcp;
mod timers;
mod tls_handshake;
mod tls_session;
mod udp;

pub use error::ProxyApiError;
pub use instance::{ProxyInstance, ProxySpec};
pub use proxies::toxic_index;
pub use registry::{ProxyEngineHandle, ProxyRegistry};

use anyhow::{Context, Result};
use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Waker};
use registry::ProxyEngineTask;
use resources::{ProxyEpollSource, ProxyEventLoopResources, WAKER_TOKEN};
use slab::Slab;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, AsRawFd};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};
use timers::ConnectionTimerQueue;

const MAX_EVENTS_PER_POLL: usize = 1024;

impl ProxyEngineHandle {
    /// Starts the engine's thread. Its sockets are created in the network namespace of the calling thread.
    pub fn start(seed: u64) -> Result<Self> {
        let poll = Poll::new()?;
        let timers = ConnectionTimerQueue::new()?;
        let (tasks, inbox) = mpsc::channel();
        let registry = poll.registry().try_clone()?;
        let waker = Waker::new(poll.registry(), WAKER_TOKEN)?.into();
        registry.register(&mut SourceFd(&timers.timer_fd.as_fd().as_raw_fd()), WAKER_TOKEN, Interest::READABLE)?;
        let engine = Self { tasks, waker };
        let handle = engine.clone();
        let run = move || {
            let resources = ProxyEventLoopResources::new(registry, timers);
            let proxies = ProxyRegistry { entries: Slab::new(), links: Slab::new(), engine: handle, resources, seed };
            let Err(error) = proxies.run(poll, inbox);
            eprintln!("faultload: the proxy cannot wait for its sockets: {error}");
        };
        thread::Builder::new().name("proxy".into()).spawn(run).context("cannot start the proxy's thread")?;
        Ok(engine)
    }
}

impl ProxyRegistry {
    fn run(mut self, mut poll: Poll, inbox: mpsc::Receiver<ProxyEngineTask>) -> io::Result<std::convert::Infallible> {
        let mut events = Events::with_capacity(MAX_EVENTS_PER_POLL);
        let mut links_to_serve = Vec::new();
        loop {
            let may_sleep =
                self.resources.ready_links.is_empty() && self.resources.timers.arm(self.resources.accept_at)?;
            match poll.poll(&mut events, (!may_sleep).then_some(Duration::ZERO)) {
                Err(error) if error.kind() != ErrorKind::Interrupted => return Err(error),
                _ => {}
            }
            // Every event is recorded before any link is served. Serving may close a link and free its key for another.
            for event in &events {
                match ProxyEpollSource::from_token(event.token()) {
                    ProxyEpollSource::Link(link, direction) => self.record_event(link, direction, event),
                    ProxyEpollSource::Listener(proxy) => self.resources.schedule_accept(proxy, Duration::ZERO),
                    ProxyEpollSource::Waker => {}
                }
            }
            let now = Instant::now();
            links_to_serve.extend(self.resources.timers.due(now).chain(self.resources.ready_links.drain(..)));
            links_to_serve.sort_unstable();
            links_to_serve.dedup();
            for link in links_to_serve.drain(..) {
                self.serve_link(link);
            }
            if self.resources.accept_at.take_if(|time| *time <= now).is_some() {
                for proxy in std::mem::take(&mut self.resources.pending_accepts) {
                    self.accept(proxy);
                }
            }
            for task in inbox.try_iter() {
                task(&mut self);
            }
        }
    }
}
