//! Reads a Jepsen history of registers from EDN, JSON or JSON Lines.

mod edn;
mod entries;
mod values;

pub use values::{Values, parse_value};

use super::{Action, Operation, Value};
use anyhow::{Context, Result, bail, ensure};
use entries::Entries;
use rustc_hash::FxHashMap;
use serde_json::{Map, Value as Json};
use std::collections::BTreeMap;
use std::path::Path;

const MOST_MIB: u64 = 512;
/// From here on, a float cannot tell neighbouring integers apart.
const EXACT_FLOATS: f64 = (1u64 << 53) as f64;
const EXAMPLE: &str = "{:process 0, :type :invoke, :f :write, :value 1}";

#[derive(Default)]
pub struct History {
    /// By key. A history without keys has one register, under `None`.
    pub registers: BTreeMap<Option<Value>, Register>,
    pub values: Values,
    pub initial: Value,
    /// Operations that say nothing about the register: those that failed, and reads without an answer.
    pub left_out: usize,
    /// Reads of nil from a register that is never empty, which are taken to have seen its initial value.
    pub nil_reads: usize,
}

/// The operations' clock is the order of the file's entries, as it is for Jepsen.
#[derive(Default)]
pub struct Register {
    pub operations: Vec<Operation>,
    pub origins: Vec<Origin>,
}

/// Where an operation is in the file.
pub struct Origin {
    pub process: Value,
    pub invoked: Place,
    pub completed: Option<Place>,
    pub read_nil: bool,
}

#[derive(Clone, Copy)]
pub struct Place {
    pub line: usize,
    /// The entry's `:time`, in nanoseconds.
    pub time: Option<i64>,
    order: u64,
}

impl History {
    pub fn read(path: &Path, initial: &Json) -> Result<Self> {
        let text = input::read_text(path, MOST_MIB).with_context(|| format!("cannot read {}", path.display()))?;
        Self::parse(&text, initial).with_context(|| path.display().to_string())
    }

    fn parse(text: &str, initial: &Json) -> Result<Self> {
        let (mut entries, mut pairing) = (Entries::new(text), Pairing::default());
        pairing.history.initial = pairing.history.values.number(initial)?;
        let mut pair_all = || {
            while let Some(entry) = entries.next()? {
                pairing.add(&entry, entries.line())?;
            }
            anyhow::Ok(())
        };
        pair_all().with_context(|| format!("line {}", entries.line()))?;
        pairing.finish()
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Function {
    Read,
    Write,
    Cas,
}

#[derive(Clone, Copy, PartialEq)]
struct Request {
    key: Option<Value>,
    action: Action,
}

struct Invocation {
    place: Place,
    function: Function,
    /// A read's is not known until it completes.
    request: Option<Request>,
}

/// Joins each invocation to its completion.
#[derive(Default)]
struct Pairing {
    history: History,
    /// By process.
    open: FxHashMap<Value, Invocation>,
    entries: u64,
    invocations: usize,
    completions: usize,
    has_keys: Option<bool>,
}

fn field<'a>(entry: &'a Map<String, Json>, keyword: &str) -> Option<&'a Json> {
    entry.get(keyword).or_else(|| entry.get(&keyword[1..]))
}

fn name(value: &Json) -> Option<&str> {
    value.as_str().map(|text| text.strip_prefix(':').unwrap_or(text))
}

/// Short enough for a message.
fn excerpt(value: &Json) -> String {
    value.to_string().chars().take(40).collect()
}

impl Pairing {
    fn add(&mut self, entry: &Map<String, Json>, line: usize) -> Result<()> {
        self.entries += 1;
        let needed = |keyword| {
            let found = field(entry, keyword).filter(|value| !value.is_null());
            found.with_context(|| format!("the entry has no {keyword}; it should be like {EXAMPLE}"))
        };
        let process = needed(":process")?;
        if name(process) == Some("nemesis") {
            return Ok(());
        }
        let function = match name(needed(":f")?) {
            Some("read") => Function::Read,
            Some("write") => Function::Write,
            Some("cas") => Function::Cas,
            _ => bail!(":f is {}; a register's history has only read, write and cas", excerpt(needed(":f")?)),
        };
        let place = Place { line, time: field(entry, ":time").and_then(Json::as_i64), order: self.entries };
        let (process, value) = (self.history.values.number(process)?, field(entry, ":value"));
        match name(needed(":type")?) {
            Some("invoke") => self.invoke(process, function, value, place),
            Some(kind @ ("ok" | "fail" | "info")) => {
                let invocation = self.open.remove(&process).filter(|invocation| invocation.function == function);
                let invocation = invocation.context(
                    "this completes nothing that its process has invoked; give the whole history, in its own order",
                )?;
                self.completions += usize::from(kind != "info");
                match kind {
                    "ok" => return self.succeed(process, invocation, value.unwrap_or(&Json::Null), place),
                    "fail" => self.history.left_out += 1,
                    _ => self.record(process, invocation, None),
                }
                Ok(())
            }
            _ => bail!(":type is {}; it must be invoke, ok, fail or info", excerpt(needed(":type")?)),
        }
    }

    fn invoke(&mut self, process: Value, function: Function, value: Option<&Json>, place: Place) -> Result<()> {
        let request = match (function, value) {
            (Function::Read, _) => None,
            (_, Some(value)) => Some(self.request(function, value)?),
            (_, None) => bail!("the entry has no :value; it should be like {EXAMPLE}"),
        };
        self.invocations += 1;
        match self.open.insert(process, Invocation { place, function, request }) {
            Some(Invocation { place: Place { line, .. }, .. }) => bail!(
                "this process has not completed its operation of line {line}; add an :info entry if the outcome is unknown"
            ),
            None => Ok(()),
        }
    }

    fn succeed(&mut self, process: Value, mut invocation: Invocation, value: &Json, place: Place) -> Result<()> {
        if invocation.request.is_none() || !value.is_null() {
            let answer = self.request(invocation.function, value)?;
            ensure!(
                *invocation.request.get_or_insert(answer) == answer,
                "the :value is not that of the invocation on line {}; a write or cas must repeat it, or leave it out",
                invocation.place.line
            );
        }
        self.record(process, invocation, Some(place));
        Ok(())
    }

    /// Values are scalars, so a pair around one can only be a key and a value.
    fn request(&mut self, function: Function, value: &Json) -> Result<Request> {
        let (key, value) = match value.as_array().map(Vec::as_slice) {
            Some([key, inner]) if function != Function::Cas || inner.is_array() => (Some(key), inner),
            _ => (None, value),
        };
        ensure!(
            *self.has_keys.get_or_insert(key.is_some()) == key.is_some(),
            "some values are [key value] pairs and some are not; give every operation a key, or none"
        );
        let mut number = |scalar| self.history.values.number(scalar);
        let action = match (function, value.as_array().map(Vec::as_slice)) {
            (Function::Read, _) => Action::Read(number(value)?),
            (Function::Write, _) => Action::Write(number(value)?),
            (Function::Cas, Some([from, to])) => Action::Cas { from: number(from)?, to: number(to)? },
            (Function::Cas, _) => bail!("the :value of a cas is {}; it must be [old new]", excerpt(value)),
        };
        Ok(Request { key: key.map(number).transpose()?, action })
    }

    fn record(&mut self, process: Value, invocation: Invocation, completed: Option<Place>) {
        let Invocation { place: invoked, request: Some(Request { key, action }), .. } = invocation else {
            self.history.left_out += 1;
            return;
        };
        let register = self.history.registers.entry(key).or_default();
        register.operations.push(Operation { invoked: invoked.order, completed: completed.map(|it| it.order), action });
        register.origins.push(Origin { process, invoked, completed, read_nil: action == Action::Read(None) });
    }

    fn finish(mut self) -> Result<History> {
        // Jepsen's own tools pass a run in which only the nemesis acted.
        let only_nemesis = self.entries > 0 && self.invocations == 0;
        ensure!(
            self.completions > 0 || only_nemesis,
            "no operation is completed by :ok or :fail, so there is nothing to judge; give the whole history"
        );
        let mut open = Vec::from_iter(std::mem::take(&mut self.open));
        open.sort_by_key(|(_, invocation)| invocation.place.order);
        open.into_iter().for_each(|(process, invocation)| self.record(process, invocation, None));
        let History { registers, initial, nil_reads, .. } = &mut self.history;
        *nil_reads = registers.values_mut().map(|register| register.equate_nil_with(*initial)).sum();
        Ok(self.history)
    }
}

impl Register {
    /// A store answers nil for a key that was never written, whatever value the test thinks it starts with.
    fn equate_nil_with(&mut self, initial: Value) -> usize {
        let empties = |it: &Operation| matches!(it.action, Action::Write(None) | Action::Cas { to: None, .. });
        if initial.is_none() || self.operations.iter().any(empties) {
            return 0;
        }
        let nil_reads = self.operations.iter_mut().filter(|operation| operation.action == Action::Read(None));
        nil_reads.map(|operation| operation.action = Action::Read(initial)).count()
    }
}
