//! The thread that owns every socket. It never blocks on one, so a request to it is never held up by a connection.

mod course;
mod links;
mod pipes;
mod proxies;
mod tcp;
mod timers;
mod udp;

pub use proxies::{Proxies, Proxy, ProxySpec, Refusal, Traffic};

use crate::way::Way;
use anyhow::{Context, Result};
use mio::event::Source;
use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Registry, Token, Waker};
use pipes::Pipes;
use rustc_hash::FxHashSet;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, AsRawFd};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};
use timers::Timers;
use tokio::sync::oneshot;

/// It holds any datagram.
const BUFFER: usize = 64 << 10;
/// A token is a key, times four, plus one of these or a `Way`.
const LISTENER: usize = 2;
const WAKE_UP: Token = Token(3);

type Job = Box<dyn FnOnce(&mut Proxies) + Send>;

/// What a link needs after its turn.
enum Next {
    Wait,
    Again,
    Close,
}

/// The way to the engine, from any thread. The engine runs until the process ends.
#[derive(Clone)]
pub struct Engine {
    jobs: mpsc::Sender<Job>,
    waker: Arc<Waker>,
}

/// What all links share.
struct Tools {
    engine: Engine,
    registry: Registry,
    buffer: Vec<u8>,
    pipes: Pipes,
    timers: Timers,
    /// Links that are to be served.
    ready: Vec<usize>,
    /// Proxies that may have clients waiting, and when to look.
    unfinished: FxHashSet<usize>,
    accept_at: Option<Instant>,
    links_made: u64,
}

fn listener_token(proxy: usize) -> Token {
    Token(4 * proxy + LISTENER)
}

impl Tools {
    /// For the socket that is the source of this way.
    fn watch(&self, socket: &mut impl Source, link: usize, way: Way) -> io::Result<()> {
        self.registry.register(socket, Token(4 * link + way as usize), Interest::READABLE | Interest::WRITABLE)
    }

    fn accept_again(&mut self, proxy: usize, pause: Duration) {
        self.unfinished.insert(proxy);
        self.accept_at = self.accept_at.into_iter().chain([Instant::now() + pause]).min();
    }
}

impl Engine {
    /// Its sockets are in the network namespace of the thread that calls this.
    pub fn start(seed: u64) -> Result<Self> {
        let (poll, timers, (jobs, inbox)) = (Poll::new()?, Timers::new()?, mpsc::channel());
        let (registry, waker) = (poll.registry().try_clone()?, Waker::new(poll.registry(), WAKE_UP)?.into());
        registry.register(&mut SourceFd(&timers.alarm.as_fd().as_raw_fd()), WAKE_UP, Interest::READABLE)?;
        let engine = Self { jobs, waker };
        let own = engine.clone();
        let run = move || {
            let (buffer, (pipes, ready, unfinished, accept_at, links_made)) = (vec![0; BUFFER], Default::default());
            let tools =
                Tools { engine: own, registry, buffer, pipes, timers, ready, unfinished, accept_at, links_made };
            let Err(error) =
                Proxies { all: Default::default(), links: Default::default(), tools, seed }.run(poll, inbox);
            eprintln!("faultload: the proxy cannot wait for its sockets: {error}");
        };
        thread::Builder::new().name("proxy".into()).spawn(run).context("cannot start the proxy's thread")?;
        Ok(engine)
    }

    fn send(&self, job: impl FnOnce(&mut Proxies) + Send + 'static) {
        // If the engine is gone, the job is dropped, which tells whoever waits for it.
        let _ = (self.jobs.send(Box::new(job)), self.waker.wake());
    }

    /// Runs `work` in the engine's thread.
    pub async fn call<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Proxies) -> Result<T, Refusal> + Send + 'static,
    ) -> Result<T, Refusal> {
        let (sender, answer) = oneshot::channel();
        self.send(|proxies| drop(sender.send(work(proxies))));
        answer.await.unwrap_or_else(|_| Err(Refusal::new(500, "the proxy has failed")))
    }
}

impl Proxies {
    fn run(mut self, mut poll: Poll, inbox: mpsc::Receiver<Job>) -> io::Result<std::convert::Infallible> {
        let (mut events, mut turn) = (Events::with_capacity(1024), Vec::new());
        loop {
            let may_sleep = self.tools.ready.is_empty() && self.tools.timers.prepare(self.tools.accept_at)?;
            match poll.poll(&mut events, (!may_sleep).then_some(Duration::ZERO)) {
                Err(error) if error.kind() != ErrorKind::Interrupted => return Err(error),
                _ => {}
            }
            // All events are noted before any link closes, and so before its key can go to another.
            for event in events.iter().filter(|event| event.token() != WAKE_UP) {
                match (event.token().0 / 4, event.token().0 % 4) {
                    (proxy, LISTENER) => self.tools.accept_again(proxy, Duration::ZERO),
                    (link, way) => self.note(link, Way::BOTH[way], event),
                }
            }
            let now = Instant::now();
            turn.extend(self.tools.timers.due(now).chain(self.tools.ready.drain(..)));
            turn.sort_unstable();
            turn.dedup();
            turn.drain(..).for_each(|link| self.serve(link));
            if self.tools.accept_at.take_if(|time| *time <= now).is_some() {
                std::mem::take(&mut self.tools.unfinished).into_iter().for_each(|proxy| self.accept(proxy));
            }
            inbox.try_iter().for_each(|job| job(&mut self));
        }
    }
}
