//! Redis's RESP2 and RESP3. Values of any size pass in pieces as they come.

use super::{Codec, ERROR_TEXT, Exchange, Failure, Frame, MOST_PENDING, Output, Stop, Subject, subject, understood};
use crate::way::{Way, Ways};
use std::collections::VecDeque;
use std::rc::Rc;

const LONGEST_LINE: usize = 64 << 10;
/// Rules see so much of a key.
const LONGEST_WORD: usize = 1024;
/// The server refuses it, which spoils an open transaction just as the real error would.
const STAND_IN: &str = "FAULTLOAD";

// The marks of an exchange.
const SUBSCRIBES: u32 = 1;
/// After it, replies no longer follow from commands.
const ENDS_PAIRING: u32 = 2;

/// How far a message has been read.
#[derive(Clone, Default)]
struct Progress {
    exchange: Option<Rc<Exchange>>,
    values_left: usize,
    /// Of a string, with its line end.
    bytes_left: usize,
}

#[derive(Default)]
pub struct Redis {
    reading: Ways<Option<Progress>>,
    pending: VecDeque<Rc<Exchange>>,
    has_subscribed: bool,
    is_unpaired: bool,
    is_in_transaction: bool,
}

/// Without its end, and its length with it.
fn line(input: &[u8]) -> Result<(&[u8], usize), Stop> {
    match input.iter().take(LONGEST_LINE).position(|&byte| byte == b'\n') {
        Some(end) => Ok((input[..end].strip_suffix(b"\r").unwrap_or(&input[..end]), end + 1)),
        None => understood(input.len() < LONGEST_LINE).and(Err(Stop::Short)),
    }
}

/// `None` for a null.
fn count(digits: &[u8]) -> Result<Option<usize>, Stop> {
    let number: i32 = str::from_utf8(digits).ok().and_then(|digits| digits.parse().ok()).ok_or(Stop::Unparsed)?;
    Ok(number.try_into().ok())
}

/// The first two strings of an array.
fn first_words(input: &[u8]) -> Result<Subject, Stop> {
    let (header, mut at) = line(input)?;
    let mut words = [&[][..]; 2];
    for word in words.iter_mut().take(count(&header[1..])?.unwrap_or(0)) {
        let ([b'$', digits @ ..], used) = line(input.get(at..).ok_or(Stop::Short)?)? else { break };
        let Some(length) = count(digits)? else { break };
        *word = input[at + used..].get(..length.min(LONGEST_WORD)).ok_or(Stop::Short)?;
        at += used + length + 2;
        if length > LONGEST_WORD {
            break;
        }
    }
    Ok(subject(words[0], words[1]))
}

fn is_one_of(word: &[u8], names: &str) -> bool {
    names.split(' ').any(|name| word.eq_ignore_ascii_case(name.as_bytes()))
}

fn is_about_subscriptions(word: &[u8]) -> bool {
    word.len() >= 9 && is_one_of(word, "subscribe psubscribe ssubscribe unsubscribe punsubscribe sunsubscribe")
}

/// A client takes its transaction to be over after any answer to these.
fn ends_transaction(name: &[u8]) -> bool {
    is_one_of(name, "exec discard")
}

fn encode(command: &str) -> Vec<u8> {
    let words: Vec<_> = command.split_whitespace().map(|word| format!("${}\r\n{word}\r\n", word.len())).collect();
    format!("*{}\r\n{}", words.len(), words.concat()).into()
}

impl Progress {
    /// Reads as much of the message as there is. In a command, only the last argument is payload.
    fn advance(&mut self, way: Way, input: &[u8]) -> Result<Frame, Stop> {
        let mut frame = Frame::default();
        while frame.length < input.len() && self.values_left + self.bytes_left > 0 {
            let (at, rest) = (frame.length, &input[frame.length..]);
            let (used, payload) = match self.step(rest) {
                Ok(step) => step,
                Err(stop) if at == 0 => return Err(stop),
                Err(_) => break,
            };
            if frame.payload.is_empty() && (way == Way::Out || self.values_left == 0) {
                frame.payload = at + payload.start..at + payload.end;
            }
            frame.length += used;
        }
        frame.is_last = self.values_left + self.bytes_left == 0;
        Ok(frame)
    }

    fn step(&mut self, input: &[u8]) -> Result<(usize, std::ops::Range<usize>), Stop> {
        if self.bytes_left > 0 {
            let (used, payload) = (self.bytes_left.min(input.len()), 0..self.bytes_left.saturating_sub(2));
            self.bytes_left -= used;
            return Ok((used, payload));
        }
        understood(b"+-:$*_#,(!=%~>|".contains(&input[0]))?;
        let (text, used) = line(input)?;
        let (mut payload, rest) = (0..0, &text[1..]);
        match text[0] {
            b'$' | b'!' | b'=' => self.bytes_left = count(rest)?.map_or(0, |length| length + 2),
            b'*' | b'~' | b'>' => self.values_left += count(rest)?.unwrap_or(0),
            b'%' => self.values_left += 2 * count(rest)?.unwrap_or(0),
            // Attributes come before a value.
            b'|' => self.values_left += 2 * count(rest)?.unwrap_or(0) + 1,
            b'+' => payload = 1..text.len(),
            b':' if !rest.is_empty() => payload = text.len() - 1..text.len(),
            _ => {}
        }
        self.values_left -= 1;
        Ok((used, payload))
    }
}

impl Redis {
    fn command(&mut self, subject: Subject) -> Rc<Exchange> {
        let marks = match &subject {
            [name, _] if is_about_subscriptions(name) => SUBSCRIBES,
            [name, _] if is_one_of(name, "monitor sync psync") => ENDS_PAIRING,
            [name, second] if is_one_of(name, "client") && is_one_of(second, "reply") => ENDS_PAIRING,
            _ => 0,
        };
        let is_batched = self.is_in_transaction || subject[0].eq_ignore_ascii_case(b"multi");
        self.is_in_transaction = is_batched && !ends_transaction(&subject[0]) && !is_one_of(&subject[0], "reset");
        Rc::new(Exchange { subject, marks, is_batched, ..Default::default() })
    }

    /// As typed into telnet.
    fn read_inline(&mut self, input: &[u8]) -> Result<Frame, Stop> {
        understood(input.iter().take_while(|&&byte| byte != b'\n').all(|&byte| byte >= b'\t'))?;
        understood(input[0].is_ascii_alphabetic() || input[0].is_ascii_whitespace())?;
        let (text, length) = line(input)?;
        let mut words = text.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty());
        let Some(name) = words.next() else { return Ok(Frame::housekeeping(length)) };
        let frame = Frame::whole(length, self.command(subject(name, words.next().unwrap_or_default())));
        let last = text.iter().rposition(u8::is_ascii_whitespace).map_or(text.len(), |space| space + 1);
        Ok(Frame { payload: last..text.len(), ..frame })
    }

    /// Of the reply that begins here. A published message is an exchange by itself, with its channel as the key.
    fn exchange_of_reply(&mut self, input: &[u8]) -> Result<Option<Rc<Exchange>>, Stop> {
        Progress { values_left: 1, ..Default::default() }.step(input)?;
        if input[0] == b'>' || (input[0] == b'*' && self.has_subscribed) {
            let words = first_words(input)?;
            if is_about_subscriptions(&words[0]) {
                return Ok(self.pending.pop_front_if(|exchange| exchange.marks == SUBSCRIBES));
            } else if input[0] == b'>' || is_one_of(&words[0], "message pmessage smessage") {
                return Ok(Some(Exchange::new(words, 0)));
            }
        }
        understood(self.pending.front().is_none_or(|exchange| exchange.marks != ENDS_PAIRING))?;
        Ok(self.pending.pop_front())
    }

    fn expect_reply(&mut self, exchange: Rc<Exchange>) {
        self.has_subscribed |= exchange.marks == SUBSCRIBES;
        self.is_unpaired |= exchange.marks == ENDS_PAIRING;
        self.pending.push_back(exchange);
    }
}

impl Codec for Redis {
    fn read(&mut self, way: Way, input: &[u8]) -> Result<Frame, Stop> {
        let is_first = self.reading[way].is_none();
        let mut progress = match self.reading[way].clone() {
            Some(progress) => progress,
            None if way == Way::In => {
                understood(!self.is_unpaired && self.pending.len() < MOST_PENDING)?;
                if input[0] != b'*' {
                    return self.read_inline(input);
                }
                let is_empty = count(&line(input)?.0[1..])?.unwrap_or(0) == 0;
                let exchange = Some(self.command(first_words(input)?)).filter(|_| !is_empty);
                Progress { exchange, values_left: 1, bytes_left: 0 }
            }
            None => Progress { exchange: self.exchange_of_reply(input)?, values_left: 1, bytes_left: 0 },
        };
        let frame = Frame { is_first, exchange: progress.exchange.clone(), ..progress.advance(way, input)? };
        self.reading[way] = Some(progress).filter(|_| !frame.is_last);
        Ok(frame)
    }

    fn write(&mut self, way: Way, frame: &Frame, bytes: &[u8], output: &mut Output) {
        output[way].extend(bytes);
        if let Some(exchange) = frame.exchange.as_ref().filter(|_| way == Way::In && frame.is_first) {
            self.expect_reply(exchange.clone());
        }
    }

    fn fail(&mut self, way: Way, frame: &Frame, _: &[u8], failure: Failure, output: &mut Output) {
        let Some(exchange) = frame.exchange.as_ref().filter(|_| frame.is_first) else { return };
        if way == Way::Out {
            return output[way].extend(format!("-{} {}\r\n", failure.code.unwrap_or("ERR"), failure.text()).bytes());
        }
        output[way].extend(encode(if ends_transaction(&exchange.subject[0]) { "DISCARD" } else { STAND_IN }));
        self.pending.push_back(exchange.clone());
    }

    fn invent(&mut self, way: Way, _: &Frame, _: &[u8], text: Option<&str>, output: &mut Output) {
        if way == Way::Out {
            return output[way].extend(format!("+{}\r\n", text.unwrap_or(ERROR_TEXT)).bytes());
        }
        output[way].extend(encode(text.unwrap_or("ECHO faultload")));
        self.expect_reply(Exchange::invented());
    }
}
