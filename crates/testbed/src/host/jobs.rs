//! The processes that a keeper starts: the node itself, and jobs beside it.

use super::account::Account;
use super::clock::Clock;
use super::existing::Ward;
use super::limits::Limits;
use super::processes::Members;
use super::protocol::Job;
use super::{hogs, mishaps, whereabouts};
use anyhow::{Context, Result, bail};
use dice::Dice;
use linux::memory::{anonymous_file, path_of};
use linux::process::{self, Pid};
use nix::unistd::{self, dup2_stderr, dup2_stdin, dup2_stdout};
use std::fs::File;
use std::io::{PipeWriter, Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::LazyLock;
use std::time::Duration;

/// As much of a job's output as is read.
const LARGEST_OUTPUT: u64 = 4 << 20;
/// The status of a child that has failed in the tool's own code, and has said why.
pub const OWN_FAILURE: i32 = 125;
/// That of a process which was not the tool's child, and whose manager does not tell.
pub const UNKNOWN_STATUS: i32 = -1;

pub struct Starter {
    pub account: Account,
    pub log: PipeWriter,
    pub limits: Limits,
    pub clock: Option<Clock>,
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
pub fn result(status: ExitStatus, outputs: [File; 2]) -> Result<String> {
    let [said, complaint] = outputs.map(|output| {
        let mut bytes = Vec::new();
        let _ = File::open(path_of(&output)).and_then(|file| file.take(LARGEST_OUTPUT).read_to_end(&mut bytes));
        String::from_utf8_lossy(&bytes).trim().to_owned()
    });
    match (shell_status(status), complaint.lines().next_back().or(said.lines().next_back())) {
        (0, _) => Ok(said),
        (OWN_FAILURE, Some(reason)) => bail!("{reason}"),
        (status, last) => {
            bail!("{}{}", describe_status(status), last.map(|line| format!(": {line}")).unwrap_or_default())
        }
    }
}

/// It stays open, as a fault may take the device away.
pub fn empty_input() -> Result<&'static File> {
    static NULL: LazyLock<std::io::Result<File>> = LazyLock::new(|| File::open("/dev/null"));
    NULL.as_ref().context("cannot open /dev/null")
}

/// The life of a child: does `work` with these as its stdout and stderr, and prints what that gives.
pub fn live(outputs: [BorrowedFd; 2], work: impl FnOnce() -> Result<String>) -> i32 {
    let redirect = || {
        unistd::setsid()?;
        dup2_stdin(empty_input()?)?;
        dup2_stdout(outputs[0])?;
        dup2_stderr(outputs[1])?;
        process::close_others_on_exec()?;
        Ok(std::io::stdout().write_all(format!("{}\n", work()?).as_bytes())?)
    };
    let Err::<(), anyhow::Error>(error) = redirect() else { return 0 };
    eprintln!("{error:#}");
    OWN_FAILURE
}

impl Starter {
    /// For the user's commands, which go by the host's clock.
    fn fork_for_user(&self, child: impl FnOnce() -> i32) -> Result<Pid> {
        let prepare = || {
            dup2_stderr(&self.log)?;
            self.account.is_privileged.then(sandbox::make_proc_writable).transpose().map(drop)
        };
        if let Some(clock) = &self.clock { clock.fork(child, prepare) } else { process::fork(child) }
    }

    /// Gives the holder: the process that adopts all which the command leaves, and ends with the last of them.
    pub fn start_node(&self, command: &str) -> Result<Pid> {
        let run = || {
            live([self.log.as_fd(); 2], || self.limits.submit().and_then(|()| self.account.exec_shell(command, &[])))
        };
        self.fork_for_user(|| {
            let start =
                || nix::sys::prctl::set_child_subreaper(true).map_err(Into::into).and_then(|()| process::fork(run));
            let Ok(shell) = start() else { return OWN_FAILURE };
            // A daemon's own status says more than that of the command which left it running.
            let mut status = 0;
            while let Some((pid, ended)) = process::reap(true) {
                status = if pid == shell || status == 0 { shell_status(ended) } else { status };
            }
            status
        })
    }

    /// Also gives the files that get its stdout and its stderr.
    pub fn start_job(&self, job: &Job, members: Option<&Members>, ward: Option<&Ward>) -> Result<(Pid, [File; 2])> {
        let outputs = [anonymous_file("stdout")?, anonymous_file("stderr")?];
        let is_logged = matches!(job, Job::LoggedShell(_) | Job::Client { .. });
        let streams = if is_logged { [self.log.as_fd(); 2] } else { outputs.each_ref().map(File::as_fd) };
        let (keeper, work) = (Pid::this(), |job: &Job| self.do_job(job, members));
        let child = || live(streams, || ward.map_or_else(|| work(job), |ward| ward.carry_out(job, keeper, work)));
        let pid =
            if is_logged || matches!(job, Job::Shell(_)) { self.fork_for_user(child) } else { process::fork(child) };
        Ok((pid?, outputs))
    }

    fn do_job(&self, job: &Job, members: Option<&Members>) -> Result<String> {
        let (account, node) = (&self.account, || members.map(Members::all).context("it is not running"));
        match job {
            Job::Shell(command) | Job::LoggedShell(command) => account.exec_shell(command, &[]),
            Job::Client { command, port, variables } => {
                let stream = TcpStream::connect((Ipv4Addr::LOCALHOST, *port))?;
                stream.set_nodelay(true)?;
                dup2_stdin(&stream).and_then(|()| dup2_stdout(&stream))?;
                account.exec_shell(command, variables)
            }
            Job::AwaitPort(address) => {
                while TcpStream::connect(address).is_err() {
                    std::thread::sleep(Duration::from_millis(10));
                }
                Ok(String::new())
            }
            Job::Fetch { address, path } => crate::workload::fetch(*address, path),
            Job::Flip(flip, seed) => {
                account.is_privileged.then(sandbox::make_proc_writable).transpose()?;
                flip.strike(&node()?, Dice::new(*seed, 0))
            }
            Job::FailCalls(calls, seed) => calls.strike(&node()?, &account.directory, Dice::new(*seed, 0)),
            Job::Mishap(mishap, seed) => mishap.happen(&account.directory, *seed),
            Job::Mend(seed) => mishaps::mend(*seed),
            Job::Spin(threads) => hogs::spin(self.limits.cgroup()?, *threads),
            Job::Leak(speed) => hogs::leak(self.limits.cgroup()?, *speed),
            Job::ExhaustMemory => self.limits.cgroup()?.exhaust_memory().map(|()| String::new()),
            Job::CheckDisk => members
                .map_or(Ok(()), |members| whereabouts::require_data_in(&account.directory, members))
                .map(|()| String::new()),
            Job::Sync => Ok(crate::disk::sync_all(&account.directory).map(|()| String::new())?),
        }
    }
}
