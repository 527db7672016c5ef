//! One TCP connection: the client's socket, the one to the server, and the bytes between them.

use super::course::Course;
use super::pipes::Pipe;
use super::proxies::Proxy;
use super::{Next, Tools};
use crate::toxics::Item;
use crate::way::{Way, Ways};
use bytes::Bytes;
use mio::event::Event;
use mio::net::TcpStream;
use socket2::{Domain, SockRef, Socket, Type};
use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, Shutdown, SocketAddr};
use std::time::{Duration, Instant};

/// Below this, copying is cheaper than the second pair of calls that `splice` takes.
const BULK: usize = 16 << 10;
/// So many reads each way, and then the other connections have their turn.
const TURN: usize = 8;
/// More than a socket holds.
const MOST_UNREAD: usize = 32 << 20;

/// The bytes that go one way.
#[derive(Default)]
struct Flow {
    can_read: bool,
    is_blocked: bool,
    /// The sender's end has been announced, so a short read does not mean that there is no more to read.
    is_ending: bool,
    has_read_all: bool,
    /// The sender's reset was reported to a write, and a read will now show a plain end.
    was_reset: bool,
    is_over: bool,
    is_bulk: bool,
    pipe: Option<Pipe>,
}

pub struct Connection {
    client: TcpStream,
    peer: IpAddr,
    server: Option<TcpStream>,
    /// The server's addresses that are left to try, last first; `None` once it has answered.
    untried: Option<Vec<SocketAddr>>,
    flows: Ways<Flow>,
    pub course: Course,
}

/// The connection has to go.
struct Ended;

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

fn connect(address: SocketAddr, posing_as: Option<IpAddr>) -> io::Result<TcpStream> {
    let socket = socket_for(address)?;
    if let Some(client) = posing_as {
        socket.set_ip_transparent_v4(true)?;
        socket.bind(&SocketAddr::new(client, 0).into())?;
    }
    match socket.connect(&address.into()) {
        Err(error) if error.raw_os_error() != Some(nix::libc::EINPROGRESS) => Err(error),
        _ => Ok(TcpStream::from_std(socket.into())),
    }
}

fn reset(stream: &TcpStream) {
    // It fails only if the connection is gone already.
    let _ = SockRef::from(stream).set_linger(Some(Duration::ZERO));
}

impl Connection {
    pub fn new(client: TcpStream, peer: IpAddr, course: Course) -> Self {
        Self { client, peer, server: None, untried: Some(Vec::new()), flows: Ways::default(), course }
    }

    pub fn dial(&mut self, mut addresses: Vec<SocketAddr>, key: usize, proxy: &mut Proxy, tools: &Tools) -> Next {
        while let Some(address) = addresses.pop() {
            let Ok(mut server) = connect(address, proxy.spec.is_transparent.then_some(self.peer)) else { continue };
            if tools.watch(&mut server, key, Way::Out).is_ok() {
                (self.server, self.untried) = (Some(server), Some(addresses));
                return Next::Wait;
            }
        }
        proxy.traffic.failed_dials += 1;
        if proxy.spec.is_transparent {
            reset(&self.client);
        }
        Next::Close
    }

    /// An event of the socket that is the source of this way.
    pub fn note(&mut self, way: Way, event: &Event) {
        let is_ending = event.is_read_closed() || event.is_error();
        self.flows[way].can_read |= event.is_readable() || is_ending;
        self.flows[way].is_ending |= is_ending;
        self.flows[way.back()].is_blocked &= !(event.is_writable() || event.is_write_closed());
    }

    pub fn serve(&mut self, key: usize, proxy: &mut Proxy, tools: &mut Tools) -> Next {
        let Some(server) = &self.server else { return self.idle() };
        if let Some(untried) = &mut self.untried {
            // A reset shows that the server had accepted, and it may have sent something first.
            match server.take_error().unwrap_or_else(Some).map(|error| error.kind()) {
                Some(ErrorKind::ConnectionReset | ErrorKind::BrokenPipe) => self.flows[Way::Out].was_reset = true,
                Some(_) => {
                    let untried = std::mem::take(untried);
                    (self.flows[Way::Out], self.course.next_due) = (Flow::default(), None);
                    return self.dial(untried, key, proxy, tools);
                }
                None if server.peer_addr().is_err() && !self.flows[Way::Out].is_ending => return self.idle(),
                None => {}
            }
            self.untried = None;
        }
        self.relay(proxy, tools).unwrap_or(Next::Close)
    }

    fn idle(&mut self) -> Next {
        self.course.next_due = None;
        Next::Wait
    }

    fn relay(&mut self, proxy: &mut Proxy, tools: &mut Tools) -> Result<Next, Ended> {
        let Some(server) = &self.server else { return Err(Ended) };
        let mut relay = Relay {
            sources: Ways([&self.client, server]),
            flows: &mut self.flows,
            course: &mut self.course,
            proxy,
            tools,
        };
        for _ in 0..TURN {
            let now = Instant::now();
            Way::BOTH.into_iter().for_each(|way| relay.read(way, now));
            relay.course.advance(relay.proxy, now);
            Way::BOTH.into_iter().try_for_each(|way| relay.write(way))?;
            if relay.flows.0.iter().all(|flow| flow.is_over) {
                return Err(Ended);
            } else if !Way::BOTH.into_iter().any(|way| relay.should_read(way)) {
                return Ok(Next::Wait);
            }
        }
        Ok(Next::Again)
    }
}

/// A connection during its turn.
struct Relay<'a> {
    sources: Ways<&'a TcpStream>,
    flows: &'a mut Ways<Flow>,
    course: &'a mut Course,
    proxy: &'a mut Proxy,
    tools: &'a mut Tools,
}

impl Relay<'_> {
    fn should_read(&self, way: Way) -> bool {
        let flow = &self.flows[way];
        flow.can_read && !flow.has_read_all && !flow.is_over && flow.pipe.is_none() && self.course.has_room(way)
    }

    fn read(&mut self, way: Way, now: Instant) {
        if !self.should_read(way) {
            return;
        }
        let is_clear = self.course.is_clear(way);
        let pipe = (is_clear && self.flows[way].is_bulk).then(|| self.tools.pipes.take()).flatten();
        let read = match pipe {
            Some(pipe) => self.read_into(pipe, way),
            None => self.read_bytes(way, is_clear, now),
        };
        let flow = &mut self.flows[way];
        match read {
            Ok(length @ 1..) => {
                flow.is_bulk = length >= BULK;
                self.proxy.traffic.received[way] += length as u64;
            }
            Err(error) if error.kind() == ErrorKind::WouldBlock => flow.can_read = false,
            ended => {
                flow.has_read_all = true;
                let ending = if ended.is_err() || flow.was_reset { Item::Reset } else { Item::End };
                self.course.end(way, ending, self.proxy, now);
            }
        }
    }

    fn read_into(&mut self, mut pipe: Pipe, way: Way) -> io::Result<usize> {
        let read = pipe.fill_from(self.sources[way]);
        if pipe.held > 0 {
            self.flows[way].pipe = Some(pipe);
        } else {
            self.tools.pipes.give_back(pipe);
        }
        read
    }

    fn read_bytes(&mut self, way: Way, is_clear: bool, now: Instant) -> io::Result<usize> {
        let length = self.sources[way].read(&mut self.tools.buffer)?;
        // A short read has emptied the socket, which saves the call that would say so.
        self.flows[way].can_read = length == self.tools.buffer.len() || self.flows[way].is_ending;
        let bytes = &self.tools.buffer[..length];
        if length > 0 && is_clear {
            let sent = send(way, self.flows, self.proxy, || self.sources[way.back()].write(bytes));
            if sent < length {
                self.course.chains[way].output.push(Item::Data(Bytes::copy_from_slice(&bytes[sent..])), now);
            }
        } else if length > 0 {
            self.course.feed(way, bytes, self.proxy, now);
        }
        Ok(length)
    }

    fn write(&mut self, way: Way) -> Result<(), Ended> {
        let mut sink = self.sources[way.back()];
        if let Some(mut pipe) = self.flows[way].pipe.take() {
            while pipe.held > 0 && send(way, self.flows, self.proxy, || pipe.drain_to(sink)) > 0 {}
            if pipe.held == 0 {
                self.tools.pipes.give_back(pipe);
            } else if !self.flows[way].is_over {
                self.flows[way].pipe = Some(pipe);
                return Ok(());
            }
        }
        let output = &mut self.course.chains[way].output;
        while let Some((item, _)) = output.front() {
            let used = match item {
                Item::Data(bytes) => match send(way, self.flows, self.proxy, || sink.write(bytes)) {
                    0 if self.flows[way].is_over => bytes.len(),
                    0 => break,
                    sent => sent,
                },
                Item::End => {
                    self.flows[way].is_over = true;
                    // It fails only if the receiver is gone, which the other flow finds out.
                    let _ = sink.shutdown(Shutdown::Write);
                    0
                }
                Item::Close => return Err(self.close()),
                Item::Reset => {
                    self.sources.0.into_iter().for_each(reset);
                    return Err(Ended);
                }
            };
            output.take(used);
        }
        Ok(())
    }

    /// Closing a socket that has unread bytes would reset it, and lose those that it has yet to send.
    fn close(&mut self) -> Ended {
        for mut socket in self.sources.0 {
            let _ = socket.shutdown(Shutdown::Write);
            for _ in 0..MOST_UNREAD / self.tools.buffer.len() {
                let Ok(1..) = socket.read(&mut self.tools.buffer) else { break };
            }
        }
        Ended
    }
}

/// Gives the number of bytes written. A receiver that is gone ends the flow, but what it had sent still goes back.
fn send(way: Way, flows: &mut Ways<Flow>, proxy: &mut Proxy, write: impl FnOnce() -> io::Result<usize>) -> usize {
    if flows[way].is_blocked || flows[way].is_over {
        return 0;
    }
    let written = write().map_err(|error| error.kind());
    flows[way].is_blocked = written == Err(ErrorKind::WouldBlock);
    flows[way].is_over = written.is_err() && !flows[way].is_blocked;
    flows[way.back()].was_reset |= written == Err(ErrorKind::ConnectionReset);
    proxy.traffic.sent[way] += written.unwrap_or(0) as u64;
    written.unwrap_or(0)
}
