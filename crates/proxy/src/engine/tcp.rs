//! One proxied TCP connection: the client's socket, and the making of the connection to the server.

use super::instance::{ProxyInstance, ProxySpec};
use super::pipeline::ConnectionFaultPipeline;
use super::relay::{TcpDirectionState, TcpRelayContext, reset_on_close};
use super::resources::{NextProxyLinkAction, ProxyEventLoopResources};
use super::tls_handshake::{TlsHandshake, TlsHandshakeContext, TlsHandshakeProgress, TlsSessions};
use interceptor::{PerDirection, ProxyStreamDirection};
use mio::event::Event;
use mio::net::TcpStream;
use socket2::{Domain, Socket, Type};
use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr};

/// A client's TCP connection to the proxy, paired with the proxy's connection to the server.
pub struct ProxiedTcpConnection {
    client: TcpStream,
    peer: IpAddr,
    server: Option<TcpStream>,
    /// The server's addresses that are left to try, with the next one at the end. It is `None` once the connection is
    /// established.
    untried_addresses: Option<Vec<SocketAddr>>,
    flows: PerDirection<TcpDirectionState>,
    /// The state of the TLS handshakes, until they are over or the client turns out to want none.
    handshake: Option<TlsHandshake>,
    sessions: TlsSessions,
    pub pipeline: ConnectionFaultPipeline,
}

/// Creates a non-blocking TCP socket to listen on `address` or to connect to it. Accepted sockets inherit its options.
pub fn socket_for(address: SocketAddr) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
    socket.set_tcp_nodelay(true)?;
    if address.ip().is_loopback() {
        // Loopback has no congestion, and where BBR is the default, its pacing timers cost more than moving the bytes.
        // If Reno is not available, the socket is only slower.
        let _ = socket.set_tcp_congestion(b"reno");
    }
    Ok(socket)
}

/// Starts a non-blocking connection. A transparent proxy passes its client's address as `source_ip`.
fn connect(address: SocketAddr, source_ip: Option<IpAddr>) -> io::Result<TcpStream> {
    let socket = socket_for(address)?;
    if let Some(client) = source_ip {
        socket.set_ip_transparent_v4(true)?;
        socket.bind(&SocketAddr::new(client, 0).into())?;
    }
    match socket.connect(&address.into()) {
        Err(error) if error.raw_os_error() != Some(nix::libc::EINPROGRESS) => Err(error),
        _ => Ok(TcpStream::from_std(socket.into())),
    }
}

impl ProxiedTcpConnection {
    pub fn new(client: TcpStream, peer: IpAddr, pipeline: ConnectionFaultPipeline, spec: &ProxySpec) -> Self {
        Self {
            client,
            peer,
            server: None,
            untried_addresses: Some(Vec::new()),
            flows: PerDirection::default(),
            handshake: spec.tls.is_some().then_some(TlsHandshake::Undecided),
            sessions: TlsSessions::default(),
            pipeline,
        }
    }

    /// Starts to connect to the last of `addresses`, and keeps the others as fallbacks.
    pub fn dial(
        &mut self,
        mut addresses: Vec<SocketAddr>,
        key: usize,
        proxy: &mut ProxyInstance,
        resources: &ProxyEventLoopResources,
    ) -> NextProxyLinkAction {
        while let Some(address) = addresses.pop() {
            let Ok(mut server) = connect(address, proxy.spec.is_transparent.then_some(self.peer)) else { continue };
            if resources.register(&mut server, key, ProxyStreamDirection::Out).is_ok() {
                self.server = Some(server);
                self.untried_addresses = Some(addresses);
                return NextProxyLinkAction::WaitForEvent;
            }
        }
        proxy.traffic.failed_dials += 1;
        if proxy.spec.is_transparent {
            reset_on_close(&self.client);
        }
        NextProxyLinkAction::Close
    }

    /// Records an `epoll` event for the socket that is read in this direction, and written in the opposite one.
    pub fn record_event(&mut self, direction: ProxyStreamDirection, event: &Event) {
        let is_ending = event.is_read_closed() || event.is_error();
        self.flows[direction].can_read |= event.is_readable() || is_ending;
        self.flows[direction].is_peer_closing |= is_ending;
        self.flows[direction.opposite()].is_write_blocked &= !(event.is_writable() || event.is_write_closed());
    }

    /// Runs the connection's turn: finishes connecting to the server if need be, and then relays bytes.
    pub fn serve(
        &mut self,
        key: usize,
        proxy: &mut ProxyInstance,
        resources: &mut ProxyEventLoopResources,
    ) -> NextProxyLinkAction {
        let Some(server) = &self.server else { return self.idle() };
        if let Some(untried) = &mut self.untried_addresses {
            // A reset shows that the server had accepted, and it may have sent something first.
            match server.take_error().unwrap_or_else(Some).map(|error| error.kind()) {
                Some(ErrorKind::ConnectionReset | ErrorKind::BrokenPipe) => {
                    self.flows[ProxyStreamDirection::Out].was_reset = true
                }
                Some(_) => {
                    let untried = std::mem::take(untried);
                    self.flows[ProxyStreamDirection::Out] = TcpDirectionState::default();
                    self.pipeline.next_due = None;
                    return self.dial(untried, key, proxy, resources);
                }
                None if server.peer_addr().is_err() && !self.flows[ProxyStreamDirection::Out].is_peer_closing => {
                    return self.idle();
                }
                None => {}
            }
            self.untried_addresses = None;
        }
        self.advance_handshake(proxy).unwrap_or_else(|| self.relay(proxy, resources))
    }

    fn idle(&mut self) -> NextProxyLinkAction {
        self.pipeline.next_due = None;
        NextProxyLinkAction::WaitForEvent
    }

    /// Takes the TLS handshakes as far as they can go. Returns `None` if bytes may be relayed.
    fn advance_handshake(&mut self, proxy: &mut ProxyInstance) -> Option<NextProxyLinkAction> {
        let mut progress = TlsHandshakeProgress::Continue(self.handshake.take()?);
        let mut context = TlsHandshakeContext {
            client: &self.client,
            server: self.server.as_ref()?,
            is_client_closing: self.flows[ProxyStreamDirection::In].is_peer_closing,
            terminator: proxy.spec.tls.clone()?,
            selection_key: self.pipeline.selection_key,
            proxy,
        };
        loop {
            match progress {
                TlsHandshakeProgress::Continue(handshake) => progress = context.step(handshake),
                TlsHandshakeProgress::Wait(handshake, due) => {
                    self.pipeline.next_due = due;
                    let is_undecided = matches!(self.handshake.insert(handshake), TlsHandshake::Undecided);
                    return (!is_undecided).then_some(NextProxyLinkAction::WaitForEvent);
                }
                TlsHandshakeProgress::Done(sessions) => {
                    self.sessions = sessions;
                    // The handshakes may have left data in the sessions, of which `epoll` knows nothing.
                    self.flows.0.iter_mut().for_each(|flow| flow.can_read = true);
                    return None;
                }
                TlsHandshakeProgress::Failed => return Some(NextProxyLinkAction::Close),
            }
        }
    }

    fn relay(&mut self, proxy: &mut ProxyInstance, resources: &mut ProxyEventLoopResources) -> NextProxyLinkAction {
        let Some(server) = &self.server else { return NextProxyLinkAction::Close };
        let mut relay = TcpRelayContext {
            sources: PerDirection([&self.client, server]),
            flows: &mut self.flows,
            sessions: &mut self.sessions,
            is_client_held: self.handshake.is_some(),
            pipeline: &mut self.pipeline,
            proxy,
            resources,
        };
        relay.run().unwrap_or(NextProxyLinkAction::Close)
    }
}
