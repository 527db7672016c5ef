//! Reads a Jepsen history of registers or of locks. A lock is a register that is either empty or held.

use super::entries::EXAMPLE_ENTRY;
use super::fields::{JepsenEntry, excerpt};
use super::history::{JepsenHistory, JepsenRegisterHistory};
use super::order::{JepsenEntryOrder, order_by_time};
use super::pairing::{JepsenOperationReader, PairedOperation, read_operations};
use super::values::JepsenValueInterner;
use crate::history::{HistoryRegisterAction, RegisterOperation, RegisterValue};
use crate::timed::HistoryOutcome;
use anyhow::{Result, bail, ensure};
use serde_json::Value as Json;
use std::collections::BTreeMap;

/// What the register of a lock holds while the lock is held.
const HELD: RegisterValue = Some(1);

impl JepsenHistory {
    /// Parses the text of a history whose registers start as `initial`. An error names its line.
    pub fn parse(text: &str, initial: &Json, order: JepsenEntryOrder) -> Result<Self> {
        Self::parse_with(RegisterReader::default(), text, initial, order)
    }

    /// Parses the text of a history of locks that start free. An acquisition becomes a cas from nil, and a release a
    /// cas to nil.
    pub fn parse_locks(text: &str, order: JepsenEntryOrder) -> Result<Self> {
        Self::parse_with(RegisterReader { has_locks: true, ..Default::default() }, text, &Json::Null, order)
    }

    fn parse_with(mut reader: RegisterReader, text: &str, initial: &Json, order: JepsenEntryOrder) -> Result<Self> {
        let mut context = read_operations(text, order, &mut reader)?;
        let initial = context.values.intern(initial)?;
        let RegisterReader { mut registers, ignored_operations, .. } = reader;
        let mut nil_reads = 0;
        for register in registers.values_mut() {
            if order == JepsenEntryOrder::Time {
                order_by_time(&mut register.sources)?;
                for (operation, source) in register.operations.iter_mut().zip(&register.sources) {
                    operation.invoked = source.invoked.order;
                    operation.completed = source.completed.map(|position| position.order);
                }
            }
            register.equate_nil_with(initial);
            nil_reads += register.nil_reads.len();
        }
        Ok(Self { registers, context, initial, ignored_operations, nil_reads })
    }
}

/// The `:f` of an entry in a Jepsen history of registers.
#[derive(Clone, Copy, PartialEq)]
enum JepsenRegisterFunction {
    Read,
    Write,
    Cas,
}

/// A register action with the key of its register, if the history has keys.
#[derive(Clone, Copy, PartialEq)]
struct KeyedRegisterAction {
    key: Option<RegisterValue>,
    action: HistoryRegisterAction,
}

/// What the invocation of an operation on a register asks for.
struct RegisterInvocation {
    function: JepsenRegisterFunction,
    /// The key that the invocation names, if it names one. A read may leave that to its completion.
    key: Option<RegisterValue>,
    /// What was asked for. It is `None` for a read, whose value is taken from its completion.
    request: Option<KeyedRegisterAction>,
}

#[derive(Default)]
struct RegisterReader {
    has_locks: bool,
    registers: BTreeMap<Option<RegisterValue>, JepsenRegisterHistory>,
    ignored_operations: usize,
    /// Whether operations have keys, once the first value has shown that.
    has_keys: Option<bool>,
}

/// Reads the entry's `:key`, if it has one.
fn key_field(entry: &JepsenEntry, values: &mut JepsenValueInterner) -> Result<Option<RegisterValue>> {
    entry.get_non_nil(":key").map(|key| values.intern(key)).transpose()
}

impl JepsenOperationReader for RegisterReader {
    type Request = RegisterInvocation;
    const SUBJECT: &str = "register";

    fn knows_function(function: &str) -> bool {
        matches!(function, "read" | "write" | "cas" | "acquire" | "release")
    }

    fn invoke(&mut self, entry: &JepsenEntry, values: &mut JepsenValueInterner) -> Result<RegisterInvocation> {
        if self.has_locks {
            return parse_lock_invocation(entry, values);
        }
        let function = match entry.name_in(":f") {
            Some("read") => JepsenRegisterFunction::Read,
            Some("write") => JepsenRegisterFunction::Write,
            Some("cas") => JepsenRegisterFunction::Cas,
            _ => bail!(":f is {}; a register's history has only read, write and cas", excerpt(entry.required(":f")?)),
        };
        let key = key_field(entry, values)?;
        let (key, request) = match (function, entry.get(":value")) {
            (JepsenRegisterFunction::Read, Some(Json::Array(pair))) if pair.len() == 2 && !pair[0].is_null() => {
                (key.or(Some(values.intern(&pair[0])?)), None)
            }
            (JepsenRegisterFunction::Read, _) => (key, None),
            (_, Some(value)) => {
                let request = self.parse_request(function, key, value, values)?;
                (request.key, Some(request))
            }
            (_, None) => bail!("the entry has no :value; it should be like {EXAMPLE_ENTRY}"),
        };
        Ok(RegisterInvocation { function, key, request })
    }

    fn complete(
        &mut self,
        operation: PairedOperation<RegisterInvocation>,
        values: &mut JepsenValueInterner,
    ) -> Result<()> {
        let PairedOperation { request: mut invocation, origin, answer } = operation;
        if let Some(entry) = answer.filter(|_| !self.has_locks) {
            self.read_answer(&mut invocation, origin.invoked.line, entry, values)?;
        }
        let Some(KeyedRegisterAction { key, action }) =
            invocation.request.filter(|_| origin.outcome != HistoryOutcome::Failed)
        else {
            self.ignored_operations += 1;
            return Ok(());
        };
        let register = self.registers.entry(key).or_default();
        let completed = origin.completed.map(|position| position.order);
        register.operations.push(RegisterOperation { invoked: origin.invoked.order, completed, action });
        register.sources.push(origin);
        Ok(())
    }
}

fn parse_lock_invocation(entry: &JepsenEntry, values: &mut JepsenValueInterner) -> Result<RegisterInvocation> {
    let action = match entry.name_in(":f") {
        Some("acquire") => HistoryRegisterAction::Cas { from: None, to: HELD },
        Some("release") => HistoryRegisterAction::Cas { from: HELD, to: None },
        _ => bail!(":f is {}; a lock's history has only acquire and release", excerpt(entry.required(":f")?)),
    };
    let key = match entry.get(":value").and_then(Json::as_array).map(Vec::as_slice) {
        Some([key, _]) => Some(values.intern(key)?),
        _ => key_field(entry, values)?,
    };
    Ok(RegisterInvocation {
        function: JepsenRegisterFunction::Cas,
        key,
        request: Some(KeyedRegisterAction { key, action }),
    })
}

impl RegisterReader {
    /// Takes a read's value from its `:ok` entry, and checks that the entry agrees with the invocation on `line`.
    fn read_answer(
        &mut self,
        invocation: &mut RegisterInvocation,
        line: usize,
        entry: &JepsenEntry,
        values: &mut JepsenValueInterner,
    ) -> Result<()> {
        let key = key_field(entry, values)?;
        ensure!(
            key.zip(invocation.key).is_none_or(|(own, invoked)| own == invoked),
            "the :key is not that of the invocation on line {line}; repeat it, or leave it out"
        );
        // JSON writers leave out a null, but a read could also have its result in another field.
        if let (None, None, Some(other)) = (invocation.request, entry.get(":value"), entry.unknown_fields().next()) {
            bail!(
                "this read has no :value, and :{other} is not read; give what it returned as :value, even if that is nil"
            );
        }
        let value = entry.get(":value").unwrap_or(&Json::Null);
        if invocation.request.is_none() || !value.is_null() {
            let answer = self.parse_request(invocation.function, key.or(invocation.key), value, values)?;
            ensure!(
                *invocation.request.get_or_insert(answer) == answer,
                "the :value is not that of the invocation on line {line}; a write or cas must repeat it, or leave it out"
            );
        }
        Ok(())
    }

    /// Parses the `:value` of an entry, for which another field or its invocation may have given a key. Values are
    /// scalars, so a pair around one can only be a key and a value.
    fn parse_request(
        &mut self,
        function: JepsenRegisterFunction,
        given_key: Option<RegisterValue>,
        value: &Json,
        values: &mut JepsenValueInterner,
    ) -> Result<KeyedRegisterAction> {
        let is_cas = function == JepsenRegisterFunction::Cas;
        let (own_key, value) = match value.as_array().map(Vec::as_slice) {
            Some([key, inner]) if !is_cas || inner.is_array() => (Some(key), inner),
            Some([key, change @ ..]) if is_cas && change.len() == 2 => (Some(key), &Json::from(change)),
            _ => (None, value),
        };
        let own_key = own_key.map(|key| values.intern(key)).transpose()?;
        ensure!(
            own_key.zip(given_key).is_none_or(|(own, given)| own == given),
            "the key in the :value is not the one in :key or in the invocation; give an operation one key"
        );
        let key = own_key.or(given_key);
        ensure!(
            *self.has_keys.get_or_insert(key.is_some()) == key.is_some(),
            "some operations have a key and some have none; give every operation a key, as :key or as [key value], or none"
        );
        let mut number = |scalar| values.intern(scalar);
        let action = match (function, value.as_array().map(Vec::as_slice)) {
            (JepsenRegisterFunction::Read, _) => HistoryRegisterAction::Read(number(value)?),
            (JepsenRegisterFunction::Write, _) => HistoryRegisterAction::Write(number(value)?),
            (JepsenRegisterFunction::Cas, Some([from, to])) => {
                HistoryRegisterAction::Cas { from: number(from)?, to: number(to)? }
            }
            (JepsenRegisterFunction::Cas, _) => {
                bail!(
                    "the :value of a cas is {}; it must be [old new], [key [old new]] or [key old new]",
                    excerpt(value)
                )
            }
        };
        Ok(KeyedRegisterAction { key, action })
    }
}
