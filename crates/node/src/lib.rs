//! Hosts. Each has namespaces of every kind, whose first process is its keeper. All that is done to a node is a
//! request to that keeper.

#![forbid(unsafe_code)]

mod account;
mod agent;
mod clock;
mod data_location;
pub mod disk;
pub mod external;
mod fetch;
mod file_faults;
mod jobs;
mod limits;
mod processes;
pub mod protocol;
mod spawn;
mod stressors;

pub use account::node_directory;
pub use agent::ETH0_INDEX;
pub use clock::ClockChange;
pub use file_faults::{FileFault, FileFaultKind};
pub use jobs::describe_status;
pub use limits::LimitedResource;
pub use spawn::{SpawnOptions, SpawnedHost, spawn_hosts};

use anyhow::{Result, anyhow, bail};
use protocol::{NodeAgentEvent, NodeAgentRequest, NodeAgentResponse, NodeJob};
use rustc_hash::FxHashMap;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicU64, Ordering};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::sync::{mpsc, oneshot};

type NodeAgentResult = Result<NodeAgentResponse, String>;
type PendingRequest = (u64, NodeAgentRequest, oneshot::Sender<NodeAgentResult>);

/// What only a process outside the sandbox can open, and some faults need.
pub struct HostResources {
    pub cgroup: Option<sandbox::cgroup::Cgroup>,
    pub fuse: Option<std::fs::File>,
}

/// The way to a keeper, from any thread.
#[derive(Clone)]
pub struct NodeAgentClient(mpsc::UnboundedSender<PendingRequest>);

/// The keeper's end of that way.
pub struct NodeAgentConnection {
    requests: mpsc::UnboundedReceiver<PendingRequest>,
    socket: UnixStream,
}

/// A job that is running. Dropping it kills the job.
pub struct NodeJobHandle {
    host: NodeAgentClient,
    request: u64,
    reply: oneshot::Receiver<NodeAgentResult>,
}

async fn wait_for_response(reply: &mut oneshot::Receiver<NodeAgentResult>) -> Result<NodeAgentResponse> {
    reply
        .await
        .map_err(|_| anyhow!("its host is gone; is the machine out of memory?"))?
        .map_err(|reason| anyhow!(reason))
}

impl NodeAgentResponse {
    pub fn text(self) -> String {
        if let Self::Text(text) = self { text } else { String::new() }
    }
}

impl NodeAgentClient {
    pub fn from_socket(socket: UnixStream) -> (Self, NodeAgentConnection) {
        let (sender, requests) = mpsc::unbounded_channel();
        (Self(sender), NodeAgentConnection { requests, socket })
    }

    fn send(&self, request: NodeAgentRequest) -> (u64, oneshot::Receiver<NodeAgentResult>) {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let (number, (sender, reply)) = (NEXT.fetch_add(1, Ordering::Relaxed), oneshot::channel());
        // If the line is gone, so is `sender`, which tells whoever waits.
        let _ = self.0.send((number, request, sender));
        (number, reply)
    }

    pub async fn request(&self, request: NodeAgentRequest) -> Result<NodeAgentResponse> {
        wait_for_response(&mut self.send(request).1).await
    }

    pub fn spawn_job(&self, job: NodeJob) -> NodeJobHandle {
        let (request, reply) = self.send(NodeAgentRequest::Run(job));
        NodeJobHandle { host: self.clone(), request, reply }
    }
}

impl NodeJobHandle {
    /// What the job put out, or why it failed.
    pub async fn wait(mut self) -> Result<String> {
        wait_for_response(&mut self.reply).await.map(NodeAgentResponse::text)
    }

    /// Asks the job to end first.
    pub async fn stop(self) -> Result<String> {
        self.host.send(NodeAgentRequest::SignalJob { request: self.request, signal: libc::SIGTERM });
        self.wait().await
    }
}

impl Drop for NodeJobHandle {
    fn drop(&mut self) {
        if !self.reply.is_terminated() {
            self.host.send(NodeAgentRequest::SignalJob { request: self.request, signal: libc::SIGKILL });
        }
    }
}

impl NodeAgentConnection {
    /// Carries requests and replies for ever, and gives `hear` the other events.
    pub async fn serve(mut self, mut on_event: impl FnMut(NodeAgentEvent)) -> Result<()> {
        self.socket.set_nonblocking(true)?;
        let (reader, mut writer) = tokio::net::UnixStream::from_std(self.socket)?.into_split();
        let waiting = std::cell::RefCell::new(FxHashMap::default());
        let write = async {
            while let Some((number, request, reply)) = self.requests.recv().await {
                waiting.borrow_mut().insert(number, reply);
                writer.write_all(format!("{}\n", serde_json::to_string(&(number, request))?).as_bytes()).await?;
            }
            Ok(())
        };
        let read = async {
            let mut lines = BufReader::new(reader).lines();
            while let Some(line) = lines.next_line().await? {
                match serde_json::from_str(&line)? {
                    NodeAgentEvent::Reply(number, reply) => {
                        drop(waiting.borrow_mut().remove(&number).map(|waiter| waiter.send(reply)))
                    }
                    event => on_event(event),
                }
            }
            bail!("its host was killed; is the machine out of memory?")
        };
        tokio::try_join!(write, read).map(|((), ())| ())
    }
}
