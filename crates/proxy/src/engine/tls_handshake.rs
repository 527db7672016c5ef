//! The start of a connection to a proxy that ends TLS.
//!
//! The proxy waits to see whether the client wants TLS at all. It then reads the client's hello, makes its own
//! handshake with the server, and only after that answers the client. The client thus gets the application protocol
//! that the server has chosen, and never a connection to a server that could not be verified.

use super::instance::ProxyInstance;
use super::tls_session::TlsSession;
use crate::toxics::{ToxicConfig, ToxicKind, ToxicSelectionKey, millis};
use interceptor::{PerDirection, ProxyStreamDirection, TlsStart};
use mio::net::TcpStream;
use rustls::server::{Accepted, Acceptor};
use rustls::{ClientConnection, ConnectionCommon, ServerConnection};
use std::io::{self, ErrorKind, Read, Write};
use std::sync::Arc;
use std::time::Instant;
use tls::TlsTerminator;

// PostgreSQL's answers to a request for encryption.
const ACCEPTS_TLS: u8 = b'S';
const ACCEPTS_GSSAPI: u8 = b'G';
const DECLINES: u8 = b'N';
/// A record with the fatal alert `internal_error`, for a client whose server could not be verified.
const INTERNAL_ERROR_ALERT: [u8; 7] = [0x15, 3, 3, 0, 2, 2, 80];
/// The protocols that are agreed for a server without TLS, in order of preference. Any such server speaks HTTP/1, unless
/// it is for gRPC, whose clients offer only HTTP/2.
const PLAIN_SERVER_PROTOCOLS: [&[u8]; 3] = [b"http/1.1", b"h2", b"postgresql"];

/// The TLS session of the socket that is read in each direction, where it has one.
pub type TlsSessions = PerDirection<Option<Box<TlsSession>>>;

/// The step that a connection's handshakes have reached.
pub enum TlsHandshake {
    /// The client has not said whether it wants TLS. What the server sends meanwhile is relayed.
    Undecided,
    /// PostgreSQL has yet to answer the client's request for encryption.
    AwaitingAnswer,
    ReadingHello(Box<Acceptor>),
    /// The client's hello arrived at this time, and waits for as long as a toxic says.
    Stalled(Box<Accepted>, Instant),
    WithServer(Box<Accepted>, Box<ClientConnection>),
    WithClient {
        client: Box<ServerConnection>,
        server: Option<Box<ClientConnection>>,
        /// Whether the client was shown a bad certificate on purpose.
        is_faulted: bool,
    },
}

/// What has become of a handshake in one step.
pub enum TlsHandshakeProgress {
    Continue(TlsHandshake),
    /// It has to wait for its sockets, or else until this time.
    Wait(TlsHandshake, Option<Instant>),
    /// It is over. A connection without TLS has no sessions.
    Done(TlsSessions),
    Failed,
}

/// Sends and receives the messages of a handshake until it is complete.
fn complete<T>(connection: &mut ConnectionCommon<T>, mut socket: &TcpStream) -> io::Result<()> {
    loop {
        while connection.wants_write() {
            connection.write_tls(&mut socket)?;
        }
        if !connection.is_handshaking() {
            return Ok(());
        } else if connection.read_tls(&mut socket)? == 0 {
            return Err(ErrorKind::UnexpectedEof.into());
        } else if let Err(error) = connection.process_new_packets() {
            // The alert only tells the peer why the connection is closed.
            let _ = connection.write_tls(&mut socket);
            return Err(io::Error::new(ErrorKind::InvalidData, error));
        }
    }
}

fn read_hello(acceptor: &mut Acceptor, mut socket: &TcpStream) -> io::Result<Accepted> {
    while acceptor.read_tls(&mut socket)? > 0 {
        match acceptor.accept() {
            Ok(Some(hello)) => return Ok(hello),
            Ok(None) => {}
            Err((error, mut alert)) => {
                // The alert only tells the client why the connection is closed.
                let _ = alert.write_all(&mut socket);
                return Err(io::Error::new(ErrorKind::InvalidData, error));
            }
        }
    }
    Err(ErrorKind::UnexpectedEof.into())
}

/// Moves bytes that are known to have arrived to a socket that has sent next to nothing, so that neither step blocks.
fn forward(length: usize, mut source: &TcpStream, mut sink: impl Write) -> io::Result<()> {
    let mut bytes = vec![0; length];
    source.read_exact(&mut bytes).and_then(|()| sink.write_all(&bytes))
}

/// The borrowed state with which a connection's handshakes advance during one turn of the event loop.
pub struct TlsHandshakeContext<'a> {
    pub client: &'a TcpStream,
    pub server: &'a TcpStream,
    /// Whether the client has closed its side of the connection.
    pub is_client_closing: bool,
    pub terminator: Arc<TlsTerminator>,
    pub selection_key: ToxicSelectionKey,
    pub proxy: &'a mut ProxyInstance,
}

impl TlsHandshakeContext<'_> {
    /// Takes the handshake's next step.
    pub fn step(&mut self, handshake: TlsHandshake) -> TlsHandshakeProgress {
        use {ProxyStreamDirection::*, TlsHandshake::*, TlsHandshakeProgress::*};
        match handshake {
            Undecided => self.detect_start().unwrap_or(Failed),
            AwaitingAnswer => self.forward_answer().unwrap_or(Failed),
            ReadingHello(mut acceptor) => match read_hello(&mut acceptor, self.client) {
                Ok(hello) => {
                    self.toxics().filter(|toxic| toxic.kind == ToxicKind::TlsStall).for_each(ToxicConfig::count_hit);
                    Continue(Stalled(hello.into(), Instant::now()))
                }
                Err(error) => self.wait_or_fail(ReadingHello(acceptor), In, error),
            },
            Stalled(hello, since) => self.stall(hello, since),
            WithServer(hello, mut server) => match complete(&mut server, self.server) {
                Ok(()) => self.answer_client(*hello, Some(server)),
                Err(error) => {
                    if error.kind() != ErrorKind::WouldBlock {
                        // The connection is closed whether or not the client gets this.
                        let _ = self.client.write_all(&INTERNAL_ERROR_ALERT);
                    }
                    self.wait_or_fail(WithServer(hello, server), Out, error)
                }
            },
            WithClient { mut client, server, is_faulted } => match complete(&mut client, self.client) {
                Ok(()) => {
                    self.proxy.traffic.tls_connections += 1;
                    Done(PerDirection([Some(TlsSession::new(*client)), server.map(|server| TlsSession::new(*server))]))
                }
                Err(error) if is_faulted && error.kind() != ErrorKind::WouldBlock => Failed,
                Err(error) => self.wait_or_fail(WithClient { client, server, is_faulted }, In, error),
            },
        }
    }

    /// Handles an error of the socket that is read in this direction.
    fn wait_or_fail(
        &mut self,
        handshake: TlsHandshake,
        direction: ProxyStreamDirection,
        error: io::Error,
    ) -> TlsHandshakeProgress {
        if error.kind() == ErrorKind::WouldBlock {
            return TlsHandshakeProgress::Wait(handshake, None);
        }
        self.proxy.record_if_tls_failure(direction, &error);
        TlsHandshakeProgress::Failed
    }

    /// Yields the toxics of TLS that apply to this connection.
    fn toxics(&self) -> impl Iterator<Item = &ToxicConfig> {
        let on_handshake = self.proxy.toxics.iter().filter(|toxic| toxic.kind.acts_on_handshake());
        on_handshake.filter(|toxic| toxic.select(self.selection_key).is_some())
    }

    fn detect_start(&mut self) -> io::Result<TlsHandshakeProgress> {
        let mut first = [0; TlsStart::MAX_BYTES];
        let start = match self.client.peek(&mut first) {
            Ok(length @ 1..) => TlsStart::detect(self.proxy.spec.protocol, &first[..length]),
            Err(error) if error.kind() == ErrorKind::WouldBlock => None,
            Ok(0) => Some(TlsStart::Plain),
            Err(error) => return Err(error),
        };
        let reading_hello = TlsHandshake::ReadingHello(Box::default());
        Ok(TlsHandshakeProgress::Continue(match start {
            None if !self.is_client_closing => return Ok(TlsHandshakeProgress::Wait(TlsHandshake::Undecided, None)),
            None | Some(TlsStart::Plain) => return Ok(TlsHandshakeProgress::Done(TlsSessions::default())),
            Some(TlsStart::Handshake) => reading_hello,
            Some(TlsStart::Announcement(length)) => {
                forward(length, self.client, self.server).map(|()| reading_hello)?
            }
            Some(TlsStart::Request { length, is_for_tls: true }) if !self.terminator.has_upstream_tls() => {
                forward(length, self.client, io::sink())?;
                self.client.write_all(&[ACCEPTS_TLS]).map(|()| reading_hello)?
            }
            Some(TlsStart::Request { length, .. }) => {
                forward(length, self.client, self.server).map(|()| TlsHandshake::AwaitingAnswer)?
            }
        }))
    }

    fn forward_answer(&mut self) -> io::Result<TlsHandshakeProgress> {
        let mut answer = [0];
        match self.server.peek(&mut answer) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                return Ok(TlsHandshakeProgress::Wait(TlsHandshake::AwaitingAnswer, None));
            }
            peeked => peeked?,
        };
        let progress = match answer[0] {
            ACCEPTS_TLS => TlsHandshakeProgress::Continue(TlsHandshake::ReadingHello(Box::default())),
            DECLINES => TlsHandshakeProgress::Continue(TlsHandshake::Undecided),
            ACCEPTS_GSSAPI => TlsHandshakeProgress::Done(TlsSessions::default()),
            // The server has sent an error or closed the connection, which is relayed as usual.
            _ => return Ok(TlsHandshakeProgress::Done(TlsSessions::default())),
        };
        forward(answer.len(), self.server, self.client).map(|()| progress)
    }

    /// Holds the client's hello for as long as the toxics say, and then begins the handshake with the server.
    fn stall(&mut self, hello: Box<Accepted>, since: Instant) -> TlsHandshakeProgress {
        // A delay of 0 lasts until the toxic is removed.
        let delays =
            self.toxics().filter(|toxic| toxic.kind == ToxicKind::TlsStall).map(|toxic| toxic.attribute_values[0]);
        let end = delays.map(|delay| since + millis(if delay > 0 { delay } else { i64::MAX })).max();
        if end.is_some_and(|end| end > Instant::now()) {
            let waiting = TlsHandshakeProgress::Wait(TlsHandshake::Stalled(hello, since), end);
            return if self.is_client_closing { TlsHandshakeProgress::Failed } else { waiting };
        }
        let wishes = hello.client_hello();
        let protocols = wishes.alpn().into_iter().flatten().map(Vec::from).collect();
        let client = self.client.peer_addr().ok().map(|address| address.ip().to_canonical());
        match self.terminator.connect(self.proxy.spec.upstream_host(), client, wishes.server_name(), protocols) {
            Ok(Some(server)) => TlsHandshakeProgress::Continue(TlsHandshake::WithServer(hello, server.into())),
            Ok(None) => self.answer_client(*hello, None),
            Err(error) => self.fail(error),
        }
    }

    /// Chooses the client's certificate and application protocol.
    fn answer_client(&mut self, hello: Accepted, server: Option<Box<ClientConnection>>) -> TlsHandshakeProgress {
        let wishes = hello.client_hello();
        let is_offered = |protocol: &&[u8]| wishes.alpn().into_iter().flatten().any(|offered| offered == *protocol);
        let protocol = match &server {
            Some(server) => server.alpn_protocol(),
            None => PLAIN_SERVER_PROTOCOLS.into_iter().find(is_offered),
        };
        // A client that knows the proxy by its address sends no name.
        let address = || self.client.local_addr().map(|address| address.ip().to_canonical().to_string());
        let Ok(name) = wishes.server_name().map_or_else(address, |name| Ok(name.into())) else {
            return TlsHandshakeProgress::Failed;
        };
        let toxic = self.toxics().find(|toxic| toxic.kind.certificate_fault().is_some()).cloned();
        let fault = toxic.as_ref().and_then(|toxic| toxic.kind.certificate_fault());
        let config = match self.terminator.server_config(name, protocol.map(Vec::from), fault) {
            Ok(config) => config,
            Err(error) => return self.fail(error),
        };
        match hello.into_connection(config.into()) {
            Ok(client) => {
                toxic.iter().for_each(ToxicConfig::count_hit);
                TlsHandshakeProgress::Continue(TlsHandshake::WithClient {
                    client: client.into(),
                    server,
                    is_faulted: fault.is_some(),
                })
            }
            Err((error, mut alert)) => {
                // The alert only tells the client why the connection is closed.
                let _ = alert.write_all(&mut self.client);
                self.fail(error.into())
            }
        }
    }

    fn fail(&mut self, error: anyhow::Error) -> TlsHandshakeProgress {
        self.proxy.record_tls_failure(format!("TLS could not be started: {error:#}"));
        TlsHandshakeProgress::Failed
    }
}
