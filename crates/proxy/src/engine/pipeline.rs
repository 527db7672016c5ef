//! The path of bytes between a link's two sockets: the message interceptor, if the proxy has a protocol, and then the
//! toxics.

use super::instance::ProxyInstance;
use crate::toxics::{ToxicChain, ToxicSelectionKey, ToxicStreamEvent};
use bytes::Bytes;
use interceptor::{
    CodecOutputBuffers, InterceptorContext, MAX_BUFFERED_BYTES, MessageInterceptor, PerDirection, ProxyProtocol,
    ProxyStreamDirection, split_datagrams, wrap_datagram,
};
use std::net::IpAddr;
use std::time::Instant;

/// The proxy stops reading from a socket while rules are delaying this many of its bytes.
const MAX_DELAYED_BYTES: usize = 4 << 20;

/// The stages that inject faults into one connection: a message interceptor, and a chain of toxics for each direction.
pub struct ConnectionFaultPipeline {
    pub selection_key: ToxicSelectionKey,
    interceptor: Option<Box<MessageInterceptor>>,
    pub chains: PerDirection<ToxicChain>,
    /// The EOF or reset of each sender, held back until the interceptor has released that sender's last messages.
    pending_ends: PerDirection<Option<ToxicStreamEvent>>,
    /// When the pipeline next has something to release.
    pub next_due: Option<Instant>,
}

impl ConnectionFaultPipeline {
    pub fn new(proxy: &mut ProxyInstance, peer: IpAddr, now: Instant) -> Self {
        proxy.traffic.connections += 1;
        let interceptor = proxy.spec.protocol.map(|protocol| MessageInterceptor::new(protocol, peer).into());
        let mut pipeline = Self {
            selection_key: ToxicSelectionKey { seed: proxy.seed, connection_number: proxy.traffic.connections, peer },
            interceptor,
            chains: PerDirection::default(),
            pending_ends: PerDirection::default(),
            next_due: None,
        };
        pipeline.sync_toxics(proxy, now);
        pipeline
    }

    /// Updates both chains to match the proxy's current toxics.
    pub fn sync_toxics(&mut self, proxy: &ProxyInstance, now: Instant) {
        for direction in ProxyStreamDirection::BOTH {
            let toxics = proxy.toxics.iter().filter(|toxic| toxic.direction == direction);
            self.chains[direction].set_toxics(toxics, self.selection_key, now);
        }
    }

    /// Returns whether bytes in this direction can bypass the pipeline, because no rule or toxic has to see them.
    pub fn is_passthrough(&self, direction: ProxyStreamDirection) -> bool {
        self.interceptor.is_none() && self.chains[direction].is_passthrough()
    }

    /// Returns whether more may be read in this direction. This is how backpressure reaches the sender.
    pub fn has_capacity(&self, direction: ProxyStreamDirection) -> bool {
        // A request can make the proxy itself reply. Only those replies can pile up beyond the size of the largest
        // frame.
        let can_answer = || self.chains[direction.opposite()].backlog() < 3 * MAX_BUFFERED_BYTES;
        self.chains[direction].has_capacity()
            && self
                .interceptor
                .as_ref()
                .is_none_or(|interceptor| interceptor.backlog(direction) < MAX_DELAYED_BYTES && can_answer())
    }

    /// Passes newly read bytes, or one datagram, into the pipeline.
    pub fn feed(&mut self, direction: ProxyStreamDirection, bytes: &[u8], proxy: &mut ProxyInstance, now: Instant) {
        match proxy.spec.protocol {
            None => self.chains[direction].push(ToxicStreamEvent::Data(Bytes::copy_from_slice(bytes)), now),
            Some(ProxyProtocol::Datagram) => self.run_interceptor(proxy, now, |interceptor, context| {
                interceptor.feed(direction, &wrap_datagram(bytes), context)
            }),
            Some(_) => {
                self.run_interceptor(proxy, now, |interceptor, context| interceptor.feed(direction, bytes, context))
            }
        }
    }

    /// Records that the sender in this direction has closed or reset its connection.
    pub fn end(
        &mut self,
        direction: ProxyStreamDirection,
        ending: ToxicStreamEvent,
        proxy: &mut ProxyInstance,
        now: Instant,
    ) {
        self.pending_ends[direction] = Some(ending);
        self.run_interceptor(proxy, now, |interceptor, context| interceptor.end(direction, context));
    }

    /// Moves everything that is due to the chains' output queues, and updates `next_due`.
    pub fn advance(&mut self, proxy: &mut ProxyInstance, now: Instant) {
        self.run_interceptor(proxy, now, MessageInterceptor::advance);
        self.next_due = self.interceptor.as_ref().and_then(|interceptor| interceptor.next_due());
        for direction in ProxyStreamDirection::BOTH {
            let is_drained = |_: &mut ToxicStreamEvent| {
                self.interceptor.as_ref().is_none_or(|interceptor| interceptor.is_drained(direction))
            };
            if let Some(ending) = self.pending_ends[direction].take_if(is_drained) {
                self.chains[direction].push(ending, now);
            }
            let due = self.chains[direction].advance(now, !proxy.spec.is_udp());
            self.next_due = self.next_due.into_iter().chain(due).min();
        }
    }

    /// Runs one step of the interceptor, if there is one, and pushes what it writes into the toxic chains.
    fn run_interceptor(
        &mut self,
        proxy: &mut ProxyInstance,
        now: Instant,
        step: impl FnOnce(&mut MessageInterceptor, &mut InterceptorContext),
    ) {
        let Some(interceptor) = &mut self.interceptor else { return };
        let mut output = CodecOutputBuffers::default();
        let was_closed = interceptor.must_close;
        step(
            interceptor,
            &mut InterceptorContext { now, rules: &proxy.rules, traffic: &mut proxy.traffic, output: &mut output },
        );
        for (chain, bytes) in self.chains.0.iter_mut().zip(output.0).filter(|(_, bytes)| !bytes.is_empty()) {
            if proxy.spec.is_udp() {
                for datagram in split_datagrams(&bytes) {
                    chain.push(ToxicStreamEvent::Data(Bytes::copy_from_slice(datagram)), now);
                }
            } else {
                chain.push(ToxicStreamEvent::Data(bytes.into()), now);
            }
        }
        if interceptor.must_close && !was_closed {
            self.chains[ProxyStreamDirection::Out].push(ToxicStreamEvent::Close, now);
        }
    }
}
