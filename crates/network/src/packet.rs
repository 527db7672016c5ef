//! What the switch has to know about the IP packet in a frame: whether a fault selects it, and how it is refused.

use etherparse::icmpv4::DestUnreachableHeader;
use etherparse::icmpv6::DestUnreachableCode;
use etherparse::{
    Ethernet2Header, Icmpv4Type, Icmpv6Type, IpNumber, Ipv6ExtensionSlice, LaxNetSlice, LaxSlicedPacket, PacketBuilder,
    TransportSlice,
};
use linux::packets::VNET_HEADER_LEN;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use std::ops::RangeInclusive;

const TIME_TO_LIVE: u8 = 64;
/// How much of a refused packet an ICMP error quotes, which is enough for its headers.
const QUOTED_BYTES: usize = 128;

/// A protocol on top of IP.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum TransportProtocol {
    #[serde(alias = "TCP")]
    Tcp,
    #[serde(alias = "UDP")]
    Udp,
    #[serde(alias = "ICMP")]
    Icmp,
}

/// The packets to which a link fault is kept. The default is all frames.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct PacketFilter {
    pub protocol: Option<TransportProtocol>,
    /// The ports of which a packet's source or destination must be one, unless there are none.
    pub ports: Vec<RangeInclusive<u16>>,
}

/// A frame that carries an IP packet.
pub struct IpFrame<'a> {
    /// The frame from its Ethernet header on.
    bytes: &'a [u8],
    packet: LaxSlicedPacket<'a>,
}

impl PacketFilter {
    pub fn selects_all(&self) -> bool {
        *self == Self::default()
    }

    /// Whether the filter selects a frame, which is `None` if it has no IP packet.
    pub(crate) fn selects(&self, frame: Option<&IpFrame>) -> bool {
        let is_listed = |port: &u16| self.ports.iter().any(|range| range.contains(port));
        self.protocol.is_none_or(|protocol| frame.and_then(IpFrame::protocol) == Some(protocol))
            && (self.ports.is_empty()
                || frame.and_then(IpFrame::ports).is_some_and(|ports| ports.iter().any(is_listed)))
    }
}

impl<'a> IpFrame<'a> {
    /// Parses a frame that starts with its virtio header.
    pub fn parse(frame: &'a [u8]) -> Option<Self> {
        let bytes = frame.get(VNET_HEADER_LEN..)?;
        let packet = LaxSlicedPacket::from_ethernet(bytes).ok()?;
        packet.ip_payload().is_some().then_some(Self { bytes, packet })
    }

    fn protocol(&self) -> Option<TransportProtocol> {
        match self.packet.ip_payload()?.ip_number {
            IpNumber::TCP => Some(TransportProtocol::Tcp),
            IpNumber::UDP => Some(TransportProtocol::Udp),
            IpNumber::ICMP | IpNumber::IPV6_ICMP => Some(TransportProtocol::Icmp),
            _ => None,
        }
    }

    fn is_later_fragment(&self) -> bool {
        match &self.packet.net {
            Some(LaxNetSlice::Ipv4(ip)) => ip.header().fragments_offset().value() > 0,
            Some(LaxNetSlice::Ipv6(ip)) => ip.extensions().clone().into_iter().any(|extension| {
                matches!(extension, Ipv6ExtensionSlice::Fragment(fragment) if fragment.fragment_offset().value() > 0)
            }),
            _ => false,
        }
    }

    /// Returns the source and the destination port. Of a datagram in fragments, only the first has them, and that one
    /// decides whether and when the datagram arrives.
    fn ports(&self) -> Option<[u16; 2]> {
        let has_ports = self.protocol()? != TransportProtocol::Icmp && !self.is_later_fragment();
        let &[a, b, c, d] = self.packet.ip_payload()?.payload.first_chunk().filter(|_| has_ports)?;
        Some([[a, b], [c, d]].map(u16::from_be_bytes))
    }

    /// Builds the frame with which a firewall refuses this one: a reset for TCP, and otherwise ICMP's "port
    /// unreachable". Errors, broadcasts and later fragments get no answer.
    pub fn refusal(&self) -> Option<Vec<u8>> {
        let (ethernet, ip_packet) = Ethernet2Header::from_slice(self.bytes).ok()?;
        let is_broadcast = ethernet.destination[0] & 1 != 0;
        if is_broadcast || self.is_later_fragment() {
            return None;
        }
        let builder = PacketBuilder::ethernet2(ethernet.destination, ethernet.source);
        let (builder, is_ipv4) = match self.packet.net.as_ref()? {
            LaxNetSlice::Ipv4(ip) => {
                (builder.ipv4(ip.header().destination(), ip.header().source(), TIME_TO_LIVE), true)
            }
            LaxNetSlice::Ipv6(ip) => {
                (builder.ipv6(ip.header().destination(), ip.header().source(), TIME_TO_LIVE), false)
            }
            LaxNetSlice::Arp(_) => return None,
        };
        let quoted = &ip_packet[..ip_packet.len().min(QUOTED_BYTES)];
        let mut frame = vec![0; VNET_HEADER_LEN];
        let written = match &self.packet.transport {
            Some(TransportSlice::Tcp(tcp)) if tcp.rst() => return None,
            // As RFC 9293 says, a reset takes its number from an acknowledgement, and else acknowledges the segment.
            Some(TransportSlice::Tcp(tcp)) => {
                let number = if tcp.ack() { tcp.acknowledgment_number() } else { 0 };
                let reset = builder.tcp(tcp.destination_port(), tcp.source_port(), number, 0).rst();
                let length = tcp.payload().len() as u32 + u32::from(tcp.syn()) + u32::from(tcp.fin());
                let reset = if tcp.ack() { reset } else { reset.ack(tcp.sequence_number().wrapping_add(length)) };
                reset.write(&mut frame, &[])
            }
            Some(TransportSlice::Icmpv4(icmp)) if !matches!(icmp.icmp_type(), Icmpv4Type::EchoRequest(_)) => {
                return None;
            }
            Some(TransportSlice::Icmpv6(icmp)) if !matches!(icmp.icmp_type(), Icmpv6Type::EchoRequest(_)) => {
                return None;
            }
            _ if is_ipv4 => builder
                .icmpv4(Icmpv4Type::DestinationUnreachable(DestUnreachableHeader::Port))
                .write(&mut frame, quoted),
            _ => {
                builder.icmpv6(Icmpv6Type::DestinationUnreachable(DestUnreachableCode::Port)).write(&mut frame, quoted)
            }
        };
        written.ok().map(|()| frame)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn frame_over_ipv6(is_tcp: bool) -> Vec<u8> {
        let builder = PacketBuilder::ethernet2([2; 6], [4; 6]).ipv6([1; 16], [2; 16], 9);
        let mut frame = vec![0; VNET_HEADER_LEN];
        let written = if is_tcp {
            builder.tcp(5, 80, 7, 0).syn().write(&mut frame, &[])
        } else {
            builder.udp(5, 80).write(&mut frame, &[])
        };
        written.map(|()| frame).unwrap()
    }

    #[test]
    fn a_packet_is_selected_by_either_port_and_a_refusal_is_not_refused_in_turn() {
        for (is_tcp, answer) in [(true, TransportProtocol::Tcp), (false, TransportProtocol::Icmp)] {
            let bytes = frame_over_ipv6(is_tcp);
            let frame = IpFrame::parse(&bytes);
            let selects = |protocol, ports| PacketFilter { protocol, ports: vec![ports] }.selects(frame.as_ref());
            assert_eq!([selects(None, 5..=5), selects(None, 70..=80), selects(None, 6..=79)], [true, true, false]);
            assert_eq!(selects(Some(TransportProtocol::Tcp), 80..=80), is_tcp);
            let refusal = frame.unwrap().refusal().unwrap();
            let refusal = IpFrame::parse(&refusal).unwrap();
            assert_eq!((refusal.protocol(), refusal.refusal()), (Some(answer), None));
        }
    }
}
