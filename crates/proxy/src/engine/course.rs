//! All that bytes go through between two sockets: a conversation, if the protocol is known, and then the toxics.

use super::proxies::Proxy;
use crate::codecs::{LARGEST, Output, Protocol, datagrams, wrap_datagram};
use crate::conversation::{Conversation, Setting};
use crate::toxics::{Chain, Item};
use crate::way::{Way, Ways};
use bytes::Bytes;
use std::net::IpAddr;
use std::time::Instant;

/// No more is read while rules delay this much.
const MOST_DELAYED: usize = 4 << 20;

pub struct Course {
    /// Among its proxy's connections.
    number: u64,
    conversation: Option<Box<Conversation>>,
    pub chains: Ways<Chain>,
    /// How each sender has finished, while the conversation still holds its last messages.
    endings: Ways<Option<Item>>,
    pub next_due: Option<Instant>,
}

impl Course {
    pub fn new(proxy: &mut Proxy, peer: IpAddr, now: Instant) -> Self {
        proxy.traffic.connections += 1;
        let conversation = proxy.spec.protocol.map(|protocol| Conversation::new(protocol, peer).into());
        let (chains, endings) = Default::default();
        let mut course = Self { number: proxy.traffic.connections, conversation, chains, endings, next_due: None };
        course.take_toxics(proxy, now);
        course
    }

    pub fn take_toxics(&mut self, proxy: &Proxy, now: Instant) {
        for way in Way::BOTH {
            let toxics = proxy.toxics.iter().filter(|toxic| toxic.way == way);
            self.chains[way].set_toxics(toxics, proxy.seed, self.number, now);
        }
    }

    /// Whether nothing needs to see the bytes.
    pub fn is_clear(&self, way: Way) -> bool {
        self.conversation.is_none() && self.chains[way].is_clear()
    }

    pub fn has_room(&self, way: Way) -> bool {
        // Requests can make the proxy answer. Only such answers can pile up beyond the largest frame.
        let can_answer = || self.chains[way.back()].backlog() < 3 * LARGEST;
        self.chains[way].has_room()
            && self.conversation.as_ref().is_none_or(|it| it.backlog(way) < MOST_DELAYED && can_answer())
    }

    pub fn feed(&mut self, way: Way, bytes: &[u8], proxy: &mut Proxy, now: Instant) {
        match proxy.spec.protocol {
            None => self.chains[way].push(Item::Data(Bytes::copy_from_slice(bytes)), now),
            Some(Protocol::Datagram) => self.converse(proxy, now, |it, with| it.feed(way, &wrap_datagram(bytes), with)),
            Some(_) => self.converse(proxy, now, |it, with| it.feed(way, bytes, with)),
        }
    }

    pub fn end(&mut self, way: Way, ending: Item, proxy: &mut Proxy, now: Instant) {
        self.endings[way] = Some(ending);
        self.converse(proxy, now, |conversation, setting| conversation.end(way, setting));
    }

    /// Brings all that is due to the chains' outputs.
    pub fn advance(&mut self, proxy: &mut Proxy, now: Instant) {
        self.converse(proxy, now, Conversation::advance);
        self.next_due = self.conversation.as_ref().and_then(|conversation| conversation.next_due());
        for way in Way::BOTH {
            let is_drained = |_: &mut Item| self.conversation.as_ref().is_none_or(|it| it.is_drained(way));
            if let Some(ending) = self.endings[way].take_if(is_drained) {
                self.chains[way].push(ending, now);
            }
            let due = self.chains[way].advance(now, !proxy.spec.is_udp());
            self.next_due = self.next_due.into_iter().chain(due).min();
        }
    }

    fn converse(&mut self, proxy: &mut Proxy, now: Instant, step: impl FnOnce(&mut Conversation, &mut Setting)) {
        let Some(conversation) = &mut self.conversation else { return };
        let (mut output, was_closed) = (Output::default(), conversation.must_close);
        step(conversation, &mut Setting { now, rules: &proxy.rules, traffic: &mut proxy.traffic, output: &mut output });
        for (chain, bytes) in self.chains.0.iter_mut().zip(output.0).filter(|(_, bytes)| !bytes.is_empty()) {
            if proxy.spec.is_udp() {
                datagrams(&bytes).for_each(|datagram| chain.push(Item::Data(Bytes::copy_from_slice(datagram)), now));
            } else {
                chain.push(Item::Data(bytes.into()), now);
            }
        }
        if conversation.must_close && !was_closed {
            self.chains[Way::Out].push(Item::Close, now);
        }
    }
}
