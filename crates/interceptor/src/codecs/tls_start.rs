//! How a client of each protocol says that it wants TLS.

use super::{mysql, postgres};
use crate::protocol::ProxyProtocol;

/// The type of the record with which every TLS handshake begins, and the major version that follows it.
const HANDSHAKE_RECORD: [u8; 2] = [0x16, 3];

/// What a client's first bytes say about TLS.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TlsStart {
    /// The connection has no TLS.
    Plain,
    /// The bytes are the start of a handshake.
    Handshake,
    /// A message of this length tells the server that a handshake follows, as in MySQL.
    Announcement(usize),
    /// A message asks PostgreSQL for TLS or for encryption by GSSAPI. The server answers with one byte.
    Request { length: usize, is_for_tls: bool },
}

impl TlsStart {
    /// The most bytes that [`Self::detect`] needs.
    pub const MAX_BYTES: usize = mysql::TLS_REQUEST_LEN;

    /// Reads a client's first bytes, and returns `None` if there are too few to tell.
    pub fn detect(protocol: Option<ProxyProtocol>, first: &[u8]) -> Option<Self> {
        let starts_with = |wanted: &[u8]| match first.get(..wanted.len()) {
            Some(start) => Some(start == wanted),
            None => (!wanted.starts_with(first)).then_some(false),
        };
        if protocol == Some(ProxyProtocol::Mysql) {
            return Some(if mysql::is_tls_request(first)? {
                Self::Announcement(mysql::TLS_REQUEST_LEN)
            } else {
                Self::Plain
            });
        } else if protocol == Some(ProxyProtocol::Postgres) {
            for code in [postgres::SSL_REQUEST, postgres::GSS_REQUEST] {
                let request = [8, code].map(u32::to_be_bytes).concat();
                if starts_with(&request)? {
                    return Some(Self::Request { length: request.len(), is_for_tls: code == postgres::SSL_REQUEST });
                }
            }
        }
        Some(if starts_with(&HANDSHAKE_RECORD)? { Self::Handshake } else { Self::Plain })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use ProxyProtocol::{Http, Mysql, Postgres};

    #[test]
    fn a_start_is_recognised_only_once_it_is_certain() {
        let mysql_request = [&[32, 0, 0, 1, 0, 0x0a][..], &[0; 30]].concat();
        for (protocol, bytes, start) in [
            (Http, &b"\x16\x03"[..], TlsStart::Handshake),
            (Http, b"G", TlsStart::Plain),
            (Postgres, b"\x16\x03", TlsStart::Handshake),
            (Postgres, b"\0\0\0\x08\x04\xd2\x16\x2f", TlsStart::Request { length: 8, is_for_tls: true }),
            (Postgres, b"\0\0\0\x08\x04\xd2\x16\x30", TlsStart::Request { length: 8, is_for_tls: false }),
            (Postgres, b"\0\0\0\x10", TlsStart::Plain),
            (Mysql, &mysql_request, TlsStart::Announcement(36)),
            (Mysql, b"\x16", TlsStart::Plain),
        ] {
            assert_eq!(TlsStart::detect(Some(protocol), bytes), Some(start));
            assert!((0..bytes.len()).all(|length| TlsStart::detect(Some(protocol), &bytes[..length]).is_none()));
        }
    }
}
