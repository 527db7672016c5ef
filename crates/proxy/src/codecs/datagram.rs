//! UDP, where each datagram is a message. So that they can travel as a stream, each has its length in front.

use super::{Codec, ERROR_TEXT, Exchange, Failure, Frame, Output, Stop, subject};
use crate::way::Way;

const PREFIX: usize = 2;

#[derive(Default)]
pub struct Datagrams {
    count: u32,
}

pub fn wrap_datagram(datagram: &[u8]) -> Vec<u8> {
    [&(datagram.len() as u16).to_be_bytes(), datagram].concat()
}

pub fn datagrams(mut stream: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let (length, rest) = stream.split_first_chunk::<PREFIX>()?;
        let datagram;
        (datagram, stream) = rest.split_at_checked(u16::from_be_bytes(*length).into())?;
        Some(datagram)
    })
}

impl Codec for Datagrams {
    fn read(&mut self, _: Way, input: &[u8]) -> Result<Frame, Stop> {
        let datagram = datagrams(input).next().ok_or(Stop::Short)?;
        let length = PREFIX + datagram.len();
        self.count = self.count.checked_add(1).unwrap_or(1);
        let frame = Frame::whole(length, Exchange::new(subject(datagram, b""), 0));
        Ok(Frame { lane: self.count, payload: PREFIX..length, ..frame })
    }

    fn write(&mut self, way: Way, _: &Frame, bytes: &[u8], output: &mut Output) {
        output[way].extend(bytes);
    }

    /// No rule on datagrams can ask for this.
    fn fail(&mut self, _: Way, _: &Frame, _: &[u8], _: Failure, _: &mut Output) {}

    fn invent(&mut self, way: Way, _: &Frame, _: &[u8], text: Option<&str>, output: &mut Output) {
        output[way].extend(wrap_datagram(text.unwrap_or(ERROR_TEXT).as_bytes()));
    }
}
