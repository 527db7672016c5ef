//! Starts agents with the user's own ssh. A host that lacks this very program is first sent a copy.

use super::agent::{COMMAND, GREETING};
use super::protocol::read_line;
use anyhow::{Result, bail, ensure};
use experiment::remote::RemoteHostsConfig;
use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::process::{Child, Command};
use std::time::Duration;
use std::{io, thread};

const CURRENT_EXE: &str = "/proc/self/exe";
const COPY_REQUEST: &str = "faultload-copy";
/// For a host that makes no progress. Many may be sharing one line, or one disk.
const STALL_TIMEOUT: Duration = Duration::from_secs(180);
/// Each is overridden by one of the user's. With many hosts at once there can be no prompts.
const DEFAULT_SSH_OPTIONS: [&str; 4] = ["BatchMode=yes", "ConnectTimeout=30", "RequestTTY=no", "RemoteCommand=none"];

/// Dropping it ends ssh.
pub struct SshSession {
    host_name: String,
    child: RefCell<Child>,
    /// The agent's stdin and stdout.
    pub socket: UnixStream,
    stderr: File,
}

/// For any login shell: one line, with no quote of the kind that encloses it.
/// The packaged program goes first if it is the same, as AppArmor lets only that one make namespaces.
fn install_command() -> Result<String> {
    let program = File::open(CURRENT_EXE)?;
    let (size, hash) = (program.metadata()?.len(), blake3::Hasher::new().update_reader(program)?.finalize().to_hex());
    Ok(format!(
        "sh -c 'set -e; d=${{XDG_CACHE_HOME:-$HOME/.cache}}/faultload/{}; if [ -x \"$d/faultload\" ]; then :; else \
        mkdir -p \"$d\"; t=$(mktemp \"$d/XXXXXX\"); trap \"rm -f \\\"\\$t\\\"\" EXIT; echo {COPY_REQUEST}; head -c {size} > \"$t\"; \
        [ $(wc -c < \"$t\") = {size} ]; chmod 755 \"$t\"; mv \"$t\" \"$d/faultload\"; fi; \
        if cmp -s \"$d/faultload\" /usr/bin/faultload; then d=/usr/bin; fi; exec \"$d/faultload\" {COMMAND}'",
        &hash[..24]
    ))
}

/// The sessions whose agents wait for their welcome, and why each of the other hosts has none. Both are by machine.
pub fn start_all(hosts: &RemoteHostsConfig) -> Result<(BTreeMap<usize, SshSession>, BTreeMap<usize, String>)> {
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
        threads.into_iter().filter_map(|(machine, thread)| Some((machine, thread.join().ok()?.err()?))).collect()
    });
    let explain = |(machine, error): (usize, anyhow::Error)| {
        let session = sessions.remove(&machine)?;
        Some((
            machine,
            format!(
                "cannot start an agent on {}: {}",
                session.host_name,
                session.last_stderr_line().unwrap_or(error.to_string())
            ),
        ))
    };
    let absent = failures.into_iter().filter_map(explain).collect();
    Ok((sessions, absent))
}

fn wait_for_agent(mut socket: &UnixStream) -> Result<()> {
    let limit = |socket: &UnixStream, time| socket.set_read_timeout(time).and(socket.set_write_timeout(time));
    limit(socket, Some(STALL_TIMEOUT))?;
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
            return Ok(limit(socket, None)?);
        }
    }
    bail!("its login never stops printing")
}

impl SshSession {
    fn start(name: &str, options: &[String], command: &str) -> Result<Self> {
        let ((socket, theirs), stderr, mut ssh) = (UnixStream::pair()?, tempfile::tempfile()?, Command::new("ssh"));
        ssh.args(options)
            .args(DEFAULT_SSH_OPTIONS.iter().flat_map(|option| ["-o", option]))
            .args(["--", name, command]);
        ssh.stdin(OwnedFd::from(theirs.try_clone()?)).stdout(OwnedFd::from(theirs)).stderr(stderr.try_clone()?);
        Ok(Self { host_name: name.into(), child: linux::process::spawn_dependent(&mut ssh)?.into(), socket, stderr })
    }

    pub fn has_ended(&self) -> bool {
        self.child.borrow_mut().try_wait().is_ok_and(|status| status.is_some())
    }

    /// Of ssh, or of the agent.
    fn last_stderr_line(&self) -> Option<String> {
        // They may still be on their way.
        (0..100).take_while(|_| !self.has_ended()).for_each(|_| thread::sleep(Duration::from_millis(10)));
        let (mut bytes, size) = (vec![0; 1000], self.stderr.metadata().ok()?.len());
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
        let _ = child.kill().and_then(|()| child.wait());
    }
}
