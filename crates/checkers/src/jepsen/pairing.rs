//! Joins each invocation in a Jepsen history to its completion, whatever the operations are about.

use super::entries::{EXAMPLE_ENTRY, JepsenEntryReader};
use super::fields::{JepsenEntry, TIME_SCALE, excerpt, keyword_name};
use super::order::{JepsenEntryOrder, OrderReversalDetector, OrderedEntryKind};
use super::origin::{JepsenEntryPosition, JepsenOperationOrigin};
use super::values::JepsenValueInterner;
use crate::history::RegisterValue;
use crate::timed::HistoryOutcome;
use anyhow::{Context, Result, bail, ensure};
use rustc_hash::FxHashMap;
use serde_json::Value as Json;
use std::collections::BTreeSet;

/// The most names of unread fields that are remembered.
const MAX_UNREAD_FIELDS: usize = 10;

/// An operation whose invocation and completion have been joined.
pub(super) struct PairedOperation<'a, Request> {
    pub request: Request,
    pub origin: JepsenOperationOrigin,
    /// The `:ok` entry, if the operation succeeded.
    pub answer: Option<&'a JepsenEntry>,
}

/// Gives meaning to the operations of one kind of history.
pub(super) trait JepsenOperationReader {
    /// What an invocation asks for.
    type Request;
    /// Whether a history may have only completions, as the examples of Elle do.
    const MAY_LACK_INVOCATIONS: bool = false;
    /// What the clients use, for an error message.
    const SUBJECT: &str;

    /// Whether clients have operations of this name.
    fn knows_function(function: &str) -> bool;

    fn invoke(&mut self, entry: &JepsenEntry, values: &mut JepsenValueInterner) -> Result<Self::Request>;

    /// Takes each operation when it completes, or at the end if it never does.
    fn complete(&mut self, operation: PairedOperation<Self::Request>, values: &mut JepsenValueInterner) -> Result<()>;
}

/// What every kind of Jepsen history has besides its operations.
#[derive(Default)]
pub struct JepsenFileContext {
    /// The file's own values, for which the operations hold numbers.
    pub values: JepsenValueInterner,
    /// The names of fields in the entries that were not read, and are not known to be harmless.
    pub unread_fields: BTreeSet<String>,
    /// Whether the file has only completions, so that nothing is known of real time.
    pub lacks_invocations: bool,
}

/// An `:invoke` entry whose completion has not been read yet.
struct PendingInvocation<Request> {
    position: JepsenEntryPosition,
    function: Option<String>,
    request: Request,
}

struct EntryPairer<'a, Reader: JepsenOperationReader> {
    reader: &'a mut Reader,
    context: JepsenFileContext,
    /// The invocation that each process has in flight.
    open: FxHashMap<RegisterValue, PendingInvocation<Reader::Request>>,
    entries: u64,
    invocations: usize,
    /// The number of `:ok` and `:fail` entries.
    completions: usize,
    order: JepsenEntryOrder,
    time_reversals: OrderReversalDetector,
    index_reversals: OrderReversalDetector,
}

/// Passes the operations in the text of a history to `reader`. An error names its line.
pub(super) fn read_operations(
    text: &str,
    order: JepsenEntryOrder,
    reader: &mut impl JepsenOperationReader,
) -> Result<JepsenFileContext> {
    let mut entries = JepsenEntryReader::new(text);
    let mut pairer = EntryPairer {
        reader,
        context: JepsenFileContext::default(),
        open: FxHashMap::default(),
        entries: 0,
        invocations: 0,
        completions: 0,
        order,
        time_reversals: OrderReversalDetector::default(),
        index_reversals: OrderReversalDetector::default(),
    };
    pairer.add_all(&mut entries).with_context(|| format!("line {}", entries.line()))?;
    pairer.finish()
}

impl<Reader: JepsenOperationReader> EntryPairer<'_, Reader> {
    fn add_all(&mut self, entries: &mut JepsenEntryReader) -> Result<()> {
        while let Some(entry) = entries.next()? {
            self.add(&JepsenEntry(entry), entries.line())?;
        }
        Ok(())
    }

    fn add(&mut self, entry: &JepsenEntry, line: usize) -> Result<()> {
        self.entries += 1;
        // Examples that are written by hand leave out the process if there is only one.
        let process = entry.get(":process").unwrap_or(&Json::Null);
        if entry.is_of_nemesis() {
            ensure!(
                entry.name_in(":type") != Some("ok") || !entry.name_in(":f").is_some_and(Reader::knows_function),
                "the nemesis uses the {} here, and its entries are skipped; give them a :process of their own",
                Reader::SUBJECT
            );
            return Ok(());
        }
        let position = self.position_of(entry, line)?;
        let process = self.context.values.intern(process)?;
        self.note_unread_fields(entry)?;
        let entry_type = entry.required(":type")?;
        let outcome = match keyword_name(entry_type) {
            Some("invoke") => return self.invoke(process, entry, position),
            Some("ok") => HistoryOutcome::Ok,
            Some("fail") => HistoryOutcome::Failed,
            Some("info") => HistoryOutcome::Unknown,
            _ => bail!(":type is {}; it must be invoke, ok, fail or info", excerpt(entry_type)),
        };
        let (invoked, request) = match self.open.remove(&process) {
            Some(pending) if pending.function.as_deref() == entry.name_in(":f") => (pending.position, pending.request),
            None if Reader::MAY_LACK_INVOCATIONS && self.invocations == 0 => {
                self.context.lacks_invocations = true;
                let start = JepsenEntryPosition { order: 0, scaled_time: Some(i128::MIN), ..position };
                (start, self.reader.invoke(entry, &mut self.context.values)?)
            }
            _ => bail!("this completes nothing that its process has invoked; give the whole history, in its own order"),
        };
        self.completions += usize::from(outcome != HistoryOutcome::Unknown);
        let answer = Some(entry).filter(|_| outcome == HistoryOutcome::Ok);
        let origin = JepsenOperationOrigin { process, invoked, completed: answer.map(|_| position), outcome };
        self.reader.complete(PairedOperation { request, origin, answer }, &mut self.context.values)?;
        answer.map_or(Ok(()), |entry| self.check_order(OrderedEntryKind::Completion, entry, position))
    }

    fn invoke(&mut self, process: RegisterValue, entry: &JepsenEntry, position: JepsenEntryPosition) -> Result<()> {
        ensure!(
            !self.context.lacks_invocations,
            "earlier entries complete nothing that was invoked; give the whole history, in which each begins like {EXAMPLE_ENTRY}"
        );
        let request = self.reader.invoke(entry, &mut self.context.values)?;
        self.invocations += 1;
        let function = entry.name_in(":f").map(String::from);
        if let Some(pending) = self.open.insert(process, PendingInvocation { position, function, request }) {
            bail!(
                "this process has not completed its operation of line {}; add an :info entry if the outcome is unknown",
                pending.position.line
            );
        }
        self.check_order(OrderedEntryKind::Invocation, entry, position)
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
        let unread = &mut self.context.unread_fields;
        for name in entry.unknown_fields() {
            if unread.len() < MAX_UNREAD_FIELDS && !unread.contains(name) {
                unread.insert(name.into());
            }
        }
        Ok(())
    }

    /// Fails if the entry's `:index`, or its `:time` if it has no index, contradicts its place in the file. Jepsen's threads
    /// take an entry's time before they log it, so its own histories have times that are slightly out of order.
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
            (_, Some(index)) => self.index_reversals.add(kind, ":index", index.into(), position.line),
            (Some(time), None) => self.time_reversals.add(kind, ":time", time, position.line),
            (None, None) => Ok(()),
        }
    }

    fn finish(mut self) -> Result<JepsenFileContext> {
        // Jepsen's own tools pass a run in which only the nemesis acted.
        let only_nemesis = self.entries > 0 && self.invocations == 0 && !self.context.lacks_invocations;
        ensure!(
            self.completions > 0 || only_nemesis,
            "no operation is completed by :ok or :fail, so there is nothing to judge; give the whole history"
        );
        let mut open = Vec::from_iter(self.open);
        open.sort_by_key(|(_, pending)| pending.position.order);
        for (process, PendingInvocation { position: invoked, request, .. }) in open {
            let origin = JepsenOperationOrigin { process, invoked, completed: None, outcome: HistoryOutcome::Unknown };
            self.reader.complete(PairedOperation { request, origin, answer: None }, &mut self.context.values)?;
        }
        Ok(self.context)
    }
}
