//! A buffered TCP connection that can be read line by line, or a given number of bytes at a time.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

/// The largest response that is read. A faulted server could otherwise fill the memory.
const MAX_RESPONSE_BYTES: usize = 512 << 20;

/// A client's TCP connection with a read buffer.
pub struct BufferedTcpStream {
    stream: TcpStream,
    buffer: Vec<u8>,
    /// How many bytes at the start of the buffer have been handed out already.
    consumed: usize,
    /// Whether the connection is about to be closed, and so must not be used again.
    pub is_closing: bool,
}

/// The error for a response that breaks the protocol named by `what`.
pub fn malformed_response(what: &str) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, format!("the answer is not {what}"))
}

impl BufferedTcpStream {
    pub async fn connect(address: SocketAddr) -> io::Result<Self> {
        Self::new(TcpStream::connect(address).await?)
    }

    pub fn new(stream: TcpStream) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        Ok(Self { stream, buffer: Vec::new(), consumed: 0, is_closing: false })
    }

    /// Whether the connection can take another request: it is open, and the server has sent nothing unasked.
    pub fn is_usable(&self) -> bool {
        !self.is_closing
            && self.unread().is_empty()
            && self.stream.try_read(&mut [0]).is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
    }

    pub async fn send(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.stream.write_all(bytes).await
    }

    /// The bytes that have been received and not handed out yet.
    pub fn unread(&self) -> &[u8] {
        &self.buffer[self.consumed..]
    }

    /// Receives more bytes into the buffer. Returns false at the end of the stream.
    pub async fn try_fill(&mut self) -> io::Result<bool> {
        self.buffer.drain(..std::mem::take(&mut self.consumed));
        if self.buffer.len() > MAX_RESPONSE_BYTES {
            return Err(malformed_response("of a sane size"));
        }
        self.buffer.reserve(4096);
        Ok(self.stream.read_buf(&mut self.buffer).await? > 0)
    }

    /// Receives more bytes into the buffer, and fails at the end of the stream.
    pub async fn fill(&mut self) -> io::Result<()> {
        if self.try_fill().await? {
            Ok(())
        } else {
            Err(io::Error::new(ErrorKind::UnexpectedEof, "the connection was closed"))
        }
    }

    pub async fn read_exact(&mut self, length: usize) -> io::Result<&[u8]> {
        while self.unread().len() < length {
            self.fill().await?;
        }
        self.consumed += length;
        Ok(&self.buffer[self.consumed - length..self.consumed])
    }

    /// Reads one line, and returns it without its line break and trailing spaces.
    pub async fn read_line(&mut self) -> io::Result<&[u8]> {
        let mut searched = 0;
        loop {
            if let Some(end) = self.unread()[searched..].iter().position(|&byte| byte == b'\n') {
                return Ok(self.read_exact(searched + end + 1).await?.trim_ascii_end());
            }
            searched = self.unread().len();
            self.fill().await?;
        }
    }
}
