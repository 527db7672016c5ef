//! Reads the rows of a query into Rust types, through serde.
//!
//! A struct takes its fields from the columns with their names, a tuple takes the columns in order, and any other
//! type takes the only column. Nothing is guessed: a missing column, a value of the wrong type, and a NULL in a field
//! that is not an `Option` are all errors. The columns of a struct are looked up once for each query, and text can be
//! borrowed, so reading a row allocates nothing.

use crate::json;
use anyhow::{Result, anyhow};
use rusqlite::types::{Assign, ValueRef};
use rusqlite::{Connection, Params, ToSql};
use serde::de::value::{BorrowedStrDeserializer, Error};
use serde::de::{self, DeserializeOwned, DeserializeSeed, Deserializer, Error as _, Visitor};
use serde::{Deserialize, forward_to_deserialize_any};
use serde_json::{Map, Value as Json};
use std::cell::RefCell;

/// An address that is stored as hexadecimal text such as `0x401000`, because SQLite's integers are signed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct HexAddress(pub u64);

impl ToSql for HexAddress {
    fn to_sql(&self, target: Assign) -> rusqlite::Result<()> {
        format!("{:#x}", self.0).to_sql(target)
    }
}

impl<'de> Deserialize<'de> for HexAddress {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = <&str>::deserialize(deserializer)?;
        let address = text.strip_prefix("0x").and_then(|digits| u64::from_str_radix(digits, 16).ok());
        address.map(Self).ok_or_else(|| D::Error::invalid_value(de::Unexpected::Str(text), &"a hexadecimal address"))
    }
}

/// The names of a query's columns, with a cache of where a struct's fields are among them.
struct QueryColumnMapping {
    names: Vec<String>,
    cached: RefCell<FieldToColumnMap>,
}

/// The index of the column for each field of a struct.
#[derive(Default)]
struct FieldToColumnMap {
    fields: &'static [&'static str],
    columns: Vec<usize>,
}

impl QueryColumnMapping {
    /// Makes the cache describe the struct with these fields.
    fn locate(&self, fields: &'static [&'static str]) -> Result<(), Error> {
        if std::ptr::eq(self.cached.borrow().fields, fields) {
            return Ok(());
        }
        let find = |field: &&str| {
            let index = self.names.iter().position(|name| name == field);
            index.ok_or_else(|| Error::custom(format!("the query has no column {field}")))
        };
        let columns = fields.iter().map(find).collect::<Result<_, _>>()?;
        self.cached.replace(FieldToColumnMap { fields, columns });
        Ok(())
    }
}

/// The current row of a running query, which can be read into a struct, a tuple or a single value.
#[derive(Clone, Copy)]
pub struct SqlRowReader<'a> {
    row: &'a rusqlite::Row<'a>,
    layout: &'a QueryColumnMapping,
}

impl<'a> SqlRowReader<'a> {
    /// Reads the row into a type whose `&str` fields may borrow from it. A missing or mistyped column is an error.
    pub fn read<T: Deserialize<'a>>(self) -> Result<T> {
        T::deserialize(self).map_err(|error| anyhow!("{error}"))
    }

    /// Converts the whole row to a JSON object, for output that passes every column through.
    pub fn to_json(self) -> Result<Map<String, Json>> {
        let names = json::unique_names(&self.layout.names);
        names.into_iter().enumerate().map(|(index, name)| Ok((name, json::from_value(&self.row.get(index)?)))).collect()
    }

    fn cell(self, column: usize) -> Result<SqlValueDeserializer<'a>, Error> {
        self.row.get_ref(column).map(SqlValueDeserializer).map_err(Error::custom)
    }

    fn expect_columns(self, expected: usize) -> Result<(), Error> {
        match self.layout.names.len() {
            count if count == expected => Ok(()),
            count => Err(Error::custom(format!("the query has {count} columns instead of {expected}"))),
        }
    }

    fn only_cell(self) -> Result<SqlValueDeserializer<'a>, Error> {
        self.expect_columns(1)?;
        self.cell(0)
    }
}

impl<'de> Deserializer<'de> for SqlRowReader<'de> {
    type Error = Error;

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _name: &'static str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        self.layout.locate(fields)?;
        let cached = self.layout.cached.borrow();
        visitor.visit_seq(SqlRowSeqAccess { row: self, columns: cached.columns.iter().copied() })
    }

    fn deserialize_tuple<V: Visitor<'de>>(self, length: usize, visitor: V) -> Result<V::Value, Error> {
        self.expect_columns(length)?;
        visitor.visit_seq(SqlRowSeqAccess { row: self, columns: 0..length })
    }

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.only_cell()?.deserialize_any(visitor)
    }

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.only_cell()?.deserialize_bool(visitor)
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.only_cell()?.deserialize_option(visitor)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        name: &'static str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        self.only_cell()?.deserialize_enum(name, variants, visitor)
    }

    forward_to_deserialize_any! {
        i8 i16 i32 i64 i128 u8 u16 u32 u64 u128 f32 f64 char str string bytes byte_buf unit unit_struct newtype_struct
        seq tuple_struct map identifier ignored_any
    }
}

/// Hands the given columns of a row to serde, one after another.
struct SqlRowSeqAccess<'a, I> {
    row: SqlRowReader<'a>,
    columns: I,
}

impl<'de, I: Iterator<Item = usize>> de::SeqAccess<'de> for SqlRowSeqAccess<'de, I> {
    type Error = Error;

    fn next_element_seed<T: DeserializeSeed<'de>>(&mut self, seed: T) -> Result<Option<T::Value>, Error> {
        let Some(column) = self.columns.next() else { return Ok(None) };
        match seed.deserialize(self.row.cell(column)?) {
            Ok(value) => Ok(Some(value)),
            Err(error) => Err(Error::custom(format!("column {}: {error}", self.row.layout.names[column]))),
        }
    }
}

/// A serde deserializer for one SQLite value.
struct SqlValueDeserializer<'a>(ValueRef<'a>);

fn decode_text(bytes: &[u8]) -> Result<&str, Error> {
    str::from_utf8(bytes).map_err(Error::custom)
}

impl<'de> Deserializer<'de> for SqlValueDeserializer<'de> {
    type Error = Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.0 {
            ValueRef::Null => visitor.visit_unit(),
            ValueRef::Integer(number) => visitor.visit_i64(number),
            ValueRef::Real(number) => visitor.visit_f64(number),
            ValueRef::Text(bytes) => visitor.visit_borrowed_str(decode_text(bytes)?),
            ValueRef::Blob(bytes) => visitor.visit_borrowed_bytes(bytes),
        }
    }

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.0 {
            ValueRef::Integer(number @ (0 | 1)) => visitor.visit_bool(number == 1),
            _ => self.deserialize_any(visitor),
        }
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.0 {
            ValueRef::Null => visitor.visit_none(),
            _ => visitor.visit_some(self),
        }
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(self, _name: &'static str, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _name: &'static str,
        _variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        match self.0 {
            ValueRef::Text(bytes) => visitor.visit_enum(BorrowedStrDeserializer::new(decode_text(bytes)?)),
            _ => self.deserialize_any(visitor),
        }
    }

    forward_to_deserialize_any! {
        i8 i16 i32 i64 i128 u8 u16 u32 u64 u128 f32 f64 char str string bytes byte_buf unit unit_struct seq tuple
        tuple_struct map struct identifier ignored_any
    }
}

/// Adds typed queries to an SQLite connection.
pub(crate) trait SqliteTypedQueryExt {
    /// Runs a query, and passes its rows to `visit` one at a time.
    fn for_each_row(&self, sql: &str, params: impl Params, visit: impl FnMut(SqlRowReader) -> Result<()>)
    -> Result<()>;

    /// Runs a query, and reads all of its rows.
    fn rows<T: DeserializeOwned>(&self, sql: &str, params: impl Params) -> Result<Vec<T>> {
        let mut rows = Vec::new();
        self.for_each_row(sql, params, |row| {
            rows.push(row.read()?);
            Ok(())
        })?;
        Ok(rows)
    }

    /// Runs a query, and reads its first row if it has any.
    fn optional_row<T: DeserializeOwned>(&self, sql: &str, params: impl Params) -> Result<Option<T>> {
        Ok(self.rows(sql, params)?.into_iter().next())
    }

    /// Runs a query, and reads its first row. It is an error if there is none.
    fn row<T: DeserializeOwned>(&self, sql: &str, params: impl Params) -> Result<T> {
        self.optional_row(sql, params)?.ok_or_else(|| anyhow!("this query has no rows: {sql}"))
    }
}

impl SqliteTypedQueryExt for Connection {
    fn for_each_row(
        &self,
        sql: &str,
        params: impl Params,
        mut visit: impl FnMut(SqlRowReader) -> Result<()>,
    ) -> Result<()> {
        let mut statement = self.prepare(sql)?;
        let names = statement.column_names().map(String::from).collect();
        let layout = QueryColumnMapping { names, cached: RefCell::default() };
        let mut rows = statement.query(params)?;
        while let Some(row) = rows.next()? {
            visit(SqlRowReader { row, layout: &layout })?;
        }
        Ok(())
    }
}
