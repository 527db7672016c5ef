//! A minimal NATS client that publishes and subscribes.
//!
//! It runs over any pair of descriptors, so that ssh can carry it, and starts no thread, so that its process can fork.

use crate::poll::is_readable;
use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use std::env;
use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(20);

/// The address of a NATS server, and the credentials for it.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct NatsConnectOptions {
    pub address: String,
    pub token: Option<String>,
    pub user: Option<String>,
    pub password: Option<String>,
}

impl NatsConnectOptions {
    /// Reads a `nats://HOST:PORT` URL, and takes the credentials from the environment.
    pub fn from_url(url: &str) -> Result<Self> {
        let address = url.strip_prefix("nats://").unwrap_or(url).trim_end_matches('/');
        let fix = "they would be kept with the results; set NATS_USER and NATS_PASSWORD, or NATS_TOKEN";
        ensure!(!address.contains('@'), "[hosts]: nats has credentials in it, and {fix}");
        ensure!(!address.contains("://"), "[hosts]: nats is written as nats://HOST:PORT, and has no TLS");
        let has_port = address.rsplit_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_ok());
        let [token, user, password] = ["NATS_TOKEN", "NATS_USER", "NATS_PASSWORD"].map(|name| env::var(name).ok());
        Ok(Self { address: if has_port { address.into() } else { format!("{address}:4222") }, token, user, password })
    }

    /// Connects to the server by TCP, and returns the stream twice: for reading and for writing.
    pub fn dial(&self) -> Result<(File, File)> {
        let dial = || {
            let mut attempt = Err(std::io::ErrorKind::NotFound.into());
            for address in self.address.to_socket_addrs()? {
                attempt = TcpStream::connect_timeout(&address, CONNECT_TIMEOUT);
                if attempt.is_ok() {
                    break;
                }
            }
            let stream = attempt?;
            stream.set_nodelay(true)?;
            let file = File::from(OwnedFd::from(stream));
            Ok::<_, std::io::Error>((file.try_clone()?, file))
        };
        dial().with_context(|| format!("cannot reach the NATS server at {}", self.address))
    }
}

/// A connection to a NATS server, with its subscriptions.
pub struct NatsClient {
    input: BufReader<File>,
    pub publisher: AgentNatsPublisher,
    /// The size in bytes of the largest message that the server accepts.
    pub max_payload: usize,
}

/// The writing half of a connection to a NATS server, which threads can share.
#[derive(Clone)]
pub struct AgentNatsPublisher(Arc<Mutex<File>>);

impl AgentNatsPublisher {
    fn write(&self, bytes: &[u8]) -> Result<()> {
        Ok(self.0.lock().unwrap_or_else(PoisonError::into_inner).write_all(bytes)?)
    }

    pub fn publish(&self, subject: &str, payload: &[u8]) -> Result<()> {
        self.write(&[format!("PUB {subject} {}\r\n", payload.len()).as_bytes(), payload, b"\r\n"].concat())
    }
}

impl NatsClient {
    /// Logs in to the server and subscribes to `subjects`. Returns once the server has the subscriptions.
    pub fn connect<'a>(
        (input, output): (File, File),
        nats_options: &NatsConnectOptions,
        subjects: impl Iterator<Item = &'a str>,
    ) -> Result<Self> {
        let mut nats = Self {
            input: BufReader::new(input),
            publisher: AgentNatsPublisher(Arc::new(output.into())),
            max_payload: 0,
        };
        let greet = || {
            ensure!(is_readable(nats.input.get_ref(), CONNECT_TIMEOUT), "it does not answer");
            let info: Value =
                serde_json::from_str(nats.read_line()?.strip_prefix("INFO").context("it does not speak NATS")?)?;
            ensure!(info["tls_required"] != true, "it requires TLS; leave out nats, and one is reached through ssh");
            nats.max_payload = info["max_payload"].as_u64().context("it gives no max_payload")? as usize;
            let NatsConnectOptions { token, user, password, .. } = nats_options;
            let options =
                json!({"verbose": false, "name": "faultload", "auth_token": token, "user": user, "pass": password});
            let subscriptions: String =
                subjects.zip(0..).map(|(subject, id)| format!("SUB {subject} {id}\r\n")).collect();
            nats.publisher.write(format!("CONNECT {options}\r\n{subscriptions}PING\r\n").as_bytes())?;
            while nats.read_line()? != "PONG" {}
            Ok(())
        };
        greet().with_context(|| format!("cannot use the NATS server at {}", nats_options.address))?;
        Ok(nats)
    }

    /// Reads a line of the protocol. It answers the server's pings, and turns the server's errors into failures.
    fn read_line(&mut self) -> Result<String> {
        let mut line = String::new();
        ensure!(self.input.read_line(&mut line)? > 0, "it has closed the connection");
        match line.trim_end() {
            "PING" => self.publisher.write(b"PONG\r\n")?,
            error if error.starts_with("-ERR") => bail!("it says {}", error[4..].trim()),
            _ => {}
        }
        Ok(line.trim_end().into())
    }

    /// Waits for the next message, and returns it with the index of its subject among the subscriptions.
    pub fn receive(&mut self) -> Result<(usize, Vec<u8>)> {
        loop {
            // A subject for replies may come before the length.
            if let ["MSG", _, id, .., length] = self.read_line()?.split_whitespace().collect::<Vec<_>>()[..] {
                let mut payload = vec![0; length.parse::<usize>()? + 2];
                self.input.read_exact(&mut payload)?;
                payload.truncate(payload.len() - 2);
                return Ok((id.parse()?, payload));
            }
        }
    }
}
