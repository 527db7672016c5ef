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
pub struct Traffic {
    pub messages: u64,
    pub bytes: u64,
}

pub struct Line {
    socket: UnixStream,
    /// After so long a silence the other end is lost.
    patience: Duration,
    unsent: RefCell<Vec<u8>>,
    has_unsent: Notify,
    pub traffic: Cell<Traffic>,
    pub last_heard: Cell<Instant>,
    /// With when it ended.
    pub longest_silence: Cell<Option<(Duration, Instant)>>,
}

impl Line {
    pub fn new(socket: UnixStream, patience: Duration) -> Self {
        let (unsent, has_unsent, traffic, longest_silence) = Default::default();
        Self { socket, patience, unsent, has_unsent, traffic, last_heard: Instant::now().into(), longest_silence }
    }

    pub fn send(&self, message: &impl Serialize) {
        self.unsent.borrow_mut().extend(format!("{}\n", serde_json::json!(message)).as_bytes());
        self.has_unsent.notify_one();
    }

    fn count(&self, length: usize) {
        self.traffic.update(|it| Traffic { messages: it.messages + 1, bytes: it.bytes + length as u64 });
    }

    /// Until the other end is lost. Says how.
    pub async fn carry<T: DeserializeOwned>(&self, hear: impl FnMut(T)) -> Error {
        let Err(error) = self.try_carry(hear).await;
        error
    }

    async fn try_carry<T: DeserializeOwned>(&self, mut hear: impl FnMut(T)) -> Result<Infallible> {
        self.socket.set_nonblocking(true)?;
        let (reader, mut writer) = tokio::net::UnixStream::from_std(self.socket.try_clone()?)?.into_split();
        let write = async {
            loop {
                let is_quiet =
                    timeout((self.patience / 5).min(Duration::from_secs(1)), self.has_unsent.notified()).await.is_err();
                let bytes = if is_quiet { b"\n".into() } else { self.unsent.take() };
                self.count(bytes.len());
                // What has come before the line was closed is still to be read.
                let _ = writer.write_all(&bytes).await;
            }
        };
        let read = async {
            // Before its first word the other end has all its hosts to make.
            let (mut lines, mut patience) = (BufReader::new(reader).lines(), self.patience + Duration::from_secs(60));
            loop {
                let line = timeout(patience, lines.next_line())
                    .await
                    .map_err(|_| anyhow!("it was silent for {patience:?}"))?;
                let line = line.ok().flatten().context("its agent has ended, or the connection to NATS has")?;
                let (silence, now) = (self.last_heard.get().elapsed(), Instant::now());
                self.last_heard.set(now);
                if std::mem::replace(&mut patience, self.patience) == self.patience {
                    self.longest_silence.update(|longest| longest.max(Some((silence, now))));
                }
                self.count(line.len() + 1);
                if !line.is_empty() {
                    hear(serde_json::from_str(&line).context("what it says cannot be understood")?);
                }
            }
        };
        tokio::select! {
            never = write => never,
            lost = read => lost,
        }
    }
}
