//! The processes that a keeper starts: the node itself, and jobs beside it.

use super::account::NodeAccount;
use super::clock::NodeClock;
use super::external::ExternalNode;
use super::limits::NodeLimits;
use super::processes::NodeProcesses;
use super::protocol::NodeJob;
use super::{data_location, file_faults, stressors};
use anyhow::{Context, Result, bail};
use linux::memory::{anonymous_file, proc_fd_path};
use linux::process::{self, Pid};
use nix::unistd::{self, dup2_stderr, dup2_stdin, dup2_stdout};
use rng::SeededRng;
use std::fs::File;
use std::io::{PipeWriter, Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::LazyLock;
use std::time::Duration;

/// As much of a job's output as is read.
const MAX_OUTPUT_BYTES: u64 = 4 << 20;
/// The status of a child that has failed in the tool's own code, and has said why.
pub const INTERNAL_ERROR_STATUS: i32 = 125;
/// That of a process which was not the tool's child, and whose manager does not tell.
pub const UNKNOWN_STATUS: i32 = -1;

pub struct ProcessLauncher {
    pub account: NodeAccount,
    pub log: PipeWriter,
    pub limits: NodeLimits,
    pub clock: Option<NodeClock>,
}

pub fn shell_status(status: ExitStatus) -> i32 {
    status.code().unwrap_or(128 + status.signal().unwrap_or(0))
}

pub fn describe_status(status: i32) -> String {
    match status {
        UNKNOWN_STATUS => "an unknown status".into(),
        129..=192 => process::signal_name(status - 128),
        _ => format!("exit {status}"),
    }
}

/// Of a job that has ended, from its stdout and its stderr.
pub fn job_result(status: ExitStatus, outputs: [File; 2]) -> Result<String> {
    let [stdout, stderr] = outputs.map(|output| {
        let mut bytes = Vec::new();
        let _ = File::open(proc_fd_path(&output)).and_then(|file| file.take(MAX_OUTPUT_BYTES).read_to_end(&mut bytes));
        String::from_utf8_lossy(&bytes).trim().to_owned()
    });
    match (shell_status(status), stderr.lines().next_back().or(stdout.lines().next_back())) {
        (0, _) => Ok(stdout),
        (INTERNAL_ERROR_STATUS, Some(reason)) => bail!("{reason}"),
        (status, last) => {
            bail!("{}{}", describe_status(status), last.map(|line| format!(": {line}")).unwrap_or_default())
        }
    }
}

/// It stays open, as a fault may take the device away.
pub fn dev_null() -> Result<&'static File> {
    static NULL: LazyLock<std::io::Result<File>> = LazyLock::new(|| File::open("/dev/null"));
    NULL.as_ref().context("cannot open /dev/null")
}

/// The life of a child: does `work` with these as its stdout and stderr, and prints what that gives.
pub fn child_main(outputs: [BorrowedFd; 2], work: impl FnOnce() -> Result<String>) -> i32 {
    let redirect = || {
        unistd::setsid()?;
        dup2_stdin(dev_null()?)?;
        dup2_stdout(outputs[0])?;
        dup2_stderr(outputs[1])?;
        process::close_others_on_exec()?;
        Ok(std::io::stdout().write_all(format!("{}\n", work()?).as_bytes())?)
    };
    let Err::<(), anyhow::Error>(error) = redirect() else { return 0 };
    eprintln!("{error:#}");
    INTERNAL_ERROR_STATUS
}

impl ProcessLauncher {
    /// For the user's commands, which go by the host's clock.
    fn fork_user_command(&self, child: impl FnOnce() -> i32) -> Result<Pid> {
        let prepare = || {
            dup2_stderr(&self.log)?;
            self.account.is_privileged.then(sandbox::make_proc_writable).transpose().map(drop)
        };
        if let Some(clock) = &self.clock { clock.fork_traced(child, prepare) } else { process::fork(child) }
    }

    /// Gives the holder: the process that adopts all which the command leaves, and ends with the last of them.
    pub fn start_node(&self, command: &str) -> Result<Pid> {
        let run = || {
            child_main([self.log.as_fd(); 2], || {
                self.limits.apply_to_self().and_then(|()| self.account.exec_shell(command, &[]))
            })
        };
        self.fork_user_command(|| {
            let start =
                || nix::sys::prctl::set_child_subreaper(true).map_err(Into::into).and_then(|()| process::fork(run));
            let Ok(shell) = start() else { return INTERNAL_ERROR_STATUS };
            // A daemon's own status says more than that of the command which left it running.
            let mut status = 0;
            while let Some((pid, ended)) = process::reap(true) {
                status = if pid == shell || status == 0 { shell_status(ended) } else { status };
            }
            status
        })
    }

    /// Also gives the files that get its stdout and its stderr.
    pub fn start_job(
        &self,
        job: &NodeJob,
        members: Option<&NodeProcesses>,
        external: Option<&ExternalNode>,
    ) -> Result<(Pid, [File; 2])> {
        let outputs = [anonymous_file("stdout")?, anonymous_file("stderr")?];
        let is_logged = matches!(job, NodeJob::LoggedShell(_) | NodeJob::Client { .. });
        let streams = if is_logged { [self.log.as_fd(); 2] } else { outputs.each_ref().map(File::as_fd) };
        let (agent, work) = (Pid::this(), |job: &NodeJob| self.run_job(job, members));
        let child = || {
            child_main(streams, || external.map_or_else(|| work(job), |external| external.run_job(job, agent, work)))
        };
        let pid = if is_logged || matches!(job, NodeJob::Shell(_)) {
            self.fork_user_command(child)
        } else {
            process::fork(child)
        };
        Ok((pid?, outputs))
    }

    fn run_job(&self, job: &NodeJob, members: Option<&NodeProcesses>) -> Result<String> {
        let (account, node) = (&self.account, || members.map(NodeProcesses::pids).context("it is not running"));
        match job {
            NodeJob::Shell(command) | NodeJob::LoggedShell(command) => account.exec_shell(command, &[]),
            NodeJob::Client { command, port, variables } => {
                let stream = TcpStream::connect((Ipv4Addr::LOCALHOST, *port))?;
                stream.set_nodelay(true)?;
                dup2_stdin(&stream).and_then(|()| dup2_stdout(&stream))?;
                account.exec_shell(command, variables)
            }
            NodeJob::AwaitPort(address) => {
                while TcpStream::connect(address).is_err() {
                    std::thread::sleep(Duration::from_millis(10));
                }
                Ok(String::new())
            }
            NodeJob::Fetch { address, path } => crate::fetch::fetch(*address, path),
            NodeJob::Flip(flip, seed) => {
                account.is_privileged.then(sandbox::make_proc_writable).transpose()?;
                flip.inject(&node()?, SeededRng::new(*seed, 0))
            }
            NodeJob::FailCalls(calls, seed) => calls.inject(&node()?, &account.directory, SeededRng::new(*seed, 0)),
            NodeJob::FileFault(fault, seed) => fault.inject(&account.directory, *seed),
            NodeJob::UndoFileFault(seed) => file_faults::undo(*seed),
            NodeJob::Spin(threads) => stressors::burn_cpu(self.limits.cgroup()?, *threads),
            NodeJob::Leak(speed) => stressors::leak_memory(self.limits.cgroup()?, *speed),
            NodeJob::ExhaustMemory => self.limits.cgroup()?.exhaust_memory().map(|()| String::new()),
            NodeJob::CheckDisk => members
                .map_or(Ok(()), |members| data_location::require_data_in(&account.directory, members))
                .map(|()| String::new()),
            NodeJob::Sync => Ok(crate::disk::sync_all(&account.directory).map(|()| String::new())?),
        }
    }
}
