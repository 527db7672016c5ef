//! Converts the columns and values of a query's rows to JSON.

use rusqlite::types::Value;
use serde_json::{Value as Json, json};

/// Makes column names usable as the keys of one object, by appending `:2`, `:3` and so on to a repeated name.
pub fn unique_names(columns: &[String]) -> Vec<String> {
    let unique_name = |(index, name): (usize, &String)| {
        let repeats = columns[..index].iter().filter(|earlier| *earlier == name).count();
        if repeats == 0 { name.clone() } else { format!("{name}:{}", repeats + 1) }
    };
    columns.iter().enumerate().map(unique_name).collect()
}

/// Converts an SQLite value to JSON. A blob becomes hexadecimal text.
pub fn from_value(value: &Value) -> Json {
    match value {
        Value::Null => Json::Null,
        Value::Integer(number) => json!(number),
        Value::Real(number) => json!(number),
        Value::Text(text) => json!(text),
        Value::Blob(bytes) => json!(bytes.iter().map(|byte| format!("{byte:02x}")).collect::<String>()),
    }
}

/// One row of a query's result, which is serialised as a JSON object with a key for each column.
pub struct RowAsJsonObject<'a> {
    pub names: &'a [String],
    pub values: &'a [Value],
}

impl serde::Serialize for RowAsJsonObject<'_> {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.names.iter().zip(self.values.iter().map(from_value)))
    }
}
