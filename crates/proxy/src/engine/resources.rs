//! The state of the event loop that all links share, and the tokens that identify their sockets.

use super::pipes::SplicePipePool;
use super::timers::ConnectionTimerQueue;
use interceptor::ProxyStreamDirection;
use mio::event::Source;
use mio::{Interest, Registry, Token};
use rustc_hash::FxHashSet;
use std::io;
use std::time::{Duration, Instant};

/// The size of the shared read buffer, which is enough for the largest UDP datagram.
const READ_BUFFER_SIZE: usize = 64 << 10;

// A token is the key of a link or proxy times `TOKENS_PER_KEY`, plus one of these offsets.
const CLIENT_OFFSET: usize = 0;
const SERVER_OFFSET: usize = 1;
const LISTENER_OFFSET: usize = 2;
const WAKER_OFFSET: usize = 3;
const TOKENS_PER_KEY: usize = 4;

/// The token of the waker and of the timer, whose events only have to end the wait.
pub const WAKER_TOKEN: Token = Token(WAKER_OFFSET);

/// The socket that an `epoll` event is about.
pub enum ProxyEpollSource {
    /// The socket from which the link with this key reads in this direction.
    Link(usize, ProxyStreamDirection),
    /// The listening socket of the proxy with this key.
    Listener(usize),
    Waker,
}

impl ProxyEpollSource {
    pub fn from_token(Token(token): Token) -> Self {
        let key = token / TOKENS_PER_KEY;
        match token % TOKENS_PER_KEY {
            CLIENT_OFFSET => Self::Link(key, ProxyStreamDirection::In),
            SERVER_OFFSET => Self::Link(key, ProxyStreamDirection::Out),
            LISTENER_OFFSET => Self::Listener(key),
            _ => Self::Waker,
        }
    }
}

pub fn listener_token(proxy: usize) -> Token {
    Token(TOKENS_PER_KEY * proxy + LISTENER_OFFSET)
}

/// What the event loop has to do with a link after the link's turn.
pub enum NextProxyLinkAction {
    WaitForEvent,
    ServeAgain,
    Close,
}

/// The `epoll` registry, buffers, timers and work queues that all links of the event loop share.
pub struct ProxyEventLoopResources {
    pub registry: Registry,
    /// Scratch space for one read.
    pub buffer: Vec<u8>,
    /// Scratch space for the bytes that one read gives once they are decrypted.
    pub plaintext: Vec<u8>,
    pub pipes: SplicePipePool,
    pub timers: ConnectionTimerQueue,
    /// The keys of the links to serve in the next pass of the event loop.
    pub ready_links: Vec<usize>,
    /// The keys of the proxies that may have clients waiting to be accepted.
    pub pending_accepts: FxHashSet<usize>,
    /// When to accept clients for the proxies in `pending_accepts`.
    pub accept_at: Option<Instant>,
    pub links_created: u64,
}

impl ProxyEventLoopResources {
    pub fn new(registry: Registry, timers: ConnectionTimerQueue) -> Self {
        Self {
            registry,
            buffer: vec![0; READ_BUFFER_SIZE],
            plaintext: Vec::new(),
            pipes: SplicePipePool::default(),
            timers,
            ready_links: Vec::new(),
            pending_accepts: FxHashSet::default(),
            accept_at: None,
            links_created: 0,
        }
    }

    /// Registers with `epoll` the socket from which a link reads in the given direction.
    pub fn register(&self, socket: &mut impl Source, link: usize, direction: ProxyStreamDirection) -> io::Result<()> {
        let offset = match direction {
            ProxyStreamDirection::In => CLIENT_OFFSET,
            ProxyStreamDirection::Out => SERVER_OFFSET,
        };
        self.registry.register(socket, Token(TOKENS_PER_KEY * link + offset), Interest::READABLE | Interest::WRITABLE)
    }

    /// Makes the event loop accept a proxy's waiting clients after `pause` at the latest.
    pub fn schedule_accept(&mut self, proxy: usize, pause: Duration) {
        self.pending_accepts.insert(proxy);
        let due = Instant::now() + pause;
        self.accept_at = Some(self.accept_at.map_or(due, |scheduled| scheduled.min(due)));
    }
}
