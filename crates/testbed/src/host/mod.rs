//! Hosts. Each has namespaces of every kind, whose first process is its keeper. All that is done to a node is a
//! request to that keeper.

mod account;
mod clock;
pub mod existing;
mod hogs;
mod jobs;
mod keeper;
mod limits;
mod mishaps;
mod nursery;
mod processes;
pub mod protocol;
mod whereabouts;

pub use account::directory_of;
pub use clock::ClockChange;
pub use jobs::describe_status;
pub use keeper::INTERFACE;
pub use limits::Resource;
pub use mishaps::{Mishap, Slip};
pub use nursery::{Born, make_hosts};

use anyhow::{Result, anyhow, bail};
use protocol::{Answer, Event, Job, Request};
use rustc_hash::FxHashMap;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicU64, Ordering};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::sync::{mpsc, oneshot};

type Reply = Result<Answer, String>;
type Letter = (u64, Request, oneshot::Sender<Reply>);

/// What only a process outside the sandbox can open, and some faults need.
pub struct Means {
    pub cgroup: Option<sandbox::cgroup::Cgroup>,
    pub fuse: Option<std::fs::File>,
}

/// The way to a keeper, from any thread.
#[derive(Clone)]
pub struct Host(mpsc::UnboundedSender<Letter>);

/// The keeper's end of that way.
pub struct Line {
    letters: mpsc::UnboundedReceiver<Letter>,
    socket: UnixStream,
}

/// A job that is running. Dropping it kills the job.
pub struct Task {
    host: Host,
    request: u64,
    reply: oneshot::Receiver<Reply>,
}

async fn answer(reply: &mut oneshot::Receiver<Reply>) -> Result<Answer> {
    reply
        .await
        .map_err(|_| anyhow!("its host is gone; is the machine out of memory?"))?
        .map_err(|reason| anyhow!(reason))
}

impl Answer {
    pub fn text(self) -> String {
        if let Self::Text(text) = self { text } else { String::new() }
    }
}

impl Host {
    pub fn over(socket: UnixStream) -> (Self, Line) {
        let (sender, letters) = mpsc::unbounded_channel();
        (Self(sender), Line { letters, socket })
    }

    fn send(&self, request: Request) -> (u64, oneshot::Receiver<Reply>) {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let (number, (sender, reply)) = (NEXT.fetch_add(1, Ordering::Relaxed), oneshot::channel());
        // If the line is gone, so is `sender`, which tells whoever waits.
        let _ = self.0.send((number, request, sender));
        (number, reply)
    }

    pub async fn ask(&self, request: Request) -> Result<Answer> {
        answer(&mut self.send(request).1).await
    }

    pub fn begin(&self, job: Job) -> Task {
        let (request, reply) = self.send(Request::Run(job));
        Task { host: self.clone(), request, reply }
    }
}

impl Task {
    /// What the job put out, or why it failed.
    pub async fn finish(mut self) -> Result<String> {
        answer(&mut self.reply).await.map(Answer::text)
    }

    /// Asks the job to end first.
    pub async fn stop(self) -> Result<String> {
        self.host.send(Request::End { request: self.request, signal: libc::SIGTERM });
        self.finish().await
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        if !self.reply.is_terminated() {
            self.host.send(Request::End { request: self.request, signal: libc::SIGKILL });
        }
    }
}

impl Line {
    /// Carries requests and replies for ever, and gives `hear` the other events.
    pub async fn serve(mut self, mut hear: impl FnMut(Event)) -> Result<()> {
        self.socket.set_nonblocking(true)?;
        let (reader, mut writer) = tokio::net::UnixStream::from_std(self.socket)?.into_split();
        let waiting = std::cell::RefCell::new(FxHashMap::default());
        let write = async {
            while let Some((number, request, reply)) = self.letters.recv().await {
                waiting.borrow_mut().insert(number, reply);
                writer.write_all(format!("{}\n", serde_json::to_string(&(number, request))?).as_bytes()).await?;
            }
            Ok(())
        };
        let read = async {
            let mut lines = BufReader::new(reader).lines();
            while let Some(line) = lines.next_line().await? {
                match serde_json::from_str(&line)? {
                    Event::Reply(number, reply) => {
                        drop(waiting.borrow_mut().remove(&number).map(|waiter| waiter.send(reply)))
                    }
                    event => hear(event),
                }
            }
            bail!("its host was killed; is the machine out of memory?")
        };
        tokio::try_join!(write, read).map(|((), ())| ())
    }
}
