//! PostgreSQL's protocol 3. A request is one execution: a `Query`, or the messages that lead up to an `Execute` with
//! the `Sync` that follows it. Preparing a statement is housekeeping.

mod layout;

use super::{Codec, ERROR_TEXT, Exchange, Failure, Frame, LARGEST, MOST_PENDING, Output, Stop, understood};
use crate::way::Way;
use bytes::Bytes;
use layout::*;
use rustc_hash::FxHashMap;
use std::collections::VecDeque;
use std::rc::Rc;

const LONGEST_STARTUP: usize = 10_000;
const CANCEL_REQUEST: u32 = 80_877_102;
const SSL_REQUEST: u32 = 80_877_103;
const GSS_REQUEST: u32 = 80_877_104;
const SERIALIZATION_FAILURE: &str = "40001";
/// Neither a statement nor a portal. The server fails on it, and so aborts the transaction as the real error would.
const STAND_IN: &[u8] = b"faultload stand-in\0";
/// Portals end with their transactions, unannounced.
const MOST_PORTALS: usize = 4096;

/// What the server owes.
struct Pending {
    exchange: Option<Rc<Exchange>>,
    /// The reply runs to a `ReadyForQuery`.
    syncs: bool,
    is_extended: bool,
    has_begun: bool,
    /// Of messages that only prepare, each of which gets one answer.
    steps: usize,
}

#[derive(Default)]
pub struct Postgres {
    has_started: bool,
    has_asked_for_encryption: bool,
    is_encrypted: bool,
    statements: FxHashMap<Vec<u8>, Bytes>,
    statement_bytes: usize,
    portals: FxHashMap<Vec<u8>, Bytes>,
    pending: VecDeque<Pending>,
    /// The client has been given an error, and must hear nothing until `ReadyForQuery`.
    is_muted: bool,
    requests_read: u32,
    latest_written: u32,
    /// What was written last has no `Sync` behind it.
    is_in_batch: bool,
    /// A `Bind` that has gone ahead of its `Execute`, and then that of the latest request.
    early_bind: Vec<u8>,
    latest_bind: Vec<u8>,
}

impl Postgres {
    fn read_startup(&mut self, input: &[u8]) -> Result<Frame, Stop> {
        understood(input.iter().take(2).all(|&byte| byte == 0))?;
        let (length, code) = (number(input, 0)? as usize, number(input, 4)?);
        understood((8..LONGEST_STARTUP).contains(&length))?;
        understood(code >> 16 == 3 || (CANCEL_REQUEST..=GSS_REQUEST).contains(&code))?;
        input.get(..length).ok_or(Stop::Short)?;
        self.has_asked_for_encryption = matches!(code, SSL_REQUEST | GSS_REQUEST);
        self.has_started = code >> 16 == 3;
        if self.has_started {
            self.expect_reply(None, true, false);
        }
        Ok(Frame::housekeeping(length))
    }

    fn read_request(&mut self, input: &[u8]) -> Result<Frame, Stop> {
        understood(self.pending.len() < MOST_PENDING && self.statement_bytes < LARGEST)?;
        let (mut frame, mut at) = (Frame::housekeeping(request_length(input)?), 0);
        for message in messages(&input[..frame.length]) {
            let payload = match message[0] {
                b'B' => last_parameter(message),
                b'Q' => Some(HEADER..HEADER + strings(message)[0].len()),
                _ => None,
            };
            frame.payload = payload.map_or(frame.payload, |payload| at + payload.start..at + payload.end);
            if let Some(text) = self.follow(message) {
                self.requests_read = self.requests_read.wrapping_add(1);
                let exchange = Exchange::new([text, Bytes::new()], self.requests_read);
                frame = Frame { payload: frame.payload, ..Frame::whole(frame.length, exchange) };
            }
            at += message.len();
        }
        Ok(frame)
    }

    /// Keeps track of statements and portals. Gives the statement if the message runs one.
    fn follow(&mut self, message: &[u8]) -> Option<Bytes> {
        let [first, second] = strings(message);
        match (message[0], first) {
            (b'Q', _) => return Some(statement(first)),
            (b'E', _) => return Some(self.portals.get(first).cloned().unwrap_or_default()),
            (b'P', _) => self.set_statement(first, Some(statement(second))),
            (b'C', [b'S', name @ ..]) => self.set_statement(name, None),
            (b'C', [b'P', name @ ..]) => drop(self.portals.remove(name)),
            (b'B', _) => {
                if self.portals.len() >= MOST_PORTALS {
                    self.portals.clear();
                }
                self.portals.insert(first.into(), self.statements.get(second).cloned().unwrap_or_default());
            }
            _ => {}
        }
        None
    }

    fn set_statement(&mut self, name: &[u8], text: Option<Bytes>) {
        let size = |text: &Bytes| name.len() + text.len() + size_of::<(Vec<u8>, Bytes)>();
        self.statement_bytes -= self.statements.remove(name).as_ref().map_or(0, size);
        self.statement_bytes += text.as_ref().map_or(0, size);
        self.statements.extend(text.map(|text| (name.into(), text)));
    }

    fn read_reply(&mut self, input: &[u8]) -> Result<Frame, Stop> {
        let message = message(input, FROM_SERVERS)?;
        let (kind, mut frame) = (message[0], Frame::housekeeping(message.len()));
        // It has skipped those that came after an error.
        while self.pending.pop_front_if(|owed| kind == b'Z' && !owed.syncs).is_some() {}
        let Some(owed) = self.pending.front_mut() else { return Ok(frame) };
        match kind {
            b'A' | b'S' | b'W' => return Ok(frame),
            b'G' => {
                // While it copies in, the server ignores the Sync that came with the Execute.
                owed.syncs &= !owed.is_extended;
                return Ok(frame);
            }
            b'D' => frame.payload = last_value(message, HEADER).unwrap_or_default(),
            _ => {}
        }
        frame.exchange = owed.exchange.clone();
        frame.is_first = !std::mem::replace(&mut owed.has_begun, true);
        frame.is_last = if owed.steps > 0 {
            owed.steps -= usize::from(b"123Tn".contains(&kind));
            owed.steps == 0 || kind == b'E'
        } else if owed.syncs {
            kind == b'Z'
        } else {
            b"CIsE".contains(&kind)
        };
        if frame.is_last && self.pending.pop_front().is_some_and(|owed| !owed.syncs) && kind == b'E' {
            // After an error the server skips all up to the next Sync, and the client has to learn why.
            frame.exchange = frame.exchange.filter(|exchange| !exchange.is_ghost);
            while self.pending.pop_front_if(|owed| !owed.syncs).is_some() {}
            self.pending.iter_mut().take(1).for_each(|owed| owed.exchange = None);
        }
        Ok(frame)
    }

    fn expect_reply(&mut self, exchange: Option<Rc<Exchange>>, syncs: bool, is_extended: bool) {
        self.pending.push_back(Pending { exchange, syncs, is_extended, has_begun: false, steps: 0 });
    }

    fn write_request(&mut self, frame: &Frame, bytes: &[u8], output: &mut Output) {
        output[Way::In].extend(bytes);
        let last = messages(bytes).last().map(|message| message[0]);
        let syncs = matches!(last, Some(b'S' | b'Q' | b'F'));
        self.is_in_batch = !syncs && last.is_some_and(|kind| b"PBDCEH".contains(&kind));
        if syncs || frame.exchange.is_some() {
            self.expect_reply(frame.exchange.clone(), syncs, last != Some(b'Q'));
        } else if let steps @ 1.. = messages(bytes).filter(|message| b"PBDC".contains(&message[0])).count() {
            self.pending.push_back(Pending { exchange: None, syncs, is_extended: true, has_begun: false, steps });
        }
        if let Some(exchange) = &frame.exchange {
            // It has been overtaken by its Sync.
            if last == Some(b'E') && exchange.marks < self.latest_written {
                output[Way::In].extend(encode(b'H', &[]));
            }
            self.latest_written = exchange.marks;
        }
    }
}

impl Codec for Postgres {
    fn read(&mut self, way: Way, input: &[u8]) -> Result<Frame, Stop> {
        understood(!self.is_encrypted)?;
        match way {
            Way::In if self.has_started => self.read_request(input),
            Way::In => self.read_startup(input),
            Way::Out if std::mem::take(&mut self.has_asked_for_encryption) => {
                self.is_encrypted = input[0] != b'N';
                Ok(Frame::housekeeping(1))
            }
            Way::Out => self.read_reply(input),
        }
    }

    fn write(&mut self, way: Way, frame: &Frame, bytes: &[u8], output: &mut Output) {
        if way == Way::Out {
            self.is_muted &= bytes[0] != b'Z';
            if !self.is_muted || b"AS".contains(&bytes[0]) {
                output[way].extend(bytes);
            }
        } else if frame.is_ghost() {
            // A statement cannot be prepared twice under one name, nor a portal bound or run twice.
            let again = |message: &[u8]| match message[0] {
                b'B' => [&encode(b'C', &[b"P", strings(message)[0], b"\0"]), message].concat(),
                b'E' | b'S' | b'Q' => message.into(),
                _ => Vec::new(),
            };
            let copy: Vec<_> = messages(&self.latest_bind).chain(messages(bytes)).flat_map(again).collect();
            self.write_request(frame, &copy, output);
        } else {
            let bind = messages(bytes).filter(|message| message[0] == b'B').last();
            if frame.exchange.is_some() {
                self.latest_bind = std::mem::take(&mut self.early_bind);
                self.latest_bind.retain(|_| bind.is_none() && bytes[0] != b'Q');
            } else if let Some(bind) = bind {
                self.early_bind = bind.into();
            }
            self.write_request(frame, bytes, output);
        }
    }

    fn fail(&mut self, way: Way, frame: &Frame, bytes: &[u8], failure: Failure, output: &mut Output) {
        if way == Way::In {
            if frame.exchange.as_ref().is_some_and(|exchange| ends_transaction(&exchange.subject[0])) {
                output[way].extend(execution_of("ROLLBACK"));
                self.expect_reply(Some(Exchange::invented()), false, true);
            }
            let replace = |message: &[u8]| match message[0] {
                b'Q' => encode(b'Q', &[STAND_IN]),
                b'E' => encode(b'E', &[STAND_IN, &[0; 4]]),
                _ => message.into(),
            };
            return self.write_request(frame, &messages(bytes).flat_map(replace).collect::<Vec<_>>(), output);
        }
        // The client still has to learn what was prepared and described.
        if !self.is_muted && !b"123tTnZ".contains(&bytes[0]) {
            let code = failure.code.unwrap_or(SERIALIZATION_FAILURE).to_ascii_uppercase();
            let fields = format!("SERROR\0VERROR\0C{code}\0M{}\0\0", failure.text());
            output[way].extend(encode(b'E', &[fields.as_bytes()]));
            self.is_muted = true;
        }
        self.write(way, frame, bytes, output);
    }

    fn invent(&mut self, way: Way, _: &Frame, bytes: &[u8], text: Option<&str>, output: &mut Output) {
        if way == Way::Out {
            let payload = text.unwrap_or(ERROR_TEXT).as_bytes();
            return output[way].extend(encode(b'A', &[&[0; 4], b"faultload\0", payload, b"\0"]));
        }
        // Within a batch a `Sync` or a `Query` would commit the half that has gone before.
        let (text, syncs) = (text.unwrap_or("SELECT 'faultload'"), !self.is_in_batch);
        let is_extended = bytes[0] != b'Q' || self.is_in_batch;
        output[way].extend(if is_extended { execution_of(text) } else { encode(b'Q', &[text.as_bytes(), b"\0"]) });
        if is_extended && syncs {
            output[way].extend(encode(b'S', &[]));
        }
        self.expect_reply(Some(Exchange::invented()), syncs, is_extended);
    }
}
