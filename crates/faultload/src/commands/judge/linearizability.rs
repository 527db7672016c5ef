//! The verdict on a history of registers or locks, with a counterexample if it is not linearizable.

use super::notes::{file_notes, print_notes};
use crate::commands::{CliExitStatus, print, print_json};
use anyhow::Result;
use checkers::jepsen::{JepsenEntryPosition, JepsenHistory, JepsenModel, JepsenRegisterHistory};
use checkers::{
    ExceededCheckerLimit, HistoryRegisterAction, LinearizabilityCounterexample, LinearizabilityTimeLimit,
    RegisterValue, check_registers,
};
use results::{QueryResult, Value as Cell};
use serde_json::{Value as Json, json};
use std::time::Duration;

/// The most operations of a counterexample that are printed as text.
const MAX_ROWS: usize = 100;
/// The most characters of a value that are printed as text.
const MAX_VALUE_WIDTH: usize = 60;

/// Whether a Jepsen history is linearizable, or why that could not be decided.
enum LinearizabilityVerdict<'a> {
    Linearizable,
    Violated(LinearizabilityViolation<'a>),
    Unknown(ExceededCheckerLimit),
}

/// A counterexample to linearizability, with the history that is needed to print it.
struct LinearizabilityViolation<'a> {
    history: &'a JepsenHistory,
    model: JepsenModel,
    /// The key of the register that is not linearizable, if the history has keys.
    key: Option<RegisterValue>,
    register: &'a JepsenRegisterHistory,
    counterexample: LinearizabilityCounterexample,
}

/// Checks the history, and prints the verdict.
pub fn judge(history: &JepsenHistory, model: JepsenModel, budget: Duration, as_json: bool) -> Result<CliExitStatus> {
    let verdict = check_linearizability(history, model, budget);
    print_notes(&history_notes(history));
    if as_json {
        print_json(&to_json(history, model, &verdict))?;
    } else {
        print(to_text(history, &verdict, budget))?;
    }
    Ok(match verdict {
        LinearizabilityVerdict::Linearizable => CliExitStatus::Success,
        LinearizabilityVerdict::Violated(_) => CliExitStatus::ExpectationFailed,
        LinearizabilityVerdict::Unknown(_) => CliExitStatus::NoVerdict,
    })
}

fn to_text(history: &JepsenHistory, verdict: &LinearizabilityVerdict, budget: Duration) -> String {
    let CheckedOperationCounts { operations, unknown } = count_operations(history);
    let keys = history.registers.keys().flatten().count();
    let keys = if keys == 0 { String::new() } else { format!(", keys: {keys}") };
    let sizes =
        format!("Operations: {operations}, unknown: {unknown}, left out: {}{keys}.", history.ignored_operations);
    match verdict {
        LinearizabilityVerdict::Linearizable => format!("Linearizable. {sizes}\n"),
        LinearizabilityVerdict::Violated(violation) => {
            format!("Not linearizable. {sizes}\n\n{}", violation.to_text())
        }
        LinearizabilityVerdict::Unknown(ExceededCheckerLimit::Time) => {
            format!("No verdict within {}; try a longer --budget. {sizes}\n", humantime::format_duration(budget))
        }
        LinearizabilityVerdict::Unknown(ExceededCheckerLimit::Memory) => {
            format!("No verdict within 1 GiB of memory; test with unique values or fewer clients. {sizes}\n")
        }
    }
}

fn check_linearizability(history: &JepsenHistory, model: JepsenModel, budget: Duration) -> LinearizabilityVerdict<'_> {
    let registers = history.registers.iter().map(|(key, register)| (*key, &register.operations[..]));
    let findings = check_registers(registers, history.initial, LinearizabilityTimeLimit::Total(budget));
    match (findings.violation, findings.undecided.last()) {
        (Some((key, counterexample)), _) => {
            let register = &history.registers[&key];
            LinearizabilityVerdict::Violated(LinearizabilityViolation { history, model, key, register, counterexample })
        }
        (None, Some(&(_, exhausted))) => LinearizabilityVerdict::Unknown(exhausted),
        (None, None) => LinearizabilityVerdict::Linearizable,
    }
}

/// The size of a history, as the verdict reports it.
struct CheckedOperationCounts {
    /// The number of operations that were checked.
    operations: usize,
    /// How many of the checked operations have an unknown outcome.
    unknown: usize,
}

fn count_operations(history: &JepsenHistory) -> CheckedOperationCounts {
    let all = || history.registers.values().flat_map(|register| &register.operations);
    CheckedOperationCounts {
        operations: all().count(),
        unknown: all().filter(|operation| operation.completed.is_none()).count(),
    }
}

/// Lists what the user should know about a history before trusting the verdict on it.
fn history_notes(history: &JepsenHistory) -> Vec<String> {
    let CheckedOperationCounts { operations, unknown } = count_operations(history);
    let mut notes = Vec::new();
    if operations == unknown {
        notes.push("no operation succeeded, so this history says nothing about the register".into());
    }
    if history.nil_reads > 0 {
        let initial = format_value(&history.context.values.resolve(history.initial));
        notes.push(format!("reads of nil ({}) count as reads of the initial value, {initial}", history.nil_reads));
    }
    notes.extend(file_notes(&history.context));
    notes
}

fn to_json(history: &JepsenHistory, model: JepsenModel, verdict: &LinearizabilityVerdict) -> Json {
    let CheckedOperationCounts { operations, unknown } = count_operations(history);
    let (linearizable, counterexample, exhausted) = match verdict {
        LinearizabilityVerdict::Linearizable => (Some(true), None, None),
        LinearizabilityVerdict::Violated(violation) => (Some(false), Some(violation.to_json()), None),
        LinearizabilityVerdict::Unknown(ExceededCheckerLimit::Time) => (None, None, Some("time")),
        LinearizabilityVerdict::Unknown(ExceededCheckerLimit::Memory) => (None, None, Some("memory")),
    };
    json!({
        "model": model.name(),
        "valid": linearizable,
        "linearizable": linearizable,
        "operations": operations,
        "unknown": unknown,
        "left_out": history.ignored_operations,
        "registers": history.registers.len(),
        "counterexample": counterexample,
        "exhausted": exhausted,
        "notes": history_notes(history),
    })
}

/// Formats a value for the terminal: nil for null, `old -> new` for a cas, and cut short if it is long.
fn format_value(value: &Json) -> String {
    let text = match value {
        Json::Null => "nil".into(),
        Json::Array(values) => return Vec::from_iter(values.iter().map(format_value)).join(" -> "),
        _ => value.to_string(),
    };
    match text.char_indices().nth(MAX_VALUE_WIDTH) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text,
    }
}

impl LinearizabilityViolation<'_> {
    /// Returns an operation's `:f` and `:value` as the history file has them.
    fn function_and_value(&self, index: usize) -> (&'static str, Json) {
        let scalar = |value| self.history.context.values.resolve(value);
        match self.register.operations[index].action {
            HistoryRegisterAction::Read(_) if self.register.nil_reads.binary_search(&index).is_ok() => {
                ("read", Json::Null)
            }
            HistoryRegisterAction::Read(value) => ("read", scalar(value)),
            HistoryRegisterAction::Write(value) => ("write", scalar(value)),
            HistoryRegisterAction::Cas { from, .. } if self.model == JepsenModel::Mutex => {
                (if from.is_none() { "acquire" } else { "release" }, Json::Null)
            }
            HistoryRegisterAction::Cas { from, to } => ("cas", json!([scalar(from), scalar(to)])),
        }
    }

    fn to_json(&self) -> Json {
        let position = |entry: JepsenEntryPosition| json!({"line": entry.line, "time": entry.time});
        let operation = |&index: &usize| {
            let source = &self.register.sources[index];
            let (function, value) = self.function_and_value(index);
            json!({
                "process": self.history.context.values.resolve(source.process),
                "f": function,
                "value": value,
                "invoked": position(source.invoked),
                "completed": source.completed.map(position),
                "core": self.counterexample.core.contains(&index),
            })
        };
        json!({
            "key": self.key.map(|key| self.history.context.values.resolve(key)),
            "minimal": self.counterexample.minimal,
            "operations": Vec::from_iter(self.counterexample.operations.iter().map(operation)),
        })
    }

    fn row(&self, index: usize) -> Vec<Cell> {
        let source = &self.register.sources[index];
        let (function, value) = self.function_and_value(index);
        let position = |JepsenEntryPosition { line, time, .. }| match time {
            Some(time) => format!("line {line}, {:.6} s", time as f64 / 1e9),
            None => format!("line {line}"),
        };
        let cells = [
            if self.counterexample.core.contains(&index) { "*" } else { "" }.into(),
            format_value(&self.history.context.values.resolve(source.process)),
            if self.model == JepsenModel::Mutex {
                function.into()
            } else {
                format!("{function} {}", format_value(&value))
            },
            position(source.invoked),
            source.completed.map_or("unknown".into(), position),
        ];
        cells.map(Cell::Text).into()
    }

    fn to_text(&self) -> String {
        let scalar = |value| report::escape_control(&format_value(&self.history.context.values.resolve(value)));
        let (noun, start) = match self.model {
            JepsenModel::Mutex => ("The lock", "free".into()),
            _ => ("The register", format!("as {}", scalar(self.history.initial))),
        };
        let register = self.key.map_or(noun.into(), |key| format!("Key {}", scalar(key)));
        let columns = ["", "process", "operation", "invoked", "completed"].map(String::from).into();
        let rows = self.counterexample.operations.iter().take(MAX_ROWS).map(|&index| self.row(index)).collect();
        let mut text = format!(
            "{register} starts {start}. No order explains the operations marked *, whichever others took effect.\n\n{}",
            report::to_text(&QueryResult { columns, rows })
        );
        if self.counterexample.operations.len() > MAX_ROWS {
            text += &format!("and {} more, which --json lists\n", self.counterexample.operations.len() - MAX_ROWS);
        }
        if self.counterexample.operations.len() > self.counterexample.core.len() {
            text += "\nThe unmarked operations are the nearest writers of the values that the marked ones saw.\n";
        }
        if !self.counterexample.minimal {
            text += "\nThis is a proof, but there may be a shorter one.\n";
        }
        text
    }
}
