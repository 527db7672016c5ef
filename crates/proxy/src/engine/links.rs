//! The life of a link, which is a TCP connection or a UDP client: accepted, dialled, served and closed.

use super::course::Course;
use super::proxies::{Listener, Proxies};
use super::{Next, tcp, udp};
use crate::way::Way;
use mio::event::Event;
use std::io::ErrorKind;
use std::net::{SocketAddr, ToSocketAddrs};
use std::thread;
use std::time::{Duration, Instant};

/// Before accepting again, when there are no descriptors left.
const PAUSE: Duration = Duration::from_millis(20);

enum Sockets {
    Tcp(tcp::Connection),
    Udp(udp::Session),
}

pub struct Link {
    proxy: usize,
    /// Keys are used again, and this is not.
    serial: u64,
    timer: Option<Instant>,
    sockets: Sockets,
}

impl Link {
    fn course(&mut self) -> &mut Course {
        match &mut self.sockets {
            Sockets::Tcp(connection) => &mut connection.course,
            Sockets::Udp(session) => &mut session.course,
        }
    }
}

/// Last first. IPv4 is preferred, because a server on `localhost` most often listens there, and UDP cannot try.
fn resolve(name: &str) -> Vec<SocketAddr> {
    let name = if name.starts_with(':') { format!("localhost{name}") } else { name.into() };
    let mut addresses: Vec<_> = name.to_socket_addrs().into_iter().flatten().collect();
    addresses.reverse();
    addresses.sort_by_key(SocketAddr::is_ipv4);
    addresses
}

impl Proxies {
    pub(super) fn accept(&mut self, key: usize) {
        for _ in 0..udp::TURN {
            let accepted = match self.all.get(key).and_then(|proxy| proxy.listener.as_ref()) {
                Some(Listener::Tcp(listener)) => listener.accept().map(|(client, peer)| self.open(key, client, peer)),
                Some(Listener::Udp(socket)) => {
                    socket.recv_from(&mut self.tools.buffer).map(|(length, peer)| self.receive(key, length, peer))
                }
                None => return,
            };
            match accepted.map_err(|error| error.kind()) {
                Ok(()) | Err(ErrorKind::ConnectionAborted) => {}
                Err(ErrorKind::WouldBlock) => return,
                Err(_) => return self.tools.accept_again(key, PAUSE),
            }
        }
        self.tools.accept_again(key, Duration::ZERO);
    }

    fn open(&mut self, proxy: usize, mut client: mio::net::TcpStream, peer: SocketAddr) {
        if self.tools.watch(&mut client, self.links.vacant_key(), Way::In).is_ok() {
            let course = Course::new(&mut self.all[proxy], peer.ip(), Instant::now());
            self.add(proxy, Sockets::Tcp(tcp::Connection::new(client, peer.ip(), course)));
        }
    }

    fn receive(&mut self, proxy: usize, length: usize, peer: SocketAddr) {
        if !self.all[proxy].sessions.contains_key(&peer) {
            let now = Instant::now();
            let session = udp::Session::new(peer, Course::new(&mut self.all[proxy], peer.ip(), now), now);
            self.all[proxy].sessions.insert(peer, self.links.vacant_key());
            self.add(proxy, Sockets::Udp(session));
        }
        let proxy = &mut self.all[proxy];
        if let Some(&key) = proxy.sessions.get(&peer)
            && let Sockets::Udp(session) = &mut self.links[key].sockets
        {
            session.accept(Way::In, &self.tools.buffer[..length], proxy);
            self.tools.ready.push(key);
        }
    }

    fn add(&mut self, proxy: usize, sockets: Sockets) {
        self.tools.links_made += 1;
        let (serial, upstream) = (self.tools.links_made, self.all[proxy].spec.upstream.clone());
        let key = self.links.insert(Link { proxy, serial, timer: None, sockets });
        if let Ok(address) = upstream.parse() {
            return self.dial(key, serial, vec![address]);
        }
        // A name is looked up for each client, and a slow answer must hold up no other.
        let engine = self.tools.engine.clone();
        let look_up = move || {
            let addresses = resolve(&upstream);
            engine.send(move |proxies| proxies.dial(key, serial, addresses));
        };
        if thread::Builder::new().spawn(look_up).is_err() {
            self.dial(key, serial, Vec::new());
        }
    }

    fn dial(&mut self, key: usize, serial: u64, addresses: Vec<SocketAddr>) {
        let Some(link) = self.links.get_mut(key).filter(|link| link.serial == serial) else { return };
        let proxy = &mut self.all[link.proxy];
        let next = match &mut link.sockets {
            Sockets::Tcp(connection) => connection.dial(addresses, key, proxy, &self.tools),
            Sockets::Udp(session) => session.dial(addresses, key, proxy, &self.tools),
        };
        self.follow(key, next);
    }

    pub(super) fn note(&mut self, key: usize, way: Way, event: &Event) {
        if let Some(Link { sockets: Sockets::Tcp(connection), .. }) = self.links.get_mut(key) {
            connection.note(way, event);
        }
        self.tools.ready.push(key);
    }

    pub(super) fn serve(&mut self, key: usize) {
        let Some(link) = self.links.get_mut(key) else { return };
        let proxy = &mut self.all[link.proxy];
        let next = match &mut link.sockets {
            Sockets::Tcp(connection) => connection.serve(key, proxy, &mut self.tools),
            Sockets::Udp(session) => session.serve(proxy, &mut self.tools),
        };
        let due = link.course().next_due;
        self.tools.timers.change(key, std::mem::replace(&mut link.timer, due), due);
        self.follow(key, next);
    }

    fn follow(&mut self, key: usize, next: Next) {
        match next {
            Next::Wait => {}
            Next::Again => self.tools.ready.push(key),
            Next::Close => self.close(key),
        }
    }

    pub(super) fn close(&mut self, key: usize) {
        let link = self.links.remove(key);
        self.tools.timers.change(key, link.timer, None);
        if let Sockets::Udp(session) = link.sockets {
            self.all[link.proxy].sessions.remove(&session.peer);
        }
    }

    pub(super) fn links_of(&self, proxy: usize) -> Vec<usize> {
        self.links.iter().filter(|(_, link)| link.proxy == proxy).map(|(key, _)| key).collect()
    }

    /// Brings the proxy's links into line with its toxics and rules.
    pub(super) fn refresh(&mut self, proxy: usize) {
        for key in self.links_of(proxy) {
            self.links[key].course().take_toxics(&self.all[proxy], Instant::now());
            self.serve(key);
        }
    }
}
