//! Parsing and encoding of MySQL's packets, and of the capabilities that decide their layout.

use crate::codecs::codec::FrameParseError;
use std::ops::Range;

/// The size of a packet's header: three bytes for its length and one for its sequence number.
pub const HEADER_LEN: usize = 4;
const SEQUENCE_OFFSET: usize = 3;
/// The size of a packet whose content continues in the next one.
pub const FULL_PACKET_LEN: usize = HEADER_LEN + 0xff_ffff;

// The first bytes of the server's packets.
pub const OK: u8 = 0x00;
pub const LOCAL_INFILE: u8 = 0xfb;
pub const EOF: u8 = 0xfe;
pub const ERR: u8 = 0xff;

// Capabilities. MariaDB's own are in the upper half.
const CLIENT_MYSQL: u64 = 1;
pub const CLIENT_COMPRESS: u64 = 1 << 5;
pub const CLIENT_PROTOCOL_41: u64 = 1 << 9;
const CLIENT_SSL: u64 = 1 << 11;
pub const CLIENT_DEPRECATE_EOF: u64 = 1 << 24;
pub const CLIENT_OPTIONAL_RESULTSET_METADATA: u64 = 1 << 25;
pub const CLIENT_ZSTD_COMPRESSION_ALGORITHM: u64 = 1 << 26;
pub const CLIENT_QUERY_ATTRIBUTES: u64 = 1 << 27;
pub const MARIADB_CLIENT_CACHE_METADATA: u64 = 1 << 36;

/// The size of the packet with which a client asks for TLS. It is the start of a login, which follows within TLS.
pub const TLS_REQUEST_LEN: usize = HEADER_LEN + 32;

/// Returns the complete packet at the start of `input`, with its header.
pub fn first_packet(input: &[u8]) -> Result<&[u8], FrameParseError> {
    let &[low, middle, high, _] = input.first_chunk().ok_or(FrameParseError::Incomplete)?;
    input.get(..HEADER_LEN + u32::from_le_bytes([low, middle, high, 0]) as usize).ok_or(FrameParseError::Incomplete)
}

pub fn sequence_number(packet: &[u8]) -> u8 {
    packet[SEQUENCE_OFFSET]
}

/// Returns the first byte of a packet's content, which tells its type.
pub fn packet_type(packet: &[u8]) -> Option<u8> {
    packet.get(HEADER_LEN).copied()
}

pub fn encode(sequence_number: u8, parts: &[&[u8]]) -> Vec<u8> {
    let content = parts.concat();
    [&(content.len() as u32).to_le_bytes()[..SEQUENCE_OFFSET], &[sequence_number], &content].concat()
}

/// Returns whether a client's first bytes ask for TLS, or `None` if there are too few to tell.
pub fn is_tls_request(first: &[u8]) -> Option<bool> {
    const HEADER: [u8; HEADER_LEN] = [(TLS_REQUEST_LEN - HEADER_LEN) as u8, 0, 0, 1];
    if !first.iter().zip(HEADER).all(|(&given, wanted)| given == wanted) {
        return Some(false);
    }
    Some(PacketReader::new(first.get(..TLS_REQUEST_LEN)?).integer(4)? & CLIENT_SSL != 0)
}

/// A cursor in one packet. Its ranges count from the start of the packet's header, and its methods return `None` at
/// the packet's end.
pub struct PacketReader<'a> {
    pub packet: &'a [u8],
    pub at: usize,
}

impl<'a> PacketReader<'a> {
    pub fn new(packet: &'a [u8]) -> Self {
        Self { packet, at: HEADER_LEN }
    }

    /// Starts after the byte that tells the packet's type.
    pub fn after_type(packet: &'a [u8]) -> Self {
        Self { packet, at: HEADER_LEN + 1 }
    }

    pub fn take(&mut self, length: usize) -> Option<Range<usize>> {
        let range = self.at..self.at.checked_add(length).filter(|&end| end <= self.packet.len())?;
        self.at = range.end;
        Some(range)
    }

    /// Reads a little-endian integer of this many bytes.
    pub fn integer(&mut self, length: usize) -> Option<u64> {
        Some(self.packet[self.take(length)?].iter().rfold(0, |number, &byte| number << 8 | u64::from(byte)))
    }

    /// Reads a length-encoded integer. The marker of NULL reads as 0.
    pub fn length(&mut self) -> Option<usize> {
        Some(match self.integer(1)? {
            0xfb => 0,
            0xfc => self.integer(2)?,
            0xfd => self.integer(3)?,
            0xfe => self.integer(8)?,
            small => small,
        } as usize)
    }

    /// Reads a length-encoded string.
    pub fn string(&mut self) -> Option<Range<usize>> {
        let length = self.length()?;
        self.take(length)
    }
}

/// The protocol features that one side offers, or that both have agreed on.
#[derive(Clone, Copy)]
pub struct MysqlCapabilities(u64);

impl MysqlCapabilities {
    /// Adds MariaDB's capabilities, which take the place of a filler unless the sender says that it is MySQL.
    fn with_extension(common: u64, extension: u64) -> Self {
        Self(if common & CLIENT_MYSQL == 0 { common | extension << 32 } else { common })
    }

    /// Reads the capabilities in the server's first packet.
    pub fn from_greeting(packet: &[u8]) -> Option<Self> {
        const PROTOCOL_VERSION: u64 = 10;
        let mut reader = PacketReader::new(packet);
        reader.integer(1).filter(|&version| version == PROTOCOL_VERSION)?;
        let server_name = 1 + packet[reader.at..].iter().position(|&byte| byte == 0)?;
        // The connection's ID and the start of the authentication's challenge come next.
        reader.take(server_name + 13)?;
        let low = reader.integer(2)?;
        let high = reader.take(3).and(reader.integer(2))?;
        Some(Self::with_extension(low | high << 16, reader.take(7).and(reader.integer(4))?))
    }

    /// Returns those of the server's capabilities that the client's login asks for.
    pub fn agree_with_login(self, packet: &[u8]) -> Option<Self> {
        let mut reader = PacketReader::new(packet);
        let wanted = Self::with_extension(reader.integer(4)?, reader.take(24).and(reader.integer(4))?);
        Some(Self(self.0 & wanted.0))
    }

    pub fn has_any(self, capabilities: u64) -> bool {
        self.0 & capabilities != 0
    }
}
