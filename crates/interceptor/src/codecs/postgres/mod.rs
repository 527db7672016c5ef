//! The codec for version 3 of PostgreSQL's wire protocol.
//!
//! A request is one execution of a statement: a `Query`, or the messages that lead up to an `Execute` together with the
//! `Sync` that follows it. Preparing a statement is control traffic, which rules do not affect.

mod wire;

use super::codec::{
    CodecOutputBuffers, DEFAULT_ERROR_TEXT, FrameParseError, InjectedErrorReply, MAX_BUFFERED_BYTES,
    MAX_PENDING_REQUESTS, ProtocolCodec, ensure_parsable,
};
use super::sql::SqlSyntax;
use crate::direction::ProxyStreamDirection;
use crate::message::{ProtocolFrame, RequestReplyExchange};
use crate::protocol::RuleMatchFields;
use rustc_hash::FxHashMap;
use std::collections::VecDeque;
use std::rc::Rc;
use wire::*;

const MAX_STARTUP_BYTES: usize = 10_000;
const CANCEL_REQUEST: u32 = 80_877_102;
pub const SSL_REQUEST: u32 = 80_877_103;
pub const GSS_REQUEST: u32 = 80_877_104;
const SERIALIZATION_FAILURE: &str = "40001";
/// The text that replaces a request which is to fail. It is neither valid SQL nor a portal's name, so the server
/// rejects it and aborts the transaction, as a real error would.
const FAILING_PLACEHOLDER: &[u8] = b"faultload stand-in\0";
/// The most portals that are remembered. Portals end silently with their transaction, so the table would otherwise grow
/// without bound.
const MAX_PORTALS: usize = 4096;

/// A reply that the PostgreSQL server has yet to send or to finish.
struct PendingPostgresReply {
    exchange: Option<Rc<RequestReplyExchange>>,
    /// Whether the reply ends with `ReadyForQuery`.
    ends_with_ready: bool,
    /// Whether the request used the extended query protocol.
    is_extended: bool,
    has_begun: bool,
    /// The number of acknowledgements still due for `Parse`, `Bind`, `Describe` and `Close` messages that were sent
    /// without an `Execute`.
    acks_left: usize,
}

/// The codec for PostgreSQL's simple and extended query protocols.
#[derive(Default)]
pub struct PostgresCodec {
    has_started: bool,
    has_requested_encryption: bool,
    is_encrypted: bool,
    /// The SQL text of each prepared statement, by name.
    statements: FxHashMap<Vec<u8>, RuleMatchFields>,
    statement_bytes: usize,
    /// The SQL text of each portal, by name.
    portals: FxHashMap<Vec<u8>, RuleMatchFields>,
    pending: VecDeque<PendingPostgresReply>,
    /// Whether the client was given an injected error, and so must get no more of the reply until `ReadyForQuery`.
    is_suppressing_replies: bool,
    /// The number of requests parsed so far. Each exchange keeps its own number in `codec_flags`.
    requests_read: u32,
    /// The number of the request that was last sent to the server.
    latest_written: u32,
    /// Whether the messages last sent to the server have not been followed by a `Sync` yet.
    is_in_batch: bool,
    /// A `Bind` that was sent in an earlier frame than its `Execute`, which has yet to come.
    early_bind: Vec<u8>,
    /// The latest request's `Bind`, if it was sent in an earlier frame. A duplicate of the request has to repeat it.
    latest_bind: Vec<u8>,
}

impl PostgresCodec {
    fn read_startup(&mut self, input: &[u8]) -> Result<ProtocolFrame, FrameParseError> {
        ensure_parsable(input.iter().take(2).all(|&byte| byte == 0))?;
        let length = read_u32(input, 0)? as usize;
        let code = read_u32(input, 4)?;
        ensure_parsable((8..MAX_STARTUP_BYTES).contains(&length))?;
        ensure_parsable(code >> 16 == 3 || (CANCEL_REQUEST..=GSS_REQUEST).contains(&code))?;
        input.get(..length).ok_or(FrameParseError::Incomplete)?;
        self.has_requested_encryption = matches!(code, SSL_REQUEST | GSS_REQUEST);
        self.has_started = code >> 16 == 3;
        if self.has_started {
            self.expect_reply(None, true, false);
        }
        Ok(ProtocolFrame::control(length))
    }

    fn read_request(&mut self, input: &[u8]) -> Result<ProtocolFrame, FrameParseError> {
        ensure_parsable(self.pending.len() < MAX_PENDING_REQUESTS && self.statement_bytes < MAX_BUFFERED_BYTES)?;
        let mut frame = ProtocolFrame::control(request_length(input)?);
        let mut at = 0;
        for message in client_messages(&input[..frame.length]) {
            let payload = match message[0] {
                b'B' => last_parameter(message),
                b'Q' => Some(HEADER_LEN..HEADER_LEN + leading_strings(message)[0].len()),
                _ => None,
            };
            frame.payload = payload.map_or(frame.payload, |payload| at + payload.start..at + payload.end);
            if let Some(text) = self.track_statement(message) {
                self.requests_read = self.requests_read.wrapping_add(1);
                let exchange = RequestReplyExchange::new(text, self.requests_read);
                frame =
                    ProtocolFrame { payload: frame.payload, ..ProtocolFrame::whole_message(frame.length, exchange) };
            }
            at += message.len();
        }
        Ok(frame)
    }

    /// Tracks prepared statements and portals. Returns the SQL text if the message executes a statement.
    fn track_statement(&mut self, message: &[u8]) -> Option<RuleMatchFields> {
        let [first, second] = leading_strings(message);
        match (message[0], first) {
            (b'Q', _) => return Some(SqlSyntax::Postgres.match_fields(first)),
            (b'E', _) => return Some(self.portals.get(first).cloned().unwrap_or_default()),
            (b'P', _) => self.set_statement(first, Some(SqlSyntax::Postgres.match_fields(second))),
            (b'C', [b'S', name @ ..]) => self.set_statement(name, None),
            (b'C', [b'P', name @ ..]) => {
                self.portals.remove(name);
            }
            (b'B', _) => {
                if self.portals.len() >= MAX_PORTALS {
                    self.portals.clear();
                }
                self.portals.insert(first.into(), self.statements.get(second).cloned().unwrap_or_default());
            }
            _ => {}
        }
        None
    }

    fn set_statement(&mut self, name: &[u8], text: Option<RuleMatchFields>) {
        let size = |[text, _]: &RuleMatchFields| name.len() + text.len() + size_of::<(Vec<u8>, RuleMatchFields)>();
        self.statement_bytes -= self.statements.remove(name).as_ref().map_or(0, size);
        self.statement_bytes += text.as_ref().map_or(0, size);
        self.statements.extend(text.map(|text| (name.into(), text)));
    }

    fn read_reply(&mut self, input: &[u8]) -> Result<ProtocolFrame, FrameParseError> {
        let message = first_message(input, SERVER_MESSAGE_KINDS)?;
        let kind = message[0];
        let mut frame = ProtocolFrame::control(message.len());
        // At `ReadyForQuery`, requests that are still unanswered were skipped by the server after an error.
        while self.pending.pop_front_if(|pending| kind == b'Z' && !pending.ends_with_ready).is_some() {}
        let Some(pending) = self.pending.front_mut() else { return Ok(frame) };
        match kind {
            // Notifications, parameter changes and the start of a two-way copy belong to no request.
            b'A' | b'S' | b'W' => return Ok(frame),
            b'G' => {
                // During `COPY FROM STDIN`, the server ignores the `Sync` that came with the `Execute`.
                pending.ends_with_ready &= !pending.is_extended;
                return Ok(frame);
            }
            b'D' => frame.payload = last_value(message, HEADER_LEN).unwrap_or_default(),
            _ => {}
        }
        frame.exchange = pending.exchange.clone();
        frame.is_first = !std::mem::replace(&mut pending.has_begun, true);
        frame.is_last = if pending.acks_left > 0 {
            pending.acks_left -= usize::from(b"123Tn".contains(&kind));
            pending.acks_left == 0 || kind == b'E'
        } else if pending.ends_with_ready {
            kind == b'Z'
        } else {
            b"CIsE".contains(&kind)
        };
        if frame.is_last && self.pending.pop_front().is_some_and(|pending| !pending.ends_with_ready) && kind == b'E' {
            // After an error the server skips everything up to the next `Sync`. The client has to see that error, even
            // if a made-up request caused it.
            frame.exchange = frame.exchange.filter(|exchange| !exchange.is_synthetic);
            while self.pending.pop_front_if(|pending| !pending.ends_with_ready).is_some() {}
            if let Some(next) = self.pending.front_mut() {
                next.exchange = None;
            }
        }
        Ok(frame)
    }

    fn expect_reply(&mut self, exchange: Option<Rc<RequestReplyExchange>>, ends_with_ready: bool, is_extended: bool) {
        self.pending.push_back(PendingPostgresReply {
            exchange,
            ends_with_ready,
            is_extended,
            has_begun: false,
            acks_left: 0,
        });
    }

    fn write_request(&mut self, frame: &ProtocolFrame, bytes: &[u8], output: &mut CodecOutputBuffers) {
        output[ProxyStreamDirection::In].extend(bytes);
        let last = client_messages(bytes).last().map(|message| message[0]);
        let syncs = matches!(last, Some(b'S' | b'Q' | b'F'));
        self.is_in_batch = !syncs && last.is_some_and(|kind| b"PBDCEH".contains(&kind));
        if syncs || frame.exchange.is_some() {
            self.expect_reply(frame.exchange.clone(), syncs, last != Some(b'Q'));
        } else if let steps @ 1.. = client_messages(bytes).filter(|message| b"PBDC".contains(&message[0])).count() {
            self.pending.push_back(PendingPostgresReply {
                exchange: None,
                ends_with_ready: syncs,
                is_extended: true,
                has_begun: false,
                acks_left: steps,
            });
        }
        if let Some(exchange) = &frame.exchange {
            // This `Execute` was overtaken by the request that carries its `Sync`, so it needs a `Flush` to get a
            // reply.
            if last == Some(b'E') && exchange.codec_flags < self.latest_written {
                output[ProxyStreamDirection::In].extend(encode(b'H', &[]));
            }
            self.latest_written = exchange.codec_flags;
        }
    }
}

impl ProtocolCodec for PostgresCodec {
    fn read(&mut self, direction: ProxyStreamDirection, input: &[u8]) -> Result<ProtocolFrame, FrameParseError> {
        ensure_parsable(!self.is_encrypted)?;
        match direction {
            ProxyStreamDirection::In if self.has_started => self.read_request(input),
            ProxyStreamDirection::In => self.read_startup(input),
            ProxyStreamDirection::Out if std::mem::take(&mut self.has_requested_encryption) => {
                self.is_encrypted = input[0] != b'N';
                Ok(ProtocolFrame::control(1))
            }
            ProxyStreamDirection::Out => self.read_reply(input),
        }
    }

    fn write(
        &mut self,
        direction: ProxyStreamDirection,
        frame: &ProtocolFrame,
        bytes: &[u8],
        output: &mut CodecOutputBuffers,
    ) {
        if direction == ProxyStreamDirection::Out {
            self.is_suppressing_replies &= bytes[0] != b'Z';
            if !self.is_suppressing_replies || b"AS".contains(&bytes[0]) {
                output[direction].extend(bytes);
            }
        } else if frame.is_synthetic() {
            // A duplicate must not prepare a named statement again, and has to close its portal before binding it
            // again.
            let again = |message: &[u8]| match message[0] {
                b'B' => [&encode(b'C', &[b"P", leading_strings(message)[0], b"\0"]), message].concat(),
                b'E' | b'S' | b'Q' => message.into(),
                _ => Vec::new(),
            };
            let copy: Vec<_> =
                client_messages(&self.latest_bind).chain(client_messages(bytes)).flat_map(again).collect();
            self.write_request(frame, &copy, output);
        } else {
            let bind = client_messages(bytes).filter(|message| message[0] == b'B').last();
            if frame.exchange.is_some() {
                self.latest_bind = std::mem::take(&mut self.early_bind);
                if bind.is_some() || bytes[0] == b'Q' {
                    self.latest_bind.clear();
                }
            } else if let Some(bind) = bind {
                self.early_bind = bind.into();
            }
            self.write_request(frame, bytes, output);
        }
    }

    fn inject_error(
        &mut self,
        direction: ProxyStreamDirection,
        frame: &ProtocolFrame,
        bytes: &[u8],
        failure: InjectedErrorReply,
        output: &mut CodecOutputBuffers,
    ) {
        if direction == ProxyStreamDirection::In {
            let statement = frame.exchange.as_ref().map(|exchange| &exchange.match_fields[1]);
            if statement.is_some_and(|statement| SqlSyntax::Postgres.ends_transaction(statement)) {
                output[direction].extend(encode_extended_query("ROLLBACK"));
                self.expect_reply(Some(RequestReplyExchange::synthetic()), false, true);
            }
            let replace = |message: &[u8]| match message[0] {
                b'Q' => encode(b'Q', &[FAILING_PLACEHOLDER]),
                b'E' => encode(b'E', &[FAILING_PLACEHOLDER, &[0; 4]]),
                _ => message.into(),
            };
            return self.write_request(frame, &client_messages(bytes).flat_map(replace).collect::<Vec<_>>(), output);
        }
        // The client still needs the answers to its `Parse`, `Bind`, `Close` and `Describe` messages, and
        // `ReadyForQuery`.
        if !self.is_suppressing_replies && !b"123tTnZ".contains(&bytes[0]) {
            let code = failure.code.unwrap_or(SERIALIZATION_FAILURE).to_ascii_uppercase();
            let fields = format!("SERROR\0VERROR\0C{code}\0M{}\0\0", failure.text());
            output[direction].extend(encode(b'E', &[fields.as_bytes()]));
            self.is_suppressing_replies = true;
        }
        self.write(direction, frame, bytes, output);
    }

    fn inject_bogus(
        &mut self,
        direction: ProxyStreamDirection,
        _: &ProtocolFrame,
        bytes: &[u8],
        text: Option<&str>,
        output: &mut CodecOutputBuffers,
    ) {
        if direction == ProxyStreamDirection::Out {
            let payload = text.unwrap_or(DEFAULT_ERROR_TEXT).as_bytes();
            return output[direction].extend(encode(b'A', &[&[0; 4], b"faultload\0", payload, b"\0"]));
        }
        // Within a batch, a `Sync` or a `Query` would commit the part of the batch that has been sent.
        let text = text.unwrap_or("SELECT 'faultload'");
        let syncs = !self.is_in_batch;
        let is_extended = bytes[0] != b'Q' || self.is_in_batch;
        output[direction].extend(if is_extended {
            encode_extended_query(text)
        } else {
            encode(b'Q', &[text.as_bytes(), b"\0"])
        });
        if is_extended && syncs {
            output[direction].extend(encode(b'S', &[]));
        }
        self.expect_reply(Some(RequestReplyExchange::synthetic()), syncs, is_extended);
    }

    /// After these statements the server reads data from the client, and would take a duplicate for a part of that.
    fn max_duplicate_size(&self, direction: ProxyStreamDirection, exchange: &RequestReplyExchange) -> usize {
        let (syntax, statement) = (SqlSyntax::Postgres, &exchange.match_fields[1]);
        let reads_data = || {
            // The grammar takes either name for the client, in either direction.
            [["from", "stdin"], ["from", "stdout"]].into_iter().any(|phrase| syntax.contains_phrase(statement, phrase))
                || syntax.tokens(statement).next().is_some_and(|word| word.eq_ignore_ascii_case(b"start_replication"))
        };
        if direction == ProxyStreamDirection::In && reads_data() { 0 } else { MAX_BUFFERED_BYTES }
    }
}
