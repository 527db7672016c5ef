//! The server's sockets. It never blocks, so that its owner can wait for them together with others.

use crate::answer::{DnsQuery, address_record};
use crate::faults::{DnsFaultAction, DnsFaults};
use simple_dns::RCODE;
use std::collections::HashMap;
use std::io;
use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Instant;

const MAX_DATAGRAM_BYTES: usize = 4096;
/// How many datagrams are read from a socket before the owner's other work has its turn.
const MAX_DATAGRAMS_PER_TURN: usize = 64;
/// The most queries that wait for their delay. Any more are lost, as they would be at a server that is that slow.
const MAX_DELAYED_QUERIES: usize = 1 << 14;

/// Where the right answers come from.
pub enum DnsAnswerSource {
    /// A table of names and their addresses.
    Hosts(Vec<(String, Ipv4Addr)>),
    /// A socket that is connected to another server.
    Upstream(UdpSocket),
}

/// A query whose fate has been decided.
struct DecidedQuery {
    bytes: Vec<u8>,
    client: SocketAddr,
    action: Option<DnsFaultAction>,
    due: Instant,
}

/// A query that waits for the answer of another server.
struct ForwardedQuery {
    /// The query as its client sent it.
    bytes: Vec<u8>,
    client: SocketAddr,
}

/// A DNS server on a UDP socket.
pub struct DnsServer {
    listener: UdpSocket,
    source: DnsAnswerSource,
    /// The domains that the clients append to the names which they look up.
    search_domains: Vec<String>,
    waiting: Vec<DecidedQuery>,
    /// The queries that were forwarded, by their new IDs. Clients may use the same IDs.
    forwarded: HashMap<u16, ForwardedQuery>,
    last_id: u16,
}

impl DnsServer {
    pub fn new(listener: UdpSocket, source: DnsAnswerSource, search_domains: Vec<String>) -> io::Result<Self> {
        listener.set_nonblocking(true)?;
        if let DnsAnswerSource::Upstream(socket) = &source {
            socket.set_nonblocking(true)?;
        }
        Ok(Self { listener, source, search_domains, waiting: Vec::new(), forwarded: HashMap::new(), last_id: 0 })
    }

    fn upstream(&self) -> Option<&UdpSocket> {
        if let DnsAnswerSource::Upstream(socket) = &self.source { Some(socket) } else { None }
    }

    /// The sockets for which [`Self::serve`] has work when they are readable.
    pub fn sockets(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        [&self.listener].into_iter().chain(self.upstream()).map(AsFd::as_fd)
    }

    /// When the next delayed query is to be answered.
    pub fn next_due(&self) -> Option<Instant> {
        self.waiting.iter().map(|query| query.due).min()
    }

    /// Reads the queries and the answers that have arrived, and handles those that are due.
    pub fn serve(&mut self, faults: &mut DnsFaults) {
        let (mut buffer, now) = ([0; MAX_DATAGRAM_BYTES], Instant::now());
        for _ in 0..MAX_DATAGRAMS_PER_TURN {
            let Ok((length, client)) = self.listener.recv_from(&mut buffer) else { break };
            let Some(DnsQuery { name, .. }) = DnsQuery::parse(&buffer[..length]) else { continue };
            let short_names =
                self.search_domains.iter().filter_map(|domain| name.strip_suffix(domain)?.strip_suffix('.'));
            let fate = faults.decide(&[&*name].into_iter().chain(short_names).collect::<Vec<_>>());
            if fate.delay.is_zero() || self.waiting.len() < MAX_DELAYED_QUERIES {
                let bytes = buffer[..length].into();
                self.waiting.push(DecidedQuery { bytes, client, action: fate.action, due: now + fate.delay });
            }
        }
        for query in self.waiting.extract_if(.., |query| query.due <= now).collect::<Vec<_>>() {
            let client = query.client;
            if let Some(answer) = self.answer_or_forward(query) {
                self.send(&answer, client);
            }
        }
        for _ in 0..MAX_DATAGRAMS_PER_TURN {
            let length = match self.upstream().map(|socket| socket.recv(&mut buffer)) {
                Some(Ok(length)) => length,
                Some(Err(error)) if error.kind() != io::ErrorKind::WouldBlock => return self.fail_forwarded(),
                _ => break,
            };
            let Some(id) = buffer[..length].first_chunk_mut() else { continue };
            if let Some(ForwardedQuery { bytes, client }) = self.forwarded.remove(&u16::from_be_bytes(*id)) {
                id.copy_from_slice(&bytes[..2]);
                self.send(&buffer[..length], client);
            }
        }
    }

    /// Fails the queries that wait for a server which cannot be reached. Their clients then turn to their next server
    /// at once, as the ICMP error would have made them do.
    fn fail_forwarded(&mut self) {
        for ForwardedQuery { bytes, client } in std::mem::take(&mut self.forwarded).into_values() {
            if let Some(answer) = DnsQuery::parse(&bytes).and_then(|query| query.answer(RCODE::ServerFailure, None)) {
                self.send(&answer, client);
            }
        }
    }

    fn answer_or_forward(&mut self, DecidedQuery { bytes, client, action, .. }: DecidedQuery) -> Option<Vec<u8>> {
        let query = DnsQuery::parse(&bytes)?;
        match (action, &self.source) {
            (Some(DnsFaultAction::NoSuchName), _) => query.answer(RCODE::NameError, None),
            (Some(DnsFaultAction::ServerFailure), _) => query.answer(RCODE::ServerFailure, None),
            (Some(DnsFaultAction::NoAnswer), _) => None,
            (Some(DnsFaultAction::Address(address)), _) => query.answer(RCODE::NoError, Some(address_record(address))),
            (_, DnsAnswerSource::Hosts(hosts)) => query.answer_from(hosts),
            (_, DnsAnswerSource::Upstream(socket)) => {
                self.last_id = self.last_id.wrapping_add(1);
                self.forwarded.insert(self.last_id, ForwardedQuery { bytes: bytes.clone(), client });
                // A query that cannot be sent would have failed without this server too.
                if socket.send(&[&self.last_id.to_be_bytes(), bytes.get(2..)?].concat()).is_err() {
                    self.fail_forwarded();
                }
                None
            }
        }
    }

    fn send(&self, answer: &[u8], client: SocketAddr) {
        // A client that gets no answer asks again, as it has to with UDP.
        let _ = self.listener.send_to(answer, client);
    }
}
