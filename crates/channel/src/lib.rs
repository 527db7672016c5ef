//! Messages between faultload's processes, as one JSON value a line.

#![forbid(unsafe_code)]

use serde::Serialize;
use serde::de::DeserializeOwned;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use tokio::io::{AsyncBufRead, AsyncBufReadExt};

/// Encodes a message as one line, with its line break.
pub fn encode(message: &impl Serialize) -> io::Result<Vec<u8>> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    Ok(line)
}

/// Decodes a line that was just read. Returns `None` for an empty read, which means that the stream has ended.
pub fn decode<T: DeserializeOwned>(line: &[u8]) -> io::Result<Option<T>> {
    if line.is_empty() { Ok(None) } else { Ok(Some(serde_json::from_slice(line)?)) }
}

/// Writes one message as a line of JSON.
pub fn send(mut output: impl Write, message: &impl Serialize) -> io::Result<()> {
    output.write_all(&encode(message)?)
}

/// Waits for the next message. Returns `None` once the other side has closed the stream.
pub fn receive<T: DeserializeOwned>(mut input: impl BufRead) -> io::Result<Option<T>> {
    let mut line = Vec::new();
    input.read_until(b'\n', &mut line)?;
    decode(&line)
}

/// Waits for the next message without reading past its line, so that another reader can take over the stream.
pub fn receive_unbuffered<T: DeserializeOwned>(input: impl Read) -> io::Result<Option<T>> {
    receive(BufReader::with_capacity(1, input))
}

/// Waits for the next message on an asynchronous stream. Part of a line is lost if the future is dropped.
pub async fn receive_async<T: DeserializeOwned>(mut input: impl AsyncBufRead + Unpin) -> io::Result<Option<T>> {
    let mut line = Vec::new();
    input.read_until(b'\n', &mut line).await?;
    decode(&line)
}

/// One end of a blocking, two-way stream of JSON messages over a Unix socket.
pub struct JsonLinesChannel(BufReader<UnixStream>);

impl JsonLinesChannel {
    pub fn new(socket: UnixStream) -> Self {
        Self(BufReader::new(socket))
    }

    /// Writes one message as a line of JSON.
    pub fn send(&self, message: &impl Serialize) -> io::Result<()> {
        send(self.socket(), message)
    }

    /// Waits for the next message. Returns `None` once the other side has closed the socket.
    pub fn receive<T: DeserializeOwned>(&mut self) -> io::Result<Option<T>> {
        receive(&mut self.0)
    }

    /// Whether input has been read ahead. Polling the socket does not show such input.
    pub fn has_buffered_input(&self) -> bool {
        !self.0.buffer().is_empty()
    }

    pub fn socket(&self) -> &UnixStream {
        self.0.get_ref()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn messages_with_line_breaks_arrive_whole_and_the_end_is_none() {
        let (sender, receiver) = UnixStream::pair().unwrap();
        let (sender, mut receiver) = (JsonLinesChannel::new(sender), JsonLinesChannel::new(receiver));
        sender.send(&"two\nlines").unwrap();
        drop(sender);
        assert_eq!(receiver.receive::<String>().unwrap().as_deref(), Some("two\nlines"));
        assert_eq!(receiver.receive::<String>().unwrap(), None);
    }

    #[test]
    fn an_unbuffered_read_leaves_what_follows_the_line() {
        let mut input: &[u8] = b"1\nrest";
        assert_eq!(receive_unbuffered(&mut input).unwrap(), Some(1));
        assert_eq!(input, b"rest");
    }

    #[test]
    fn a_message_that_was_cut_short_is_an_error() {
        assert!(receive::<Vec<u8>>(&b"[1, 2"[..]).is_err());
    }
}
