//! Worker processes, as the coordinator holds them.

use crate::WORKER_COMMAND;
use crate::plan::CampaignPlan;
use crate::worker::protocol::{
    GoldenProfile, InjectionReport, JsonLinesChannel, WorkerReply, WorkerRequest, WorkerSetup,
};
use anyhow::{Context, Result, bail, ensure};
use linux::process::{self, Pid};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

const MAX_WORKERS: usize = 1024;

pub struct WorkerHandle {
    pub process: WorkerProcess,
    pub connection: WorkerConnection,
}

/// Dropping it ends the worker and all that is in its sandbox.
pub struct WorkerProcess(Child);

pub struct WorkerConnection(JsonLinesChannel);

/// The core that each worker is to use.
pub fn assign_cores(wanted: Option<usize>) -> Result<Vec<usize>> {
    let cores = process::allowed_cores()?;
    let count = wanted.unwrap_or(cores.len());
    ensure!((1..=MAX_WORKERS).contains(&count), "-j takes 1 to {MAX_WORKERS} workers, not {count}");
    Ok(cores.into_iter().cycle().take(count).collect())
}

impl WorkerHandle {
    /// The worker dies with the calling thread, even if that is killed.
    pub fn start(debugger_socket: Option<OwnedFd>) -> Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        let child = Command::new("/proc/self/exe")
            .arg0("faultload")
            .arg(WORKER_COMMAND)
            .stdin(OwnedFd::from(theirs))
            .stdout(debugger_socket.map_or(Stdio::null(), Stdio::from))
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
            let _ = self.0.wait();
        }
    }
}

impl WorkerConnection {
    pub fn request(&mut self, request: &WorkerRequest) -> Result<WorkerReply> {
        // A worker that could not start has left its reason, whether or not it can still be written to.
        let _ = self.0.send(request);
        match self.0.receive() {
            Ok(Some(WorkerReply::Failed(reason))) => bail!(reason),
            Ok(Some(reply)) => Ok(reply),
            _ => bail!("a worker was killed; is the machine out of memory? The same command resumes the campaign"),
        }
    }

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

    pub fn request_report(&mut self, request: &WorkerRequest) -> Result<InjectionReport> {
        match self.request(request)? {
            WorkerReply::Injected(report) => Ok(*report),
            _ => bail!("a worker answered out of turn"),
        }
    }
}
