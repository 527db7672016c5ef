//! Encodes the few nftables commands that faultload needs, all for its own table of IPv4 or IPv6.
//!
//! The attribute numbers are those of `linux/netfilter/nf_tables.h`. Every expression works on register 1.

use crate::netlink::{encode_request, open_socket, read_ack};
use libc::*;
use netlink_packet_core::{DefaultNla, Emitable, NetlinkSerializable};
use nix::sys::socket::{MsgFlags, SockProtocol, send};
use std::io;
use std::net::Ipv4Addr;
use std::os::fd::AsRawFd;

const TABLE_NAME: &str = "faultload";

/// One or more encoded expressions of a rule. They can be concatenated.
pub type NftExpressions = Vec<u8>;

/// A netlink message to one of netfilter's subsystems.
#[derive(Clone)]
pub struct NetfilterMessage {
    pub message_type: c_int,
    /// A `struct nfgenmsg` and the attributes after it.
    pub payload: Vec<u8>,
}

/// One message of an nftables transaction. It is for the IPv4 table unless it has been [changed](Self::for_ipv6).
#[derive(Clone)]
pub struct NftCommand(NetfilterMessage);

impl NetlinkSerializable for NetfilterMessage {
    fn message_type(&self) -> u16 {
        self.message_type as u16
    }

    fn buffer_len(&self) -> usize {
        self.payload.len()
    }

    fn serialize(&self, buffer: &mut [u8]) {
        buffer.copy_from_slice(&self.payload);
    }
}

fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let attribute = DefaultNla::new(kind, value.into());
    let mut bytes = vec![0; attribute.buffer_len()];
    attribute.emit(&mut bytes);
    bytes
}

fn number(kind: u16, value: i32) -> Vec<u8> {
    attribute(kind, &value.to_be_bytes())
}

fn string(kind: u16, text: &str) -> Vec<u8> {
    attribute(kind, &[text.as_bytes(), b"\0"].concat())
}

pub fn nested(kind: u16, attributes: &[Vec<u8>]) -> Vec<u8> {
    attribute(kind | NLA_F_NESTED as u16, &attributes.concat())
}

fn data(kind: u16, value: &[u8]) -> Vec<u8> {
    const NFTA_DATA_VALUE: u16 = 1;
    nested(kind, &[attribute(NFTA_DATA_VALUE, value)])
}

fn expression(name: &str, attributes: &[Vec<u8>]) -> NftExpressions {
    const NFTA_LIST_ELEM: u16 = 1;
    const NFTA_EXPR_NAME: u16 = 1;
    const NFTA_EXPR_DATA: u16 = 2;
    nested(NFTA_LIST_ELEM, &[string(NFTA_EXPR_NAME, name), nested(NFTA_EXPR_DATA, attributes)])
}

/// Ends the rule unless the expression `load` yields `value`.
fn equals(load: NftExpressions, value: &[u8]) -> NftExpressions {
    const NFTA_CMP_SREG: u16 = 1;
    const NFTA_CMP_OP: u16 = 2;
    const NFTA_CMP_DATA: u16 = 3;
    let operands = [number(NFTA_CMP_SREG, NFT_REG_1), number(NFTA_CMP_OP, NFT_CMP_EQ), data(NFTA_CMP_DATA, value)];
    [load, expression("cmp", &operands)].concat()
}

fn immediate(value: &[u8]) -> NftExpressions {
    const NFTA_IMMEDIATE_DREG: u16 = 1;
    const NFTA_IMMEDIATE_DATA: u16 = 2;
    expression("immediate", &[number(NFTA_IMMEDIATE_DREG, NFT_REG_1), data(NFTA_IMMEDIATE_DATA, value)])
}

/// Matches packets whose metadata `key`, such as `NFT_META_IIF`, has this value.
pub fn meta_equals(key: c_int, value: &[u8]) -> NftExpressions {
    const NFTA_META_DREG: u16 = 1;
    const NFTA_META_KEY: u16 = 2;
    equals(expression("meta", &[number(NFTA_META_DREG, NFT_REG_1), number(NFTA_META_KEY, key)]), value)
}

/// Matches packets that have these bytes at `offset` in their network or transport `header`.
pub fn payload_equals(header: c_int, offset: i32, value: &[u8]) -> NftExpressions {
    const NFTA_PAYLOAD_DREG: u16 = 1;
    const NFTA_PAYLOAD_BASE: u16 = 2;
    const NFTA_PAYLOAD_OFFSET: u16 = 3;
    const NFTA_PAYLOAD_LEN: u16 = 4;
    let attributes = [
        number(NFTA_PAYLOAD_DREG, NFT_REG_1),
        number(NFTA_PAYLOAD_BASE, header),
        number(NFTA_PAYLOAD_OFFSET, offset),
        number(NFTA_PAYLOAD_LEN, value.len() as i32),
    ];
    equals(expression("payload", &attributes), value)
}

/// Matches packets for which there is a local socket. Loading any property of the socket ends the rule if there is
/// none.
pub fn has_socket() -> NftExpressions {
    const NFTA_SOCKET_KEY: u16 = 1;
    const NFTA_SOCKET_DREG: u16 = 2;
    const NFT_SOCKET_TRANSPARENT: i32 = 0;
    expression("socket", &[number(NFTA_SOCKET_KEY, NFT_SOCKET_TRANSPARENT), number(NFTA_SOCKET_DREG, NFT_REG_1)])
}

/// Exempts the packet from connection tracking.
pub fn notrack() -> NftExpressions {
    expression("notrack", &[])
}

/// Sends the connection to a local port.
pub fn redirect(port: u16) -> NftExpressions {
    const NFTA_REDIR_REG_PROTO_MIN: u16 = 1;
    const NFTA_REDIR_FLAGS: u16 = 3;
    const NF_NAT_RANGE_PROTO_SPECIFIED: i32 = 2;
    let attributes =
        [number(NFTA_REDIR_REG_PROTO_MIN, NFT_REG_1), number(NFTA_REDIR_FLAGS, NF_NAT_RANGE_PROTO_SPECIFIED)];
    [immediate(&port.to_be_bytes()), expression("redir", &attributes)].concat()
}

/// Rewrites the connection's source or destination address, as `kind` is `NFT_NAT_SNAT` or `NFT_NAT_DNAT`.
pub fn nat(kind: c_int, address: Ipv4Addr) -> NftExpressions {
    const NFTA_NAT_TYPE: u16 = 1;
    const NFTA_NAT_FAMILY: u16 = 2;
    const NFTA_NAT_REG_ADDR_MIN: u16 = 3;
    let attributes =
        [number(NFTA_NAT_TYPE, kind), number(NFTA_NAT_FAMILY, NFPROTO_IPV4), number(NFTA_NAT_REG_ADDR_MIN, NFT_REG_1)];
    [immediate(&address.octets()), expression("nat", &attributes)].concat()
}

impl NftCommand {
    const NFTA_RULE_CHAIN: u16 = 2;

    fn new(command: c_int, attributes: &[Vec<u8>]) -> Self {
        // Tables, chains and rules all name their table in attribute 1.
        let payload = [vec![NFPROTO_IPV4 as u8, 0, 0, 0], string(1, TABLE_NAME), attributes.concat()].concat();
        Self(NetfilterMessage { message_type: NFNL_SUBSYS_NFTABLES << 8 | command, payload })
    }

    /// Turns the command into the same one for the IPv6 table.
    pub fn for_ipv6(mut self) -> Self {
        self.0.payload[0] = NFPROTO_IPV6 as u8;
        self
    }

    /// Makes the table, unless it exists.
    pub fn add_table() -> Self {
        Self::new(NFT_MSG_NEWTABLE, &[])
    }

    /// Removes the table with all its chains.
    pub fn delete_table() -> Self {
        Self::new(NFT_MSG_DELTABLE, &[])
    }

    /// Makes a base chain of the type `nat` or `filter`, unless it exists.
    pub fn add_chain(name: &str, chain_type: &str, hook: c_int, priority: i32) -> Self {
        const NFTA_CHAIN_NAME: u16 = 3;
        const NFTA_CHAIN_HOOK: u16 = 4;
        const NFTA_CHAIN_TYPE: u16 = 7;
        const NFTA_HOOK_HOOKNUM: u16 = 1;
        const NFTA_HOOK_PRIORITY: u16 = 2;
        let hook = nested(NFTA_CHAIN_HOOK, &[number(NFTA_HOOK_HOOKNUM, hook), number(NFTA_HOOK_PRIORITY, priority)]);
        Self::new(NFT_MSG_NEWCHAIN, &[string(NFTA_CHAIN_NAME, name), hook, string(NFTA_CHAIN_TYPE, chain_type)])
    }

    /// Appends a rule to a chain.
    pub fn add_rule(chain: &str, expressions: &[NftExpressions]) -> Self {
        const NFTA_RULE_EXPRESSIONS: u16 = 4;
        Self::new(NFT_MSG_NEWRULE, &[string(Self::NFTA_RULE_CHAIN, chain), nested(NFTA_RULE_EXPRESSIONS, expressions)])
    }

    /// Removes all rules of a chain.
    pub fn flush_chain(chain: &str) -> Self {
        Self::new(NFT_MSG_DELRULE, &[string(Self::NFTA_RULE_CHAIN, chain)])
    }
}

/// Carries out all of the commands or none, in the calling thread's network namespace.
pub fn commit(commands: &[NftCommand]) -> io::Result<()> {
    let socket = open_socket(SockProtocol::NetlinkNetFilter)?;
    let delimiter =
        |message_type| NetfilterMessage { message_type, payload: vec![0, 0, 0, NFNL_SUBSYS_NFTABLES as u8] };
    let mut batch = encode_request(delimiter(NFNL_MSG_BATCH_BEGIN), 0);
    for command in commands {
        batch.extend(encode_request(command.0.clone(), (NLM_F_CREATE | NLM_F_APPEND | NLM_F_ACK) as u16));
    }
    batch.extend(encode_request(delimiter(NFNL_MSG_BATCH_END), 0));
    send(socket.as_raw_fd(), &batch, MsgFlags::empty())?;
    commands.iter().try_for_each(|_| read_ack(&socket, MsgFlags::MSG_DONTWAIT))
}
