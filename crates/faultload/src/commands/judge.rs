use super::{Status, print, print_json};
use anyhow::Result;
use clap::Args;
use results::history::jepsen::{History, Place, Register, parse_value};
use results::history::{Action, Counterexample, Exhausted, Value, find_violation};
use results::{Table, Value as Cell};
use serde_json::{Value as Json, json};
use std::path::PathBuf;
use std::time::{Duration, Instant};

/// A terminal gets no more of a counterexample than this.
const MOST_ROWS: usize = 100;
const WIDEST_VALUE: usize = 60;

/// Decides whether a Jepsen history of a register is linearizable
#[derive(Args)]
pub struct Judge {
    /// Reads, writes and cas, as EDN, JSON or JSON Lines
    history: PathBuf,
    /// What the register holds at the start; nil is empty
    #[arg(long, value_name = "VALUE", default_value = "nil", allow_negative_numbers = true, value_parser = parse_value)]
    initial: Json,
    /// How long to search before giving up with exit status 3
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = humantime::parse_duration)]
    budget: Duration,
    /// Prints the verdict as JSON
    #[arg(long)]
    json: bool,
}

enum Judgement<'a> {
    Linearizable,
    Violated(Violation<'a>),
    Unknown(Exhausted),
}

struct Violation<'a> {
    history: &'a History,
    key: Option<Value>,
    register: &'a Register,
    proof: Counterexample,
}

impl Judge {
    pub fn run(self) -> Result<Status> {
        let history = History::read(&self.history, &self.initial)?;
        let judgement = judge(&history, self.budget);
        notes(&history).iter().for_each(|note| eprintln!("note: {}", report::printable(note)));
        if self.json {
            print_json(&to_json(&history, &judgement))?;
        } else {
            print(self.to_text(&history, &judgement))?;
        }
        Ok(match judgement {
            Judgement::Linearizable => Status::Held,
            Judgement::Violated(_) => Status::ExpectationFailed,
            Judgement::Unknown(_) => Status::NoVerdict,
        })
    }

    fn to_text(&self, history: &History, judgement: &Judgement) -> String {
        let (operations, unknown) = counts(history);
        let keys = history.registers.keys().flatten().count();
        let keys = if keys == 0 { String::new() } else { format!(", keys: {keys}") };
        let sizes = format!("Operations: {operations}, unknown: {unknown}, left out: {}{keys}.", history.left_out);
        match judgement {
            Judgement::Linearizable => format!("Linearizable. {sizes}\n"),
            Judgement::Violated(violation) => format!("Not linearizable. {sizes}\n\n{}", violation.to_text()),
            Judgement::Unknown(Exhausted::Time) => {
                format!(
                    "No verdict within {}; try a longer --budget. {sizes}\n",
                    humantime::format_duration(self.budget)
                )
            }
            Judgement::Unknown(Exhausted::Memory) => {
                format!("No verdict within 1 GiB of memory; test with unique values or fewer clients. {sizes}\n")
            }
        }
    }
}

/// Stops at the first violation. Every key gets a share of the time before a hard one gets the rest.
fn judge(history: &History, budget: Duration) -> Judgement<'_> {
    let (start, mut waiting) = (Instant::now(), Vec::from_iter(&history.registers));
    let mut judgement = Judgement::Linearizable;
    for shares in [waiting.len() as u32, 1] {
        for (key, register) in std::mem::take(&mut waiting) {
            let time = budget.saturating_sub(start.elapsed()).min(budget / shares);
            match find_violation(&register.operations, history.initial, time) {
                Ok(None) => {}
                Ok(Some(proof)) => return Judgement::Violated(Violation { history, key: *key, register, proof }),
                Err(Exhausted::Time) if shares > 1 => waiting.push((key, register)),
                Err(exhausted) => judgement = Judgement::Unknown(exhausted),
            }
        }
    }
    judgement
}

/// The operations that were judged, and those of them whose outcome is unknown.
fn counts(history: &History) -> (usize, usize) {
    let operations = || history.registers.values().flat_map(|register| &register.operations);
    (operations().count(), operations().filter(|operation| operation.completed.is_none()).count())
}

fn notes(history: &History) -> Vec<String> {
    let ((operations, unknown), mut notes) = (counts(history), Vec::new());
    if operations == unknown {
        notes.push("no operation succeeded, so this history says nothing about the register".into());
    }
    if history.nil_reads > 0 {
        let initial = show(history.values.scalar(history.initial));
        notes.push(format!("reads of nil ({}) count as reads of the initial value, {initial}", history.nil_reads));
    }
    notes
}

fn to_json(history: &History, judgement: &Judgement) -> Json {
    let (operations, unknown) = counts(history);
    let (linearizable, counterexample, exhausted) = match judgement {
        Judgement::Linearizable => (Some(true), None, None),
        Judgement::Violated(violation) => (Some(false), Some(violation.to_json()), None),
        Judgement::Unknown(Exhausted::Time) => (None, None, Some("time")),
        Judgement::Unknown(Exhausted::Memory) => (None, None, Some("memory")),
    };
    json!({
        "linearizable": linearizable,
        "operations": operations,
        "unknown": unknown,
        "left_out": history.left_out,
        "registers": history.registers.len(),
        "counterexample": counterexample,
        "exhausted": exhausted,
        "notes": notes(history),
    })
}

fn show(value: &Json) -> String {
    let text = match value {
        Json::Null => "nil".into(),
        Json::Array(values) => return Vec::from_iter(values.iter().map(show)).join(" -> "),
        _ => value.to_string(),
    };
    match text.char_indices().nth(WIDEST_VALUE) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text,
    }
}

impl Violation<'_> {
    /// An operation's `:f` and `:value`.
    fn call(&self, index: usize) -> (&'static str, Json) {
        let scalar = |value| self.history.values.scalar(value).clone();
        match self.register.operations[index].action {
            Action::Read(_) if self.register.origins[index].read_nil => ("read", Json::Null),
            Action::Read(value) => ("read", scalar(value)),
            Action::Write(value) => ("write", scalar(value)),
            Action::Cas { from, to } => ("cas", json!([scalar(from), scalar(to)])),
        }
    }

    fn to_json(&self) -> Json {
        let place = |place: Place| json!({"line": place.line, "time": place.time});
        let operation = |&index: &usize| {
            let (origin, (function, value)) = (&self.register.origins[index], self.call(index));
            json!({
                "process": self.history.values.scalar(origin.process),
                "f": function,
                "value": value,
                "invoked": place(origin.invoked),
                "completed": origin.completed.map(place),
                "core": self.proof.core.contains(&index),
            })
        };
        json!({
            "key": self.key.map(|key| self.history.values.scalar(key)),
            "minimal": self.proof.minimal,
            "operations": Vec::from_iter(self.proof.operations.iter().map(operation)),
        })
    }

    fn row(&self, index: usize) -> Vec<Cell> {
        let (origin, (function, value)) = (&self.register.origins[index], self.call(index));
        let place = |Place { line, time, .. }| match time {
            Some(time) => format!("line {line}, {:.6} s", time as f64 / 1e9),
            None => format!("line {line}"),
        };
        let cells = [
            if self.proof.core.contains(&index) { "*" } else { "" }.into(),
            show(self.history.values.scalar(origin.process)),
            format!("{function} {}", show(&value)),
            place(origin.invoked),
            origin.completed.map_or("unknown".into(), place),
        ];
        cells.map(Cell::Text).into()
    }

    fn to_text(&self) -> String {
        let scalar = |value| report::printable(&show(self.history.values.scalar(value)));
        let register = self.key.map_or("The register".into(), |key| format!("Key {}", scalar(key)));
        let columns = ["", "process", "operation", "invoked", "completed"].map(String::from).into();
        let rows = self.proof.operations.iter().take(MOST_ROWS).map(|&index| self.row(index)).collect();
        let mut text = format!(
            "{register} starts as {}. No order explains the operations marked *, whichever others took effect.\n\n{}",
            scalar(self.history.initial),
            report::to_text(&Table { columns, rows })
        );
        if self.proof.operations.len() > MOST_ROWS {
            text += &format!("and {} more, which --json lists\n", self.proof.operations.len() - MOST_ROWS);
        }
        if self.proof.operations.len() > self.proof.core.len() {
            text += "\nThe unmarked operations are the nearest writers of the values that the marked ones saw.\n";
        }
        if !self.proof.minimal {
            text += "\nThis is a proof, but there may be a shorter one.\n";
        }
        text
    }
}
