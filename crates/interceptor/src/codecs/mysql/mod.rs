//! The codec for the protocol of MySQL and MariaDB.
//!
//! A request is one execution of a statement: a `COM_QUERY`, or a `COM_STMT_EXECUTE`, which has the text that its
//! statement was prepared with. Logging in, preparing, fetching from a cursor and pinging are control traffic.

mod reply;
mod statements;
mod values;
mod wire;

pub use wire::{TLS_REQUEST_LEN, is_tls_request};

use super::codec::{
    CodecOutputBuffers, DEFAULT_ERROR_TEXT, FrameParseError, InjectedErrorReply, MAX_BUFFERED_BYTES,
    MAX_PENDING_REQUESTS, ProtocolCodec, ensure_parsable,
};
use super::sql::SqlSyntax;
use crate::direction::ProxyStreamDirection;
use crate::message::{ProtocolFrame, RequestReplyExchange};
use crate::protocol::RuleMatchFields;
use crate::status_codes::{MYSQL_DEADLOCK, mysql_sqlstate, parse_mysql_error};
use reply::{ExpectedPacket, MysqlReplyParser, ReplyPacket};
use statements::{LATEST_STATEMENT, PreparedStatement, PreparedStatementTable, statement_id};
use std::collections::VecDeque;
use std::ops::Range;
use std::rc::Rc;
use values::ParameterDeclaration;
use wire::*;

// Commands.
const COM_QUIT: u8 = 0x01;
const COM_QUERY: u8 = 0x03;
const COM_FIELD_LIST: u8 = 0x04;
const COM_PROCESS_INFO: u8 = 0x0a;
const COM_PING: u8 = 0x0e;
const COM_CHANGE_USER: u8 = 0x11;
const COM_BINLOG_DUMP: u8 = 0x12;
const COM_STMT_PREPARE: u8 = 0x16;
const COM_STMT_EXECUTE: u8 = 0x17;
const COM_STMT_SEND_LONG_DATA: u8 = 0x18;
const COM_STMT_CLOSE: u8 = 0x19;
const COM_STMT_RESET: u8 = 0x1a;
const COM_STMT_FETCH: u8 = 0x1c;
const COM_BINLOG_DUMP_GTID: u8 = 0x1e;
const COM_RESET_CONNECTION: u8 = 0x1f;
const COM_CLONE: u8 = 0x20;
const COM_STMT_BULK_EXECUTE: u8 = 0xfa;

/// The value of an exchange's `codec_flags` if some of its parameters were sent ahead of it.
const HAS_LONG_DATA: u32 = 1;

/// How far the connection has come.
#[derive(Clone, Copy, Default)]
enum MysqlConnectionPhase {
    #[default]
    Greeting,
    /// The server has offered these capabilities.
    Login(MysqlCapabilities),
    Commands(MysqlCapabilities),
}

/// A reply that the server has yet to send or to finish.
struct PendingMysqlReply {
    exchange: Option<Rc<RequestReplyExchange>>,
    parser: MysqlReplyParser,
    has_begun: bool,
}

/// The codec for MySQL and MariaDB, which pairs replies with commands by their order.
#[derive(Default)]
pub struct MysqlCodec {
    phase: MysqlConnectionPhase,
    statements: PreparedStatementTable,
    /// The text of the statement that the client has last sent to be prepared.
    latest_prepared: RuleMatchFields,
    pending: VecDeque<PendingMysqlReply>,
    /// Whether the client is sending a file for `LOAD DATA LOCAL`, which ends with an empty packet.
    is_sending_file: bool,
}

/// Finds the statement in a `COM_QUERY`, where attributes may precede it.
fn query_text(packet: &[u8], capabilities: MysqlCapabilities) -> Option<Range<usize>> {
    let mut reader = PacketReader::after_type(packet);
    if capabilities.has_any(CLIENT_QUERY_ATTRIBUTES) {
        let (count, _sets) = (reader.length()?, reader.length()?);
        if count > 0 {
            let declaration = ParameterDeclaration::read(&mut reader, count, true)?;
            declaration.read_values(&mut reader, declaration.types.as_ref()?)?;
        }
    }
    Some(reader.at..packet.len())
}

fn encode_query(text: &str, capabilities: MysqlCapabilities) -> Vec<u8> {
    let no_attributes: &[u8] = if capabilities.has_any(CLIENT_QUERY_ATTRIBUTES) { &[0, 1] } else { &[] };
    encode(0, &[&[COM_QUERY], no_attributes, text.as_bytes()])
}

/// Returns the parser for the reply to a command, or `None` if the command has no reply.
fn reply_parser(command: &[u8]) -> Option<MysqlReplyParser> {
    let (expected, statement) = match packet_type(command)? {
        COM_QUIT | COM_STMT_SEND_LONG_DATA | COM_STMT_CLOSE => return None,
        COM_QUERY | COM_PROCESS_INFO => (ExpectedPacket::ResultStart, None),
        COM_STMT_EXECUTE | COM_STMT_BULK_EXECUTE => (ExpectedPacket::ResultStart, statement_id(command)),
        COM_STMT_FETCH | COM_FIELD_LIST => (ExpectedPacket::Row, None),
        COM_STMT_PREPARE => (ExpectedPacket::Prepared(SqlSyntax::Mysql.match_fields(&command[HEADER_LEN + 1..])), None),
        COM_CHANGE_USER => (ExpectedPacket::Authentication, None),
        _ => (ExpectedPacket::Single, None),
    };
    Some(MysqlReplyParser::new(expected, statement))
}

impl MysqlCodec {
    fn capabilities(&self) -> Option<MysqlCapabilities> {
        if let MysqlConnectionPhase::Commands(capabilities) = self.phase { Some(capabilities) } else { None }
    }

    fn read_login(&mut self, offered: MysqlCapabilities, packet: &[u8]) -> Option<ProtocolFrame> {
        let agreed = offered.agree_with_login(packet).filter(|agreed| agreed.has_any(CLIENT_PROTOCOL_41))?;
        if agreed.has_any(CLIENT_COMPRESS | CLIENT_ZSTD_COMPRESSION_ALGORITHM) || is_tls_request(packet)? {
            return None;
        }
        self.phase = MysqlConnectionPhase::Commands(agreed);
        let parser = MysqlReplyParser::new(ExpectedPacket::Authentication, None);
        self.pending.push_back(PendingMysqlReply { exchange: None, parser, has_begun: false });
        Some(ProtocolFrame { is_opaque: true, ..ProtocolFrame::control(packet.len()) })
    }

    fn read_command(&mut self, capabilities: MysqlCapabilities, packet: &[u8]) -> Option<ProtocolFrame> {
        let mut frame = ProtocolFrame::control(packet.len());
        if self.is_sending_file || sequence_number(packet) > 0 {
            // The packet is a step of authentication, or a part of a file. A file's sequence numbers wrap around to 0.
            self.is_sending_file &= packet.len() > HEADER_LEN;
            return Some(ProtocolFrame { is_opaque: true, ..frame });
        }
        let request = |text, codec_flags, payload| ProtocolFrame {
            payload,
            ..ProtocolFrame::whole_message(packet.len(), RequestReplyExchange::new(text, codec_flags))
        };
        let id = statement_id(packet);
        match (packet_type(packet)?, self.statements.get(id)) {
            _ if packet.len() == FULL_PACKET_LEN => return None,
            (COM_BINLOG_DUMP | COM_BINLOG_DUMP_GTID | COM_CLONE, _) => return None,
            (COM_QUERY, _) => {
                let text = query_text(packet, capabilities)?;
                frame = request(SqlSyntax::Mysql.match_fields(&packet[text.clone()]), 0, text);
            }
            (command @ (COM_STMT_EXECUTE | COM_STMT_BULK_EXECUTE), Some(statement)) => {
                let parameter = (command == COM_STMT_EXECUTE).then(|| statement.read_execution(packet, capabilities));
                let codec_flags = HAS_LONG_DATA * u32::from(std::mem::take(&mut statement.has_long_data));
                frame = request(statement.text.clone(), codec_flags, parameter.flatten().unwrap_or_default());
            }
            (COM_STMT_EXECUTE | COM_STMT_BULK_EXECUTE, None) if id == Some(LATEST_STATEMENT) => {
                frame = request(self.latest_prepared.clone(), 0, 0..0);
            }
            (COM_STMT_PREPARE, _) => self.latest_prepared = SqlSyntax::Mysql.match_fields(&packet[HEADER_LEN + 1..]),
            (command @ (COM_STMT_SEND_LONG_DATA | COM_STMT_RESET), Some(statement)) => {
                statement.has_long_data = command == COM_STMT_SEND_LONG_DATA;
            }
            _ => {}
        }
        Some(frame)
    }

    fn read_reply(&mut self, capabilities: MysqlCapabilities, packet: &[u8]) -> Option<ProtocolFrame> {
        let mut frame = ProtocolFrame::control(packet.len());
        // A server that is about to close the connection sends an error unasked.
        let Some(pending) = self.pending.front_mut() else { return Some(frame) };
        let part = pending.parser.read(packet, capabilities, &mut self.statements)?;
        self.is_sending_file |= matches!(part, ReplyPacket::FileRequest);
        match part {
            ReplyPacket::Middle(value) => frame.payload = value,
            ReplyPacket::Last => frame.is_last = true,
            // These have to pass at once, and so do not begin the reply.
            ReplyPacket::FileRequest | ReplyPacket::Progress if !pending.has_begun => {
                frame.exchange = pending.exchange.clone().filter(|exchange| exchange.is_synthetic);
                return Some(frame);
            }
            ReplyPacket::FileRequest | ReplyPacket::Progress => {}
        }
        frame.exchange = pending.exchange.clone();
        frame.is_first = !std::mem::replace(&mut pending.has_begun, true);
        self.pending.pop_front_if(|_| frame.is_last);
        Some(frame)
    }

    /// Sends a command to the server, and notes which reply to expect.
    fn send_command(
        &mut self,
        command: &[u8],
        exchange: Option<Rc<RequestReplyExchange>>,
        output: &mut CodecOutputBuffers,
    ) {
        output[ProxyStreamDirection::In].extend(command);
        match (packet_type(command), statement_id(command)) {
            (Some(COM_STMT_CLOSE), Some(id)) => self.statements.remove(id),
            (Some(COM_RESET_CONNECTION | COM_CHANGE_USER), _) => self.statements = PreparedStatementTable::default(),
            _ => {}
        }
        self.pending.extend(reply_parser(command).map(|parser| PendingMysqlReply {
            exchange,
            parser,
            has_begun: false,
        }));
    }

    /// Returns the statement that a command executes, with the connection's capabilities.
    fn executed_statement(&mut self, command: &[u8]) -> Option<(&mut PreparedStatement, MysqlCapabilities)> {
        let id = statement_id(command).filter(|_| packet_type(command) == Some(COM_STMT_EXECUTE));
        let capabilities = self.capabilities()?;
        Some((self.statements.get(id)?, capabilities))
    }
}

impl ProtocolCodec for MysqlCodec {
    fn read(&mut self, direction: ProxyStreamDirection, input: &[u8]) -> Result<ProtocolFrame, FrameParseError> {
        use {MysqlConnectionPhase::*, ProxyStreamDirection::*};
        ensure_parsable(self.pending.len() < MAX_PENDING_REQUESTS && self.statements.bytes < MAX_BUFFERED_BYTES)?;
        ensure_parsable(!matches!((self.phase, direction), (Greeting, In) | (Login(_), Out)))?;
        let packet = first_packet(input)?;
        let frame = match (self.phase, direction) {
            // A server that has no room for the client says so in place of its greeting.
            (Greeting, _) if packet_type(packet) == Some(ERR) => Some(ProtocolFrame::control(packet.len())),
            (Greeting, _) => MysqlCapabilities::from_greeting(packet).map(|offered| {
                self.phase = Login(offered);
                ProtocolFrame::control(packet.len())
            }),
            (Login(offered), _) => self.read_login(offered, packet),
            (Commands(capabilities), In) => self.read_command(capabilities, packet),
            (Commands(capabilities), Out) => self.read_reply(capabilities, packet),
        };
        frame.ok_or(FrameParseError::Unparsable)
    }

    fn write(
        &mut self,
        direction: ProxyStreamDirection,
        frame: &ProtocolFrame,
        bytes: &[u8],
        output: &mut CodecOutputBuffers,
    ) {
        if direction == ProxyStreamDirection::Out || frame.is_opaque {
            return output[direction].extend(bytes);
        }
        let restored =
            self.executed_statement(bytes).and_then(|(statement, agreed)| statement.restore_types(bytes, agreed));
        self.send_command(restored.as_deref().unwrap_or(bytes), frame.exchange.clone(), output);
    }

    fn discard(
        &mut self,
        direction: ProxyStreamDirection,
        _: &ProtocolFrame,
        bytes: &[u8],
        _: &mut CodecOutputBuffers,
    ) {
        if direction == ProxyStreamDirection::In
            && let Some((statement, capabilities)) = self.executed_statement(bytes)
        {
            statement.withhold(bytes, capabilities);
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
        let (Some(exchange), Some(capabilities)) = (&frame.exchange, self.capabilities()) else { return };
        let code = failure.code.and_then(parse_mysql_error).unwrap_or(MYSQL_DEADLOCK);
        if direction == ProxyStreamDirection::Out {
            if frame.is_first {
                let parts =
                    [&[ERR][..], &code.to_le_bytes(), b"#", mysql_sqlstate(code).as_bytes(), failure.text().as_bytes()];
                output[direction].extend(encode(sequence_number(bytes), &parts));
            }
            return;
        }
        self.discard(direction, frame, bytes, output);
        if let Some(id) = statement_id(bytes).filter(|_| exchange.codec_flags == HAS_LONG_DATA) {
            // The server would otherwise add the next execution's data to that of this one.
            let reset = encode(0, &[&[COM_STMT_RESET], &id.to_le_bytes()]);
            self.send_command(&reset, Some(RequestReplyExchange::synthetic()), output);
        }
        // Most errors undo only their statement, but a deadlock and a failed commit undo the whole transaction.
        let rolls_back = code == MYSQL_DEADLOCK || SqlSyntax::Mysql.ends_transaction(&exchange.match_fields[1]);
        let placeholder = if rolls_back { encode_query("ROLLBACK", capabilities) } else { encode(0, &[&[COM_PING]]) };
        self.send_command(&placeholder, Some(exchange.clone()), output);
    }

    fn inject_bogus(
        &mut self,
        direction: ProxyStreamDirection,
        _: &ProtocolFrame,
        bytes: &[u8],
        text: Option<&str>,
        output: &mut CodecOutputBuffers,
    ) {
        let Some(capabilities) = self.capabilities() else { return };
        if direction == ProxyStreamDirection::In {
            let query = encode_query(text.unwrap_or("SELECT 'faultload'"), capabilities);
            return self.send_command(&query, Some(RequestReplyExchange::synthetic()), output);
        }
        // The packet says that no row was affected, with the status flag of autocommit and no warning.
        let text = text.unwrap_or(DEFAULT_ERROR_TEXT).as_bytes();
        let length = if text.len() < 0xfb {
            vec![text.len() as u8]
        } else {
            [&[0xfc][..], &(text.len() as u16).to_le_bytes()].concat()
        };
        output[direction].extend(encode(sequence_number(bytes), &[&[OK, 0, 0, 2, 0, 0, 0], &length, text]));
    }

    /// The data that the client sends before or after such a request would be missing from its duplicate.
    fn max_duplicate_size(&self, direction: ProxyStreamDirection, exchange: &RequestReplyExchange) -> usize {
        let has_data = || {
            exchange.codec_flags == HAS_LONG_DATA
                || SqlSyntax::Mysql.contains_phrase(&exchange.match_fields[1], ["local", "infile"])
        };
        if direction == ProxyStreamDirection::In && has_data() { 0 } else { MAX_BUFFERED_BYTES }
    }
}
