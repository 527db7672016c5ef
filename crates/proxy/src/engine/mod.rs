//! The event loop: one thread that owns every socket and waits for them with `epoll`.
//!
//! The thread never blocks on a socket, so a connection cannot delay an API request. Other threads reach it by sending
//! closures through a [`ProxyEngineHandle`].

mod links;
mod pipeline;
mod pipes;
mod proxies;
mod tcp;
mod timers;
mod udp;

pub use proxies::{HttpApiError, ProxyInstance, ProxyRegistry, ProxySpec, ProxyTrafficStats};

use crate::direction::StreamDirection;
use anyhow::{Context, Result};
use mio::event::Source;
use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Registry, Token, Waker};
use pipes::SplicePipePool;
use rustc_hash::FxHashSet;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, AsRawFd};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};
use timers::ConnectionTimerQueue;
use tokio::sync::oneshot;

/// It holds any datagram.
const READ_BUFFER_SIZE: usize = 64 << 10;
/// A token is a key, times four, plus one of these or a `Way`.
const LISTENER_TOKEN_OFFSET: usize = 2;
const WAKER_TOKEN: Token = Token(3);

type ProxyEngineTask = Box<dyn FnOnce(&mut ProxyRegistry) + Send>;

/// What a link needs after its turn.
enum NextConnectionAction {
    WaitForEvent,
    ServeAgain,
    Close,
}

/// The way to the engine, from any thread. The engine runs until the process ends.
#[derive(Clone)]
pub struct ProxyEngineHandle {
    tasks: mpsc::Sender<ProxyEngineTask>,
    waker: Arc<Waker>,
}

/// What all links share.
struct EventLoopResources {
    engine: ProxyEngineHandle,
    registry: Registry,
    buffer: Vec<u8>,
    pipes: SplicePipePool,
    timers: ConnectionTimerQueue,
    /// Links that are to be served.
    ready_links: Vec<usize>,
    /// Proxies that may have clients waiting, and when to look.
    pending_accepts: FxHashSet<usize>,
    accept_at: Option<Instant>,
    links_created: u64,
}

fn listener_token(proxy: usize) -> Token {
    Token(4 * proxy + LISTENER_TOKEN_OFFSET)
}

impl EventLoopResources {
    /// For the socket that is the source of this way.
    fn register(&self, socket: &mut impl Source, link: usize, direction: StreamDirection) -> io::Result<()> {
        self.registry.register(socket, Token(4 * link + direction as usize), Interest::READABLE | Interest::WRITABLE)
    }

    fn schedule_accept(&mut self, proxy: usize, pause: Duration) {
        self.pending_accepts.insert(proxy);
        self.accept_at = self.accept_at.into_iter().chain([Instant::now() + pause]).min();
    }
}

impl ProxyEngineHandle {
    /// Starts the engine's thread. Its sockets are created in the network namespace of the calling thread.
    pub fn start(seed: u64) -> Result<Self> {
        let (poll, timers, (tasks, inbox)) = (Poll::new()?, ConnectionTimerQueue::new()?, mpsc::channel());
        let (registry, waker) = (poll.registry().try_clone()?, Waker::new(poll.registry(), WAKER_TOKEN)?.into());
        registry.register(&mut SourceFd(&timers.timer_fd.as_fd().as_raw_fd()), WAKER_TOKEN, Interest::READABLE)?;
        let engine = Self { tasks, waker };
        let own = engine.clone();
        let run = move || {
            let (buffer, (pipes, ready, pending_accepts, accept_at, links_created)) =
                (vec![0; READ_BUFFER_SIZE], Default::default());
            let resources = EventLoopResources {
                engine: own,
                registry,
                buffer,
                pipes,
                timers,
                ready_links: ready,
                pending_accepts,
                accept_at,
                links_created,
            };
            let Err(error) = ProxyRegistry { entries: Default::default(), links: Default::default(), resources, seed }
                .run(poll, inbox);
            eprintln!("faultload: the proxy cannot wait for its sockets: {error}");
        };
        thread::Builder::new().name("proxy".into()).spawn(run).context("cannot start the proxy's thread")?;
        Ok(engine)
    }

    fn send(&self, task: impl FnOnce(&mut ProxyRegistry) + Send + 'static) {
        // If the engine has stopped, the task is dropped, and so its caller gets an error.
        let _ = (self.tasks.send(Box::new(task)), self.waker.wake());
    }

    /// Runs `work` on the engine's thread, and returns its result.
    pub async fn call<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut ProxyRegistry) -> Result<T, HttpApiError> + Send + 'static,
    ) -> Result<T, HttpApiError> {
        let (sender, receiver) = oneshot::channel();
        // Sending the result fails only if the caller has stopped waiting for it.
        self.send(|proxies| drop(sender.send(work(proxies))));
        receiver.await.unwrap_or_else(|_| Err(HttpApiError::new(500, "the proxy has failed")))
    }
}

impl ProxyRegistry {
    fn run(mut self, mut poll: Poll, inbox: mpsc::Receiver<ProxyEngineTask>) -> io::Result<std::convert::Infallible> {
        let (mut events, mut turn) = (Events::with_capacity(1024), Vec::new());
        loop {
            let may_sleep =
                self.resources.ready_links.is_empty() && self.resources.timers.arm(self.resources.accept_at)?;
            match poll.poll(&mut events, (!may_sleep).then_some(Duration::ZERO)) {
                Err(error) if error.kind() != ErrorKind::Interrupted => return Err(error),
                _ => {}
            }
            // Every event is recorded before any link is served. Serving may close a link and free its key for another.
            for event in events.iter().filter(|event| event.token() != WAKER_TOKEN) {
                match (event.token().0 / 4, event.token().0 % 4) {
                    (proxy, LISTENER_TOKEN_OFFSET) => self.resources.schedule_accept(proxy, Duration::ZERO),
                    (link, direction) => self.record_event(link, StreamDirection::BOTH[direction], event),
                }
            }
            let now = Instant::now();
            turn.extend(self.resources.timers.due(now).chain(self.resources.ready_links.drain(..)));
            turn.sort_unstable();
            turn.dedup();
            turn.drain(..).for_each(|link| self.serve_link(link));
            if self.resources.accept_at.take_if(|time| *time <= now).is_some() {
                std::mem::take(&mut self.resources.pending_accepts).into_iter().for_each(|proxy| self.accept(proxy));
            }
            inbox.try_iter().for_each(|task| task(&mut self));
        }
    }
}
