//! The prepared statements of one MySQL connection.

use super::values::ParameterDeclaration;
use super::wire::{CLIENT_QUERY_ATTRIBUTES, HEADER_LEN, MysqlCapabilities, PacketReader, encode};
use crate::protocol::RuleMatchFields;
use rustc_hash::FxHashMap;
use std::ops::Range;

/// The ID by which a client of MariaDB executes the statement that it has just sent to be prepared.
pub const LATEST_STATEMENT: u32 = u32::MAX;

/// Returns the ID of the statement that a command is about, or that a reply to `COM_STMT_PREPARE` announces.
pub fn statement_id(packet: &[u8]) -> Option<u32> {
    PacketReader::after_type(packet).integer(4).map(|id| id as u32)
}

/// What the codec has to remember about a prepared statement.
#[derive(Default)]
pub struct PreparedStatement {
    pub text: RuleMatchFields,
    parameter_count: usize,
    parameter_types: Vec<u8>,
    pub column_types: Vec<u8>,
    /// Whether the client has sent the value of a parameter ahead of the next execution.
    pub has_long_data: bool,
    /// The declaration of an execution that the server did not get. Clients declare their types only once, so it has to
    /// be sent with the next execution.
    withheld_declaration: Option<Vec<u8>>,
}

impl PreparedStatement {
    /// Reads a `COM_STMT_EXECUTE` up to its values. Returns `None` if it has no parameters.
    fn read_declaration(
        &self,
        reader: &mut PacketReader,
        capabilities: MysqlCapabilities,
    ) -> Option<ParameterDeclaration> {
        // The statement's ID, the flags and the number of iterations come first.
        reader.take(9)?;
        let has_attributes = capabilities.has_any(CLIENT_QUERY_ATTRIBUTES);
        let count = if has_attributes { reader.length()? } else { self.parameter_count };
        ParameterDeclaration::read(reader, Some(count).filter(|&count| count > 0)?, has_attributes)
    }

    /// Notes the types that an execution declares, and finds its last non-empty parameter.
    pub fn read_execution(&mut self, packet: &[u8], capabilities: MysqlCapabilities) -> Option<Range<usize>> {
        let mut reader = PacketReader::after_type(packet);
        let mut declaration = self.read_declaration(&mut reader, capabilities)?;
        if let Some(mut types) = declaration.types.take() {
            // Query attributes follow the statement's own parameters.
            types.truncate(self.parameter_count);
            self.parameter_types = types;
        }
        declaration.read_values(&mut reader, &self.parameter_types).filter(|_| !self.has_long_data)
    }

    /// Notes that the server will not get this execution.
    pub fn withhold(&mut self, packet: &[u8], capabilities: MysqlCapabilities) {
        let declaration = self.read_declaration(&mut PacketReader::after_type(packet), capabilities);
        if let Some(declaration) = declaration.filter(|declaration| declaration.types.is_some()) {
            self.withheld_declaration = Some(packet[declaration.range].into());
        }
    }

    /// Returns the execution with the types that the server has missed, or `None` if it can be sent as it is.
    pub fn restore_types(&mut self, packet: &[u8], capabilities: MysqlCapabilities) -> Option<Vec<u8>> {
        let withheld = self.withheld_declaration.take()?;
        let declaration = self.read_declaration(&mut PacketReader::after_type(packet), capabilities)?;
        let Range { start, end } = declaration.range;
        declaration.types.is_none().then(|| encode(0, &[&packet[HEADER_LEN..start], &withheld, &packet[end..]]))
    }

    fn memory_size(&self) -> usize {
        size_of::<Self>() + self.text[0].len()
    }
}

/// The prepared statements of a connection, by the IDs that the server has given them.
#[derive(Default)]
pub struct PreparedStatementTable {
    by_id: FxHashMap<u32, PreparedStatement>,
    /// The memory that the statements take, roughly.
    pub bytes: usize,
}

impl PreparedStatementTable {
    pub fn insert(&mut self, id: u32, text: RuleMatchFields, parameter_count: usize) {
        self.remove(id);
        let statement = PreparedStatement { text, parameter_count, ..Default::default() };
        self.bytes += statement.memory_size();
        self.by_id.insert(id, statement);
    }

    pub fn remove(&mut self, id: u32) {
        self.bytes -= self.by_id.remove(&id).map_or(0, |statement| statement.memory_size());
    }

    pub fn get(&mut self, id: Option<u32>) -> Option<&mut PreparedStatement> {
        self.by_id.get_mut(&id?)
    }
}
