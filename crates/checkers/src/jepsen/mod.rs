//! Reads a Jepsen history of registers from EDN, JSON or JSON Lines.

mod edn;
mod entries;
mod values;

pub use values::{ValueInterner, parse_value};

use super::{RegisterAction, RegisterOperation, RegisterValue};
use anyhow::{Context, Result, bail, ensure};
use entries::JepsenEntryReader;
use rustc_hash::FxHashMap;
use serde_json::{Map, Value as Json};
use std::collections::BTreeMap;
use std::path::Path;

const MAX_FILE_MIB: u64 = 512;
/// From here on, a float cannot tell neighbouring integers apart.
const MAX_EXACT_FLOAT: f64 = (1u64 << 53) as f64;
const EXAMPLE_ENTRY: &str = "{:process 0, :type :invoke, :f :write, :value 1}";

#[derive(Default)]
pub struct JepsenHistory {
    /// By key. A history without keys has one register, under `None`.
    pub registers: BTreeMap<Option<RegisterValue>, RegisterHistory>,
    pub values: ValueInterner,
    pub initial: RegisterValue,
    /// Operations that say nothing about the register: those that failed, and reads without an answer.
    pub ignored_operations: usize,
    /// Reads of nil from a register that is never empty, which are taken to have seen its initial value.
    pub nil_reads: usize,
}

/// The operations' clock is the order of the file's entries, as it is for Jepsen.
#[derive(Default)]
pub struct RegisterHistory {
    pub operations: Vec<RegisterOperation>,
    pub sources: Vec<OperationSourceLocation>,
}

/// Where an operation is in the file.
pub struct OperationSourceLocation {
    pub process: RegisterValue,
    pub invoked: JepsenEntryPosition,
    pub completed: Option<JepsenEntryPosition>,
    pub read_nil: bool,
}

#[derive(Clone, Copy)]
pub struct JepsenEntryPosition {
    pub line: usize,
    /// The entry's `:time`, in nanoseconds.
    pub time: Option<i64>,
    order: u64,
}

impl JepsenHistory {
    pub fn read(path: &Path, initial: &Json) -> Result<Self> {
        let text = input::read_text(path, MAX_FILE_MIB).with_context(|| format!("cannot read {}", path.display()))?;
        Self::parse(&text, initial).with_context(|| path.display().to_string())
    }

    fn parse(text: &str, initial: &Json) -> Result<Self> {
        let (mut entries, mut builder) = (JepsenEntryReader::new(text), JepsenHistoryBuilder::default());
        builder.history.initial = builder.history.values.intern(initial)?;
        let mut pair_all = || {
            while let Some(entry) = entries.next()? {
                builder.add(&entry, entries.line())?;
            }
            anyhow::Ok(())
        };
        pair_all().with_context(|| format!("line {}", entries.line()))?;
        builder.finish()
    }
}

#[derive(Clone, Copy, PartialEq)]
enum JepsenOperationKind {
    Read,
    Write,
    Cas,
}

#[derive(Clone, Copy, PartialEq)]
struct KeyedRegisterAction {
    key: Option<RegisterValue>,
    action: RegisterAction,
}

struct PendingInvocation {
    position: JepsenEntryPosition,
    function: JepsenOperationKind,
    /// A read's is not known until it completes.
    request: Option<KeyedRegisterAction>,
}

/// Joins each invocation to its completion.
#[derive(Default)]
struct JepsenHistoryBuilder {
    history: JepsenHistory,
    /// By process.
    open: FxHashMap<RegisterValue, PendingInvocation>,
    entries: u64,
    invocations: usize,
    completions: usize,
    has_keys: Option<bool>,
}

fn field<'a>(entry: &'a Map<String, Json>, keyword: &str) -> Option<&'a Json> {
    entry.get(keyword).or_else(|| entry.get(&keyword[1..]))
}

fn keyword_name(value: &Json) -> Option<&str> {
    value.as_str().map(|text| text.strip_prefix(':').unwrap_or(text))
}

/// Short enough for a message.
fn excerpt(value: &Json) -> String {
    value.to_string().chars().take(40).collect()
}

impl JepsenHistoryBuilder {
    fn add(&mut self, entry: &Map<String, Json>, line: usize) -> Result<()> {
        self.entries += 1;
        let needed = |keyword| {
            let found = field(entry, keyword).filter(|value| !value.is_null());
            found.with_context(|| format!("the entry has no {keyword}; it should be like {EXAMPLE_ENTRY}"))
        };
        let process = needed(":process")?;
        if keyword_name(process) == Some("nemesis") {
            return Ok(());
        }
        let function = match keyword_name(needed(":f")?) {
            Some("read") => JepsenOperationKind::Read,
            Some("write") => JepsenOperationKind::Write,
            Some("cas") => JepsenOperationKind::Cas,
            _ => bail!(":f is {}; a register's history has only read, write and cas", excerpt(needed(":f")?)),
        };
        let position =
            JepsenEntryPosition { line, time: field(entry, ":time").and_then(Json::as_i64), order: self.entries };
        let (process, value) = (self.history.values.intern(process)?, field(entry, ":value"));
        match keyword_name(needed(":type")?) {
            Some("invoke") => self.invoke(process, function, value, position),
            Some(kind @ ("ok" | "fail" | "info")) => {
                let invocation = self.open.remove(&process).filter(|invocation| invocation.function == function);
                let invocation = invocation.context(
                    "this completes nothing that its process has invoked; give the whole history, in its own order",
                )?;
                self.completions += usize::from(kind != "info");
                match kind {
                    "ok" => return self.complete_ok(process, invocation, value.unwrap_or(&Json::Null), position),
                    "fail" => self.history.ignored_operations += 1,
                    _ => self.record(process, invocation, None),
                }
                Ok(())
            }
            _ => bail!(":type is {}; it must be invoke, ok, fail or info", excerpt(needed(":type")?)),
        }
    }

    fn invoke(
        &mut self,
        process: RegisterValue,
        function: JepsenOperationKind,
        value: Option<&Json>,
        position: JepsenEntryPosition,
    ) -> Result<()> {
        let request = match (function, value) {
            (JepsenOperationKind::Read, _) => None,
            (_, Some(value)) => Some(self.parse_request(function, value)?),
            (_, None) => bail!("the entry has no :value; it should be like {EXAMPLE_ENTRY}"),
        };
        self.invocations += 1;
        match self.open.insert(process, PendingInvocation { position, function, request }) {
            Some(PendingInvocation { position: JepsenEntryPosition { line, .. }, .. }) => bail!(
                "this process has not completed its operation of line {line}; add an :info entry if the outcome is unknown"
            ),
            None => Ok(()),
        }
    }

    fn complete_ok(
        &mut self,
        process: RegisterValue,
        mut invocation: PendingInvocation,
        value: &Json,
        position: JepsenEntryPosition,
    ) -> Result<()> {
        if invocation.request.is_none() || !value.is_null() {
            let answer = self.parse_request(invocation.function, value)?;
            ensure!(
                *invocation.request.get_or_insert(answer) == answer,
                "the :value is not that of the invocation on line {}; a write or cas must repeat it, or leave it out",
                invocation.position.line
            );
        }
        self.record(process, invocation, Some(position));
        Ok(())
    }

    /// Values are scalars, so a pair around one can only be a key and a value.
    fn parse_request(&mut self, function: JepsenOperationKind, value: &Json) -> Result<KeyedRegisterAction> {
        let (key, value) = match value.as_array().map(Vec::as_slice) {
            Some([key, inner]) if function != JepsenOperationKind::Cas || inner.is_array() => (Some(key), inner),
            _ => (None, value),
        };
        ensure!(
            *self.has_keys.get_or_insert(key.is_some()) == key.is_some(),
            "some values are [key value] pairs and some are not; give every operation a key, or none"
        );
        let mut number = |scalar| self.history.values.intern(scalar);
        let action = match (function, value.as_array().map(Vec::as_slice)) {
            (JepsenOperationKind::Read, _) => RegisterAction::Read(number(value)?),
            (JepsenOperationKind::Write, _) => RegisterAction::Write(number(value)?),
            (JepsenOperationKind::Cas, Some([from, to])) => {
                RegisterAction::Cas { from: number(from)?, to: number(to)? }
            }
            (JepsenOperationKind::Cas, _) => bail!("the :value of a cas is {}; it must be [old new]", excerpt(value)),
        };
        Ok(KeyedRegisterAction { key: key.map(number).transpose()?, action })
    }

    fn record(
        &mut self,
        process: RegisterValue,
        invocation: PendingInvocation,
        completed: Option<JepsenEntryPosition>,
    ) {
        let PendingInvocation { position: invoked, request: Some(KeyedRegisterAction { key, action }), .. } =
            invocation
        else {
            self.history.ignored_operations += 1;
            return;
        };
        let register = self.history.registers.entry(key).or_default();
        register.operations.push(RegisterOperation {
            invoked: invoked.order,
            completed: completed.map(|it| it.order),
            action,
        });
        register.sources.push(OperationSourceLocation {
            process,
            invoked,
            completed,
            read_nil: action == RegisterAction::Read(None),
        });
    }

    fn finish(mut self) -> Result<JepsenHistory> {
        // Jepsen's own tools pass a run in which only the nemesis acted.
        let only_nemesis = self.entries > 0 && self.invocations == 0;
        ensure!(
            self.completions > 0 || only_nemesis,
            "no operation is completed by :ok or :fail, so there is nothing to judge; give the whole history"
        );
        let mut open = Vec::from_iter(std::mem::take(&mut self.open));
        open.sort_by_key(|(_, invocation)| invocation.position.order);
        open.into_iter().for_each(|(process, invocation)| self.record(process, invocation, None));
        let JepsenHistory { registers, initial, nil_reads, .. } = &mut self.history;
        *nil_reads = registers.values_mut().map(|register| register.equate_nil_with(*initial)).sum();
        Ok(self.history)
    }
}

impl RegisterHistory {
    /// A store answers nil for a key that was never written, whatever value the test thinks it starts with.
    fn equate_nil_with(&mut self, initial: RegisterValue) -> usize {
        let empties = |it: &RegisterOperation| {
            matches!(it.action, RegisterAction::Write(None) | RegisterAction::Cas { to: None, .. })
        };
        if initial.is_none() || self.operations.iter().any(empties) {
            return 0;
        }
        let nil_reads = self.operations.iter_mut().filter(|operation| operation.action == RegisterAction::Read(None));
        nil_reads.map(|operation| operation.action = RegisterAction::Read(initial)).count()
    }
}
