//! Builds a history from the entries of a Jepsen file, by joining each invocation to its completion.

use super::entries::{EXAMPLE_ENTRY, JepsenEntryReader};
use super::fields::{JepsenEntry, TIME_SCALE, excerpt, keyword_name};
use super::history::{JepsenEntryPosition, JepsenHistory, JepsenOperationOrigin};
use super::order::{JepsenEntryOrder, OrderReversalDetector, OrderedEntryKind};
use crate::history::{HistoryRegisterAction, RegisterOperation, RegisterValue};
use anyhow::{Context, Result, bail, ensure};
use rustc_hash::FxHashMap;
use serde_json::Value as Json;

/// The most names of unread fields that are remembered.
const MAX_UNREAD_FIELDS: usize = 10;

impl JepsenHistory {
    /// Parses the text of a history whose registers start as `initial`. An error names its line.
    pub fn parse(text: &str, initial: &Json, order: JepsenEntryOrder) -> Result<Self> {
        let mut entries = JepsenEntryReader::new(text);
        let mut builder = JepsenHistoryBuilder { order, ..Default::default() };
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
    /// The key that the invocation names, if it names one. A read may leave that to its completion.
    key: Option<RegisterValue>,
    /// What was asked for. It is `None` for a read, whose value is taken from its completion.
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
    /// Whether operations have keys, once the first value has shown that.
    has_keys: Option<bool>,
    order: JepsenEntryOrder,
    time_reversals: OrderReversalDetector,
    index_reversals: OrderReversalDetector,
}

impl JepsenHistoryBuilder {
    fn add_all(&mut self, entries: &mut JepsenEntryReader) -> Result<()> {
        while let Some(entry) = entries.next()? {
            self.add(&JepsenEntry(entry), entries.line())?;
        }
        Ok(())
    }

    fn add(&mut self, entry: &JepsenEntry, line: usize) -> Result<()> {
        self.entries += 1;
        let needed = |keyword| {
            let found = entry.get_non_nil(keyword);
            found.with_context(|| format!("the entry has no {keyword}; it should be like {EXAMPLE_ENTRY}"))
        };
        let process = needed(":process")?;
        if keyword_name(process) == Some("nemesis") {
            let name_in = |keyword| entry.get(keyword).and_then(keyword_name);
            ensure!(
                name_in(":type") != Some("ok") || !matches!(name_in(":f"), Some("read" | "write" | "cas")),
                "the nemesis uses the register here, and its entries are skipped; give them a :process of their own"
            );
            return Ok(());
        }
        let function = match keyword_name(needed(":f")?) {
            Some("read") => JepsenRegisterFunction::Read,
            Some("write") => JepsenRegisterFunction::Write,
            Some("cas") => JepsenRegisterFunction::Cas,
            _ => bail!(":f is {}; a register's history has only read, write and cas", excerpt(needed(":f")?)),
        };
        let position = self.position_of(entry, line)?;
        let process = self.history.values.intern(process)?;
        self.note_unread_fields(entry)?;
        match keyword_name(needed(":type")?) {
            Some("invoke") => {
                self.invoke(process, function, entry, position)?;
                self.check_order(OrderedEntryKind::Invocation, entry, position)
            }
            Some(kind @ ("ok" | "fail" | "info")) => {
                let invocation = self.open.remove(&process).filter(|invocation| invocation.function == function);
                let invocation = invocation.context(
                    "this completes nothing that its process has invoked; give the whole history, in its own order",
                )?;
                self.completions += usize::from(kind != "info");
                match kind {
                    "ok" => {
                        self.complete_ok(process, invocation, entry, position)?;
                        self.check_order(OrderedEntryKind::Completion, entry, position)?;
                    }
                    "fail" => self.history.ignored_operations += 1,
                    _ => self.record(process, invocation, None),
                }
                Ok(())
            }
            _ => bail!(":type is {}; it must be invoke, ok, fail or info", excerpt(needed(":type")?)),
        }
    }

    fn position_of(&self, entry: &JepsenEntry, line: usize) -> Result<JepsenEntryPosition> {
        let scaled_time = match entry.scaled_time() {
            Err(_) if self.order == JepsenEntryOrder::File => None,
            time => time?,
        };
        let time = scaled_time.and_then(|time| i64::try_from(time / TIME_SCALE).ok());
        Ok(JepsenEntryPosition { line, time, scaled_time, order: self.entries })
    }

    fn note_unread_fields(&mut self, entry: &JepsenEntry) -> Result<()> {
        entry.reject_other_register_fields()?;
        let unread = &mut self.history.unread_fields;
        for name in entry.unknown_fields() {
            if unread.len() < MAX_UNREAD_FIELDS && !unread.contains(name) {
                unread.insert(name.into());
            }
        }
        Ok(())
    }

    /// Fails if the entry's `:time`, or its `:index` if it has no time, contradicts its place in the file.
    fn check_order(
        &mut self,
        kind: OrderedEntryKind,
        entry: &JepsenEntry,
        position: JepsenEntryPosition,
    ) -> Result<()> {
        if self.order != JepsenEntryOrder::Consistent {
            return Ok(());
        }
        match (position.scaled_time, entry.get(":index").and_then(Json::as_i64)) {
            (Some(time), _) => self.time_reversals.add(kind, ":time", time, position.line),
            (None, Some(index)) => self.index_reversals.add(kind, ":index", index.into(), position.line),
            (None, None) => Ok(()),
        }
    }

    /// Reads the entry's `:key`, if it has one.
    fn key_field(&mut self, entry: &JepsenEntry) -> Result<Option<RegisterValue>> {
        entry.get_non_nil(":key").map(|key| self.history.values.intern(key)).transpose()
    }

    fn invoke(
        &mut self,
        process: RegisterValue,
        function: JepsenRegisterFunction,
        entry: &JepsenEntry,
        position: JepsenEntryPosition,
    ) -> Result<()> {
        let key = self.key_field(entry)?;
        let (key, request) = match (function, entry.get(":value")) {
            (JepsenRegisterFunction::Read, Some(Json::Array(pair))) if pair.len() == 2 && !pair[0].is_null() => {
                (key.or(Some(self.history.values.intern(&pair[0])?)), None)
            }
            (JepsenRegisterFunction::Read, _) => (key, None),
            (_, Some(value)) => {
                let request = self.parse_request(function, key, value)?;
                (request.key, Some(request))
            }
            (_, None) => bail!("the entry has no :value; it should be like {EXAMPLE_ENTRY}"),
        };
        self.invocations += 1;
        match self.open.insert(process, PendingJepsenInvocation { position, function, key, request }) {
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
        entry: &JepsenEntry,
        position: JepsenEntryPosition,
    ) -> Result<()> {
        let key = self.key_field(entry)?;
        ensure!(
            key.zip(invocation.key).is_none_or(|(own, invoked)| own == invoked),
            "the :key is not that of the invocation on line {}; repeat it, or leave it out",
            invocation.position.line
        );
        // JSON writers leave out a null, but a read could also have its result in another field.
        if let (None, None, Some(other)) = (invocation.request, entry.get(":value"), entry.unknown_fields().next()) {
            bail!(
                "this read has no :value, and :{other} is not read; give what it returned as :value, even if that is nil"
            );
        }
        let value = entry.get(":value").unwrap_or(&Json::Null);
        if invocation.request.is_none() || !value.is_null() {
            let answer = self.parse_request(invocation.function, key.or(invocation.key), value)?;
            ensure!(
                *invocation.request.get_or_insert(answer) == answer,
                "the :value is not that of the invocation on line {}; a write or cas must repeat it, or leave it out",
                invocation.position.line
            );
        }
        self.record(process, invocation, Some(position));
        Ok(())
    }

    /// Parses the `:value` of an entry, for which another field or its invocation may have given a key. Values are
    /// scalars, so a pair around one can only be a key and a value.
    fn parse_request(
        &mut self,
        function: JepsenRegisterFunction,
        given_key: Option<RegisterValue>,
        value: &Json,
    ) -> Result<KeyedRegisterAction> {
        let is_cas = function == JepsenRegisterFunction::Cas;
        let (own_key, value) = match value.as_array().map(Vec::as_slice) {
            Some([key, inner]) if !is_cas || inner.is_array() => (Some(key), inner),
            Some([key, change @ ..]) if is_cas && change.len() == 2 => (Some(key), &Json::from(change)),
            _ => (None, value),
        };
        let own_key = own_key.map(|key| self.history.values.intern(key)).transpose()?;
        ensure!(
            own_key.zip(given_key).is_none_or(|(own, given)| own == given),
            "the key in the :value is not the one in :key or in the invocation; give an operation one key"
        );
        let key = own_key.or(given_key);
        ensure!(
            *self.has_keys.get_or_insert(key.is_some()) == key.is_some(),
            "some operations have a key and some have none; give every operation a key, as :key or as [key value], or none"
        );
        let mut number = |scalar| self.history.values.intern(scalar);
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
        if self.order == JepsenEntryOrder::Time {
            self.history.order_by_time()?;
        }
        let JepsenHistory { registers, initial, nil_reads, .. } = &mut self.history;
        *nil_reads = registers.values_mut().map(|register| register.equate_nil_with(*initial)).sum();
        Ok(self.history)
    }
}
