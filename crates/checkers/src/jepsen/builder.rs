//! Builds a history from the entries of a Jepsen file, by joining each invocation to its completion.

use super::entries::{EXAMPLE_ENTRY, JepsenEntryReader};
use super::history::{JepsenEntryPosition, JepsenHistory, JepsenOperationOrigin};
use crate::history::{HistoryRegisterAction, RegisterOperation, RegisterValue};
use anyhow::{Context, Result, bail, ensure};
use rustc_hash::FxHashMap;
use serde_json::{Map, Value as Json};

impl JepsenHistory {
    /// Parses the text of a history whose registers start as `initial`. An error names its line.
    pub fn parse(text: &str, initial: &Json) -> Result<Self> {
        let mut entries = JepsenEntryReader::new(text);
        let mut builder = JepsenHistoryBuilder::default();
        builder.history.initial = builder.history.values.intern(initial)?;
        builder.add_all(&mut entries).with_context(|| format!("line {}", entries.line()))?;
        builder.finish()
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

/// An `:invoke` entry of a Jepsen history whose completion has not been read yet.
struct PendingJepsenInvocation {
    position: JepsenEntryPosition,
    function: JepsenRegisterFunction,
    /// What was asked for. It is `None` for a read, whose key and value are taken from its completion.
    request: Option<KeyedRegisterAction>,
}

/// Builds a Jepsen history entry by entry, joining each invocation to its completion.
#[derive(Default)]
struct JepsenHistoryBuilder {
    history: JepsenHistory,
    /// The invocation that each process has in flight.
    open: FxHashMap<RegisterValue, PendingJepsenInvocation>,
    entries: u64,
    invocations: usize,
    /// The number of `:ok` and `:fail` entries.
    completions: usize,
    /// Whether values are `[key value]` pairs, once the first value has shown that.
    has_keys: Option<bool>,
}

/// Looks up a keyword such as `:f`, which JSON writes without its colon.
fn field<'a>(entry: &'a Map<String, Json>, keyword: &str) -> Option<&'a Json> {
    entry.get(keyword).or_else(|| entry.get(&keyword[1..]))
}

fn keyword_name(value: &Json) -> Option<&str> {
    value.as_str().map(|text| text.strip_prefix(':').unwrap_or(text))
}

/// Formats the start of a value, for an error message.
fn excerpt(value: &Json) -> String {
    value.to_string().chars().take(40).collect()
}

impl JepsenHistoryBuilder {
    fn add_all(&mut self, entries: &mut JepsenEntryReader) -> Result<()> {
        while let Some(entry) = entries.next()? {
            self.add(&entry, entries.line())?;
        }
        Ok(())
    }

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
            Some("read") => JepsenRegisterFunction::Read,
            Some("write") => JepsenRegisterFunction::Write,
            Some("cas") => JepsenRegisterFunction::Cas,
            _ => bail!(":f is {}; a register's history has only read, write and cas", excerpt(needed(":f")?)),
        };
        let position =
            JepsenEntryPosition { line, time: field(entry, ":time").and_then(Json::as_i64), order: self.entries };
        let process = self.history.values.intern(process)?;
        let value = field(entry, ":value");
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
        function: JepsenRegisterFunction,
        value: Option<&Json>,
        position: JepsenEntryPosition,
    ) -> Result<()> {
        let request = match (function, value) {
            (JepsenRegisterFunction::Read, _) => None,
            (_, Some(value)) => Some(self.parse_request(function, value)?),
            (_, None) => bail!("the entry has no :value; it should be like {EXAMPLE_ENTRY}"),
        };
        self.invocations += 1;
        match self.open.insert(process, PendingJepsenInvocation { position, function, request }) {
            Some(PendingJepsenInvocation { position: JepsenEntryPosition { line, .. }, .. }) => bail!(
                "this process has not completed its operation of line {line}; add an :info entry if the outcome is unknown"
            ),
            None => Ok(()),
        }
    }

    fn complete_ok(
        &mut self,
        process: RegisterValue,
        mut invocation: PendingJepsenInvocation,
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

    /// Parses the `:value` of an entry. Values are scalars, so a pair around one can only be a key and a value.
    fn parse_request(&mut self, function: JepsenRegisterFunction, value: &Json) -> Result<KeyedRegisterAction> {
        let (key, value) = match value.as_array().map(Vec::as_slice) {
            Some([key, inner]) if function != JepsenRegisterFunction::Cas || inner.is_array() => (Some(key), inner),
            _ => (None, value),
        };
        ensure!(
            *self.has_keys.get_or_insert(key.is_some()) == key.is_some(),
            "some values are [key value] pairs and some are not; give every operation a key, or none"
        );
        let mut number = |scalar| self.history.values.intern(scalar);
        let action = match (function, value.as_array().map(Vec::as_slice)) {
            (JepsenRegisterFunction::Read, _) => HistoryRegisterAction::Read(number(value)?),
            (JepsenRegisterFunction::Write, _) => HistoryRegisterAction::Write(number(value)?),
            (JepsenRegisterFunction::Cas, Some([from, to])) => {
                HistoryRegisterAction::Cas { from: number(from)?, to: number(to)? }
            }
            (JepsenRegisterFunction::Cas, _) => {
                bail!("the :value of a cas is {}; it must be [old new]", excerpt(value))
            }
        };
        Ok(KeyedRegisterAction { key: key.map(number).transpose()?, action })
    }

    fn record(
        &mut self,
        process: RegisterValue,
        invocation: PendingJepsenInvocation,
        completed: Option<JepsenEntryPosition>,
    ) {
        let PendingJepsenInvocation { position: invoked, request: Some(KeyedRegisterAction { key, action }), .. } =
            invocation
        else {
            self.history.ignored_operations += 1;
            return;
        };
        let register = self.history.registers.entry(key).or_default();
        register.operations.push(RegisterOperation {
            invoked: invoked.order,
            completed: completed.map(|position| position.order),
            action,
        });
        register.sources.push(JepsenOperationOrigin {
            process,
            invoked,
            completed,
            read_nil: action == HistoryRegisterAction::Read(None),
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
        for (process, invocation) in open {
            self.record(process, invocation, None);
        }
        let JepsenHistory { registers, initial, nil_reads, .. } = &mut self.history;
        *nil_reads = registers.values_mut().map(|register| register.equate_nil_with(*initial)).sum();
        Ok(self.history)
    }
}
