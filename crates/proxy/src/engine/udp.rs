//! One client of a UDP proxy. It has a socket of its own to the server, by which replies find their way back.

use super::course::Course;
use super::proxies::{Listener, Proxy};
use super::{Next, Tools};
use crate::toxics::Item;
use crate::way::Way;
use mio::net::UdpSocket;
use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::{Duration, Instant};

/// A client that has been silent for so long is forgotten.
const IDLE: Duration = Duration::from_secs(120);
/// So many datagrams, and then the others have their turn.
pub const TURN: usize = 64;

pub struct Session {
    pub peer: SocketAddr,
    server: Option<UdpSocket>,
    forget_at: Instant,
    pub course: Course,
}

impl Session {
    pub fn new(peer: SocketAddr, course: Course, now: Instant) -> Self {
        Self { peer, server: None, forget_at: now + IDLE, course }
    }

    pub fn dial(&mut self, addresses: Vec<SocketAddr>, key: usize, proxy: &mut Proxy, tools: &Tools) -> Next {
        let connect = |address: &SocketAddr| -> io::Result<UdpSocket> {
            let any = if address.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
            let mut socket = UdpSocket::bind(SocketAddr::new(any, 0))?;
            socket.connect(*address).and_then(|()| tools.watch(&mut socket, key, Way::Out)).map(|()| socket)
        };
        self.server = addresses.iter().rev().find_map(|address| connect(address).ok());
        proxy.traffic.failed_dials += u64::from(self.server.is_none());
        if self.server.is_some() { Next::Again } else { Next::Close }
    }

    /// A datagram for which there is no room is lost, as it would be in a router.
    pub fn accept(&mut self, way: Way, datagram: &[u8], proxy: &mut Proxy) {
        let now = Instant::now();
        proxy.traffic.received[way] += datagram.len() as u64;
        // The timer is not moved for every datagram.
        if self.forget_at < now + IDLE {
            self.forget_at = now + IDLE + Duration::from_secs(1);
        }
        if self.course.has_room(way) {
            self.course.feed(way, datagram, proxy, now);
            self.flush(proxy, now);
        } else {
            proxy.traffic.lost_datagrams += 1;
        }
    }

    pub fn serve(&mut self, proxy: &mut Proxy, tools: &mut Tools) -> Next {
        let mut next = Next::Again;
        for _ in 0..TURN {
            match self.server.as_ref().map_or(Err(ErrorKind::WouldBlock.into()), |it| it.recv(&mut tools.buffer)) {
                Ok(length) => self.accept(Way::Out, &tools.buffer[..length], proxy),
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    next = Next::Wait;
                    break;
                }
                // No server was listening, which UDP's clients learn by its silence.
                Err(_) => {}
            }
        }
        let now = Instant::now();
        self.flush(proxy, now);
        if self.course.next_due.is_none() && self.forget_at <= now {
            return Next::Close;
        }
        self.course.next_due.get_or_insert(self.forget_at);
        next
    }

    fn flush(&mut self, proxy: &mut Proxy, now: Instant) {
        self.course.advance(proxy, now);
        let (Some(server), Some(Listener::Udp(listener))) = (&self.server, &proxy.listener) else { return };
        for way in Way::BOTH {
            while let Some((item, _)) = self.course.chains[way].output.take(usize::MAX) {
                // There is nothing to close. A toxic that would have goes on dropping.
                let Item::Data(datagram) = item else { continue };
                match if way == Way::In { server.send(&datagram) } else { listener.send_to(&datagram, self.peer) } {
                    Ok(length) => proxy.traffic.sent[way] += length as u64,
                    Err(_) => proxy.traffic.lost_datagrams += 1,
                }
            }
        }
    }
}
