//! The connection to gdb.

use gdbstub::conn::{Connection, ConnectionExt};
use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;

/// The socket to gdb. It replaces gdbstub's own Unix socket connection, which cannot peek, as Ctrl-C requires.
pub struct GdbStubSocket {
    socket: UnixStream,
    unsent: Vec<u8>,
    peeked: Option<u8>,
}

impl GdbStubSocket {
    pub fn new(socket: UnixStream) -> Self {
        Self { socket, unsent: Vec::new(), peeked: None }
    }
}

impl Connection for GdbStubSocket {
    type Error = io::Error;

    fn write(&mut self, byte: u8) -> io::Result<()> {
        self.unsent.push(byte);
        Ok(())
    }

    fn flush(&mut self) -> io::Result<()> {
        Write::write_all(&mut self.socket, &std::mem::take(&mut self.unsent))
    }
}

impl ConnectionExt for GdbStubSocket {
    fn read(&mut self) -> io::Result<u8> {
        if let Some(byte) = self.peeked.take() {
            return Ok(byte);
        }
        let mut byte = [0];
        self.socket.read_exact(&mut byte)?;
        Ok(byte[0])
    }

    fn peek(&mut self) -> io::Result<Option<u8>> {
        self.socket.set_nonblocking(true)?;
        let next = ConnectionExt::read(self);
        self.socket.set_nonblocking(false)?;
        self.peeked = match next {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => None,
            next => Some(next?),
        };
        Ok(self.peeked)
    }
}
