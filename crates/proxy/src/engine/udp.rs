//! One client of a UDP proxy. Each client gets a separate socket to the server, which tells the proxy whom a reply is
//! for.

use super::instance::{ProxyInstance, ProxyListenSocket};
use super::pipeline::ConnectionFaultPipeline;
use super::resources::{NextProxyLinkAction, ProxyEventLoopResources};
use crate::toxics::ToxicStreamEvent;
use interceptor::ProxyStreamDirection;
use mio::net::UdpSocket;
use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::{Duration, Instant};

/// A UDP session is closed after this long without a datagram.
const IDLE_TIMEOUT: Duration = Duration::from_secs(120);
/// How many datagrams or new connections one socket may handle before the others get their turn.
pub const MAX_DATAGRAMS_PER_TURN: usize = 64;

/// The state of one client of a UDP proxy: its address, its socket to the server, and its faults.
pub struct UdpProxySession {
    pub peer: SocketAddr,
    server: Option<UdpSocket>,
    expires_at: Instant,
    pub pipeline: ConnectionFaultPipeline,
}

impl UdpProxySession {
    pub fn new(peer: SocketAddr, pipeline: ConnectionFaultPipeline, now: Instant) -> Self {
        Self { peer, server: None, expires_at: now + IDLE_TIMEOUT, pipeline }
    }

    /// Opens a socket to the server, trying `addresses` from the end.
    pub fn dial(
        &mut self,
        addresses: Vec<SocketAddr>,
        key: usize,
        proxy: &mut ProxyInstance,
        resources: &ProxyEventLoopResources,
    ) -> NextProxyLinkAction {
        let connect = |address: &SocketAddr| -> io::Result<UdpSocket> {
            let any = if address.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
            let mut socket = UdpSocket::bind(SocketAddr::new(any, 0))?;
            socket.connect(*address)?;
            resources.register(&mut socket, key, ProxyStreamDirection::Out)?;
            Ok(socket)
        };
        self.server = addresses.iter().rev().find_map(|address| connect(address).ok());
        proxy.traffic.failed_dials += u64::from(self.server.is_none());
        if self.server.is_some() { NextProxyLinkAction::ServeAgain } else { NextProxyLinkAction::Close }
    }

    /// Passes a datagram through the pipeline. If the pipeline is full, the datagram is lost, as it would be in a
    /// router.
    pub fn handle_datagram(&mut self, direction: ProxyStreamDirection, datagram: &[u8], proxy: &mut ProxyInstance) {
        let now = Instant::now();
        proxy.traffic.received[direction] += datagram.len() as u64;
        // The extra second saves rescheduling the timer for every datagram.
        if self.expires_at < now + IDLE_TIMEOUT {
            self.expires_at = now + IDLE_TIMEOUT + Duration::from_secs(1);
        }
        if self.pipeline.has_capacity(direction) {
            self.pipeline.feed(direction, datagram, proxy, now);
            self.flush(proxy, now);
        } else {
            proxy.traffic.lost_datagrams += 1;
        }
    }

    /// Runs the session's turn: receives the server's datagrams, sends what is due, and checks for expiry.
    pub fn serve(&mut self, proxy: &mut ProxyInstance, resources: &mut ProxyEventLoopResources) -> NextProxyLinkAction {
        let mut next = NextProxyLinkAction::ServeAgain;
        for _ in 0..MAX_DATAGRAMS_PER_TURN {
            let received = match &self.server {
                Some(server) => server.recv(&mut resources.buffer),
                None => Err(ErrorKind::WouldBlock.into()),
            };
            match received {
                Ok(length) => self.handle_datagram(ProxyStreamDirection::Out, &resources.buffer[..length], proxy),
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    next = NextProxyLinkAction::WaitForEvent;
                    break;
                }
                // No server was listening. A UDP client learns that from the lack of a reply.
                Err(_) => {}
            }
        }
        let now = Instant::now();
        self.flush(proxy, now);
        if self.pipeline.next_due.is_none() && self.expires_at <= now {
            return NextProxyLinkAction::Close;
        }
        self.pipeline.next_due.get_or_insert(self.expires_at);
        next
    }

    fn flush(&mut self, proxy: &mut ProxyInstance, now: Instant) {
        self.pipeline.advance(proxy, now);
        let (Some(server), Some(ProxyListenSocket::Udp(listener))) = (&self.server, &proxy.listener) else { return };
        for direction in ProxyStreamDirection::BOTH {
            while let Some((item, _)) = self.pipeline.chains[direction].output.take(usize::MAX) {
                // UDP has no connection to close. A toxic that would have closed it keeps dropping datagrams.
                let ToxicStreamEvent::Data(datagram) = item else { continue };
                let sent = match direction {
                    ProxyStreamDirection::In => server.send(&datagram),
                    ProxyStreamDirection::Out => listener.send_to(&datagram, self.peer),
                };
                match sent {
                    Ok(length) => proxy.traffic.sent[direction] += length as u64,
                    Err(_) => proxy.traffic.lost_datagrams += 1,
                }
            }
        }
    }
}
