//! Helpers for reading rows of the results file's views into structs.

use anyhow::Result;
use results::ResultsFile;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer};
use serde_json::{Map, Value as Json};
use std::ops::Deref;

/// A typed row together with all of its columns as JSON, for the views that the JSON report copies whole.
pub struct TypedRowWithJson<T> {
    row: T,
    pub columns: Map<String, Json>,
}

impl<T: DeserializeOwned> TypedRowWithJson<T> {
    /// Runs a query, and reads each of its rows both as a `T` and as JSON.
    pub fn read_all(file: &ResultsFile, sql: &str) -> Result<Vec<Self>> {
        let mut rows = Vec::new();
        file.for_each_row(sql, |row| {
            rows.push(Self { row: row.read()?, columns: row.to_json()? });
            Ok(())
        })?;
        Ok(rows)
    }
}

impl<T> Deref for TypedRowWithJson<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.row
    }
}

/// Reads NULL as empty text, zero or false, for a column in which NULL means just that. The column must still exist.
pub fn null_as_default<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(column: D) -> Result<T, D::Error> {
    Ok(Option::deserialize(column)?.unwrap_or_default())
}

/// Reads a column that holds JSON.
pub fn from_json_text<'de, D: Deserializer<'de>, T: DeserializeOwned>(column: D) -> Result<T, D::Error> {
    serde_json::from_str(&String::deserialize(column)?).map_err(serde::de::Error::custom)
}
