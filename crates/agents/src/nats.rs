//! The few lines of NATS's client protocol that publish and subscribe. It runs over any pair of descriptors, so that ssh
//! can carry it, and starts no thread, so that its process can fork.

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

/// Where a server is, and what it wants to hear.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct NatsConnectOptions {
    pub address: String,
    pub token: Option<String>,
    pub user: Option<String>,
    pub password: Option<String>,
}

impl NatsConnectOptions {
    pub fn from_url(url: &str) -> Result<Self> {
        let address = url.strip_prefix("nats://").unwrap_or(url).trim_end_matches('/');
        let fix = "they would be kept with the results; set NATS_USER and NATS_PASSWORD, or NATS_TOKEN";
        ensure!(!address.contains('@'), "[hosts]: nats has credentials in it, and {fix}");
        ensure!(!address.contains("://"), "[hosts]: nats is written as nats://HOST:PORT, and has no TLS");
        let has_port = address.rsplit_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_ok());
        let [token, user, password] = ["NATS_TOKEN", "NATS_USER", "NATS_PASSWORD"].map(|name| env::var(name).ok());
        Ok(Self { address: if has_port { address.into() } else { format!("{address}:4222") }, token, user, password })
    }

    /// The ends to read and to write.
    pub fn dial(&self) -> Result<(File, File)> {
        let dial = || {
            let tries =
                self.address.to_socket_addrs()?.map(|address| TcpStream::connect_timeout(&address, CONNECT_TIMEOUT));
            let mut last = None;
            let stream = tries.filter_map(|tried| tried.map_err(|error| last = Some(error)).ok()).next();
            let stream = stream.ok_or_else(|| last.unwrap_or(std::io::ErrorKind::NotFound.into()))?;
            stream.set_nodelay(true)?;
            let file = File::from(OwnedFd::from(stream));
            Ok::<_, std::io::Error>((file.try_clone()?, file))
        };
        dial().with_context(|| format!("cannot reach the NATS server at {}", self.address))
    }
}

pub struct NatsClient {
    input: BufReader<File>,
    pub publisher: NatsPublisher,
    /// The most bytes in a message.
    pub max_payload: usize,
}

#[derive(Clone)]
pub struct NatsPublisher(Arc<Mutex<File>>);

impl NatsPublisher {
    fn write(&self, bytes: &[u8]) -> Result<()> {
        Ok(self.0.lock().unwrap_or_else(PoisonError::into_inner).write_all(bytes)?)
    }

    pub fn publish(&self, subject: &str, payload: &[u8]) -> Result<()> {
        self.write(&[format!("PUB {subject} {}\r\n", payload.len()).as_bytes(), payload, b"\r\n"].concat())
    }
}

impl NatsClient {
    /// Returns when the server has the subscriptions.
    pub fn connect<'a>(
        (input, output): (File, File),
        nats_options: &NatsConnectOptions,
        subjects: impl Iterator<Item = &'a str>,
    ) -> Result<Self> {
        let mut nats =
            Self { input: BufReader::new(input), publisher: NatsPublisher(Arc::new(output.into())), max_payload: 0 };
        let greet = || {
            ensure!(super::protocol::is_readable(nats.input.get_ref(), CONNECT_TIMEOUT), "it does not answer");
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

    /// The next message, with the index of its subject among those that were subscribed to.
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
