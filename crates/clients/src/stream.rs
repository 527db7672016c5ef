//! A buffered TCP connection, with or without TLS, that can be read line by line, or a given number of bytes at a time.

use crate::endpoint::ServerEndpoint;
use futures_util::FutureExt;
use std::io::{self, ErrorKind};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_rustls::client::TlsStream;

/// The largest response that is read. A faulted server could otherwise fill the memory.
const MAX_RESPONSE_BYTES: usize = 512 << 20;

enum PlainOrTlsStream {
    Plain(TcpStream),
    Tls(Box<TlsStream<TcpStream>>),
}

/// A client's TCP connection with a read buffer.
pub struct BufferedTcpStream {
    stream: PlainOrTlsStream,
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
    pub async fn connect(server: ServerEndpoint<'_>) -> io::Result<Self> {
        let stream = server.connect_tcp().await?;
        Ok(Self::over(match server.tls {
            Some(tls) => PlainOrTlsStream::Tls(server.handshake(tls, stream).await?.into()),
            None => PlainOrTlsStream::Plain(stream),
        }))
    }

    pub fn new(stream: TcpStream) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        Ok(Self::over(PlainOrTlsStream::Plain(stream)))
    }

    fn over(stream: PlainOrTlsStream) -> Self {
        Self { stream, buffer: Vec::new(), consumed: 0, is_closing: false }
    }

    /// Whether the connection can take another request: it is open, and the server has sent nothing unasked.
    pub fn is_usable(&mut self) -> bool {
        if self.is_closing || !self.unread().is_empty() {
            return false;
        }
        match &mut self.stream {
            PlainOrTlsStream::Plain(stream) => {
                stream.try_read(&mut [0]).is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
            }
            PlainOrTlsStream::Tls(stream) => stream.read(&mut [0]).now_or_never().is_none(),
        }
    }

    pub async fn send(&mut self, bytes: &[u8]) -> io::Result<()> {
        match &mut self.stream {
            PlainOrTlsStream::Plain(stream) => stream.write_all(bytes).await,
            PlainOrTlsStream::Tls(stream) => {
                stream.write_all(bytes).await?;
                stream.flush().await
            }
        }
    }

    /// Tells the server that no more requests will come.
    pub async fn close(&mut self) {
        self.is_closing = true;
        // A connection that cannot be shut down is broken, and so is as good as closed.
        let _ = match &mut self.stream {
            PlainOrTlsStream::Plain(stream) => stream.shutdown().await,
            PlainOrTlsStream::Tls(stream) => stream.shutdown().await,
        };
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
        match &mut self.stream {
            PlainOrTlsStream::Plain(stream) => Ok(stream.read_buf(&mut self.buffer).await? > 0),
            PlainOrTlsStream::Tls(stream) => match stream.read_buf(&mut self.buffer).await {
                Ok(count) => Ok(count > 0),
                // Many servers close the connection without telling TLS.
                Err(error) if error.kind() == ErrorKind::UnexpectedEof => Ok(false),
                // Damage that TLS has caught is a broken connection, and not a malformed answer.
                Err(error) => Err(io::Error::other(error)),
            },
        }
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
