//! Starts agents through the user's own ssh. A machine that lacks this exact faultload executable is first sent a copy.

use crate::agent::{COMMAND, GREETING};
use anyhow::{Result, bail, ensure};
use experiment::remote::RemoteHostsConfig;
use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::panic::resume_unwind;
use std::process::{Child, Command};
use std::thread;
use std::time::Duration;

const CURRENT_EXE: &str = "/proc/self/exe";
/// The line with which the remote shell asks for a copy of the executable.
const COPY_REQUEST: &str = "faultload-copy";
/// How long a machine may make no progress. It is long because many may share one network link, or one disk.
const STALL_TIMEOUT: Duration = Duration::from_secs(180);
/// The options for ssh that apply unless the user's override them. With many machines at once there can be no prompts.
const DEFAULT_SSH_OPTIONS: [&str; 4] = ["BatchMode=yes", "ConnectTimeout=30", "RequestTTY=no", "RemoteCommand=none"];

/// The ssh process that runs one agent. Dropping it kills ssh.
pub struct SshSession {
    host_name: String,
    child: RefCell<Child>,
    /// The agent's stdin and stdout.
    pub socket: UnixStream,
    stderr: File,
}

/// Builds the remote command that installs this executable in a cache, if necessary, and runs it as an agent.
///
/// The command must suit any login shell, so it is one line with no single quote inside. If the packaged program is
/// identical, that one is run, since AppArmor lets only it make namespaces.
fn install_command() -> Result<String> {
    let program = File::open(CURRENT_EXE)?;
    let size = program.metadata()?.len();
    let hash = blake3::Hasher::new().update_reader(program)?.finalize().to_hex();
    Ok(format!(
        "sh -c 'set -e; d=${{XDG_CACHE_HOME:-$HOME/.cache}}/faultload/{}; if [ -x \"$d/faultload\" ]; then :; else \
        mkdir -p \"$d\"; t=$(mktemp \"$d/XXXXXX\"); trap \"rm -f \\\"\\$t\\\"\" EXIT; echo {COPY_REQUEST}; head -c {size} > \"$t\"; \
        [ $(wc -c < \"$t\") = {size} ]; chmod 755 \"$t\"; mv \"$t\" \"$d/faultload\"; fi; \
        if cmp -s \"$d/faultload\" /usr/bin/faultload; then d=/usr/bin; fi; exec \"$d/faultload\" {COMMAND}'",
        &hash[..24]
    ))
}

/// The outcome of starting an agent on each machine, by the machine's number.
pub struct RemoteAgentStartResults {
    /// The sessions whose agents are waiting for their bootstrap message.
    pub sessions: BTreeMap<usize, SshSession>,
    /// For each machine whose agent did not start, the reason why.
    pub failures: BTreeMap<usize, String>,
}

/// Starts an agent on every machine of `[hosts]`, all at once.
pub fn start_all(hosts: &RemoteHostsConfig) -> Result<RemoteAgentStartResults> {
    let command = match &hosts.program {
        Some(program) => format!("{} {COMMAND}", shlex::try_quote(program)?),
        None => install_command()?,
    };
    let start = |(machine, name)| Ok((machine, SshSession::start(name, &hosts.ssh_options, &command)?));
    let mut sessions = (1..).zip(hosts.names()).map(start).collect::<Result<BTreeMap<_, _>>>()?;
    let failures: Vec<_> = thread::scope(|scope| {
        let sockets = sessions.iter().map(|(&machine, session)| (machine, &session.socket));
        let threads: Vec<_> =
            sockets.map(|(machine, socket)| (machine, scope.spawn(|| wait_for_agent(socket)))).collect();
        let join = |thread: thread::ScopedJoinHandle<_>| thread.join().unwrap_or_else(|panic| resume_unwind(panic));
        threads.into_iter().filter_map(|(machine, thread)| Some((machine, Result::err(join(thread))?))).collect()
    });
    let explain = |(machine, error): (usize, anyhow::Error)| {
        let session = sessions.remove(&machine)?;
        let reason = session.last_stderr_line().unwrap_or(error.to_string());
        Some((machine, format!("cannot start an agent on {}: {reason}", session.host_name)))
    };
    let failures = failures.into_iter().filter_map(explain).collect();
    Ok(RemoteAgentStartResults { sessions, failures })
}

/// Reads one line of text, and nothing past its end.
fn read_line(mut input: impl Read) -> Result<String> {
    let mut line = Vec::new();
    let mut byte = [0];
    while byte != *b"\n" {
        ensure!(input.read(&mut byte)? == 1, "the connection was closed");
        line.extend(byte);
    }
    Ok(String::from_utf8_lossy(&line).trim_end().into())
}

/// Waits for the agent's greeting, and sends the executable if the remote shell asks for it.
fn wait_for_agent(mut socket: &UnixStream) -> Result<()> {
    let set_timeouts = |socket: &UnixStream, time| socket.set_read_timeout(time).and(socket.set_write_timeout(time));
    set_timeouts(socket, Some(STALL_TIMEOUT))?;
    // A login may print anything first.
    for _ in 0..10_000 {
        let line = read_line(socket)?;
        if line.ends_with(COPY_REQUEST) {
            io::copy(&mut File::open(CURRENT_EXE)?, &mut socket)?;
        } else if line.contains("faultload-agent ") {
            ensure!(
                line.ends_with(GREETING),
                "it runs another version, {line}; leave out program, and this one is copied"
            );
            return Ok(set_timeouts(socket, None)?);
        }
    }
    bail!("its login never stops printing")
}

impl SshSession {
    fn start(name: &str, options: &[String], command: &str) -> Result<Self> {
        let (socket, ssh_end) = UnixStream::pair()?;
        let stderr = tempfile::tempfile()?;
        let mut ssh = Command::new("ssh");
        ssh.args(options)
            .args(DEFAULT_SSH_OPTIONS.iter().flat_map(|option| ["-o", option]))
            .args(["--", name, command]);
        ssh.stdin(OwnedFd::from(ssh_end.try_clone()?)).stdout(OwnedFd::from(ssh_end)).stderr(stderr.try_clone()?);
        Ok(Self { host_name: name.into(), child: linux::process::spawn_dependent(&mut ssh)?.into(), socket, stderr })
    }

    pub fn has_ended(&self) -> bool {
        self.child.borrow_mut().try_wait().is_ok_and(|status| status.is_some())
    }

    /// Returns the last line that ssh or the agent wrote to stderr.
    fn last_stderr_line(&self) -> Option<String> {
        // The line may still be on its way, so ssh gets a second to end.
        for _ in (0..100).take_while(|_| !self.has_ended()) {
            thread::sleep(Duration::from_millis(10));
        }
        let mut bytes = vec![0; 1000];
        let size = self.stderr.metadata().ok()?.len();
        let length = self.stderr.read_at(&mut bytes, size.saturating_sub(1000)).ok()?;
        let text = String::from_utf8_lossy(&bytes[..length]);
        Some(text.lines().next_back()?.trim().trim_start_matches("faultload: ").trim_end_matches('.').to_owned())
    }

    pub fn failure_message(&self) -> String {
        format!(
            "the agent on {} has failed: {}",
            self.host_name,
            self.last_stderr_line().unwrap_or("it does not answer".into())
        )
    }
}

impl Drop for SshSession {
    fn drop(&mut self) {
        let child = self.child.get_mut();
        // ssh may have ended already.
        let _ = child.kill().and_then(|()| child.wait());
    }
}
