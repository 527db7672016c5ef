//! A NATS server for one run. It listens on the loopback only, and wants a token that is made for it.

use super::key::Key;
use super::nats::Access;
use anyhow::{Context, Result, bail};
use serde_json::{Value, json};
use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

/// Dropping it ends the server.
pub struct Server(Child);

pub fn program() -> Result<PathBuf> {
    which::which("nats-server").or_else(|_| which::which("/usr/sbin/nats-server")).ok().context(
        "[hosts] needs a NATS server; install one with: sudo apt install nats-server, or name yours with nats = \"nats://HOST\"",
    )
}

impl Server {
    pub fn start() -> Result<(Self, Access)> {
        let directory = tempfile::Builder::new()
            .prefix("faultload-nats")
            .permissions(PermissionsExt::from_mode(0o700))
            .tempdir()?;
        let (token, path) = (Key::new()?.word("token"), |name: &str| directory.path().join(name));
        let settings = json!({"host": "127.0.0.1", "port": -1, "ports_file_dir": ".", "authorization": {"token": token, "timeout": 60}});
        fs::write(path("settings"), format!("{settings:#}"))?;
        let mut command = Command::new(program()?);
        command.args(["-c", "settings"]).current_dir(&directory);
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(File::create(path("log"))?);
        let mut server = Self(linux::process::spawn_dependent(&mut command).context("cannot start nats-server")?);
        let address = || {
            let ports = fs::read_dir(&directory)
                .ok()?
                .flatten()
                .find(|it| it.path().extension().is_some_and(|it| it == "ports"))?;
            let ports: Value = serde_json::from_slice(&fs::read(ports.path()).ok()?).ok()?;
            Some(ports["nats"][0].as_str()?.strip_prefix("nats://")?.to_owned())
        };
        let start = Instant::now();
        while start.elapsed() < super::PATIENCE && server.0.try_wait()?.is_none() {
            if let Some(address) = address() {
                return Ok((server, Access { address, token: Some(token), ..Access::default() }));
            }
            std::thread::sleep(Duration::from_millis(10));
        }
        bail!("nats-server did not start: {}", fs::read_to_string(path("log"))?.lines().next_back().unwrap_or_default())
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}
