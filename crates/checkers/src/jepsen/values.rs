//! Maps the values in a Jepsen history, which may be any scalars, to the integers that the checkers use.

use super::edn::{EdnParser, MAX_EXACT_FLOAT};
use crate::history::RegisterValue;
use anyhow::{Context, Result, bail};
use rustc_hash::FxHashMap;
use serde_json::Value as Json;

/// An integer below this stands for itself. Other values get the numbers from here on.
const FIRST_INTERNED: i64 = 1 << 62;

/// Gives each distinct scalar in a Jepsen history a number, and maps the numbers back for display.
#[derive(Default)]
pub struct JepsenValueInterner {
    /// The number of each scalar, by its JSON text.
    ids: FxHashMap<String, i64>,
    scalars: Vec<Json>,
}

impl JepsenValueInterner {
    pub(super) fn intern(&mut self, scalar: &Json) -> Result<RegisterValue> {
        let scalar = match scalar {
            Json::Null => return Ok(None),
            Json::Array(_) | Json::Object(_) => {
                bail!("a value is a collection; only numbers, text and the like are judged")
            }
            Json::Number(number) if number.is_f64() => match number.as_f64().unwrap_or_default() {
                large if large.abs() >= MAX_EXACT_FLOAT => {
                    bail!("{number} has lost digits; write it as a string")
                }
                whole if whole.fract() == 0.0 => &Json::from(whole as i64),
                _ => scalar,
            },
            _ => scalar,
        };
        Ok(Some(self.number_of(scalar)))
    }

    pub(super) fn intern_non_nil(&mut self, scalar: &Json) -> Result<i64> {
        self.intern(scalar)?.context("a key or a value is nil; only a read may have nil")
    }

    /// Also takes nil and collections, which are compared by their text.
    pub(super) fn intern_any(&mut self, value: &Json) -> Result<i64> {
        if value.is_number() { self.intern_non_nil(value) } else { Ok(self.number_of(value)) }
    }

    fn number_of(&mut self, value: &Json) -> i64 {
        value.as_i64().filter(|&integer| integer < FIRST_INTERNED).unwrap_or_else(|| {
            *self.ids.entry(value.to_string()).or_insert_with(|| {
                self.scalars.push(value.clone());
                FIRST_INTERNED + self.scalars.len() as i64 - 1
            })
        })
    }

    /// Returns the value that a number stands for, as the file has it.
    pub fn resolve(&self, value: RegisterValue) -> Json {
        match value {
            Some(number @ FIRST_INTERNED..) => self.scalars[(number - FIRST_INTERNED) as usize].clone(),
            integer => integer.into(),
        }
    }
}

/// Reads a value as a person types it: EDN or JSON, or else plain text.
pub fn parse_value(text: &str) -> Result<Json> {
    let mut edn = EdnParser { rest: text };
    let value = match edn.parse_form(0) {
        _ if text == "null" => Json::Null,
        Ok(Json::String(_)) if text.parse::<u64>().is_ok() => serde_json::from_str(text)?,
        Ok(value) if edn.rest.is_empty() => value,
        _ => text.into(),
    };
    JepsenValueInterner::default().intern(&value)?;
    Ok(value)
}
