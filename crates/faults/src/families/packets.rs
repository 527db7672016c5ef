//! The keys `port` and `protocol`, which keep a link fault to some of its links' packets.

use crate::kind::{FaultConfigError, FaultKeyResult, require};
use network::{PacketFilter, TransportProtocol};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use spec::values::ScalarValue;
use std::ops::RangeInclusive;

/// A port, a range of ports such as "9092-9094", or a list of those.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(untagged, expecting = "a port, a range such as \"9092-9094\", or a list of them, is needed here")]
pub enum PortList {
    Many(Vec<ScalarValue>),
    One(ScalarValue),
}

fn parse_range(given: &ScalarValue) -> FaultKeyResult<RangeInclusive<u16>> {
    let text = given.to_string();
    let (first, last) = text.split_once('-').unwrap_or((&text, &text));
    match [first, last].map(|port| port.trim().parse()) {
        [Ok(first @ 1..), Ok(last)] if first <= last => Ok(first..=last),
        _ => Err(FaultConfigError::new(
            "port",
            format!("{text} is neither a port from 1 to 65535 nor a range such as \"9092-9094\""),
        )),
    }
}

/// Checks the two keys, and returns the filter that they describe.
pub fn filter(port: Option<&PortList>, protocol: Option<TransportProtocol>) -> FaultKeyResult<PacketFilter> {
    let given = match port {
        None => &[][..],
        Some(PortList::One(port)) => std::slice::from_ref(port),
        Some(PortList::Many(ports)) => ports,
    };
    require(port.is_none() || !given.is_empty(), "port", "the list has no port; leave the key out for all ports")?;
    require(port.is_none() || protocol != Some(TransportProtocol::Icmp), "port", "icmp has no ports")?;
    Ok(PacketFilter { protocol, ports: given.iter().map(parse_range).collect::<FaultKeyResult<_>>()? })
}

/// Returns words such as ", only tcp on port 80" for a fault's evidence, or nothing if the filter selects all.
pub fn describe(filter: &PacketFilter) -> String {
    let format_range = |range: &RangeInclusive<u16>| match range.clone().into_inner() {
        (first, last) if first == last => first.to_string(),
        (first, last) => format!("{first}-{last}"),
    };
    let protocol = filter.protocol.map(|protocol| format!(" {protocol:?}").to_lowercase()).unwrap_or_default();
    let ports = filter.ports.iter().map(format_range).collect::<Vec<_>>().join(", ");
    match (&*protocol, &*ports) {
        ("", "") => String::new(),
        (_, "") => format!(", only{protocol}"),
        _ => format!(", only{protocol} on port {ports}"),
    }
}
