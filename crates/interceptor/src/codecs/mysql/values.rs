//! The values in MySQL's rows and in the parameters of its statements.

use super::wire::PacketReader;
use std::ops::Range;

/// Reads one value of the binary protocol, whose size depends on its column type.
fn read_binary_value(reader: &mut PacketReader, column_type: u8) -> Option<Range<usize>> {
    const TINY: u8 = 1;
    const SHORT: u8 = 2;
    const LONG: u8 = 3;
    const FLOAT: u8 = 4;
    const DOUBLE: u8 = 5;
    const NULL: u8 = 6;
    const LONGLONG: u8 = 8;
    const INT24: u8 = 9;
    const YEAR: u8 = 13;
    match column_type {
        NULL => reader.take(0),
        TINY => reader.take(1),
        SHORT | YEAR => reader.take(2),
        LONG | INT24 | FLOAT => reader.take(4),
        LONGLONG | DOUBLE => reader.take(8),
        _ => reader.string(),
    }
}

/// Reads a value for each type that the bitmap does not mark as NULL, and returns the last that is not empty. The
/// bitmap's bits start at `first_bit`.
fn read_binary_values(reader: &mut PacketReader, types: &[u8], nulls: &[u8], first_bit: usize) -> Option<Range<usize>> {
    let mut last = 0..0;
    for (bit, &column_type) in (first_bit..).zip(types) {
        if nulls.get(bit / 8)? >> (bit % 8) & 1 == 0 {
            last = read_binary_value(reader, column_type).map(|value| if value.is_empty() { last } else { value })?;
        }
    }
    Some(last)
}

/// Finds the last non-empty value in a row that answers a prepared statement.
pub fn last_binary_value(row: &[u8], column_types: &[u8]) -> Option<Range<usize>> {
    const RESERVED_BITS: usize = 2;
    let mut reader = PacketReader::after_type(row);
    let nulls = reader.take((RESERVED_BITS + column_types.len()).div_ceil(8))?;
    read_binary_values(&mut reader, column_types, &row[nulls], RESERVED_BITS)
}

/// Finds the last non-empty value in a row that answers a query.
pub fn last_text_value(row: &[u8]) -> Option<Range<usize>> {
    let mut reader = PacketReader::new(row);
    std::iter::from_fn(|| reader.string()).filter(|value| !value.is_empty()).last()
}

/// The part of a request that precedes the values of its parameters.
pub struct ParameterDeclaration {
    nulls: Range<usize>,
    /// The flag that says whether types follow, together with those types.
    pub range: Range<usize>,
    /// The parameters' types, or `None` if they are those of the statement's last execution.
    pub types: Option<Vec<u8>>,
}

impl ParameterDeclaration {
    /// Reads the declaration of `count` parameters, which have names if the connection uses query attributes.
    pub fn read(reader: &mut PacketReader, count: usize, has_names: bool) -> Option<Self> {
        let nulls = reader.take(count.div_ceil(8))?;
        let has_types = reader.integer(1)? != 0;
        let mut read_type = |_| {
            let column_type = reader.integer(2)? as u8;
            if has_names { reader.string().and(Some(column_type)) } else { Some(column_type) }
        };
        let types = if has_types { Some((0..count).map(&mut read_type).collect::<Option<_>>()?) } else { None };
        Some(Self { range: nulls.end..reader.at, nulls, types })
    }

    /// Reads the values that follow the declaration, and returns the last that is not empty.
    pub fn read_values(&self, reader: &mut PacketReader, types: &[u8]) -> Option<Range<usize>> {
        let nulls = &reader.packet[self.nulls.clone()];
        read_binary_values(reader, types, nulls, 0)
    }
}
