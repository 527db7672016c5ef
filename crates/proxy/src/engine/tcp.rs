//! One proxied TCP connection: the client's socket, the socket to the server, and the relaying of bytes between them.

use super::instance::ProxyInstance;
use super::pipeline::ConnectionFaultPipeline;
use super::pipes::SplicePipe;
use super::resources::{NextProxyLinkAction, ProxyEventLoopResources};
use crate::toxics::ToxicStreamEvent;
use bytes::Bytes;
use interceptor::{PerDirection, ProxyStreamDirection};
use mio::event::Event;
use mio::net::TcpStream;
use socket2::{Domain, SockRef, Socket, Type};
use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, Shutdown, SocketAddr};
use std::time::{Duration, Instant};

/// After a read of at least this size, the next one uses `splice`. For less, copying is cheaper than the extra system
/// calls.
const MIN_SPLICE_BYTES: usize = 16 << 10;
/// How many reads a connection may make in each direction before the other connections get their turn.
const MAX_READS_PER_TURN: usize = 8;
/// The most unread bytes that are discarded when a socket is closed. This is more than a socket can buffer.
const MAX_DRAIN_BYTES: usize = 32 << 20;

/// The state of one direction of a proxied TCP connection.
#[derive(Default)]
struct TcpDirectionState {
    can_read: bool,
    is_write_blocked: bool,
    /// Whether `epoll` has reported the sender's close. If so, a short read does not mean that nothing is left to read.
    is_peer_closing: bool,
    is_at_eof: bool,
    /// Whether a write has consumed the error from the sender's reset, so that a read will see only an ordinary EOF.
    was_reset: bool,
    /// Whether nothing more can be written, because the EOF was forwarded or the receiver is gone.
    is_finished: bool,
    should_splice: bool,
    /// The pipe that holds spliced bytes which the receiver has not taken yet.
    pipe: Option<SplicePipe>,
}

/// A client's TCP connection to the proxy, paired with the proxy's connection to the server.
pub struct ProxiedTcpConnection {
    client: TcpStream,
    peer: IpAddr,
    server: Option<TcpStream>,
    /// The server's addresses that are left to try, with the next one at the end. It is `None` once the connection is
    /// established.
    untried_addresses: Option<Vec<SocketAddr>>,
    flows: PerDirection<TcpDirectionState>,
    pub pipeline: ConnectionFaultPipeline,
}

/// The signal that a proxied connection has ended, so that both its sockets must be closed.
struct ProxiedConnectionClosed;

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

/// Makes closing the socket send a TCP reset.
fn reset_on_close(stream: &TcpStream) {
    // It fails only if the connection is gone already.
    let _ = SockRef::from(stream).set_linger(Some(Duration::ZERO));
}

impl ProxiedTcpConnection {
    pub fn new(client: TcpStream, peer: IpAddr, pipeline: ConnectionFaultPipeline) -> Self {
        Self {
            client,
            peer,
            server: None,
            untried_addresses: Some(Vec::new()),
            flows: PerDirection::default(),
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
        self.relay(proxy, resources).unwrap_or(NextProxyLinkAction::Close)
    }

    fn idle(&mut self) -> NextProxyLinkAction {
        self.pipeline.next_due = None;
        NextProxyLinkAction::WaitForEvent
    }

    fn relay(
        &mut self,
        proxy: &mut ProxyInstance,
        resources: &mut ProxyEventLoopResources,
    ) -> Result<NextProxyLinkAction, ProxiedConnectionClosed> {
        let Some(server) = &self.server else { return Err(ProxiedConnectionClosed) };
        let mut relay = TcpRelayContext {
            sources: PerDirection([&self.client, server]),
            flows: &mut self.flows,
            pipeline: &mut self.pipeline,
            proxy,
            resources,
        };
        for _ in 0..MAX_READS_PER_TURN {
            let now = Instant::now();
            for direction in ProxyStreamDirection::BOTH {
                relay.read(direction, now);
            }
            relay.pipeline.advance(relay.proxy, now);
            for direction in ProxyStreamDirection::BOTH {
                relay.write(direction)?;
            }
            if relay.flows.0.iter().all(|flow| flow.is_finished) {
                return Err(ProxiedConnectionClosed);
            } else if !ProxyStreamDirection::BOTH.into_iter().any(|direction| relay.should_read(direction)) {
                return Ok(NextProxyLinkAction::WaitForEvent);
            }
        }
        Ok(NextProxyLinkAction::ServeAgain)
    }
}

/// The borrowed state with which an established TCP connection moves bytes during one turn of the event loop.
struct TcpRelayContext<'a> {
    /// The socket that is read in each direction.
    sources: PerDirection<&'a TcpStream>,
    flows: &'a mut PerDirection<TcpDirectionState>,
    pipeline: &'a mut ConnectionFaultPipeline,
    proxy: &'a mut ProxyInstance,
    resources: &'a mut ProxyEventLoopResources,
}

impl TcpRelayContext<'_> {
    fn should_read(&self, direction: ProxyStreamDirection) -> bool {
        let flow = &self.flows[direction];
        flow.can_read
            && !flow.is_at_eof
            && !flow.is_finished
            && flow.pipe.is_none()
            && self.pipeline.has_capacity(direction)
    }

    fn read(&mut self, direction: ProxyStreamDirection, now: Instant) {
        if !self.should_read(direction) {
            return;
        }
        let is_passthrough = self.pipeline.is_passthrough(direction);
        let may_splice = is_passthrough && self.flows[direction].should_splice;
        let pipe = if may_splice { self.resources.pipes.acquire() } else { None };
        let read = match pipe {
            Some(pipe) => self.read_into_pipe(pipe, direction),
            None => self.read_bytes(direction, is_passthrough, now),
        };
        let flow = &mut self.flows[direction];
        match read {
            Ok(length @ 1..) => {
                flow.should_splice = length >= MIN_SPLICE_BYTES;
                self.proxy.traffic.received[direction] += length as u64;
            }
            Err(error) if error.kind() == ErrorKind::WouldBlock => flow.can_read = false,
            ended => {
                flow.is_at_eof = true;
                let ending =
                    if ended.is_err() || flow.was_reset { ToxicStreamEvent::Reset } else { ToxicStreamEvent::Eof };
                self.pipeline.end(direction, ending, self.proxy, now);
            }
        }
    }

    fn read_into_pipe(&mut self, mut pipe: SplicePipe, direction: ProxyStreamDirection) -> io::Result<usize> {
        let read = pipe.fill_from(self.sources[direction]);
        if pipe.buffered_bytes > 0 {
            self.flows[direction].pipe = Some(pipe);
        } else {
            self.resources.pipes.release(pipe);
        }
        read
    }

    fn read_bytes(&mut self, direction: ProxyStreamDirection, is_passthrough: bool, now: Instant) -> io::Result<usize> {
        let length = self.sources[direction].read(&mut self.resources.buffer)?;
        // A short read has emptied the socket, so there is no need for another read just to get `EAGAIN`.
        self.flows[direction].can_read = length == self.resources.buffer.len() || self.flows[direction].is_peer_closing;
        let bytes = &self.resources.buffer[..length];
        if length > 0 && is_passthrough {
            let sent = send(direction, self.flows, self.proxy, || self.sources[direction.opposite()].write(bytes));
            if sent < length {
                self.pipeline.chains[direction]
                    .output
                    .push(ToxicStreamEvent::Data(Bytes::copy_from_slice(&bytes[sent..])), now);
            }
        } else if length > 0 {
            self.pipeline.feed(direction, bytes, self.proxy, now);
        }
        Ok(length)
    }

    fn write(&mut self, direction: ProxyStreamDirection) -> Result<(), ProxiedConnectionClosed> {
        let mut sink = self.sources[direction.opposite()];
        if let Some(mut pipe) = self.flows[direction].pipe.take() {
            while pipe.buffered_bytes > 0 && send(direction, self.flows, self.proxy, || pipe.drain_to(sink)) > 0 {}
            if pipe.buffered_bytes == 0 {
                self.resources.pipes.release(pipe);
            } else if !self.flows[direction].is_finished {
                self.flows[direction].pipe = Some(pipe);
                return Ok(());
            }
        }
        let output = &mut self.pipeline.chains[direction].output;
        while let Some((item, _)) = output.front() {
            let used = match item {
                ToxicStreamEvent::Data(bytes) => match send(direction, self.flows, self.proxy, || sink.write(bytes)) {
                    0 if self.flows[direction].is_finished => bytes.len(),
                    0 => break,
                    sent => sent,
                },
                ToxicStreamEvent::Eof => {
                    self.flows[direction].is_finished = true;
                    // This fails only if the receiver is gone, which the opposite direction will notice.
                    let _ = sink.shutdown(Shutdown::Write);
                    0
                }
                ToxicStreamEvent::Close => return Err(self.close()),
                ToxicStreamEvent::Reset => {
                    self.sources.0.into_iter().for_each(reset_on_close);
                    return Err(ProxiedConnectionClosed);
                }
            };
            output.take(used);
        }
        Ok(())
    }

    /// Prepares both sockets for a graceful close by discarding their unread bytes. Closing a socket with unread bytes
    /// would reset it, and lose the bytes that it has yet to send.
    fn close(&mut self) -> ProxiedConnectionClosed {
        for mut socket in self.sources.0 {
            // This fails only if the peer is gone already.
            let _ = socket.shutdown(Shutdown::Write);
            for _ in 0..MAX_DRAIN_BYTES / self.resources.buffer.len() {
                let Ok(1..) = socket.read(&mut self.resources.buffer) else { break };
            }
        }
        ProxiedConnectionClosed
    }
}

/// Makes one write, and returns the number of bytes written. If the receiver is gone, this direction is finished, but
/// what the receiver had sent is still delivered.
fn send(
    direction: ProxyStreamDirection,
    flows: &mut PerDirection<TcpDirectionState>,
    proxy: &mut ProxyInstance,
    write: impl FnOnce() -> io::Result<usize>,
) -> usize {
    if flows[direction].is_write_blocked || flows[direction].is_finished {
        return 0;
    }
    let written = write().map_err(|error| error.kind());
    flows[direction].is_write_blocked = written == Err(ErrorKind::WouldBlock);
    flows[direction].is_finished = written.is_err() && !flows[direction].is_write_blocked;
    flows[direction.opposite()].was_reset |= written == Err(ErrorKind::ConnectionReset);
    proxy.traffic.sent[direction] += written.unwrap_or(0) as u64;
    written.unwrap_or(0)
}
