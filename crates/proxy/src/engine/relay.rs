//! The relaying of bytes between the two sockets of an established TCP connection.

use super::instance::ProxyInstance;
use super::pipeline::ConnectionFaultPipeline;
use super::pipes::SplicePipe;
use super::resources::{NextProxyLinkAction, ProxyEventLoopResources};
use super::tls_handshake::TlsSessions;
use super::tls_session::TlsSession;
use crate::toxics::ToxicStreamEvent;
use bytes::Bytes;
use interceptor::{PerDirection, ProxyStreamDirection};
use mio::net::TcpStream;
use socket2::SockRef;
use std::io::{self, ErrorKind, Read, Write};
use std::net::Shutdown;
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
pub struct TcpDirectionState {
    pub can_read: bool,
    pub is_write_blocked: bool,
    /// Whether `epoll` has reported the sender's close. If so, a short read does not mean that nothing is left to read.
    pub is_peer_closing: bool,
    is_at_eof: bool,
    /// Whether a write has consumed the error from the sender's reset, so that a read will see only an ordinary EOF.
    pub was_reset: bool,
    /// Whether nothing more can be written, because the EOF was forwarded or the receiver is gone.
    is_finished: bool,
    should_splice: bool,
    /// The pipe that holds spliced bytes which the receiver has not taken yet.
    pipe: Option<SplicePipe>,
}

/// The signal that a proxied connection has ended, so that both its sockets must be closed.
pub struct ProxiedConnectionClosed;

/// Makes closing the socket send a TCP reset.
pub fn reset_on_close(stream: &TcpStream) {
    // It fails only if the connection is gone already.
    let _ = SockRef::from(stream).set_linger(Some(Duration::ZERO));
}

/// The borrowed state with which an established TCP connection moves bytes during one turn of the event loop.
pub struct TcpRelayContext<'a> {
    /// The socket that is read in each direction.
    pub sources: PerDirection<&'a TcpStream>,
    pub flows: &'a mut PerDirection<TcpDirectionState>,
    pub sessions: &'a mut TlsSessions,
    /// Whether the client's bytes must stay in its socket, since they may turn out to begin a TLS handshake.
    pub is_client_held: bool,
    pub pipeline: &'a mut ConnectionFaultPipeline,
    pub proxy: &'a mut ProxyInstance,
    pub resources: &'a mut ProxyEventLoopResources,
}

impl TcpRelayContext<'_> {
    /// Moves bytes until the sockets have no more, or other connections are due a turn.
    pub fn run(&mut self) -> Result<NextProxyLinkAction, ProxiedConnectionClosed> {
        for _ in 0..MAX_READS_PER_TURN {
            let now = Instant::now();
            for direction in ProxyStreamDirection::BOTH {
                self.read(direction, now);
            }
            self.pipeline.advance(self.proxy, now);
            for direction in ProxyStreamDirection::BOTH {
                self.write(direction)?;
            }
            if self.flows.0.iter().all(|flow| flow.is_finished) {
                return Err(ProxiedConnectionClosed);
            } else if !ProxyStreamDirection::BOTH.into_iter().any(|direction| self.should_read(direction)) {
                return Ok(NextProxyLinkAction::WaitForEvent);
            }
        }
        Ok(NextProxyLinkAction::ServeAgain)
    }

    fn should_read(&self, direction: ProxyStreamDirection) -> bool {
        let flow = &self.flows[direction];
        let is_held = self.is_client_held && direction == ProxyStreamDirection::In;
        flow.can_read
            && !is_held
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
        let may_splice =
            is_passthrough && self.flows[direction].should_splice && self.sessions.0.iter().all(Option::is_none);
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
                if let Err(error) = &ended {
                    self.proxy.record_if_tls_failure(direction, error);
                }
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
        let ProxyEventLoopResources { buffer, plaintext, .. } = self.resources;
        let (may_have_more, bytes) = match &mut self.sessions[direction] {
            Some(session) => (session.read(self.sources[direction], buffer, plaintext)?, &plaintext[..]),
            None => self.sources[direction].read(buffer).map(|length| (length == buffer.len(), &buffer[..length]))?,
        };
        // A short read has emptied the socket, so there is no need for another read just to get `EAGAIN`.
        self.flows[direction].can_read = may_have_more || self.flows[direction].is_peer_closing;
        let length = bytes.len();
        if length > 0 && is_passthrough {
            let (sink, session) = (self.sources[direction.opposite()], &mut self.sessions[direction.opposite()]);
            let sent = send(direction, self.flows, self.proxy, || write_to(sink, session, bytes));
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
        let sink = self.sources[direction.opposite()];
        if let Some(mut pipe) = self.flows[direction].pipe.take() {
            while pipe.buffered_bytes > 0 && send(direction, self.flows, self.proxy, || pipe.drain_to(sink)) > 0 {}
            if pipe.buffered_bytes == 0 {
                self.resources.pipes.release(pipe);
            } else if !self.flows[direction].is_finished {
                self.flows[direction].pipe = Some(pipe);
                return Ok(());
            }
        }
        // A sender that was cut off without `close_notify` must look the same to the receiver.
        let is_eof_clean = self.sessions[direction].as_ref().is_none_or(|session| session.has_peer_closed);
        let output = &mut self.pipeline.chains[direction].output;
        let session = &mut self.sessions[direction.opposite()];
        loop {
            let item = output.front().map(|(item, _)| item);
            if let Some(session) = session {
                if item == Some(&ToxicStreamEvent::Close) || (item == Some(&ToxicStreamEvent::Eof) && is_eof_clean) {
                    session.close();
                }
                send(direction, self.flows, self.proxy, || session.flush(sink).map(|()| 0));
                if session.has_unsent_bytes() && !self.flows[direction].is_finished {
                    break;
                }
            }
            let Some(item) = item else { break };
            let used = match item {
                ToxicStreamEvent::Data(bytes) => {
                    match send(direction, self.flows, self.proxy, || write_to(sink, session, bytes)) {
                        0 if self.flows[direction].is_finished => bytes.len(),
                        0 => break,
                        sent => sent,
                    }
                }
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
        for (mut socket, session) in self.sources.0.into_iter().zip(&mut self.sessions.0) {
            if let Some(session) = session {
                session.close();
                // A peer that has no room for `close_notify` sees only the end of the connection.
                let _ = session.flush(socket);
            }
            // This fails only if the peer is gone already.
            let _ = socket.shutdown(Shutdown::Write);
            for _ in 0..MAX_DRAIN_BYTES / self.resources.buffer.len() {
                let Ok(1..) = socket.read(&mut self.resources.buffer) else { break };
            }
        }
        ProxiedConnectionClosed
    }
}

fn write_to(mut socket: &TcpStream, session: &mut Option<Box<TlsSession>>, bytes: &[u8]) -> io::Result<usize> {
    match session {
        Some(session) => session.write(socket, bytes),
        None => socket.write(bytes),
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
