//! Removes entries from the kernel's table of tracked connections.
//!
//! The attribute numbers are those of `linux/netfilter/nfnetlink_conntrack.h`.

use crate::netlink::{encode_request, open_socket, read_ack};
use crate::nftables::{NetfilterMessage, nested};
use libc::{IPPROTO_UDP, NFNL_SUBSYS_CTNETLINK, NLM_F_ACK, NLM_F_DUMP, NLMSG_DONE, NLMSG_ERROR, c_int};
use nix::sys::socket::{MsgFlags, SockProtocol, recv, send};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

const IPCTNL_MSG_CT_GET: c_int = 1;
const IPCTNL_MSG_CT_DELETE: c_int = 2;
const CTA_TUPLE_ORIG: u16 = 1;
const CTA_TUPLE_PROTO: u16 = 2;
const CTA_PROTO_NUM: u16 = 1;
const CTA_PROTO_DST_PORT: u16 = 3;
/// The size of a `struct nlmsghdr`.
const MESSAGE_HEADER_BYTES: usize = 16;
/// The size of a `struct nfgenmsg`, which starts each payload and holds its address family.
const FAMILY_HEADER_BYTES: usize = 4;
/// The most that the kernel sends at a time in a dump.
const MAX_DUMP_BYTES: usize = 32 << 10;

/// Finds the value of an attribute in a list of them.
fn find_attribute(mut list: &[u8], kind: u16) -> Option<&[u8]> {
    loop {
        let [a, b, c, d] = *list.first_chunk()?;
        let length = usize::from(u16::from_ne_bytes([a, b]));
        let value = list.get(4..length)?;
        if u16::from_ne_bytes([c, d]) & libc::NLA_TYPE_MASK as u16 == kind {
            return Some(value);
        }
        list = list.get(length.next_multiple_of(4)..)?;
    }
}

fn request(socket: &OwnedFd, command: c_int, payload: Vec<u8>, flags: c_int) -> io::Result<()> {
    let message = NetfilterMessage { message_type: NFNL_SUBSYS_CTNETLINK << 8 | command, payload };
    Ok(send(socket.as_raw_fd(), &encode_request(message, flags as u16), MsgFlags::empty()).map(drop)?)
}

/// Returns the payload of the message for each tracked connection.
fn dump(socket: &OwnedFd) -> io::Result<Vec<Vec<u8>>> {
    request(socket, IPCTNL_MSG_CT_GET, vec![0; FAMILY_HEADER_BYTES], NLM_F_DUMP)?;
    let (mut entries, mut buffer) = (Vec::new(), vec![0; MAX_DUMP_BYTES]);
    loop {
        let received = recv(socket.as_raw_fd(), &mut buffer, MsgFlags::empty())?;
        let mut rest = &buffer[..received];
        while let Some(&[a, b, c, d, e, f]) = rest.first_chunk() {
            let length = u32::from_ne_bytes([a, b, c, d]) as usize;
            let payload = rest.get(MESSAGE_HEADER_BYTES..length).ok_or(io::ErrorKind::InvalidData)?;
            if matches!(u16::from_ne_bytes([e, f]).into(), NLMSG_DONE | NLMSG_ERROR) {
                let error = payload.first_chunk().map_or(0, |&bytes| i32::from_ne_bytes(bytes));
                return if error == 0 { Ok(entries) } else { Err(io::Error::from_raw_os_error(-error)) };
            }
            entries.push(payload.into());
            rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
        }
    }
}

/// Builds the payload that deletes an entry, if its first packet was sent to this UDP port.
fn deletion_if_sent_to(entry: &[u8], port: u16) -> Option<Vec<u8>> {
    let (family, attributes) = entry.split_at_checked(FAMILY_HEADER_BYTES)?;
    let tuple = find_attribute(attributes, CTA_TUPLE_ORIG)?;
    let transport = find_attribute(tuple, CTA_TUPLE_PROTO)?;
    let is_match = find_attribute(transport, CTA_PROTO_NUM)? == [IPPROTO_UDP as u8]
        && find_attribute(transport, CTA_PROTO_DST_PORT)? == port.to_be_bytes();
    is_match.then(|| [family, &nested(CTA_TUPLE_ORIG, &[tuple.into()])].concat())
}

/// Forgets the flows to a UDP port in the calling thread's network namespace. NAT rules see only the first packet of a
/// flow, so a socket that stays in use would otherwise go on as the earlier rules decided.
pub fn forget_udp_flows(port: u16) -> io::Result<()> {
    let socket = open_socket(SockProtocol::NetlinkNetFilter)?;
    for deletion in dump(&socket)?.iter().filter_map(|entry| deletion_if_sent_to(entry, port)) {
        request(&socket, IPCTNL_MSG_CT_DELETE, deletion, NLM_F_ACK)?;
        match read_ack(&socket, MsgFlags::empty()) {
            // The entry has expired meanwhile.
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            deleted => deleted?,
        }
    }
    Ok(())
}
