//! Starts the children of a node agent: the node itself, and the jobs that run beside it.

use crate::account::NodeCommandEnvironment;
use crate::child::{CapturedOutput, INTERNAL_ERROR_STATUS, child_main, exit_status_of, shell_status};
use crate::clock::NodeClock;
use crate::limits::ActiveNodeResourceLimits;
use crate::processes::NodeProcessScope;
use crate::protocol::NodeAgentJob;
use crate::{data_location, fetch, file_faults, stressors};
use anyhow::{Context, Result, bail};
use linux::process::{self, Pid};
use nix::unistd::{dup2_stderr, dup2_stdin, dup2_stdout};
use rng::SeededRng;
use std::io::{self, PipeWriter, Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

/// Starts processes on a host, with the node's user, log, resource limits and clock.
pub struct NodeProcessLauncher {
    pub account: NodeCommandEnvironment,
    pub log: PipeWriter,
    pub limits: ActiveNodeResourceLimits,
    pub clock: Option<NodeClock>,
}

/// The longest that a node agent waits for each step of a node's start. A fault can hold up the start for any time.
const START_TIMEOUT: Duration = Duration::from_secs(10);

/// The process of a node's command, which exists and is under the node's limits, but has not executed the shell yet.
pub struct HeldNodeCommand {
    pub subreaper: Pid,
    /// The socket on which the process reports that it waits, is released, and which its `exec` closes.
    socket: UnixStream,
}

impl HeldNodeCommand {
    /// Lets the process execute the shell, and waits until it has.
    pub fn release(mut self) {
        // This fails if the process has ended, which is reported as the node's exit.
        let _ = self.socket.write_all(&[0]);
        self.wait_for_next_step();
    }

    fn wait_for_next_step(&self) {
        // A byte, the end of the stream and a timeout all mean that the agent should go on.
        let _ = (&self.socket).read_exact(&mut [0]);
    }
}

/// The processes of a job that has just been started.
pub struct ForkedNodeJob {
    /// The process whose exit ends the job.
    pub pid: Pid,
    /// For a fault command, the subreaper of the processes that it leaves running.
    pub subreaper: Option<Pid>,
    /// The job's output, which stays empty for a job that writes to the log.
    pub output: CapturedOutput,
}

impl NodeProcessLauncher {
    /// Forks a child for a command of the user's, which sees the host's skewed clock if there is one.
    fn fork_user_command(&self, child: impl FnOnce() -> i32) -> Result<Pid> {
        let Some(clock) = &self.clock else { return process::fork(child) };
        clock.fork_traced(child, || {
            dup2_stderr(&self.log)?;
            self.allow_writes_to_proc()
        })
    }

    /// Lets the calling child write to the memory of other processes, which a privileged host's `/proc` forbids.
    fn allow_writes_to_proc(&self) -> Result<()> {
        if self.account.is_privileged { sandbox::make_proc_writable() } else { Ok(()) }
    }

    /// Starts the node's command under a subreaper. That process adopts whatever the command leaves running, and exits
    /// when the last of them has. The command's process waits until it is [released](HeldNodeCommand::release).
    pub fn start_node(&self, command: &str) -> Result<HeldNodeCommand> {
        let (agent_end, node_end) = UnixStream::pair()?;
        let subreaper = self.fork_user_command(move || {
            self.run_as_subreaper(command, node_end).unwrap_or_else(|error| {
                // If the log cannot be written, the status still shows that the node did not start.
                let _ = writeln!(&self.log, "faultload: cannot start the node's command: {error:#}");
                INTERNAL_ERROR_STATUS
            })
        })?;
        agent_end.set_read_timeout(Some(START_TIMEOUT))?;
        let held = HeldNodeCommand { subreaper, socket: agent_end };
        held.wait_for_next_step();
        Ok(held)
    }

    fn run_as_subreaper(&self, command: &str, mut agent: UnixStream) -> Result<i32> {
        nix::sys::prctl::set_child_subreaper(true)?;
        let shell = process::fork(move || {
            child_main([self.log.as_fd(); 2], || {
                self.limits.apply_to_self()?;
                agent.write_all(&[0]).and_then(|()| agent.read_exact(&mut [0]))?;
                self.account.exec_shell(command, &[])
            })
        })?;
        // If the command succeeded and left a daemon running, the daemon's status says more than the command's.
        let mut node_status = 0;
        while let Some((pid, status)) = process::reap(true) {
            if pid == shell || node_status == 0 {
                node_status = shell_status(status);
            }
        }
        Ok(node_status)
    }

    /// Forks the child for a job, in which `work` runs.
    pub fn fork_job(&self, job: &NodeAgentJob, work: impl FnOnce() -> Result<String>) -> Result<ForkedNodeJob> {
        let output = CapturedOutput::new()?;
        let is_logged = matches!(job, NodeAgentJob::LoggedShell(_) | NodeAgentJob::Client { .. });
        let streams = if is_logged { [self.log.as_fd(); 2] } else { output.streams() };
        let child = || child_main(streams, work);
        let is_user_command = is_logged || matches!(job, NodeAgentJob::Shell(_));
        let pid = if is_user_command { self.fork_user_command(child)? } else { process::fork(child)? };
        Ok(ForkedNodeJob { pid, subreaper: None, output })
    }

    /// Starts a fault's command under a subreaper, which stays for as long as any process that the command has left.
    /// The job's own process only waits for the command's status, and exits with it.
    pub fn fork_fault_command(&self, command: &str) -> Result<ForkedNodeJob> {
        let output = CapturedOutput::new()?;
        let (mut status_reader, mut status_writer) = io::pipe()?;
        let run_and_reap = move || {
            nix::sys::prctl::set_child_subreaper(true)?;
            let shell = process::fork(|| exit_status_of(self.account.exec_shell(command, &[])))?;
            while let Some((pid, status)) = process::reap(true) {
                if pid == shell {
                    status_writer.write_all(&[shell_status(status) as u8])?;
                }
            }
            Ok(String::new())
        };
        let subreaper = self.fork_user_command(|| child_main(output.streams(), run_and_reap))?;
        let pid = process::fork(move || {
            let mut status = [0];
            status_reader.read_exact(&mut status).map_or(INTERNAL_ERROR_STATUS, |()| status[0].into())
        })?;
        Ok(ForkedNodeJob { pid, subreaper: Some(subreaper), output })
    }

    /// Does a job's work in the calling process, which must be the job's own child.
    pub fn run_job(&self, job: &NodeAgentJob, members: Option<&NodeProcessScope>) -> Result<String> {
        let directory = &self.account.directory;
        let node_pids = || members.map(NodeProcessScope::pids).context("it is not running");
        match job {
            NodeAgentJob::Shell(command) | NodeAgentJob::FaultCommand(command) | NodeAgentJob::LoggedShell(command) => {
                self.account.exec_shell(command, &[])
            }
            NodeAgentJob::Client { command, port, variables } => {
                let stream = TcpStream::connect((Ipv4Addr::LOCALHOST, *port))?;
                stream.set_nodelay(true)?;
                dup2_stdin(&stream)?;
                dup2_stdout(&stream)?;
                self.account.exec_shell(command, variables)
            }
            NodeAgentJob::AwaitPort(address) => {
                while TcpStream::connect(address).is_err() {
                    std::thread::sleep(Duration::from_millis(10));
                }
                Ok(String::new())
            }
            NodeAgentJob::Fetch { address, path } => fetch::fetch(*address, path),
            NodeAgentJob::FlipBits { flip, seed } => {
                self.allow_writes_to_proc()?;
                flip.inject(&node_pids()?, SeededRng::new(*seed, 0))
            }
            NodeAgentJob::FailSyscalls { .. } => bail!("a job that traces the node needs a socket to the agent"),
            NodeAgentJob::InjectFileFault { fault, seed } => fault.inject(directory, *seed),
            NodeAgentJob::RevertFileFault { seed } => file_faults::undo(directory, *seed),
            NodeAgentJob::BurnCpu { threads } => stressors::burn_cpu(self.limits.cgroup()?, *threads),
            NodeAgentJob::LeakMemory { bytes_per_second } => {
                stressors::leak_memory(self.limits.cgroup()?, *bytes_per_second)
            }
            NodeAgentJob::ExhaustMemory => self.limits.cgroup()?.exhaust_memory().map(|()| String::new()),
            NodeAgentJob::CheckDisk => {
                if let Some(members) = members {
                    data_location::require_data_in(directory, members)?;
                }
                Ok(String::new())
            }
            NodeAgentJob::Sync => {
                crate::disk::sync_all(directory)?;
                Ok(String::new())
            }
        }
    }
}
