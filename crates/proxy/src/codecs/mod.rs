//! Protocols. A codec reads the bytes of one connection as frames, and is later told to write, discard or fail each.
//!
//! Frames may be held back or overtaken in between, so a codec learns what the server will answer when it *writes* a
//! request, not when it reads one.

mod datagram;
mod giop;
mod grpc;
mod http1;
mod http2;
mod postgres;
mod redis;

pub use datagram::{datagrams, wrap_datagram};

use crate::conversation::Plans;
use crate::way::{Way, Ways};
use anyhow::{Result, ensure};
use bytes::Bytes;
use serde::{Deserialize, Serialize};
use std::ops::Range;
use std::rc::Rc;

/// The most that is kept of one frame, or of a message that is to be repeated or overtaken.
pub const LARGEST: usize = 16 << 20;
/// So many requests of one connection can await their replies.
const MOST_PENDING: usize = 1 << 18;
const ERROR_TEXT: &str = "injected by faultload";

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Protocol {
    /// HTTP/1.1, or HTTP/2 with gRPC: the first bytes tell.
    #[serde(alias = "http2", alias = "grpc")]
    Http,
    Redis,
    #[serde(alias = "postgresql")]
    Postgres,
    Giop,
    #[serde(rename = "udp")]
    Datagram,
}

impl Protocol {
    pub fn name(self) -> &'static str {
        ["http", "redis", "postgres", "giop", "udp"][self as usize]
    }

    /// The names of the parts of a [`Subject`].
    pub fn fields(self) -> &'static [&'static str] {
        match self {
            Self::Http => &["method", "path"],
            Self::Redis => &["command", "key"],
            Self::Postgres => &["statement"],
            Self::Giop => &["operation"],
            Self::Datagram => &["payload"],
        }
    }

    /// `None` until the connection's first bytes suffice to choose.
    pub(crate) fn codec(self, way: Way, first: &[u8]) -> Option<Box<dyn Codec>> {
        Some(match self {
            Self::Http if http2::is_spoken(way, first)? => Box::<http2::Http2>::default(),
            Self::Http => Box::<http1::Http1>::default(),
            Self::Redis => Box::<redis::Redis>::default(),
            Self::Postgres => Box::<postgres::Postgres>::default(),
            Self::Giop => Box::<giop::Giop>::default(),
            Self::Datagram => Box::<datagram::Datagrams>::default(),
        })
    }

    pub(crate) fn check_code(self, code: &str) -> Result<()> {
        let is_word = !code.is_empty() && code.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
        let (is_right, wanted) = match self {
            Self::Http => (
                http1::status(code).or(grpc::status(code)).is_some(),
                "an HTTP status from 200 to 599, or a gRPC one such as UNAVAILABLE",
            ),
            Self::Postgres => (is_word && code.len() == 5, "an SQLSTATE of five characters, such as 40001"),
            Self::Giop => (giop::is_exception(code), "a CORBA system exception, such as TRANSIENT or COMM_FAILURE"),
            Self::Redis | Self::Datagram => (is_word, "one word, such as LOADING"),
        };
        ensure!(is_right, "the code {code} is not {wanted}");
        Ok(())
    }
}

/// What rules match: the values of the protocol's fields in a request.
pub type Subject = [Bytes; 2];

fn subject(first: &[u8], second: &[u8]) -> Subject {
    [first, second].map(Bytes::copy_from_slice)
}

/// A request and its reply.
#[derive(Default)]
pub struct Exchange {
    pub subject: Subject,
    pub is_one_way: bool,
    /// The proxy made it up, so the client must not see its reply.
    pub is_ghost: bool,
    /// Its result is a part of a later reply, and known only by its place there.
    pub is_batched: bool,
    /// The codec's own.
    pub marks: u32,
    pub plans: Plans,
}

impl Exchange {
    fn new(subject: Subject, marks: u32) -> Rc<Self> {
        Rc::new(Self { subject, marks, ..Default::default() })
    }

    pub fn ghost(&self) -> Rc<Self> {
        Rc::new(Self { is_ghost: true, is_one_way: self.is_one_way, marks: self.marks, ..Default::default() })
    }

    fn invented() -> Rc<Self> {
        Self::default().ghost()
    }
}

/// A stretch of bytes that is a message, a part of one, or housekeeping that no rule touches.
#[derive(Clone, Default)]
pub struct Frame {
    pub length: usize,
    /// `None` for housekeeping.
    pub exchange: Option<Rc<Exchange>>,
    pub is_first: bool,
    pub is_last: bool,
    /// Frames of one lane keep their order. Where replies are known only by their order, all are in lane 0.
    pub lane: u32,
    /// Bytes that can change without harm to the framing. The range may run on into the next frames.
    pub payload: Range<usize>,
    /// The same frame in a form that does not depend on those before it.
    pub restated: Option<Vec<u8>>,
}

impl Frame {
    pub fn housekeeping(length: usize) -> Self {
        Self { length, ..Default::default() }
    }

    fn whole(length: usize, exchange: Rc<Exchange>) -> Self {
        Self { length, exchange: Some(exchange), is_first: true, is_last: true, ..Default::default() }
    }

    fn is_ghost(&self) -> bool {
        self.exchange.as_ref().is_some_and(|exchange| exchange.is_ghost)
    }
}

pub enum Stop {
    /// More bytes are needed.
    Short,
    /// These bytes and all later ones are not understood.
    Unparsed,
}

fn understood(condition: bool) -> Result<(), Stop> {
    if condition { Ok(()) } else { Err(Stop::Unparsed) }
}

/// What is to be sent each way.
pub type Output = Ways<Vec<u8>>;

/// The words of an error. Each protocol has defaults.
#[derive(Clone, Copy)]
pub struct Failure<'a> {
    pub code: Option<&'a str>,
    pub text: Option<&'a str>,
    pub has_server_acted: bool,
}

impl Failure<'_> {
    fn text(&self) -> &str {
        self.text.unwrap_or(ERROR_TEXT)
    }
}

pub trait Codec {
    /// The frame at the start of `input`, which is not empty.
    fn read(&mut self, way: Way, input: &[u8]) -> Result<Frame, Stop>;

    /// Until the codec is disturbed, this must put out `bytes` as they are.
    fn write(&mut self, way: Way, frame: &Frame, bytes: &[u8], output: &mut Output);

    fn discard(&mut self, _: Way, _: &Frame, _bytes: &[u8], _: &mut Output) {}

    /// Called for each frame of a message that is to become an error. A request is answered here, or else replaced by
    /// a harmless stand-in, whose reply then comes here too.
    fn fail(&mut self, way: Way, frame: &Frame, bytes: &[u8], failure: Failure, output: &mut Output);

    /// Writes a message that nobody asked for, ahead of the one that `frame` begins.
    fn invent(&mut self, way: Way, frame: &Frame, bytes: &[u8], text: Option<&str>, output: &mut Output);

    /// From now on, frames may be left out or written in another order.
    fn disturb(&mut self) {}

    /// Up to what size this message can be written a second time.
    fn largest_copy(&self, _: &Exchange) -> usize {
        LARGEST
    }

    /// Whether a server may hang up after a reply, and never read the request that it has been sent behind it.
    fn may_leave_requests_unread(&self) -> bool {
        false
    }

    /// Whether it has told the client, in the server's name, that the connection ends.
    fn has_hung_up(&self) -> bool {
        false
    }
}
