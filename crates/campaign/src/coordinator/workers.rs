//! Worker processes, as the coordinator holds them.

use crate::WORKER_COMMAND;
use crate::plan::Plan;
use crate::worker::protocol::{Channel, Golden, Reply, Report, Request, Setup};
use anyhow::{Context, Result, bail, ensure};
use linux::process::{self, Pid};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

const MOST_WORKERS: usize = 1024;

pub struct Worker {
    pub process: WorkerProcess,
    pub link: Link,
}

/// Dropping it ends the worker and all that is in its sandbox.
pub struct WorkerProcess(Child);

pub struct Link(Channel);

/// The core that each worker is to use.
pub fn cores(wanted: Option<usize>) -> Result<Vec<usize>> {
    let cores = process::cores()?;
    let count = wanted.unwrap_or(cores.len());
    ensure!((1..=MOST_WORKERS).contains(&count), "-j takes 1 to {MOST_WORKERS} workers, not {count}");
    Ok(cores.into_iter().cycle().take(count).collect())
}

impl Worker {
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
        Ok(Self { process: WorkerProcess(child.context("cannot start a worker")?), link: Link(Channel::new(ours)) })
    }
}

impl Drop for WorkerProcess {
    fn drop(&mut self) {
        if process::send_signal(Pid::from_raw(self.0.id() as i32), libc::SIGTERM).is_ok() {
            let _ = self.0.wait();
        }
    }
}

impl Link {
    pub fn ask(&mut self, request: &Request) -> Result<Reply> {
        // A worker that could not start has left its reason, whether or not it can still be written to.
        let _ = self.0.send(request);
        match self.0.receive() {
            Ok(Some(Reply::Failed(reason))) => bail!(reason),
            Ok(Some(reply)) => Ok(reply),
            _ => bail!("a worker was killed; is the machine out of memory? The same command resumes the campaign"),
        }
    }

    pub fn prepare(&mut self, setup: &Setup, golden: Option<&Golden>, core: usize) -> Result<(Golden, Plan)> {
        match self.ask(&Request::Prepare {
            setup: setup.clone().into(),
            golden: golden.cloned().map(Box::new),
            core,
        })? {
            Reply::Prepared(survey) => Ok(*survey),
            _ => bail!("a worker answered out of turn"),
        }
    }

    pub fn report(&mut self, request: &Request) -> Result<Report> {
        match self.ask(request)? {
            Reply::Injected(report) => Ok(*report),
            _ => bail!("a worker answered out of turn"),
        }
    }
}
