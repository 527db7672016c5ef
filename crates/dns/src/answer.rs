//! Builds the answers to DNS queries.

use simple_dns::rdata::{PTR, RData};
use simple_dns::{CLASS, Name, Packet, PacketFlag, RCODE, ResourceRecord};
use std::net::{IpAddr, Ipv4Addr};

/// No answer may be cached, or a fault would begin and end late.
const TIME_TO_LIVE: u32 = 0;

/// A standard query with one question.
pub struct DnsQuery<'a> {
    packet: Packet<'a>,
    /// The name that is asked for, in lower case and without a final dot.
    pub name: String,
}

pub fn address_record(address: IpAddr) -> RData<'static> {
    match address {
        IpAddr::V4(address) => RData::A(address.into()),
        IpAddr::V6(address) => RData::AAAA(address.into()),
    }
}

fn reverse_name(address: Ipv4Addr) -> String {
    let [a, b, c, d] = address.octets();
    format!("{d}.{c}.{b}.{a}.in-addr.arpa")
}

impl<'a> DnsQuery<'a> {
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        let packet = Packet::parse(bytes).ok().filter(|packet| !packet.has_flags(PacketFlag::RESPONSE))?;
        let name = packet.questions.first()?.qname.to_string().to_lowercase();
        Some(Self { name: name.trim_end_matches('.').into(), packet })
    }

    /// Encodes an answer with this code. It has `data` if that is of the type which was asked for.
    pub fn answer(&self, code: RCODE, data: Option<RData>) -> Option<Vec<u8>> {
        let question = self.packet.questions.first()?;
        let mut reply = Packet::new_reply(self.packet.id());
        reply.set_flags(PacketFlag::AUTHORITATIVE_ANSWER | PacketFlag::RECURSION_AVAILABLE);
        if self.packet.has_flags(PacketFlag::RECURSION_DESIRED) {
            reply.set_flags(PacketFlag::RECURSION_DESIRED);
        }
        *reply.rcode_mut() = code;
        reply.questions.push(question.clone());
        let record = data.map(|data| ResourceRecord::new(question.qname.clone(), CLASS::IN, TIME_TO_LIVE, data));
        reply.answers.extend(record.filter(|record| record.match_qtype(question.qtype)));
        reply.build_bytes_vec().ok()
    }

    /// Answers from a table of names and addresses, which serves reverse lookups too.
    pub fn answer_from(&self, hosts: &[(String, Ipv4Addr)]) -> Option<Vec<u8>> {
        let data = hosts.iter().find_map(|(name, address)| {
            if name.eq_ignore_ascii_case(&self.name) {
                Some(address_record((*address).into()))
            } else {
                (reverse_name(*address) == self.name).then(|| RData::PTR(PTR(Name::new_unchecked(name))))
            }
        });
        self.answer(if data.is_some() { RCODE::NoError } else { RCODE::NameError }, data)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use simple_dns::{Question, TYPE};

    #[test]
    fn a_known_name_exists_even_for_a_type_that_it_lacks_and_damage_does_no_harm() {
        let hosts = [("db-1".to_owned(), Ipv4Addr::new(10, 77, 0, 1))];
        for (name, kind, code, records) in [
            ("DB-1", TYPE::A, RCODE::NoError, 1),
            ("db-1", TYPE::AAAA, RCODE::NoError, 0),
            ("1.0.77.10.in-addr.arpa", TYPE::PTR, RCODE::NoError, 1),
            ("db-2", TYPE::A, RCODE::NameError, 0),
        ] {
            let mut query = Packet::new_query(7);
            query.questions.push(Question::new(Name::new_unchecked(name), kind.into(), CLASS::IN.into(), false));
            let query = query.build_bytes_vec().unwrap();
            let bytes = DnsQuery::parse(&query).unwrap().answer_from(&hosts).unwrap();
            let answer = Packet::parse(&bytes).unwrap();
            assert_eq!((answer.id(), answer.rcode(), answer.answers.len()), (7, code, records), "{name}");
            for bit in 0..8 * query.len() {
                let mut damaged = query.clone();
                damaged[bit / 8] ^= 1 << (bit % 8);
                DnsQuery::parse(&damaged).and_then(|query| query.answer_from(&hosts));
            }
        }
    }
}
