//! The processes that a keeper starts: the node itself, and jobs beside it.

use super::processes;
use super::protocol::{Identity, Job};
use anyhow::{Context, Result, bail};
use campaign::live::Dice;
use linux::memory::{anonymous_file, path_of};
use linux::privileges::{self, Capability};
use linux::process::{self, Pid};
use nix::sched::{CloneFlags, unshare};
use nix::unistd::{self, User, dup2_stderr, dup2_stdin, dup2_stdout};
use std::fs::{self, File, Permissions};
use std::io::{PipeWriter, Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};
use std::time::Duration;

/// As much of a job's output as is read.
const LARGEST_OUTPUT: u64 = 4 << 20;
/// Another machine's proxy is out of reach.
const PROXIES: [&str; 6] = ["http_proxy", "https_proxy", "all_proxy", "HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY"];

/// `$NODE_DIR`. It is in memory, and goes with its host.
pub fn directory_of(name: &str) -> PathBuf {
    Path::new("/run/faultload").join(name)
}

/// Who runs commands on a host, and where.
pub struct Account {
    directory: PathBuf,
    variables: Vec<(String, String)>,
    user: Option<User>,
    is_privileged: bool,
    log: PipeWriter,
}

pub fn shell_status(status: ExitStatus) -> i32 {
    status.code().unwrap_or(128 + status.signal().unwrap_or(0))
}

pub fn describe_status(status: i32) -> String {
    if (129..=192).contains(&status) { process::signal_name(status - 128) } else { format!("exit {status}") }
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

/// The status of a child that has failed in the tool's own code, and has said why.
const OWN_FAILURE: i32 = 125;

/// Runs `work` in a child with these as its stdout and stderr, and prints what it gives.
fn spawn(outputs: [BorrowedFd; 2], work: impl FnOnce() -> Result<String>) -> Result<Pid> {
    process::fork(|| {
        let redirect = || {
            unistd::setsid()?;
            dup2_stdin(File::open("/dev/null")?)?;
            dup2_stdout(outputs[0])?;
            dup2_stderr(outputs[1])?;
            process::close_others_on_exec()?;
            Ok(std::io::stdout().write_all(format!("{}\n", work()?).as_bytes())?)
        };
        let Err::<(), anyhow::Error>(error) = redirect() else { return 0 };
        eprintln!("{error:#}");
        OWN_FAILURE
    })
}

impl Account {
    pub fn new(identity: Identity, log: PipeWriter, is_privileged: bool) -> Result<Self> {
        let user = identity
            .user
            .map(|name| User::from_name(&name)?.with_context(|| format!("there is no user {name}")))
            .transpose()?;
        let user = user.filter(|user| user.uid != unistd::getuid());
        // Servers open /dev/stderr again, as whichever user they have become.
        fs::set_permissions(path_of(&log), Permissions::from_mode(0o666))?;
        let account =
            Self { directory: directory_of(&identity.name), variables: identity.variables, user, is_privileged, log };
        account.make_directory().map(|()| account)
    }

    fn make_directory(&self) -> Result<()> {
        fs::create_dir_all(&self.directory)?;
        self.directory
            .ancestors()
            .take(2)
            .try_for_each(|path| fs::set_permissions(path, Permissions::from_mode(0o755)))?;
        let owner = self.user.as_ref().filter(|_| self.is_privileged);
        Ok(chown(&self.directory, owner.map(|user| user.uid.as_raw()), owner.map(|user| user.gid.as_raw()))?)
    }

    pub fn wipe(&self) -> Result<()> {
        fs::remove_dir_all(&self.directory)?;
        self.make_directory()
    }

    /// Leaves this process with no power over anything but its own host.
    fn drop_privileges(&self) -> Result<()> {
        use Capability::*;
        if !self.is_privileged {
            // Only one real user is at hand, who can at least go by the other's number.
            if let Some(user) = &self.user {
                let (real_user, real_group) = (unistd::getuid(), unistd::getgid());
                unshare(CloneFlags::CLONE_NEWUSER)?;
                fs::write("/proc/self/uid_map", format!("{} {real_user} 1", user.uid))?;
                fs::write("/proc/self/gid_map", format!("{} {real_group} 1", user.gid))?;
            }
            return Ok(privileges::keep_only(if self.user.is_some() { &[] } else { &[NetAdmin, NetRaw] })?);
        }
        privileges::keep_only(&[
            Chown,
            DacOverride,
            Fowner,
            Fsetid,
            Kill,
            Setgid,
            Setuid,
            NetBindService,
            NetAdmin,
            NetRaw,
        ])?;
        if let Some(user) = &self.user {
            unistd::initgroups(&std::ffi::CString::new(&*user.name)?, user.gid)?;
            unistd::setgid(user.gid)?;
            unistd::setuid(user.uid)?;
        }
        Ok(())
    }

    /// Returns only if it fails.
    fn exec_shell(&self, line: &str, variables: &[(String, String)]) -> Result<String> {
        self.drop_privileges().context("cannot become the node's user")?;
        process::reset_signals()?;
        privileges::cap_limit(libc::RLIMIT_CORE, 1)?;
        let mut command = Command::new("/bin/sh");
        command.arg0("sh").args(["-c", line]).current_dir(&self.directory).env("PWD", &self.directory);
        PROXIES.iter().fold(&mut command, Command::env_remove);
        if let Some(user) = &self.user {
            command.env("HOME", &self.directory).envs(["USER", "LOGNAME"].map(|name| (name, &user.name)));
        }
        Err(command.envs(self.variables.iter().chain(variables).cloned()).exec()).context("cannot run sh")
    }

    /// Gives the holder: the process that adopts all which the command leaves, and ends with the last of them.
    pub fn start_node(&self, command: &str) -> Result<Pid> {
        let log = [self.log.as_fd(); 2];
        process::fork(|| {
            let start = || {
                nix::sys::prctl::set_child_subreaper(true)
                    .map_err(Into::into)
                    .and_then(|()| spawn(log, || self.exec_shell(command, &[])))
            };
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
    pub fn start_job(&self, job: &Job, holder: Option<Pid>) -> Result<(Pid, [File; 2])> {
        let outputs = [anonymous_file("stdout")?, anonymous_file("stderr")?];
        let is_logged = matches!(job, Job::LoggedShell(_) | Job::Client { .. });
        let streams = if is_logged { [self.log.as_fd(); 2] } else { outputs.each_ref().map(File::as_fd) };
        Ok((spawn(streams, || self.do_job(job, holder))?, outputs))
    }

    fn do_job(&self, job: &Job, holder: Option<Pid>) -> Result<String> {
        let node = || holder.map(processes::below).context("it is not running");
        match job {
            Job::Shell(command) | Job::LoggedShell(command) => self.exec_shell(command, &[]),
            Job::Client { command, port, variables } => {
                let stream = TcpStream::connect((Ipv4Addr::LOCALHOST, *port))?;
                stream.set_nodelay(true)?;
                dup2_stdin(&stream).and_then(|()| dup2_stdout(&stream))?;
                self.exec_shell(command, variables)
            }
            Job::AwaitPort(address) => {
                while TcpStream::connect(address).is_err() {
                    std::thread::sleep(Duration::from_millis(10));
                }
                Ok(String::new())
            }
            Job::Fetch { address, path } => crate::workload::fetch(*address, path),
            Job::Flip(flip, seed) => {
                self.is_privileged.then(sandbox::make_proc_writable).transpose()?;
                flip.strike(&node()?, Dice::new(*seed, 0))
            }
            Job::FailCalls(calls, seed) => calls.strike(&node()?, &self.directory, Dice::new(*seed, 0)),
        }
    }
}
