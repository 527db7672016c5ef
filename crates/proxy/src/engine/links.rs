//! The life cycle of a link, which is a TCP connection or a UDP session: it is accepted, connected to the upstream
//! server, served and closed.

use super::instance::ProxyListenSocket;
use super::pipeline::ConnectionFaultPipeline;
use super::registry::{ProxiedClientConnection, ProxyLinkTransport, ProxyRegistry};
use super::resources::NextProxyLinkAction;
use super::{tcp, udp};
use interceptor::ProxyStreamDirection;
use mio::event::Event;
use std::io::ErrorKind;
use std::net::{SocketAddr, ToSocketAddrs};
use std::thread;
use std::time::{Duration, Instant};

/// How long to wait before accepting again after a failure, such as running out of file descriptors.
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(20);

/// Resolves an upstream's name, and returns its addresses with the first to try at the end. IPv4 is preferred, because
/// a server on `localhost` usually listens there and UDP cannot detect a wrong choice.
///
/// A failed lookup gives no addresses, which counts as a failed dial.
fn resolve_upstream(name: &str) -> Vec<SocketAddr> {
    let name = if name.starts_with(':') { format!("localhost{name}") } else { name.into() };
    let mut addresses: Vec<_> = name.to_socket_addrs().into_iter().flatten().collect();
    addresses.reverse();
    addresses.sort_by_key(SocketAddr::is_ipv4);
    addresses
}

impl ProxyRegistry {
    /// Accepts a batch of new connections or datagrams on a proxy's listener, and schedules another turn if more may be
    /// waiting.
    pub(super) fn accept(&mut self, key: usize) {
        for _ in 0..udp::MAX_DATAGRAMS_PER_TURN {
            let accepted = match self.entries.get(key).and_then(|proxy| proxy.listener.as_ref()) {
                Some(ProxyListenSocket::Tcp(listener)) => {
                    listener.accept().map(|(client, peer)| self.open_tcp_link(key, client, peer))
                }
                Some(ProxyListenSocket::Udp(socket)) => socket
                    .recv_from(&mut self.resources.buffer)
                    .map(|(length, peer)| self.receive_datagram(key, length, peer)),
                None => return,
            };
            match accepted.map_err(|error| error.kind()) {
                Ok(()) | Err(ErrorKind::ConnectionAborted) => {}
                Err(ErrorKind::WouldBlock) => return,
                Err(_) => return self.resources.schedule_accept(key, ACCEPT_RETRY_DELAY),
            }
        }
        self.resources.schedule_accept(key, Duration::ZERO);
    }

    fn open_tcp_link(&mut self, proxy: usize, mut client: mio::net::TcpStream, peer: SocketAddr) {
        if self.resources.register(&mut client, self.links.vacant_key(), ProxyStreamDirection::In).is_ok() {
            let pipeline = ConnectionFaultPipeline::new(&mut self.entries[proxy], peer.ip(), Instant::now());
            let connection = tcp::ProxiedTcpConnection::new(client, peer.ip(), pipeline, &self.entries[proxy].spec);
            self.add_link(proxy, ProxyLinkTransport::Tcp(connection));
        }
    }

    /// Passes the datagram in the shared read buffer to its client's session, which is created on first use.
    fn receive_datagram(&mut self, proxy: usize, length: usize, peer: SocketAddr) {
        if !self.entries[proxy].sessions.contains_key(&peer) {
            let now = Instant::now();
            let session = udp::UdpProxySession::new(
                peer,
                ConnectionFaultPipeline::new(&mut self.entries[proxy], peer.ip(), now),
                now,
            );
            self.entries[proxy].sessions.insert(peer, self.links.vacant_key());
            self.add_link(proxy, ProxyLinkTransport::Udp(session));
        }
        let proxy = &mut self.entries[proxy];
        if let Some(&key) = proxy.sessions.get(&peer)
            && let ProxyLinkTransport::Udp(session) = &mut self.links[key].transport
        {
            session.handle_datagram(ProxyStreamDirection::In, &self.resources.buffer[..length], proxy);
            self.resources.ready_links.push(key);
        }
    }

    /// Registers a new link, and starts to connect it to the upstream server.
    fn add_link(&mut self, proxy: usize, transport: ProxyLinkTransport) {
        self.resources.links_created += 1;
        let serial = self.resources.links_created;
        let upstream = self.entries[proxy].spec.upstream.clone();
        let key = self.links.insert(ProxiedClientConnection { proxy, serial, timer: None, transport });
        if let Ok(address) = upstream.parse() {
            return self.dial(key, serial, vec![address]);
        }
        // The name is resolved for each client, on a thread of its own so that a slow answer delays no other client.
        let engine = self.engine.clone();
        let look_up = move || {
            let addresses = resolve_upstream(&upstream);
            engine.send(move |proxies| proxies.dial(key, serial, addresses));
        };
        if thread::Builder::new().spawn(look_up).is_err() {
            self.dial(key, serial, Vec::new());
        }
    }

    /// Connects a link to the upstream server, unless the link was closed while the server's name was being resolved.
    fn dial(&mut self, key: usize, serial: u64, addresses: Vec<SocketAddr>) {
        let Some(link) = self.links.get_mut(key).filter(|link| link.serial == serial) else { return };
        let proxy = &mut self.entries[link.proxy];
        let next = match &mut link.transport {
            ProxyLinkTransport::Tcp(connection) => connection.dial(addresses, key, proxy, &self.resources),
            ProxyLinkTransport::Udp(session) => session.dial(addresses, key, proxy, &self.resources),
        };
        self.apply_link_action(key, next);
    }

    /// Notes that one of a link's sockets is ready, and queues the link for its turn.
    pub(super) fn record_event(&mut self, key: usize, direction: ProxyStreamDirection, event: &Event) {
        if let Some(ProxiedClientConnection { transport: ProxyLinkTransport::Tcp(connection), .. }) =
            self.links.get_mut(key)
        {
            connection.record_event(direction, event);
        }
        self.resources.ready_links.push(key);
    }

    /// Gives a link its turn to move bytes, and then updates its timer.
    pub(super) fn serve_link(&mut self, key: usize) {
        let Some(link) = self.links.get_mut(key) else { return };
        let proxy = &mut self.entries[link.proxy];
        let next = match &mut link.transport {
            ProxyLinkTransport::Tcp(connection) => connection.serve(key, proxy, &mut self.resources),
            ProxyLinkTransport::Udp(session) => session.serve(proxy, &mut self.resources),
        };
        let due = link.pipeline().next_due;
        self.resources.timers.reschedule(key, std::mem::replace(&mut link.timer, due), due);
        self.apply_link_action(key, next);
    }

    fn apply_link_action(&mut self, key: usize, next: NextProxyLinkAction) {
        match next {
            NextProxyLinkAction::WaitForEvent => {}
            NextProxyLinkAction::ServeAgain => self.resources.ready_links.push(key),
            NextProxyLinkAction::Close => self.close_link(key),
        }
    }

    pub(super) fn close_link(&mut self, key: usize) {
        let link = self.links.remove(key);
        self.resources.timers.reschedule(key, link.timer, None);
        if let ProxyLinkTransport::Udp(session) = link.transport {
            self.entries[link.proxy].sessions.remove(&session.peer);
        }
    }

    pub(super) fn link_keys(&self, proxy: usize) -> Vec<usize> {
        self.links.iter().filter(|(_, link)| link.proxy == proxy).map(|(key, _)| key).collect()
    }

    /// Applies a change in a proxy's toxics or rules to its open links.
    pub(super) fn refresh_links(&mut self, proxy: usize) {
        for key in self.link_keys(proxy) {
            self.links[key].pipeline().sync_toxics(&self.entries[proxy], Instant::now());
            self.serve_link(key);
        }
    }
}
