//! Carries lines, which are plain sockets, over NATS. It has a process of its own, as the testbed's must have one thread.
//!
//! Lines carry commands, and others may use the same server. So each message is signed, with its subject and its number.

use super::key::{SIGNATURE_LEN, SigningKey};
use super::nats::NatsClient;
use anyhow::Result;
use linux::process::{self, Pid};
use std::fs::File;
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::thread;
use std::time::Duration;

const MAX_MESSAGE_BYTES: usize = 64 << 10;

pub struct NatsRoute {
    socket: UnixStream,
    inbound: String,
    outbound: String,
}

impl NatsRoute {
    pub fn to_agent(key: SigningKey, machine: usize, socket: UnixStream) -> Self {
        let subject = |way| format!("faultload.{}.{machine}.{way}", &key.derive_token("subjects")[..8]);
        Self { socket, inbound: subject("up"), outbound: subject("down") }
    }

    pub fn to_controller(key: SigningKey, machine: usize, socket: UnixStream) -> Self {
        let Self { socket, inbound, outbound } = Self::to_agent(key, machine, socket);
        Self { socket, inbound: outbound, outbound: inbound }
    }

    pub fn inbound(&self) -> &str {
        &self.inbound
    }
}

/// Dropping it ends the process.
pub struct NatsBridge(Pid);

impl NatsBridge {
    /// `beside` is called in the new process, and may start threads there. When that ends, all the lines are closed.
    pub fn start(
        nats: NatsClient,
        key: SigningKey,
        routes: Vec<NatsRoute>,
        beside: impl FnOnce() -> Result<()>,
    ) -> Result<Self> {
        let parent = Pid::this();
        process::wait_until_single_threaded()?;
        process::fork(move || {
            let serve = || {
                nix::sys::prctl::set_pdeathsig(nix::sys::signal::Signal::SIGKILL)?;
                anyhow::ensure!(Pid::parent() == parent);
                // Ctrl-C is for the controller, which first fetches what the hosts have.
                nix::unistd::setsid()?;
                beside().and_then(|()| forward_messages(nats, key, routes))
            };
            i32::from(serve().is_err())
        })
        .map(Self)
    }

    /// Closes an agent's line, and gives its last words a moment to get out.
    pub fn finish(self, line: &UnixStream) {
        let _ = line.shutdown(Shutdown::Write).and(line.set_nonblocking(false));
        let _ =
            line.set_read_timeout(Some(Duration::from_secs(2))).and_then(|()| io::copy(&mut { line }, &mut io::sink()));
    }
}

impl Drop for NatsBridge {
    fn drop(&mut self) {
        let _ = process::send_signal(self.0, libc::SIGKILL).and_then(|()| process::wait(self.0));
    }
}

fn signing_context(subject: &str, number: u64) -> Vec<u8> {
    [subject.as_bytes(), b"\0", &number.to_le_bytes()].concat()
}

/// An empty message is the end of its line.
fn forward_messages(mut nats: NatsClient, key: SigningKey, routes: Vec<NatsRoute>) -> Result<()> {
    for NatsRoute { socket, outbound, .. } in &routes {
        let (mut socket, subject, publisher) = (socket.try_clone()?, outbound.clone(), nats.publisher.clone());
        let mut bytes = vec![0; nats.max_payload.clamp(2 * SIGNATURE_LEN, MAX_MESSAGE_BYTES) - SIGNATURE_LEN];
        thread::Builder::new().spawn(move || {
            for number in 0.. {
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
        let Some(NatsRoute { socket, inbound, .. }) = routes.get(index) else { continue };
        // After a message that was lost no other fits, and the line's silence is noticed.
        let Some(bytes) = key.verify(&signing_context(inbound, counts[index]), &message) else { continue };
        counts[index] += 1;
        // Nobody may be listening any more.
        let _ = if bytes.is_empty() { socket.shutdown(Shutdown::Write) } else { { socket }.write_all(bytes) };
    }
}

/// Joins an agent's ssh to a connection to the server.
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
        let (key, other) = (SigningKey::new().unwrap(), SigningKey::new().unwrap());
        let message = [&key.sign(&[&signing_context("up", 7), b"text"])[..], b"text"].concat();
        assert_eq!(key.verify(&signing_context("up", 7), &message), Some(&b"text"[..]));
        for (key, subject, number, length) in
            [(other, "up", 7, 20), (key, "down", 7, 20), (key, "up", 8, 20), (key, "up", 7, 19), (key, "up", 7, 3)]
        {
            assert_eq!(key.verify(&signing_context(subject, number), &message[..length]), None);
        }
    }
}
