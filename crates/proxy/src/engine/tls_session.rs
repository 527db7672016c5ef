//! The encryption of one socket whose TLS handshake is complete.

use mio::net::TcpStream;
use rustls::Connection;
use std::io::{self, BufRead, ErrorKind, Read, Write};

/// The most bytes that are encrypted at once, and so may wait in a session for a socket that is full.
const MAX_WRITE_BYTES: usize = 128 << 10;

/// The state of TLS on one socket, with the bytes that it has encrypted and not sent yet.
pub struct TlsSession {
    connection: Connection,
    /// Whether the peer has sent `close_notify`, which says that its data has ended and was not cut off.
    pub has_peer_closed: bool,
}

impl TlsSession {
    pub fn new(connection: impl Into<Connection>) -> Box<Self> {
        let mut connection = connection.into();
        connection.set_buffer_limit(None);
        Box::new(Self { connection, has_peer_closed: false })
    }

    /// Reads from the socket until there is something to put into `plaintext`, which stays empty at the end of the
    /// data. Returns whether there may be more to read at once.
    pub fn read(&mut self, mut socket: &TcpStream, scratch: &mut [u8], plaintext: &mut Vec<u8>) -> io::Result<bool> {
        plaintext.clear();
        // The last read of the handshake may have brought data too.
        self.take_plaintext(plaintext);
        let mut may_have_more = true;
        while plaintext.is_empty() && !self.has_peer_closed {
            let length @ 1.. = socket.read(scratch)? else { break };
            may_have_more = length == scratch.len();
            let mut records = &scratch[..length];
            while !records.is_empty() && self.connection.read_tls(&mut records)? > 0 {
                self.connection.process_new_packets().map_err(|error| io::Error::new(ErrorKind::InvalidData, error))?;
                self.take_plaintext(plaintext);
            }
        }
        Ok(may_have_more || self.has_peer_closed)
    }

    fn take_plaintext(&mut self, plaintext: &mut Vec<u8>) {
        let mut reader = self.connection.reader();
        while let Ok(chunk) = reader.fill_buf() {
            let length @ 1.. = chunk.len() else {
                self.has_peer_closed = true;
                return;
            };
            plaintext.extend_from_slice(chunk);
            reader.consume(length);
        }
    }

    /// Encrypts some of `bytes`, unless earlier ones are still waiting, and returns how many. If the socket does not take
    /// them all, [`Self::flush`] has to be called once it has room.
    pub fn write(&mut self, socket: &TcpStream, bytes: &[u8]) -> io::Result<usize> {
        self.flush(socket)?;
        let length = self.connection.writer().write(&bytes[..bytes.len().min(MAX_WRITE_BYTES)])?;
        match self.flush(socket) {
            Err(error) if error.kind() != ErrorKind::WouldBlock => Err(error),
            _ => Ok(length),
        }
    }

    pub fn has_unsent_bytes(&self) -> bool {
        self.connection.wants_write()
    }

    pub fn flush(&mut self, mut socket: &TcpStream) -> io::Result<()> {
        while self.connection.wants_write() {
            self.connection.write_tls(&mut socket)?;
        }
        Ok(())
    }

    /// Queues `close_notify`, unless that has been done.
    pub fn close(&mut self) {
        self.connection.send_close_notify();
    }
}
