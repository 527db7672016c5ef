//! One end of the line between the controller and an agent. An empty line is a heartbeat.

use anyhow::{Context, Error, Result, anyhow};
use serde::Serialize;
use serde::de::DeserializeOwned;
use std::cell::{Cell, RefCell};
use std::convert::Infallible;
use std::os::unix::net::UnixStream;
use std::time::Duration;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::sync::Notify;
use tokio::time::{Instant, timeout};

/// Both ways together.
#[derive(Clone, Copy, Default)]
pub struct ChannelTrafficStats {
    pub messages: u64,
    pub bytes: u64,
}

pub struct AgentChannel {
    socket: UnixStream,
    /// After so long a silence the other end is lost.
    heartbeat_timeout: Duration,
    send_buffer: RefCell<Vec<u8>>,
    send_ready: Notify,
    pub traffic: Cell<ChannelTrafficStats>,
    pub last_received: Cell<Instant>,
    /// With when it ended.
    pub longest_silence: Cell<Option<(Duration, Instant)>>,
}

impl AgentChannel {
    pub fn new(socket: UnixStream, heartbeat_timeout: Duration) -> Self {
        let (unsent, has_unsent, traffic, longest_silence) = Default::default();
        Self {
            socket,
            heartbeat_timeout,
            send_buffer: unsent,
            send_ready: has_unsent,
            traffic,
            last_received: Instant::now().into(),
            longest_silence,
        }
    }

    pub fn send(&self, message: &impl Serialize) {
        self.send_buffer.borrow_mut().extend(format!("{}\n", serde_json::json!(message)).as_bytes());
        self.send_ready.notify_one();
    }

    fn count_message(&self, length: usize) {
        self.traffic.update(|it| ChannelTrafficStats { messages: it.messages + 1, bytes: it.bytes + length as u64 });
    }

    /// Until the other end is lost. Says how.
    pub async fn run<T: DeserializeOwned>(&self, on_message: impl FnMut(T)) -> Error {
        let Err(error) = self.try_run(on_message).await;
        error
    }

    async fn try_run<T: DeserializeOwned>(&self, mut on_message: impl FnMut(T)) -> Result<Infallible> {
        self.socket.set_nonblocking(true)?;
        let (reader, mut writer) = tokio::net::UnixStream::from_std(self.socket.try_clone()?)?.into_split();
        let write = async {
            loop {
                let is_quiet =
                    timeout((self.heartbeat_timeout / 5).min(Duration::from_secs(1)), self.send_ready.notified())
                        .await
                        .is_err();
                let bytes = if is_quiet { b"\n".into() } else { self.send_buffer.take() };
                self.count_message(bytes.len());
                // What has come before the line was closed is still to be read.
                let _ = writer.write_all(&bytes).await;
            }
        };
        let read = async {
            // Before its first word the other end has all its hosts to make.
            let (mut lines, mut heartbeat_timeout) =
                (BufReader::new(reader).lines(), self.heartbeat_timeout + Duration::from_secs(60));
            loop {
                let line = timeout(heartbeat_timeout, lines.next_line())
                    .await
                    .map_err(|_| anyhow!("it was silent for {heartbeat_timeout:?}"))?;
                let line = line.ok().flatten().context("its agent has ended, or the connection to NATS has")?;
                let (silence, now) = (self.last_received.get().elapsed(), Instant::now());
                self.last_received.set(now);
                if std::mem::replace(&mut heartbeat_timeout, self.heartbeat_timeout) == self.heartbeat_timeout {
                    self.longest_silence.update(|longest| longest.max(Some((silence, now))));
                }
                self.count_message(line.len() + 1);
                if !line.is_empty() {
                    on_message(serde_json::from_str(&line).context("what it says cannot be understood")?);
                }
            }
        };
        tokio::select! {
            never = write => never,
            lost = read => lost,
        }
    }
}
