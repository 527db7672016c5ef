//! A private NATS server for one run. It listens on loopback only, and requires a token that is made for it.

use crate::key::AgentMessageAuthKey;
use crate::nats::NatsConnectOptions;
use crate::protocol::REPLY_TIMEOUT;
use anyhow::{Context, Result, bail};
use serde_json::{Value, json};
use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

/// A `nats-server` process that the controller has started. Dropping it kills the process.
pub struct NatsServerProcess(Child);

pub fn find_executable() -> Result<PathBuf> {
    which::which("nats-server").or_else(|_| which::which("/usr/sbin/nats-server")).ok().context(
        "[hosts] needs a NATS server; install one with: sudo apt install nats-server, or name yours with nats = \"nats://HOST\"",
    )
}

impl NatsServerProcess {
    /// Starts a server on a free port, and returns it with the options to connect to it.
    pub fn start() -> Result<(Self, NatsConnectOptions)> {
        let directory = tempfile::Builder::new()
            .prefix("faultload-nats")
            .permissions(PermissionsExt::from_mode(0o700))
            .tempdir()?;
        let token = AgentMessageAuthKey::new()?.derive_token("token");
        let path = |name: &str| directory.path().join(name);
        let settings = json!({
            "host": "127.0.0.1",
            "port": -1,
            "ports_file_dir": ".",
            "authorization": {"token": token, "timeout": 60},
        });
        fs::write(path("settings"), format!("{settings:#}"))?;
        let mut command = Command::new(find_executable()?);
        command.args(["-c", "settings"]).current_dir(&directory);
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(File::create(path("log"))?);
        let mut server = Self(linux::process::spawn_dependent(&mut command).context("cannot start nats-server")?);
        let address = || {
            let ports = fs::read_dir(&directory)
                .ok()?
                .flatten()
                .find(|entry| entry.path().extension().is_some_and(|extension| extension == "ports"))?;
            let ports: Value = serde_json::from_slice(&fs::read(ports.path()).ok()?).ok()?;
            Some(ports["nats"][0].as_str()?.strip_prefix("nats://")?.to_owned())
        };
        let start = Instant::now();
        while start.elapsed() < REPLY_TIMEOUT && server.0.try_wait()?.is_none() {
            if let Some(address) = address() {
                return Ok((
                    server,
                    NatsConnectOptions { address, token: Some(token), ..NatsConnectOptions::default() },
                ));
            }
            std::thread::sleep(Duration::from_millis(10));
        }
        bail!("nats-server did not start: {}", fs::read_to_string(path("log"))?.lines().next_back().unwrap_or_default())
    }
}

impl Drop for NatsServerProcess {
    fn drop(&mut self) {
        // The server may have ended already.
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}
