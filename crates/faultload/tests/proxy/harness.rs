//! What the proxy's tests share: a running `faultload proxy` with a client for its API, and servers to put behind it.

use crate::support::{BackgroundCommand, TestEnvironment, wait_until};
use serde_json::{Value, json};
use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicU8, Ordering};
use std::time::Duration;
use std::{fs, thread};

/// The timeout of the tests' sockets. It only keeps a broken test from waiting for ever.
pub const IO_TIMEOUT: Duration = Duration::from_secs(60);

/// Whether a test's clients and its server speak TLS.
#[derive(Clone, Copy, PartialEq)]
pub enum Transport {
    Plain,
    Tls,
}

impl Transport {
    /// Returns `options` over TLS, and otherwise nothing.
    pub fn if_tls(self, options: &str) -> &str {
        if self == Self::Tls { options } else { "" }
    }

    /// Over TLS, writes the server's `server.pem` and `server.key`, which `ca.pem` has signed for `localhost`.
    pub fn create_certificates(self, env: &TestEnvironment) {
        if self == Self::Tls {
            env.create_certificate("ca", "authority", "");
            env.create_certificate("server", "localhost", "-CA ca.pem -CAkey ca.key -addext basicConstraints=CA:FALSE");
            env.run("chmod 600 server.key").assert_success();
        }
    }
}

/// A running `faultload proxy` process, and the address of its HTTP API.
pub struct Api {
    pub address: SocketAddr,
    pub process: BackgroundCommand,
}

/// A single proxy named `p`, in a `faultload proxy` process of its own.
pub struct Proxy {
    pub api: Api,
    pub address: SocketAddr,
}

impl Api {
    pub fn start(env: &TestEnvironment, options: &str) -> Self {
        // The file exists only if the test has started another proxy before.
        let _ = fs::remove_file(env.path("api.txt"));
        let mut process = env.spawn(&format!("faultload proxy --port 0 {options} > api.txt"));
        let output = || fs::read_to_string(env.path("api.txt")).unwrap_or_default();
        wait_until("the proxy listens", || output().ends_with('\n') || !process.is_alive());
        assert!(process.is_alive(), "{:#?}", process.wait());
        Self { address: output().trim().rsplit('/').next().unwrap().parse().unwrap(), process }
    }

    /// Sends a request, given as a method and a path, and returns the response's status and body.
    pub fn send(&self, request: &str, headers: &str, body: &str) -> (u16, String) {
        let (mut stream, length) = (connect(self.address), body.len());
        write!(stream, "{request} HTTP/1.0\r\n{headers}Content-Length: {length}\r\n\r\n{body}").unwrap();
        let answer = io::read_to_string(stream).unwrap();
        (answer[9..12].parse().unwrap(), answer.split_once("\r\n\r\n").unwrap().1.into())
    }

    /// Sends a request that must succeed, and returns the response's JSON, or null if it has none.
    #[track_caller]
    pub fn call(&self, request: &str, body: Value) -> Value {
        let (status, answer) = self.send(request, "", &body.to_string());
        assert!(status < 300, "{request} {body}: {status} {answer}");
        serde_json::from_str(&answer).unwrap_or_default()
    }

    pub fn get(&self, path: &str) -> Value {
        self.call(&format!("GET {path}"), Value::Null)
    }

    /// Creates the proxy `p` in front of `upstream`.
    pub fn proxy(self, protocol: &str, upstream: SocketAddr) -> Proxy {
        self.proxy_with_tls(protocol, upstream, Value::Null)
    }

    pub fn proxy_with_tls(self, protocol: &str, upstream: SocketAddr, tls: Value) -> Proxy {
        let made =
            self.call("POST /proxies", json!({ "name": "p", "upstream": upstream, "protocol": protocol, "tls": tls }));
        Proxy { address: made["listen"].as_str().unwrap().parse().unwrap(), api: self }
    }
}

impl Proxy {
    pub fn start(env: &TestEnvironment, protocol: &str, upstream: SocketAddr) -> Self {
        Api::start(env, "").proxy(protocol, upstream)
    }

    /// Starts a proxy as [`Self::start`] does. Over TLS it verifies the server by `ca.pem`, and clients have to trust
    /// `authority.pem`.
    pub fn start_over(transport: Transport, env: &TestEnvironment, protocol: &str, upstream: SocketAddr) -> Self {
        let api = Api::start(env, "");
        env.write("authority.pem", api.send("GET /authority.pem", "", "").1);
        let tls = json!({ "upstream": { "authority": "ca.pem", "server_name": "localhost" } });
        api.proxy_with_tls(protocol, upstream, if transport == Transport::Tls { tls } else { Value::Null })
    }

    pub fn port(&self) -> u16 {
        self.address.port()
    }

    pub fn add_toxic(&self, kind: &str, attributes: Value) {
        self.api.call("POST /proxies/p/toxics", json!({ "name": kind, "type": kind, "attributes": attributes }));
    }

    pub fn remove_toxic(&self, kind: &str) {
        self.api.call(&format!("DELETE /proxies/p/toxics/{kind}"), Value::Null);
    }

    /// Makes this the proxy's only rule, and removes its toxics.
    #[track_caller]
    pub fn set_rule(&self, rule: Value) {
        self.api.call("POST /reset", Value::Null);
        self.api.call("POST /proxies/p/rules", rule);
    }

    /// Returns a counter, such as `hits`, of the proxy's only rule.
    pub fn rule_counter(&self, name: &str) -> u64 {
        self.api.get("/proxies/p/rules")[0][name].as_u64().unwrap()
    }

    /// Returns one of the proxy's traffic counters, such as `connections`.
    pub fn traffic(&self, name: &str) -> u64 {
        self.api.get("/proxies/p")["traffic"][name].as_u64().unwrap()
    }

    /// Runs a client under a rule. Asserts that the client made one connection, that the proxy parsed all of its bytes,
    /// and that the rule hit `hits` messages.
    #[track_caller]
    pub fn run_with_rule<T>(&self, rule: Value, hits: u64, client: impl FnOnce() -> T) -> T {
        self.set_rule(rule.clone());
        let (before, result) = (self.traffic("connections"), client());
        let seen = [self.rule_counter("hits"), self.traffic("connections") - before, self.traffic("unparsed_bytes")];
        assert_eq!(seen, [hits, 1, 0], "hits, connections and unparsed bytes under {rule}");
        result
    }

    /// Returns the peak resident memory of the proxy's process.
    pub fn peak_memory_kb(&self) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.api.process.id())).unwrap();
        status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.split_whitespace().next()?.parse().ok()).unwrap()
    }
}

pub fn connect(address: SocketAddr) -> TcpStream {
    let stream = TcpStream::connect(address).unwrap();
    stream.set_read_timeout(Some(IO_TIMEOUT)).unwrap();
    stream
}

/// Sends all the bytes, shuts down the sending side, and returns everything that comes back.
pub fn exchange(mut stream: TcpStream, bytes: &[u8]) -> io::Result<Vec<u8>> {
    let (mut writer, mut answer) = (stream.try_clone()?, Vec::new());
    thread::scope(|scope| {
        scope.spawn(move || writer.write_all(bytes).and_then(|()| writer.shutdown(Shutdown::Write)));
        stream.read_to_end(&mut answer)
    })?;
    Ok(answer)
}

/// Returns an unused address, for a server that has to be told its port. Each call gives another loopback IP address,
/// so no other test can take the port before the server does.
pub fn free_address() -> SocketAddr {
    static NEXT: AtomicU8 = AtomicU8::new(1);
    let [low, high, ..] = std::process::id().to_le_bytes();
    let ip = Ipv4Addr::new(127, high | 128, low, NEXT.fetch_add(1, Ordering::Relaxed));
    TcpListener::bind((ip, 0)).unwrap().local_addr().unwrap()
}

/// Starts a server, and waits until it listens.
pub fn start_server(env: &TestEnvironment, line: &str, address: SocketAddr) -> BackgroundCommand {
    let mut server = env.spawn(&format!("{line} > server.log 2>&1"));
    wait_until("the server listens", || TcpStream::connect(address).is_ok() || !server.is_alive());
    assert!(server.is_alive(), "{line}: {:?}", fs::read_to_string(env.path("server.log")));
    server
}

/// Starts a TCP server that handles each connection with `answer`, on a thread of its own, and returns its address.
pub fn serve(answer: fn(TcpStream) -> io::Result<()>) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            thread::spawn(move || answer(stream));
        }
    });
    address
}

pub fn echo_server() -> SocketAddr {
    serve(|stream| io::copy(&mut io::BufReader::new(&stream), &mut &stream).map(drop))
}
