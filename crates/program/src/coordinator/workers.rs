//! The coordinator's handles on its worker processes.

use crate::plan::CampaignPlan;
use crate::worker::WORKER_COMMAND;
use crate::worker::protocol::{GoldenProfile, WorkerInjectionResult, WorkerReply, WorkerRequest, WorkerSetup};
use anyhow::{Context, Result, bail, ensure};
use channel::JsonLinesChannel;
use linux::process::{self, Pid};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

const MAX_WORKERS: usize = 1024;

/// A worker process and the coordinator's connection to it.
pub struct WorkerHandle {
    pub process: WorkerProcess,
    pub connection: WorkerConnection,
}

/// A running worker process. Dropping this value ends the worker and everything in its sandbox.
pub struct WorkerProcess(Child);

/// The socket over which the coordinator sends requests to one worker and receives its replies.
pub struct WorkerConnection(JsonLinesChannel);

/// Returns the core for each of the `wanted` workers, or for one worker on each core if no number is given.
pub fn assign_cores(wanted: Option<usize>) -> Result<Vec<usize>> {
    let cores = process::allowed_cores()?;
    let count = wanted.unwrap_or(cores.len());
    ensure!((1..=MAX_WORKERS).contains(&count), "-j takes 1 to {MAX_WORKERS} workers, not {count}");
    Ok(cores.into_iter().cycle().take(count).collect())
}

impl WorkerHandle {
    /// Starts a worker process, which dies with the calling thread even if that thread is killed. Its `stdout` is the
    /// socket on which it can serve gdb, or the spool of a recorded run.
    pub fn start(stdout: Option<OwnedFd>) -> Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        let child = Command::new("/proc/self/exe")
            .arg0("faultload")
            .arg(WORKER_COMMAND)
            // Each emulated call that fails is an error value, which would otherwise capture a backtrace.
            .env("RUST_LIB_BACKTRACE", "0")
            .stdin(OwnedFd::from(theirs))
            .stdout(stdout.map_or(Stdio::null(), Stdio::from))
            // Ctrl-C is for the coordinator, which first commits what it has.
            .process_group(0)
            .spawn();
        Ok(Self {
            process: WorkerProcess(child.context("cannot start a worker")?),
            connection: WorkerConnection(JsonLinesChannel::new(ours)),
        })
    }
}

impl Drop for WorkerProcess {
    fn drop(&mut self) {
        if process::send_signal(Pid::from_raw(self.0.id() as i32), libc::SIGTERM).is_ok() {
            // The wait only reaps the worker. Its exit status says nothing about the faults, which it has reported.
            let _ = self.0.wait();
        }
    }
}

impl WorkerConnection {
    /// Sends a request and waits for the reply. A failure that the worker reports is returned as an error.
    pub fn request(&mut self, request: &WorkerRequest) -> Result<WorkerReply> {
        // Sending fails if the worker has exited. The receive below then gets its reason, or reports that it was
        // killed.
        let _ = self.0.send(request);
        match self.0.receive() {
            Ok(Some(WorkerReply::Failed(reason))) => bail!(reason),
            Ok(Some(WorkerReply::NoSandbox(error))) => Err(error.into()),
            Ok(Some(reply)) => Ok(reply),
            _ => bail!("a worker was killed; is the machine out of memory? The same command resumes the campaign"),
        }
    }

    /// Prepares the worker on `core`. Unless it is given a golden profile, it makes one and plans the campaign.
    pub fn prepare(
        &mut self,
        setup: &WorkerSetup,
        golden: Option<&GoldenProfile>,
        core: usize,
    ) -> Result<(GoldenProfile, CampaignPlan)> {
        match self.request(&WorkerRequest::Prepare {
            setup: setup.clone().into(),
            golden: golden.cloned().map(Box::new),
            core,
        })? {
            WorkerReply::Prepared(profiled) => Ok(*profiled),
            _ => bail!("a worker answered out of turn"),
        }
    }

    /// Has the worker try whether the program reads its standard input, after which the worker exits.
    pub fn try_stdin(&mut self, setup: WorkerSetup, core: usize) -> Result<bool> {
        let setup = WorkerSetup { is_stdin_trial: true, ..setup }.into();
        match self.request(&WorkerRequest::Prepare { setup, golden: None, core })? {
            WorkerReply::TriedStdin { is_read } => Ok(is_read),
            _ => bail!("a worker answered out of turn"),
        }
    }

    /// Sends a request to inject or replay a fault, and waits for the report.
    pub fn request_report(&mut self, request: &WorkerRequest) -> Result<Box<WorkerInjectionResult>> {
        match self.request(request)? {
            WorkerReply::Injected(report) => Ok(report),
            _ => bail!("a worker answered out of turn"),
        }
    }
}
