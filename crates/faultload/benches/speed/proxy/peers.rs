//! The proxies that are compared, and the servers behind them.

use super::encrypted::{IDENTITY_FILE, SERVER_NAME};
use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use std::io::{self, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{fs, thread};

/// A server that runs as a child process, and is killed when this is dropped.
pub struct ServerProcess(Child);

impl ServerProcess {
    /// Starts a server, and waits until it listens on `address`.
    pub fn start(program: impl AsRef<Path>, arguments: &str, address: SocketAddr) -> Result<Self> {
        let program = program.as_ref();
        let start = Instant::now();
        let mut command = Command::new(program);
        command.args(arguments.split(' ')).env("LOG_LEVEL", "fatal").stdout(Stdio::null()).stderr(Stdio::null());
        let process = Self(command.spawn().with_context(|| format!("cannot start {program:?}; is it installed?"))?);
        // The socket table is polled, because iperf3 would take a trial connection for the start of a test.
        let entry = format!("0100007F:{:04X} 00000000:0000 0A", address.port());
        while !fs::read_to_string("/proc/net/tcp")?.contains(&entry) {
            ensure!(start.elapsed() < Duration::from_secs(20), "{program:?} does not listen");
            thread::sleep(Duration::from_millis(10));
        }
        Ok(process)
    }

    /// Returns the user and system time of all the process's threads.
    pub fn cpu_seconds(&self) -> Result<f64> {
        let stat = fs::read_to_string(format!("/proc/{}/stat", self.0.id()))?;
        let fields = stat.rsplit_once(") ").context("no stat")?.1.split(' ');
        Ok(fields.skip(11).take(2).flat_map(str::parse::<f64>).sum::<f64>() / 100.0)
    }

    /// Returns the process's peak resident memory in MB.
    pub fn peak_memory(&self) -> f64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.0.id())).unwrap_or_default();
        let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.split_whitespace().next()?.parse().ok());
        peak.unwrap_or(f64::NAN) / 1e3
    }
}

impl Drop for ServerProcess {
    fn drop(&mut self) {
        // This fails only if the process has ended already.
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

pub fn free_address() -> Result<SocketAddr> {
    Ok(TcpListener::bind("127.0.0.1:0")?.local_addr()?)
}

/// One of the proxies that the benchmark compares.
#[derive(Clone, Copy)]
pub enum ComparedProxy<'a> {
    /// No proxy: the client connects straight to the server.
    Direct,
    /// `faultload proxy`, with the name of the protocol that it parses.
    Faultload(&'a str),
    Haproxy,
    /// `faultload proxy` and haproxy, each ending TLS and starting it again.
    FaultloadWithTls,
    HaproxyWithTls,
    Toxiproxy(&'a Path),
}

/// A proxy that has been started for a measurement, with the address to which clients connect.
pub struct RunningProxy {
    pub address: SocketAddr,
    pub process: Option<ServerProcess>,
    api: SocketAddr,
}

impl ComparedProxy<'_> {
    pub fn name(self) -> String {
        match self {
            Self::Direct => "no proxy".into(),
            Self::Faultload(protocol) => format!("faultload, {protocol}"),
            Self::Haproxy => "haproxy with splice".into(),
            Self::FaultloadWithTls => "faultload".into(),
            Self::HaproxyWithTls => "haproxy".into(),
            Self::Toxiproxy(_) => "Toxiproxy".into(),
        }
    }

    pub fn start(self, upstream: SocketAddr, directory: &Path) -> Result<RunningProxy> {
        let (address, api) = (free_address()?, free_address()?);
        let port = api.port();
        let mut proxy = json!({ "name": "p", "listen": address, "upstream": upstream });
        let identity = directory.join(IDENTITY_FILE).display().to_string();
        let start_faultload =
            || ServerProcess::start(env!("CARGO_BIN_EXE_faultload"), &format!("proxy --port {port}"), api);
        let process = match self {
            Self::Direct => return Ok(RunningProxy { address: upstream, process: None, api }),
            Self::Haproxy | Self::HaproxyWithTls => {
                let (front, back) = match self {
                    Self::Haproxy => Default::default(),
                    _ => (format!("ssl crt {identity}"), format!("ssl ca-file {identity} verifyhost {SERVER_NAME}")),
                };
                let options = "mode tcp\n option splice-request\n option splice-response";
                let config = directory.join("haproxy.cfg");
                fs::write(
                    &config,
                    format!("listen p\n bind {address} {front}\n {options}\n server s {upstream} {back}\n"),
                )?;
                let process =
                    ServerProcess::start("/usr/sbin/haproxy", &format!("-db -f {}", config.display()), address)?;
                return Ok(RunningProxy { address, process: Some(process), api });
            }
            Self::Faultload(protocol) => {
                proxy["protocol"] = protocol.into();
                start_faultload()?
            }
            Self::FaultloadWithTls => {
                proxy["tls"] =
                    json!({ "certificate": identity, "key": identity, "upstream": { "server_name": SERVER_NAME } });
                start_faultload()?
            }
            Self::Toxiproxy(program) => ServerProcess::start(program, &format!("-host 127.0.0.1 -port {port}"), api)?,
        };
        let running = RunningProxy { address, process: Some(process), api };
        running.post("/proxies", proxy).map(|()| running)
    }
}

impl RunningProxy {
    /// Sends a request to the proxy's Toxiproxy-compatible API, and checks that it succeeded.
    pub fn post(&self, path: &str, body: Value) -> Result<()> {
        let mut stream = TcpStream::connect(self.api)?;
        let body = body.to_string();
        write!(stream, "POST {path} HTTP/1.0\r\nContent-Length: {}\r\n\r\n{body}", body.len())?;
        let answer = io::read_to_string(stream)?;
        ensure!(answer.get(9..10) == Some("2"), "{path}: {answer}");
        Ok(())
    }

    pub fn cpu_seconds(&self) -> Result<f64> {
        self.process.as_ref().map_or(Ok(0.0), ServerProcess::cpu_seconds)
    }
}
