//! The parser of one reply from a MySQL server. A packet does not say what it is, so that follows from the command and
//! from the packets before it.

use super::statements::{PreparedStatementTable, statement_id};
use super::values::{last_binary_value, last_text_value};
use super::wire::*;
use crate::protocol::RuleMatchFields;
use std::ops::Range;

// Status flags.
const SERVER_MORE_RESULTS_EXISTS: u64 = 0x08;
const SERVER_STATUS_CURSOR_EXISTS: u64 = 0x40;

/// The packet that a reply has next.
pub enum ExpectedPacket {
    /// A step of authentication, which ends with `OK`.
    Authentication,
    /// The only packet of the reply.
    Single,
    /// `OK`, the number of a result's columns, or the request for a local file.
    ResultStart,
    /// The first of this many definitions of columns.
    Columns(usize),
    /// The `EOF` after the definitions of a result's columns.
    ColumnsEnd,
    /// A row, or the end of the rows.
    Row,
    /// The start of the reply to preparing a statement with this text.
    Prepared(RuleMatchFields),
    /// The first of so many packets that describe a prepared statement. The last definitions are those of its columns.
    Definitions { packets: usize, columns: usize },
}

/// The part that a packet plays in its reply.
pub enum ReplyPacket {
    /// A packet after which the reply goes on. The range is its last value, and is empty if it has none.
    Middle(Range<usize>),
    Last,
    /// The server asks the client to send a file, and replies after that.
    FileRequest,
    /// MariaDB reports how far a long statement has come.
    Progress,
}

/// The parser's position within one reply.
pub struct MysqlReplyParser {
    expected: ExpectedPacket,
    /// The prepared statement that the reply is about, in which case its rows are binary.
    statement: Option<u32>,
    /// The types of the columns that have been defined so far.
    column_types: Vec<u8>,
    /// Whether the next packet is the rest of a row of 16 MiB or more.
    is_continued: bool,
}

/// Reads the status flags of an `OK` packet, or of an `EOF` packet in the old format.
fn status_flags(packet: &[u8], is_old_eof: bool) -> Option<u64> {
    let mut reader = PacketReader::after_type(packet);
    if is_old_eof {
        reader.take(2)?;
    } else {
        reader.length().and(reader.length())?;
    }
    reader.integer(2)
}

/// Returns the type in the definition of a column. Only flags, decimals and a filler follow it.
fn column_type(definition: &[u8]) -> Option<u8> {
    definition[HEADER_LEN..].last_chunk::<6>().map(|end| end[0])
}

impl MysqlReplyParser {
    pub fn new(expected: ExpectedPacket, statement: Option<u32>) -> Self {
        Self { expected, statement, column_types: Vec::new(), is_continued: false }
    }

    /// Takes the reply's next packet. Returns `None` if it is malformed.
    pub fn read(
        &mut self,
        packet: &[u8],
        capabilities: MysqlCapabilities,
        statements: &mut PreparedStatementTable,
    ) -> Option<ReplyPacket> {
        use ExpectedPacket::*;
        let is_full = packet.len() == FULL_PACKET_LEN;
        if std::mem::replace(&mut self.is_continued, is_full) {
            return Some(ReplyPacket::Middle(0..0));
        }
        let has_eof = !capabilities.has_any(CLIENT_DEPRECATE_EOF);
        let after_columns = || if has_eof { ColumnsEnd } else { Row };
        self.expected = match (&self.expected, packet_type(packet)) {
            _ if packet[HEADER_LEN..].starts_with(&[ERR; 3]) => return Some(ReplyPacket::Progress),
            (_, Some(ERR)) | (Single, _) | (Authentication, Some(OK)) => return Some(ReplyPacket::Last),
            (Authentication, _) => Authentication,
            (_, None) => return None,
            (ResultStart, Some(OK)) => return self.end_result(status_flags(packet, false)?),
            (ResultStart, Some(LOCAL_INFILE)) => return Some(ReplyPacket::FileRequest),
            (ResultStart, _) => {
                let mut reader = PacketReader::new(packet);
                let columns = reader.length().filter(|&columns| columns > 0)?;
                let is_optional =
                    capabilities.has_any(CLIENT_OPTIONAL_RESULTSET_METADATA | MARIADB_CLIENT_CACHE_METADATA);
                if is_optional && reader.integer(1) == Some(0) { after_columns() } else { Columns(columns) }
            }
            (&Columns(left), _) => {
                self.column_types.push(column_type(packet)?);
                if left > 1 {
                    Columns(left - 1)
                } else {
                    self.store_column_types(0, statements);
                    after_columns()
                }
            }
            // The rows of a cursor are fetched by later commands.
            (ColumnsEnd, _) if status_flags(packet, true)? & SERVER_STATUS_CURSOR_EXISTS != 0 => {
                return Some(ReplyPacket::Last);
            }
            (ColumnsEnd, _) => Row,
            // A row can start with the same byte only if its first value fills the packet.
            (Row, Some(EOF)) if !is_full => return self.end_result(status_flags(packet, has_eof)?),
            (Row, _) => {
                let value = match self.statement {
                    Some(_) => {
                        statements.get(self.statement).and_then(|it| last_binary_value(packet, &it.column_types))
                    }
                    None => last_text_value(packet),
                };
                return Some(ReplyPacket::Middle(value.unwrap_or_default()));
            }
            (Prepared(text), _) => {
                let (id, mut reader) = (statement_id(packet)?, PacketReader::after_type(packet));
                let columns = reader.take(4).and(reader.integer(2))? as usize;
                let parameters = reader.integer(2)? as usize;
                statements.insert(id, text.clone(), parameters);
                self.statement = Some(id);
                let is_described = !capabilities.has_any(CLIENT_OPTIONAL_RESULTSET_METADATA)
                    || reader.take(3).and(reader.integer(1)) != Some(0);
                let packets_for =
                    |count: usize| if count > 0 && is_described { count + usize::from(has_eof) } else { 0 };
                Definitions { packets: packets_for(parameters) + packets_for(columns), columns }
            }
            (&Definitions { packets, columns }, kind) => {
                if kind != Some(EOF) {
                    self.column_types.push(column_type(packet)?);
                }
                Definitions { packets: packets - 1, columns }
            }
        };
        if let Definitions { packets: 0, columns } = self.expected {
            self.store_column_types(self.column_types.len().saturating_sub(columns), statements);
            return Some(ReplyPacket::Last);
        }
        Some(ReplyPacket::Middle(0..0))
    }

    /// Keeps the types from number `first` on with their statement, whose later results may come without them.
    fn store_column_types(&mut self, first: usize, statements: &mut PreparedStatementTable) {
        let types = std::mem::take(&mut self.column_types);
        if let Some(statement) = statements.get(self.statement) {
            statement.column_types = types[first..].into();
        }
    }

    fn end_result(&mut self, status: u64) -> Option<ReplyPacket> {
        self.expected = ExpectedPacket::ResultStart;
        Some(if status & SERVER_MORE_RESULTS_EXISTS == 0 { ReplyPacket::Last } else { ReplyPacket::Middle(0..0) })
    }
}
