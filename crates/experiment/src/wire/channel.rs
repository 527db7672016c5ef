//! One end of the connection between the controller and a remote agent. It carries JSON lines, and an empty line is a
//! heartbeat.

use anyhow::{Context, Error, Result, anyhow, ensure};
use serde::Serialize;
use serde::de::DeserializeOwned;
use std::cell::{Cell, RefCell};
use std::convert::Infallible;
use std::os::unix::net::UnixStream;
use std::time::Duration;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};
use tokio::sync::Notify;
use tokio::time::{Instant, timeout};

const HEARTBEAT: &[u8] = b"\n";
/// The longest time between two heartbeats. There are also at least five within the timeout.
const MAX_HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);
const HEARTBEATS_PER_TIMEOUT: u32 = 5;
/// The extra time that the other end gets for its first line, before which it has to make all its hosts.
const STARTUP_ALLOWANCE: Duration = Duration::from_secs(60);

/// The messages and bytes that a connection to a remote agent has carried, in both directions together.
#[derive(Clone, Copy, Default)]
pub struct AgentChannelTrafficStats {
    pub messages: u64,
    pub bytes: u64,
}

/// A period in which nothing was received from the other machine.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct AgentChannelSilence {
    pub length: Duration,
    pub ended_at: Instant,
}

/// A connection between the controller and a remote agent, with heartbeats by which each notices the other's loss.
pub struct RemoteAgentChannel {
    socket: UnixStream,
    /// How long the other end may be silent before it counts as lost.
    heartbeat_timeout: Duration,
    send_buffer: RefCell<Vec<u8>>,
    send_ready: Notify,
    pub traffic: Cell<AgentChannelTrafficStats>,
    pub last_received: Cell<Instant>,
    pub longest_silence: Cell<Option<AgentChannelSilence>>,
}

impl RemoteAgentChannel {
    pub fn new(socket: UnixStream, heartbeat_timeout: Duration) -> Self {
        Self {
            socket,
            heartbeat_timeout,
            send_buffer: RefCell::default(),
            send_ready: Notify::new(),
            traffic: Cell::default(),
            last_received: Instant::now().into(),
            longest_silence: Cell::default(),
        }
    }

    /// Queues a message. It is sent while [`run`](Self::run) is running.
    pub fn send(&self, message: &impl Serialize) {
        let line = channel::encode(message).expect("every message between machines can be written as JSON");
        self.send_buffer.borrow_mut().extend(line);
        self.send_ready.notify_one();
    }

    /// Sends and receives until the other end is lost, and returns how it was lost.
    pub async fn run<T: DeserializeOwned>(&self, on_message: impl FnMut(T)) -> Error {
        let exchange = async {
            self.socket.set_nonblocking(true)?;
            let (reader, writer) = tokio::net::UnixStream::from_std(self.socket.try_clone()?)?.into_split();
            tokio::select! {
                never = self.write_for_ever(writer) => match never {},
                lost = self.read_until_lost(reader, on_message) => lost,
            }
        };
        let Err(error) = exchange.await;
        error
    }

    async fn write_for_ever(&self, mut writer: OwnedWriteHalf) -> Infallible {
        let interval = (self.heartbeat_timeout / HEARTBEATS_PER_TIMEOUT).min(MAX_HEARTBEAT_INTERVAL);
        loop {
            let is_idle = timeout(interval, self.send_ready.notified()).await.is_err();
            let bytes = if is_idle { HEARTBEAT.into() } else { self.send_buffer.take() };
            self.count_message(bytes.len());
            // The reading half reports a closed connection, after it has read all that came before.
            let _ = writer.write_all(&bytes).await;
        }
    }

    async fn read_until_lost<T: DeserializeOwned>(
        &self,
        reader: OwnedReadHalf,
        mut on_message: impl FnMut(T),
    ) -> Result<Infallible> {
        let mut reader = BufReader::new(reader);
        let mut is_first_line = true;
        loop {
            let limit = self.heartbeat_timeout + if is_first_line { STARTUP_ALLOWANCE } else { Duration::ZERO };
            let mut line = Vec::new();
            let read = timeout(limit, reader.read_until(b'\n', &mut line)).await;
            let read = read.map_err(|_| anyhow!("it was silent for {limit:?}"))?;
            ensure!(matches!(read, Ok(1..)), "its agent has ended, or the connection to NATS has");
            let now = Instant::now();
            let silence = AgentChannelSilence { length: now - self.last_received.replace(now), ended_at: now };
            if !is_first_line {
                self.longest_silence.update(|longest| longest.max(Some(silence)));
            }
            is_first_line = false;
            self.count_message(line.len());
            if line != HEARTBEAT
                && let Some(message) = channel::decode(&line).context("what it says cannot be understood")?
            {
                on_message(message);
            }
        }
    }

    fn count_message(&self, length: usize) {
        let AgentChannelTrafficStats { messages, bytes } = self.traffic.get();
        self.traffic.set(AgentChannelTrafficStats { messages: messages + 1, bytes: bytes + length as u64 });
    }
}
