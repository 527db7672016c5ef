//! One TCP connection: the client's socket, the one to the server, and the bytes between them.

use super::pipeline::ConnectionFaultPipeline;
use super::pipes::SplicePipe;
use super::proxies::ProxyInstance;
use super::{EventLoopResources, NextConnectionAction};
use crate::direction::{PerDirection, StreamDirection};
use crate::toxics::ByteStreamEvent;
use bytes::Bytes;
use mio::event::Event;
use mio::net::TcpStream;
use socket2::{Domain, SockRef, Socket, Type};
use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, Shutdown, SocketAddr};
use std::time::{Duration, Instant};

/// Below this, copying is cheaper than the second pair of calls that `splice` takes.
const MIN_SPLICE_BYTES: usize = 16 << 10;
/// So many reads each way, and then the other connections have their turn.
const MAX_READS_PER_TURN: usize = 8;
/// More than a socket holds.
const MAX_DRAIN_BYTES: usize = 32 << 20;

/// The bytes that go one way.
#[derive(Default)]
struct TcpDirectionState {
    can_read: bool,
    is_write_blocked: bool,
    /// The sender's end has been announced, so a short read does not mean that there is no more to read.
    is_peer_closing: bool,
    is_at_eof: bool,
    /// The sender's reset was reported to a write, and a read will now show a plain end.
    was_reset: bool,
    is_finished: bool,
    should_splice: bool,
    pipe: Option<SplicePipe>,
}

pub struct ProxiedTcpConnection {
    client: TcpStream,
    peer: IpAddr,
    server: Option<TcpStream>,
    /// The server's addresses that are left to try, last first; `None` once it has answered.
    untried_addresses: Option<Vec<SocketAddr>>,
    flows: PerDirection<TcpDirectionState>,
    pub pipeline: ConnectionFaultPipeline,
}

/// The connection has to go.
struct ConnectionClosed;

/// For listening on this address, or for connecting to it. Accepted sockets inherit the options.
pub fn socket_for(address: SocketAddr) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
    socket.set_tcp_nodelay(true)?;
    if address.ip().is_loopback() {
        // Loopback has no congestion, and where BBR is the default, its pacing timers cost more than the bytes do.
        let _ = socket.set_tcp_congestion(b"reno");
    }
    Ok(socket)
}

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

    pub fn dial(
        &mut self,
        mut addresses: Vec<SocketAddr>,
        key: usize,
        proxy: &mut ProxyInstance,
        resources: &EventLoopResources,
    ) -> NextConnectionAction {
        while let Some(address) = addresses.pop() {
            let Ok(mut server) = connect(address, proxy.spec.is_transparent.then_some(self.peer)) else { continue };
            if resources.register(&mut server, key, StreamDirection::Out).is_ok() {
                (self.server, self.untried_addresses) = (Some(server), Some(addresses));
                return NextConnectionAction::WaitForEvent;
            }
        }
        proxy.traffic.failed_dials += 1;
        if proxy.spec.is_transparent {
            reset_on_close(&self.client);
        }
        NextConnectionAction::Close
    }

    /// An event of the socket that is the source of this way.
    pub fn record_event(&mut self, direction: StreamDirection, event: &Event) {
        let is_ending = event.is_read_closed() || event.is_error();
        self.flows[direction].can_read |= event.is_readable() || is_ending;
        self.flows[direction].is_peer_closing |= is_ending;
        self.flows[direction.opposite()].is_write_blocked &= !(event.is_writable() || event.is_write_closed());
    }

    pub fn serve(
        &mut self,
        key: usize,
        proxy: &mut ProxyInstance,
        resources: &mut EventLoopResources,
    ) -> NextConnectionAction {
        let Some(server) = &self.server else { return self.idle() };
        if let Some(untried) = &mut self.untried_addresses {
            // A reset shows that the server had accepted, and it may have sent something first.
            match server.take_error().unwrap_or_else(Some).map(|error| error.kind()) {
                Some(ErrorKind::ConnectionReset | ErrorKind::BrokenPipe) => {
                    self.flows[StreamDirection::Out].was_reset = true
                }
                Some(_) => {
                    let untried = std::mem::take(untried);
                    (self.flows[StreamDirection::Out], self.pipeline.next_due) = (TcpDirectionState::default(), None);
                    return self.dial(untried, key, proxy, resources);
                }
                None if server.peer_addr().is_err() && !self.flows[StreamDirection::Out].is_peer_closing => {
                    return self.idle();
                }
                None => {}
            }
            self.untried_addresses = None;
        }
        self.relay(proxy, resources).unwrap_or(NextConnectionAction::Close)
    }

    fn idle(&mut self) -> NextConnectionAction {
        self.pipeline.next_due = None;
        NextConnectionAction::WaitForEvent
    }

    fn relay(
        &mut self,
        proxy: &mut ProxyInstance,
        resources: &mut EventLoopResources,
    ) -> Result<NextConnectionAction, ConnectionClosed> {
        let Some(server) = &self.server else { return Err(ConnectionClosed) };
        let mut relay = TcpRelay {
            sources: PerDirection([&self.client, server]),
            flows: &mut self.flows,
            pipeline: &mut self.pipeline,
            proxy,
            resources,
        };
        for _ in 0..MAX_READS_PER_TURN {
            let now = Instant::now();
            StreamDirection::BOTH.into_iter().for_each(|direction| relay.read(direction, now));
            relay.pipeline.advance(relay.proxy, now);
            StreamDirection::BOTH.into_iter().try_for_each(|direction| relay.write(direction))?;
            if relay.flows.0.iter().all(|flow| flow.is_finished) {
                return Err(ConnectionClosed);
            } else if !StreamDirection::BOTH.into_iter().any(|direction| relay.should_read(direction)) {
                return Ok(NextConnectionAction::WaitForEvent);
            }
        }
        Ok(NextConnectionAction::ServeAgain)
    }
}

/// A connection during its turn.
struct TcpRelay<'a> {
    sources: PerDirection<&'a TcpStream>,
    flows: &'a mut PerDirection<TcpDirectionState>,
    pipeline: &'a mut ConnectionFaultPipeline,
    proxy: &'a mut ProxyInstance,
    resources: &'a mut EventLoopResources,
}

impl TcpRelay<'_> {
    fn should_read(&self, direction: StreamDirection) -> bool {
        let flow = &self.flows[direction];
        flow.can_read
            && !flow.is_at_eof
            && !flow.is_finished
            && flow.pipe.is_none()
            && self.pipeline.has_capacity(direction)
    }

    fn read(&mut self, direction: StreamDirection, now: Instant) {
        if !self.should_read(direction) {
            return;
        }
        let is_passthrough = self.pipeline.is_passthrough(direction);
        let pipe =
            (is_passthrough && self.flows[direction].should_splice).then(|| self.resources.pipes.acquire()).flatten();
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
                    if ended.is_err() || flow.was_reset { ByteStreamEvent::Reset } else { ByteStreamEvent::Eof };
                self.pipeline.end(direction, ending, self.proxy, now);
            }
        }
    }

    fn read_into_pipe(&mut self, mut pipe: SplicePipe, direction: StreamDirection) -> io::Result<usize> {
        let read = pipe.fill_from(self.sources[direction]);
        if pipe.buffered_bytes > 0 {
            self.flows[direction].pipe = Some(pipe);
        } else {
            self.resources.pipes.release(pipe);
        }
        read
    }

    fn read_bytes(&mut self, direction: StreamDirection, is_passthrough: bool, now: Instant) -> io::Result<usize> {
        let length = self.sources[direction].read(&mut self.resources.buffer)?;
        // A short read has emptied the socket, which saves the call that would say so.
        self.flows[direction].can_read = length == self.resources.buffer.len() || self.flows[direction].is_peer_closing;
        let bytes = &self.resources.buffer[..length];
        if length > 0 && is_passthrough {
            let sent = send(direction, self.flows, self.proxy, || self.sources[direction.opposite()].write(bytes));
            if sent < length {
                self.pipeline.chains[direction]
                    .output
                    .push(ByteStreamEvent::Data(Bytes::copy_from_slice(&bytes[sent..])), now);
            }
        } else if length > 0 {
            self.pipeline.feed(direction, bytes, self.proxy, now);
        }
        Ok(length)
    }

    fn write(&mut self, direction: StreamDirection) -> Result<(), ConnectionClosed> {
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
                ByteStreamEvent::Data(bytes) => match send(direction, self.flows, self.proxy, || sink.write(bytes)) {
                    0 if self.flows[direction].is_finished => bytes.len(),
                    0 => break,
                    sent => sent,
                },
                ByteStreamEvent::Eof => {
                    self.flows[direction].is_finished = true;
                    // It fails only if the receiver is gone, which the other flow finds out.
                    let _ = sink.shutdown(Shutdown::Write);
                    0
                }
                ByteStreamEvent::Close => return Err(self.close()),
                ByteStreamEvent::Reset => {
                    self.sources.0.into_iter().for_each(reset_on_close);
                    return Err(ConnectionClosed);
                }
            };
            output.take(used);
        }
        Ok(())
    }

    /// Closing a socket that has unread bytes would reset it, and lose those that it has yet to send.
    fn close(&mut self) -> ConnectionClosed {
        for mut socket in self.sources.0 {
            let _ = socket.shutdown(Shutdown::Write);
            for _ in 0..MAX_DRAIN_BYTES / self.resources.buffer.len() {
                let Ok(1..) = socket.read(&mut self.resources.buffer) else { break };
            }
        }
        ConnectionClosed
    }
}

/// Gives the number of bytes written. A receiver that is gone ends the flow, but what it had sent still goes back.
fn send(
    direction: StreamDirection,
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
