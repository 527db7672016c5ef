//! Carries the control connections, which are Unix sockets, over NATS.
//!
//! The bridge is a process of its own, because the experiment's process must have one thread. The connections carry
//! commands, and others may use the same server, so each message is signed together with its subject and its sequence
//! number.

use crate::key::{AgentMessageAuthKey, SIGNATURE_LEN};
use crate::nats::NatsClient;
use anyhow::Result;
use linux::process::{self, Pid};
use std::fs::File;
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::thread;
use std::time::Duration;

const MAX_MESSAGE_BYTES: usize = 64 << 10;

/// One end of a control connection, with the NATS subjects that carry its two directions.
pub struct NatsBridgeEndpoint {
    socket: UnixStream,
    inbound: String,
    outbound: String,
}

impl NatsBridgeEndpoint {
    pub fn to_agent(key: AgentMessageAuthKey, machine: usize, socket: UnixStream) -> Self {
        let subject = |way| format!("faultload.{}.{machine}.{way}", &key.derive_token("subjects")[..8]);
        Self { socket, inbound: subject("up"), outbound: subject("down") }
    }

    pub fn to_controller(key: AgentMessageAuthKey, machine: usize, socket: UnixStream) -> Self {
        let Self { socket, inbound, outbound } = Self::to_agent(key, machine, socket);
        Self { socket, inbound: outbound, outbound: inbound }
    }

    pub fn inbound(&self) -> &str {
        &self.inbound
    }
}

/// The process that forwards bytes between control connections and NATS. Dropping it kills the process.
pub struct AgentNatsRelayProcess(Pid);

impl AgentNatsRelayProcess {
    /// Forks the bridge, which first calls `start_helpers`; that may start threads. When the bridge ends, all of its
    /// control connections close.
    pub fn start(
        nats: NatsClient,
        key: AgentMessageAuthKey,
        routes: Vec<NatsBridgeEndpoint>,
        start_helpers: impl FnOnce() -> Result<()>,
    ) -> Result<Self> {
        let parent = Pid::this();
        process::wait_until_single_threaded()?;
        process::fork(move || {
            let serve = || {
                nix::sys::prctl::set_pdeathsig(nix::sys::signal::Signal::SIGKILL)?;
                anyhow::ensure!(Pid::parent() == parent);
                // Ctrl-C must reach only the controller, which then still fetches the agents' records.
                nix::unistd::setsid()?;
                start_helpers().and_then(|()| forward_messages(nats, key, routes))
            };
            let Err(error) = serve() else { return 0 };
            // The run notices only that its connections have closed. On an agent, stderr may have closed too.
            let _ = writeln!(io::stderr(), "faultload: the connection to the NATS server has ended: {error:#}");
            1
        })
        .map(Self)
    }

    /// Closes an agent's control connection, and gives its last messages up to two seconds to get out.
    pub fn finish(self, control: &UnixStream) {
        // The agent is about to exit, and has nobody to tell of a failure.
        let _ = control.shutdown(Shutdown::Write).and(control.set_nonblocking(false));
        let _ = control
            .set_read_timeout(Some(Duration::from_secs(2)))
            .and_then(|()| io::copy(&mut { control }, &mut io::sink()));
    }
}

impl Drop for AgentNatsRelayProcess {
    fn drop(&mut self) {
        // The bridge may have ended already.
        let _ = process::send_signal(self.0, libc::SIGKILL).and_then(|()| process::wait(self.0));
    }
}

fn signing_context(subject: &str, number: u64) -> Vec<u8> {
    [subject.as_bytes(), b"\0", &number.to_le_bytes()].concat()
}

/// Forwards bytes in both directions until the NATS connection fails. An empty message marks the end of a stream.
fn forward_messages(mut nats: NatsClient, key: AgentMessageAuthKey, routes: Vec<NatsBridgeEndpoint>) -> Result<()> {
    for NatsBridgeEndpoint { socket, outbound, .. } in &routes {
        let mut socket = socket.try_clone()?;
        let subject = outbound.clone();
        let publisher = nats.publisher.clone();
        let mut bytes = vec![0; nats.max_payload.clamp(2 * SIGNATURE_LEN, MAX_MESSAGE_BYTES) - SIGNATURE_LEN];
        thread::Builder::new().spawn(move || {
            for number in 0.. {
                // A socket that fails is treated as closed, which the other side notices.
                let length = socket.read(&mut bytes).unwrap_or(0);
                let signature = key.sign(&[&signing_context(&subject, number), &bytes[..length]]);
                if publisher.publish(&subject, &[&signature, &bytes[..length]].concat()).is_err() || length == 0 {
                    return socket.shutdown(Shutdown::Both);
                }
            }
            Ok(())
        })?;
    }
    let mut counts = vec![0; routes.len()];
    loop {
        let (index, message) = nats.receive()?;
        let Some(NatsBridgeEndpoint { socket, inbound, .. }) = routes.get(index) else { continue };
        // After a lost message no later one verifies, and the receiver notices that the connection has gone silent.
        let Some(bytes) = key.verify(&signing_context(inbound, counts[index]), &message) else { continue };
        counts[index] += 1;
        // The local reader may have closed its end already.
        let _ = if bytes.is_empty() { socket.shutdown(Shutdown::Write) } else { { socket }.write_all(bytes) };
    }
}

/// Starts the threads that join an agent's ssh session to a connection to the NATS server.
pub fn relay(ssh: UnixStream, (mut from_server, mut to_server): (File, File)) -> Result<()> {
    let (mut from_ssh, mut to_ssh) = (ssh.try_clone()?, ssh);
    thread::Builder::new().spawn(move || io::copy(&mut from_ssh, &mut to_server))?;
    thread::Builder::new()
        .spawn(move || io::copy(&mut from_server, &mut to_ssh).and(to_ssh.shutdown(Shutdown::Write)))?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_opens_only_with_its_own_key_subject_and_number() {
        let (key, other) = (AgentMessageAuthKey::new().unwrap(), AgentMessageAuthKey::new().unwrap());
        let message = [&key.sign(&[&signing_context("up", 7), b"text"])[..], b"text"].concat();
        assert_eq!(key.verify(&signing_context("up", 7), &message), Some(&b"text"[..]));
        for (key, subject, number, length) in
            [(other, "up", 7, 20), (key, "down", 7, 20), (key, "up", 8, 20), (key, "up", 7, 19), (key, "up", 7, 3)]
        {
            assert_eq!(key.verify(&signing_context(subject, number), &message[..length]), None);
        }
    }
}
