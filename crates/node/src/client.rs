//! The runner's side of the connection to a node agent.

use crate::clock::ClockChange;
use crate::disk::{DiskFaultCommand, DiskWatchSpec};
use crate::limits::LimitedResource;
use crate::protocol::{
    ExternalNodeStart, NodeAgentConfig, NodeAgentEvent, NodeAgentJob, NodeAgentMessage, NodeAgentRequest,
    NodeAgentRequestWithId, NodeAgentResponse, NodeResourceUsage, ShellCommandResult,
};
use anyhow::{Result, anyhow, bail};
use dns::DnsFaultRule;
use ipnet::IpNet;
use results::service::DiskOperationCount;
use rustc_hash::FxHashMap;
use std::cell::RefCell;
use std::io::ErrorKind;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicU64, Ordering};
use tokio::io::{AsyncWriteExt, BufReader};
use tokio::sync::{mpsc, oneshot};

const UNEXPECTED_RESPONSE: &str = "its node agent gave the wrong kind of response";

type ReplySender = oneshot::Sender<Result<NodeAgentResponse, String>>;
type ReplyReceiver = oneshot::Receiver<Result<NodeAgentResponse, String>>;

/// Sends requests to one node agent. It can be cloned and used from any thread.
#[derive(Clone)]
pub struct NodeAgentClient(mpsc::UnboundedSender<(NodeAgentRequestWithId, ReplySender)>);

/// The socket to a node agent. Its clients get answers only while [`NodeAgentConnection::serve`] runs.
pub struct NodeAgentConnection {
    requests: mpsc::UnboundedReceiver<(NodeAgentRequestWithId, ReplySender)>,
    socket: UnixStream,
}

/// A job that is running on a host. Dropping the handle kills the job.
pub struct NodeJobHandle {
    client: NodeAgentClient,
    job_id: u64,
    reply: ReplyReceiver,
}

/// A watch for an operation on a node's disk. Dropping the handle ends the watch, and lets a held operation go on.
pub struct DiskWatchHandle {
    client: NodeAgentClient,
    id: u64,
    reply: ReplyReceiver,
}

async fn wait_for_response(reply: &mut ReplyReceiver) -> Result<NodeAgentResponse> {
    let Ok(result) = reply.await else { bail!("its host is gone; is the machine out of memory?") };
    result.map_err(|reason| anyhow!(reason))
}

fn expect_text(response: NodeAgentResponse) -> Result<String> {
    let NodeAgentResponse::Text(text) = response else { bail!(UNEXPECTED_RESPONSE) };
    Ok(text)
}

impl NodeAgentClient {
    /// Makes a client for the agent at the other end of `socket`, and the connection that carries its requests.
    pub fn from_socket(socket: UnixStream) -> (Self, NodeAgentConnection) {
        let (sender, requests) = mpsc::unbounded_channel();
        (Self(sender), NodeAgentConnection { requests, socket })
    }

    /// Queues a request, and returns its id and the receiver of its reply.
    fn send(&self, request: NodeAgentRequest) -> (u64, ReplyReceiver) {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
        let (sender, reply) = oneshot::channel();
        // If the connection is gone, this drops `sender`, and whoever waits for the reply gets an error.
        let _ = self.0.send((NodeAgentRequestWithId { id, request }, sender));
        (id, reply)
    }

    async fn request(&self, request: NodeAgentRequest) -> Result<NodeAgentResponse> {
        let (_, mut reply) = self.send(request);
        wait_for_response(&mut reply).await
    }

    /// Sets up the host. This must be the first request.
    pub async fn set_up(&self, config: NodeAgentConfig) -> Result<()> {
        self.request(NodeAgentRequest::SetUp(config.into())).await.map(drop)
    }

    /// Runs the node's command, and returns once faults can hit it. The node is up until every process that descends
    /// from the command has ended.
    ///
    /// For an external node, this has its manager start it if necessary, attaches to it, and returns what it found.
    pub async fn start(&self, command: String) -> Result<Option<ExternalNodeStart>> {
        match self.request(NodeAgentRequest::Start(command)).await? {
            NodeAgentResponse::Attached(start) => Ok(Some(start)),
            NodeAgentResponse::Done => Ok(None),
            _ => bail!(UNEXPECTED_RESPONSE),
        }
    }

    /// Sends a signal to all of the node's processes, and returns how many got it.
    pub async fn signal(&self, signal: i32) -> Result<usize> {
        let response = self.request(NodeAgentRequest::Signal(signal)).await?;
        let NodeAgentResponse::Signalled { processes } = response else { bail!(UNEXPECTED_RESPONSE) };
        Ok(processes)
    }

    /// Keeps an external node's manager from restarting the node after the next signal that ends it.
    pub async fn keep_down(&self) -> Result<()> {
        self.request(NodeAgentRequest::KeepDown).await.map(drop)
    }

    /// Routes an external node's traffic to other external nodes through the switch. `table` lists the addresses that
    /// each host has outside the experiment.
    pub async fn update_routes(&self, table: Vec<Vec<IpNet>>) -> Result<()> {
        self.request(NodeAgentRequest::UpdateRoutes(table)).await.map(drop)
    }

    /// Journals the shell command that undoes a firing on an external node, so that it runs even if faultload is
    /// killed. `None` removes the firing's entry.
    pub async fn journal_undo_command(&self, firing: u64, command: Option<String>) -> Result<()> {
        self.request(NodeAgentRequest::SetUndoCommand { firing, command }).await.map(drop)
    }

    /// Empties the node's directory.
    pub async fn wipe(&self) -> Result<()> {
        self.request(NodeAgentRequest::Wipe).await.map(drop)
    }

    /// Reads the node's counters of processor time, memory and network traffic.
    pub async fn measure_usage(&self) -> Result<NodeResourceUsage> {
        let response = self.request(NodeAgentRequest::MeasureUsage).await?;
        let NodeAgentResponse::Usage(usage) = response else { bail!(UNEXPECTED_RESPONSE) };
        Ok(usage)
    }

    /// Sets a firing's limit on a resource, or lifts it if `value` is `None`. Returns the evidence, which may be empty.
    pub async fn set_limit(&self, firing: u64, resource: LimitedResource, value: Option<f64>) -> Result<String> {
        expect_text(self.request(NodeAgentRequest::SetLimit { firing, resource, value }).await?)
    }

    /// Begins a firing's DNS fault, or ends it if `rule` is `None`. The end returns the evidence.
    pub async fn set_dns_rule(&self, firing: u64, rule: Option<DnsFaultRule>) -> Result<String> {
        expect_text(self.request(NodeAgentRequest::SetDnsRule { firing, rule }).await?)
    }

    /// Skews the node's clocks for a firing, or ends the skew if `change` is `None`. Returns the evidence.
    pub async fn set_clock(&self, firing: u64, change: Option<ClockChange>) -> Result<String> {
        expect_text(self.request(NodeAgentRequest::SetClock { firing, change }).await?)
    }

    /// Carries out a command on the node's FUSE disk. Returns the evidence, which may be empty.
    pub async fn disk(&self, command: DiskFaultCommand) -> Result<String> {
        expect_text(self.request(NodeAgentRequest::Disk(command)).await?)
    }

    /// Has the node's FUSE disk hold the next operation that matches.
    pub fn watch_disk(&self, spec: DiskWatchSpec) -> DiskWatchHandle {
        let (id, reply) = self.send(NodeAgentRequest::WatchDisk(spec));
        DiskWatchHandle { client: self.clone(), id, reply }
    }

    /// Returns the operations that the node's FUSE disk has counted.
    pub async fn count_disk_operations(&self) -> Result<Vec<DiskOperationCount>> {
        let response = self.request(NodeAgentRequest::CountDiskOperations).await?;
        let NodeAgentResponse::DiskOperations(counts) = response else { bail!(UNEXPECTED_RESPONSE) };
        Ok(counts)
    }

    /// Removes a device file from the host or puts it back. Returns the evidence of a removal.
    pub async fn set_device_present(&self, path: String, is_present: bool) -> Result<String> {
        expect_text(self.request(NodeAgentRequest::SetDevice { path, is_present }).await?)
    }

    /// Runs a shell command on the host, and returns how it ended. Dropping the future kills the command.
    pub async fn run_check(&self, command: &str) -> Result<ShellCommandResult> {
        let (job_id, reply) = self.send(NodeAgentRequest::RunCheck(command.into()));
        let mut job = NodeJobHandle { client: self.clone(), job_id, reply };
        let response = wait_for_response(&mut job.reply).await?;
        let NodeAgentResponse::Checked(result) = response else { bail!(UNEXPECTED_RESPONSE) };
        Ok(result)
    }

    /// Starts a job on the host.
    pub fn spawn_job(&self, job: NodeAgentJob) -> NodeJobHandle {
        let (job_id, reply) = self.send(NodeAgentRequest::Run(job));
        NodeJobHandle { client: self.clone(), job_id, reply }
    }
}

impl NodeJobHandle {
    /// Waits for the job to end, and returns its output or the reason that it failed.
    pub async fn wait(mut self) -> Result<String> {
        expect_text(wait_for_response(&mut self.reply).await?)
    }

    /// Has a job that fails system calls attach to the node, and waits until it has.
    pub async fn attach_tracer(&self) -> Result<()> {
        self.client.request(NodeAgentRequest::AttachTracer { job_id: self.job_id }).await.map(drop)
    }

    /// Sends `SIGTERM` to the job, and then waits for its output.
    pub async fn stop(self) -> Result<String> {
        self.signal(libc::SIGTERM);
        self.wait().await
    }

    fn signal(&self, signal: i32) {
        self.client.send(NodeAgentRequest::SignalJob { job_id: self.job_id, signal });
    }
}

impl Drop for NodeJobHandle {
    fn drop(&mut self) {
        if !self.reply.is_terminated() {
            self.signal(libc::SIGKILL);
        }
    }
}

impl DiskWatchHandle {
    /// Waits until the disk holds an operation for this watch.
    pub async fn matched(mut self) -> Result<Self> {
        wait_for_response(&mut self.reply).await?;
        Ok(self)
    }
}

impl Drop for DiskWatchHandle {
    fn drop(&mut self) {
        self.client.send(NodeAgentRequest::Disk(DiskFaultCommand::Unwatch { id: self.id }));
    }
}

impl NodeAgentConnection {
    /// Carries requests and replies, and passes the agent's events to `on_event`. It returns only with the error that
    /// the agent has failed or was killed.
    pub async fn serve(mut self, mut on_event: impl FnMut(NodeAgentEvent)) -> Result<()> {
        self.socket.set_nonblocking(true)?;
        let (reader, mut writer) = tokio::net::UnixStream::from_std(self.socket)?.into_split();
        let waiting = RefCell::new(FxHashMap::default());
        let write = async {
            while let Some((request, reply)) = self.requests.recv().await {
                waiting.borrow_mut().insert(request.id, reply);
                match writer.write_all(&channel::encode(&request)?).await {
                    // The agent has exited, and the reading half finds out why.
                    Err(error) if error.kind() == ErrorKind::BrokenPipe => break,
                    written => written?,
                }
            }
            Ok(())
        };
        let read = async {
            let mut reader = BufReader::new(reader);
            while let Some(message) = channel::receive_async(&mut reader).await? {
                match message {
                    NodeAgentMessage::Reply { id, result } => {
                        if let Some(waiter) = waiting.borrow_mut().remove(&id) {
                            // The requester may have stopped waiting.
                            let _ = waiter.send(result);
                        }
                    }
                    NodeAgentMessage::Event(event) => on_event(event),
                    NodeAgentMessage::Failed(reason) => bail!("its host has failed: {reason}"),
                }
            }
            bail!("its host was killed; is the machine out of memory?")
        };
        tokio::try_join!(write, read).map(|((), ())| ())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn the_reason_of_a_failed_agent_is_reported_even_if_a_request_cannot_be_sent() {
        let (runner_end, agent_end) = UnixStream::pair().unwrap();
        let (client, connection) = NodeAgentClient::from_socket(runner_end);
        channel::send(&agent_end, &NodeAgentMessage::Event(NodeAgentEvent::Exited(3))).unwrap();
        channel::send(&agent_end, &NodeAgentMessage::Failed("no more pipes".into())).unwrap();
        drop(agent_end);
        let job = client.spawn_job(NodeAgentJob::Sync);
        let mut events = Vec::new();
        let error = connection.serve(|event| events.push(event)).await.unwrap_err();
        assert_eq!(error.to_string(), "its host has failed: no more pipes");
        assert!(matches!(events[..], [NodeAgentEvent::Exited(3)]));
        assert!(job.wait().await.is_err());
    }
}
