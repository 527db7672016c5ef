//! The parameters of users' own transactions and scenarios, which are drawn anew for each operation.

use indexmap::IndexMap;
use rng::SeededRng;
use schemars::JsonSchema;
use serde::de::value::{MapAccessDeserializer, SeqAccessDeserializer};
use serde::de::{MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};
use spec::values::ScalarValue;
use spec::{ValidationResult, require};
use std::fmt;

/// The parameter that every operation has. No two operations of a workload have the same value of it.
pub const NUMBER: &str = "number";
/// The `number` of the first trial before the measured time. Those of the run are lower, and a 32-bit column holds both.
pub const FIRST_TRIAL_NUMBER: u64 = 2_000_000_000;

/// A range of whole numbers, with both of its ends.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct IntegerRange {
    min: i64,
    max: i64,
}

/// The values from which a parameter is drawn, each with the same chance: a range, or a list.
#[derive(Clone, Serialize, JsonSchema)]
#[serde(untagged)]
pub enum ParameterDomain {
    Range(IntegerRange),
    List(Vec<ScalarValue>),
}

/// Reads a [`ParameterDomain`]. In a derived untagged enum, a variable could not stand for a number.
struct ParameterDomainVisitor;

impl<'de> Visitor<'de> for ParameterDomainVisitor {
    type Value = ParameterDomain;

    fn expecting(&self, output: &mut fmt::Formatter) -> fmt::Result {
        output.write_str("a range such as { min = 1, max = 10 }, or a list of values")
    }

    fn visit_map<A: MapAccess<'de>>(self, table: A) -> Result<ParameterDomain, A::Error> {
        Deserialize::deserialize(MapAccessDeserializer::new(table)).map(ParameterDomain::Range)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, list: A) -> Result<ParameterDomain, A::Error> {
        Deserialize::deserialize(SeqAccessDeserializer::new(list)).map(ParameterDomain::List)
    }
}

impl<'de> Deserialize<'de> for ParameterDomain {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(ParameterDomainVisitor)
    }
}

/// The parameters of a workload, by name.
#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(transparent)]
pub struct WorkloadParameters(IndexMap<String, ParameterDomain>);

impl WorkloadParameters {
    pub fn validate(&self) -> ValidationResult {
        for (name, domain) in &self.0 {
            let key = format!("parameters/{name}");
            require(name != NUMBER, &key, "every operation has a number already; choose another name")?;
            match domain {
                ParameterDomain::Range(range) => require(range.min <= range.max, &key, "min is above max")?,
                ParameterDomain::List(values) => require(!values.is_empty(), &key, "the list is empty")?,
            }
        }
        Ok(())
    }

    /// Whether the file gives no parameter.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The names of all that [`draw`](Self::draw) returns.
    pub fn names(&self) -> Vec<String> {
        self.0.keys().cloned().chain([NUMBER.into()]).collect()
    }

    /// Draws the values for the operation with this number.
    pub fn draw(&self, number: i64, rng: &mut SeededRng) -> Vec<(String, ScalarValue)> {
        let mut draw = |domain: &ParameterDomain| match domain {
            ParameterDomain::Range(IntegerRange { min, max }) => {
                ScalarValue::Integer(min.wrapping_add_unsigned(rng.below(max.abs_diff(*min).saturating_add(1))))
            }
            ParameterDomain::List(values) => values[rng.below(values.len() as u64) as usize].clone(),
        };
        let drawn = self.0.iter().map(|(name, domain)| (name.clone(), draw(domain)));
        drawn.chain([(NUMBER.into(), ScalarValue::Integer(number))]).collect()
    }
}
