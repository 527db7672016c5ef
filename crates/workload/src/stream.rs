//! A TCP connection that is read by lines and by lengths.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

/// No answer is larger.
const MAX_RESPONSE_BYTES: usize = 512 << 20;

pub struct BufferedTcpStream {
    stream: TcpStream,
    buffer: Vec<u8>,
    /// How many of them have been taken.
    consumed: usize,
    /// The other side has said that it will close.
    pub is_closing: bool,
}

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

    /// Not if it has been closed or reset, or has bytes that nobody asked for.
    pub fn is_usable(&self) -> bool {
        !self.is_closing
            && self.unread().is_empty()
            && self.stream.try_read(&mut [0]).is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
    }

    pub async fn send(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.stream.write_all(bytes).await
    }

    pub fn unread(&self) -> &[u8] {
        &self.buffer[self.consumed..]
    }

    /// Reads some more. False at the end of the stream.
    pub async fn try_fill(&mut self) -> io::Result<bool> {
        self.buffer.drain(..std::mem::take(&mut self.consumed));
        if self.buffer.len() > MAX_RESPONSE_BYTES {
            return Err(malformed_response("of a sane size"));
        }
        self.buffer.reserve(4096);
        Ok(self.stream.read_buf(&mut self.buffer).await? > 0)
    }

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

    /// Without its end.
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
