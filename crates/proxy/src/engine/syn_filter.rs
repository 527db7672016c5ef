//! The `connect_timeout` toxic: a socket filter that drops the SYN packets of chosen clients.
//!
//! The kernel completes a handshake before the proxy accepts the connection, so only the kernel can leave `connect`
//! unanswered. A classic BPF filter on the listening socket does that, and needs no privilege.

use crate::toxics::{ToxicConfig, ToxicKind};
use ipnet::IpNet;
use nix::libc::{
    BPF_ABS, BPF_ALU, BPF_AND, BPF_B, BPF_H, BPF_JEQ, BPF_JGE, BPF_JMP, BPF_LD, BPF_MUL, BPF_RET, BPF_RSH, BPF_W,
    BPF_XOR, SKF_NET_OFF,
};
use rng::derive_seed;
use socket2::{SockFilter, SockRef};
use std::io;

// Offsets count from the TCP header, unless `IP_HEADER` is added to them.
const SOURCE_PORT: u32 = 0;
const TCP_FLAGS: u32 = 13;
const IP_HEADER: u32 = SKF_NET_OFF as u32;
const IPV4_SOURCE: u32 = IP_HEADER + 12;
const IPV6_SOURCE: u32 = IP_HEADER + 8;

const SYN: u32 = 0x02;
const ACK: u32 = 0x10;
/// The multiplier of Knuth's hash, which spreads neighbouring ports evenly.
const HASH_MULTIPLIER: u32 = 0x9e37_79b1;
const HASH_BITS: u32 = 16;
const ACCEPT: SockFilter = statement(BPF_RET, u32::MAX);
const DROP: SockFilter = statement(BPF_RET, 0);

const fn statement(code: u32, operand: u32) -> SockFilter {
    SockFilter::new(code as u16, 0, 0, operand)
}

/// Returns instructions that run `then` if a field has `value` in the bits of `mask`, and otherwise skip it.
fn if_field(size: u32, offset: u32, mask: u32, value: u32, then: Vec<SockFilter>) -> Vec<SockFilter> {
    let jump = SockFilter::new((BPF_JMP | BPF_JEQ) as u16, 0, then.len() as u8, value & mask);
    [statement(BPF_LD | size | BPF_ABS, offset), statement(BPF_ALU | BPF_AND, mask), jump]
        .into_iter()
        .chain(then)
        .collect()
}

/// Returns instructions that run `then` if the packet comes from a network, and otherwise skip it.
fn if_from(network: &IpNet, mut then: Vec<SockFilter>) -> Vec<SockFilter> {
    let (version, offset, address, mask) = match network {
        IpNet::V4(network) => (4, IPV4_SOURCE, network.addr().octets().to_vec(), network.netmask().octets().to_vec()),
        IpNet::V6(network) => (6, IPV6_SOURCE, network.addr().octets().to_vec(), network.netmask().octets().to_vec()),
    };
    for ((offset, word), mask) in (offset..).step_by(4).zip(address.as_chunks().0).zip(mask.as_chunks().0) {
        then = if_field(BPF_W, offset, u32::from_be_bytes(*mask), u32::from_be_bytes(*word), then);
    }
    if_field(BPF_B, IP_HEADER, 0xf0, version << 4, then)
}

/// Returns instructions that drop the packets of the toxic's share of connections. They hash the client's port, so that
/// a retransmitted SYN meets the same fate as the first.
fn drop_share(toxic: &ToxicConfig, seed: u64) -> Vec<SockFilter> {
    let threshold = (toxic.toxicity * f64::from(1 << HASH_BITS)) as u32;
    vec![
        statement(BPF_LD | BPF_H | BPF_ABS, SOURCE_PORT),
        statement(BPF_ALU | BPF_XOR, derive_seed(seed, &toxic.name) as u32),
        statement(BPF_ALU | BPF_MUL, HASH_MULTIPLIER),
        statement(BPF_ALU | BPF_RSH, u32::BITS - HASH_BITS),
        SockFilter::new((BPF_JMP | BPF_JGE) as u16, 1, 0, threshold),
        DROP,
    ]
}

/// Changes a listening socket's filter from that for the toxics in `before` to that for `toxics`.
pub fn update(listener: SockRef, before: &[ToxicConfig], toxics: &[ToxicConfig], seed: u64) -> io::Result<()> {
    let mut checks = Vec::new();
    for toxic in toxics.iter().filter(|toxic| toxic.kind == ToxicKind::ConnectTimeout) {
        match toxic.peers.networks() {
            [] => checks.extend(drop_share(toxic, seed)),
            networks => checks.extend(networks.iter().flat_map(|network| if_from(network, drop_share(toxic, seed)))),
        }
    }
    if checks.is_empty() {
        let has_filter = before.iter().any(|toxic| toxic.kind == ToxicKind::ConnectTimeout);
        return if has_filter { listener.detach_filter() } else { Ok(()) };
    }
    // Accepted sockets inherit the filter, so it has to let everything but a first SYN pass.
    let is_syn = SockFilter::new((BPF_JMP | BPF_JEQ) as u16, 1, 0, SYN);
    let start =
        [statement(BPF_LD | BPF_B | BPF_ABS, TCP_FLAGS), statement(BPF_ALU | BPF_AND, SYN | ACK), is_syn, ACCEPT];
    listener.attach_filter(&start.into_iter().chain(checks).chain([ACCEPT]).collect::<Vec<_>>())
}
