//! All that bytes go through between two sockets: a conversation, if the protocol is known, and then the toxics.

use super::proxies::ProxyInstance;
use crate::codecs::{CodecOutputBuffers, MAX_BUFFERED_BYTES, ProxyProtocol, split_datagrams, wrap_datagram};
use crate::direction::{PerDirection, StreamDirection};
use crate::interceptor::{InterceptorContext, MessageInterceptor};
use crate::toxics::{ByteStreamEvent, ToxicChain};
use bytes::Bytes;
use std::net::IpAddr;
use std::time::Instant;

/// No more is read while rules delay this much.
const MAX_DELAYED_BYTES: usize = 4 << 20;

pub struct ConnectionFaultPipeline {
    /// Among its proxy's connections.
    connection_number: u64,
    interceptor: Option<Box<MessageInterceptor>>,
    pub chains: PerDirection<ToxicChain>,
    /// How each sender has finished, while the conversation still holds its last messages.
    pending_ends: PerDirection<Option<ByteStreamEvent>>,
    pub next_due: Option<Instant>,
}

impl ConnectionFaultPipeline {
    pub fn new(proxy: &mut ProxyInstance, peer: IpAddr, now: Instant) -> Self {
        proxy.traffic.connections += 1;
        let interceptor = proxy.spec.protocol.map(|protocol| MessageInterceptor::new(protocol, peer).into());
        let (chains, endings) = Default::default();
        let mut pipeline = Self {
            connection_number: proxy.traffic.connections,
            interceptor,
            chains,
            pending_ends: endings,
            next_due: None,
        };
        pipeline.sync_toxics(proxy, now);
        pipeline
    }

    pub fn sync_toxics(&mut self, proxy: &ProxyInstance, now: Instant) {
        for direction in StreamDirection::BOTH {
            let toxics = proxy.toxics.iter().filter(|toxic| toxic.direction == direction);
            self.chains[direction].set_toxics(toxics, proxy.seed, self.connection_number, now);
        }
    }

    /// Whether nothing needs to see the bytes.
    pub fn is_passthrough(&self, direction: StreamDirection) -> bool {
        self.interceptor.is_none() && self.chains[direction].is_passthrough()
    }

    pub fn has_capacity(&self, direction: StreamDirection) -> bool {
        // Requests can make the proxy answer. Only such answers can pile up beyond the largest frame.
        let can_answer = || self.chains[direction.opposite()].backlog() < 3 * MAX_BUFFERED_BYTES;
        self.chains[direction].has_capacity()
            && self.interceptor.as_ref().is_none_or(|interceptor| interceptor.backlog(direction) < MAX_DELAYED_BYTES && can_answer())
    }

    pub fn feed(&mut self, direction: StreamDirection, bytes: &[u8], proxy: &mut ProxyInstance, now: Instant) {
        match proxy.spec.protocol {
            None => self.chains[direction].push(ByteStreamEvent::Data(Bytes::copy_from_slice(bytes)), now),
            Some(ProxyProtocol::Datagram) => {
                self.run_interceptor(proxy, now, |interceptor, context| interceptor.feed(direction, &wrap_datagram(bytes), context))
            }
            Some(_) => self.run_interceptor(proxy, now, |interceptor, context| interceptor.feed(direction, bytes, context)),
        }
    }

    pub fn end(
        &mut self,
        direction: StreamDirection,
        ending: ByteStreamEvent,
        proxy: &mut ProxyInstance,
        now: Instant,
    ) {
        self.pending_ends[direction] = Some(ending);
        self.run_interceptor(proxy, now, |interceptor, context| interceptor.end(direction, context));
    }

    /// Brings all that is due to the chains' outputs.
    pub fn advance(&mut self, proxy: &mut ProxyInstance, now: Instant) {
        self.run_interceptor(proxy, now, MessageInterceptor::advance);
        self.next_due = self.interceptor.as_ref().and_then(|interceptor| interceptor.next_due());
        for direction in StreamDirection::BOTH {
            let is_drained =
                |_: &mut ByteStreamEvent| self.interceptor.as_ref().is_none_or(|interceptor| interceptor.is_drained(direction));
            if let Some(ending) = self.pending_ends[direction].take_if(is_drained) {
                self.chains[direction].push(ending, now);
            }
            let due = self.chains[direction].advance(now, !proxy.spec.is_udp());
            self.next_due = self.next_due.into_iter().chain(due).min();
        }
    }

    fn run_interceptor(
        &mut self,
        proxy: &mut ProxyInstance,
        now: Instant,
        step: impl FnOnce(&mut MessageInterceptor, &mut InterceptorContext),
    ) {
        let Some(interceptor) = &mut self.interceptor else { return };
        let (mut output, was_closed) = (CodecOutputBuffers::default(), interceptor.must_close);
        step(
            interceptor,
            &mut InterceptorContext { now, rules: &proxy.rules, traffic: &mut proxy.traffic, output: &mut output },
        );
        for (chain, bytes) in self.chains.0.iter_mut().zip(output.0).filter(|(_, bytes)| !bytes.is_empty()) {
            if proxy.spec.is_udp() {
                split_datagrams(&bytes)
                    .for_each(|datagram| chain.push(ByteStreamEvent::Data(Bytes::copy_from_slice(datagram)), now));
            } else {
                chain.push(ByteStreamEvent::Data(bytes.into()), now);
            }
        }
        if interceptor.must_close && !was_closed {
            self.chains[StreamDirection::Out].push(ByteStreamEvent::Close, now);
        }
    }
}
