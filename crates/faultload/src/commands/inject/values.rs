//! The types of the campaign options' values. Each has one parser, which serves both clap and serde, so the command
//! line and the `[program]` table accept the same values.

use clap::builder::{PossibleValuesParser, TypedValueParser, ValueParser, ValueParserFactory};
use models::{BusPinKind, FaultModelName, FaultPersistence, FileSystem, ResourceLimitKind, ScheduleStrategy};
use serde::de::{Error, Visitor};
use serde::{Deserialize, Deserializer};
use std::fmt::{self, Display};
use std::marker::PhantomData;
use std::str::FromStr;
use std::time::Duration;
use tracer::CpuLevel;

/// The narrowest margin of error that a campaign can be asked for.
const MIN_MARGIN: f64 = 1e-4;

/// A serde visitor that parses text with `FromStr`. Failing inside the visitor lets the deserialiser name the bad
/// value.
struct FromStrVisitor<T>(PhantomData<T>);

impl<T: FromStr<Err: Display>> Visitor<'_> for FromStrVisitor<T> {
    type Value = T;

    fn expecting(&self, output: &mut fmt::Formatter) -> fmt::Result {
        output.write_str("text")
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<T, E> {
        text.parse().map_err(E::custom)
    }
}

/// Implements `Deserialize` for types that are parsed from text by their `FromStr`, as clap parses them.
macro_rules! deserialize_from_text {
    ($($name:ty),*) => {$(
        impl<'de> Deserialize<'de> for $name {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                deserializer.deserialize_str(FromStrVisitor(PhantomData))
            }
        }
    )*};
}

deserialize_from_text!(
    WeightedModel,
    CommaSeparatedArgItem,
    WholeNumber,
    FractionOptionValue,
    ErrorMargin,
    DurationArg
);

/// A fault model with its weight in the campaign, written as `reg` or `reg:3`.
#[derive(Clone, Copy)]
pub struct WeightedModel {
    pub model: FaultModelName,
    pub weight: u32,
}

impl FromStr for WeightedModel {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (name, weight) = text.split_once([':', '=']).unwrap_or((text, "1"));
        let Some(model) = FaultModelName::SELECTABLE.into_iter().find(|model| model.name() == name.trim()) else {
            return Err(format!("the models are {}", FaultModelName::SELECTABLE.map(FaultModelName::name).join(", ")));
        };
        match weight.trim().parse() {
            Ok(weight) if weight > 0 => Ok(Self { model, weight }),
            _ => Err("a weight is a whole number from 1".into()),
        }
    }
}

/// A non-empty item of a comma-separated list, without the spaces around it.
#[derive(Clone)]
pub struct CommaSeparatedArgItem(pub String);

impl FromStr for CommaSeparatedArgItem {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.trim() {
            "" => Err("it is empty"),
            word => Ok(Self(word.into())),
        }
    }
}

/// A whole number whose digits may be grouped with commas or underscores.
#[derive(Clone, Copy)]
pub struct WholeNumber(pub u64);

impl FromStr for WholeNumber {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        text.replace([',', '_'], "").parse().map(Self).map_err(|_| "give a whole number, such as 1000")
    }
}

/// A fraction from 0 up to but excluding 1, written as `1%` or `0.01`.
#[derive(Clone, Copy)]
pub struct FractionOptionValue(pub f64);

impl FromStr for FractionOptionValue {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let share = input::parse_fraction(text).filter(|share| (0.0..1.0).contains(share));
        share.map(Self).ok_or("give a share below 1, such as 1% or 0.01")
    }
}

/// The half-width that a campaign's 95% confidence intervals may have at most, as a fraction.
#[derive(Clone, Copy)]
pub struct ErrorMargin(pub f64);

impl FromStr for ErrorMargin {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.parse() {
            Ok(FractionOptionValue(share)) if share >= MIN_MARGIN => Ok(Self(share)),
            _ => Err("give a share from 0.01% to below 100%, such as 1%"),
        }
    }
}

/// A duration that is written with its unit, such as `100ms` or `30s`.
#[derive(Clone, Copy)]
pub struct DurationArg(pub Duration);

impl FromStr for DurationArg {
    type Err = humantime::DurationError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        humantime::parse_duration(text).map(Self)
    }
}

/// A type whose values the user chooses by name from a fixed list.
pub trait OptionEnum: Copy + Send + Sync + 'static {
    /// Lists every value with its name.
    fn choices() -> Vec<(&'static str, Self)>;
}

/// The value of an option that has a fixed list of choices. Help texts and shell completions show that list.
#[derive(Clone, Copy)]
pub struct CliEnumValue<T>(pub T);

impl<T: OptionEnum> CliEnumValue<T> {
    fn from_name(given: String) -> Result<Self, &'static str> {
        let found = T::choices().into_iter().find(|(name, _)| *name == given);
        found.map(|(_, value)| Self(value)).ok_or("it is not one of the choices")
    }
}

impl<T: OptionEnum> ValueParserFactory for CliEnumValue<T> {
    type Parser = ValueParser;

    fn value_parser() -> ValueParser {
        PossibleValuesParser::new(T::choices().into_iter().map(|(name, _)| name)).try_map(Self::from_name).into()
    }
}

impl<'de, T: OptionEnum> Deserialize<'de> for CliEnumValue<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::from_name(String::deserialize(deserializer)?).map_err(D::Error::custom)
    }
}

impl OptionEnum for FaultPersistence {
    fn choices() -> Vec<(&'static str, Self)> {
        vec![("transient", Self::Transient), ("intermittent", Self::Intermittent), ("permanent", Self::Permanent)]
    }
}

impl OptionEnum for CpuLevel {
    fn choices() -> Vec<(&'static str, Self)> {
        Self::ALL.map(|level| (level.name(), level)).into()
    }
}

impl OptionEnum for FileSystem {
    fn choices() -> Vec<(&'static str, Self)> {
        Self::ALL.map(|file_system| (file_system.name(), file_system)).into()
    }
}

impl OptionEnum for ScheduleStrategy {
    fn choices() -> Vec<(&'static str, Self)> {
        Self::ALL.map(|strategy| (strategy.name(), strategy)).into()
    }
}

impl OptionEnum for BusPinKind {
    fn choices() -> Vec<(&'static str, Self)> {
        Self::ALL.map(|pin| (pin.name(), pin)).into()
    }
}

impl OptionEnum for ResourceLimitKind {
    fn choices() -> Vec<(&'static str, Self)> {
        Self::ALL.map(|resource| (resource.name(), resource)).into()
    }
}

/// The value of a bit is chosen as `0` or `1`.
impl OptionEnum for bool {
    fn choices() -> Vec<(&'static str, Self)> {
        vec![("0", false), ("1", true)]
    }
}
