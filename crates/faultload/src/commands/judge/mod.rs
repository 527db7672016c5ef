//! `faultload judge`: checks a Jepsen history, and prints the verdict with its proof.

mod anomalies;
mod linearizability;
mod notes;

use super::CliExitStatus;
use anyhow::{Context, Result, ensure};
use checkers::jepsen::{JepsenCheckOptions, JepsenEntryOrder, JepsenFindings, JepsenHistory, JepsenModel, parse_value};
use checkers::{AnomalyKind, ConsistencyLevel};
use clap::{Args, ValueEnum};
use serde_json::Value as Json;
use std::path::PathBuf;
use std::time::Duration;

const MAX_FILE_MIB: u64 = 512;

/// Checks a Jepsen history of registers, locks, transactions, a set, a counter, a bank or a queue
#[derive(Args)]
pub struct JudgeHistoryArgs {
    /// The history file, as EDN, JSON, JSON Lines or Jepsen's text columns
    history: PathBuf,
    /// cas-register, mutex, list-append, rw-register, set, counter, bank or queue [default: what the operations show]
    #[arg(long, value_name = "KIND", value_parser = parse_model)]
    model: Option<JepsenModel>,
    /// The level that transactions must satisfy, such as snapshot-isolation [default: strict-serializable]
    #[arg(long, value_name = "LEVEL")]
    consistency: Option<ConsistencyLevel>,
    /// Anomalies that do not count against the history, such as negative-balance or duplicated
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    allow: Vec<AnomalyKind>,
    /// The value that a register or a counter holds at the start; nil means that it is empty
    #[arg(long, value_name = "VALUE", default_value = "nil", allow_negative_numbers = true, value_parser = parse_value)]
    initial: Json,
    /// The sum of a bank's balances [default: that of the first read]
    #[arg(long, value_name = "AMOUNT", allow_negative_numbers = true)]
    total: Option<i64>,
    /// How long to search for a linearization before giving up with exit status 3
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = humantime::parse_duration)]
    budget: Duration,
    /// What orders the operations; by default the lines do, and a history whose times contradict them is refused
    #[arg(long, value_name = "BY")]
    order: Option<HistoryOrderOption>,
    /// Prints the verdict as JSON
    #[arg(long)]
    json: bool,
}

/// The values of `--order`.
#[derive(Clone, Copy, ValueEnum)]
enum HistoryOrderOption {
    /// The :time of the entries, which must all come from one clock
    Time,
    /// The lines of the file, whatever their times are
    File,
}

fn parse_model(name: &str) -> Result<JepsenModel> {
    name.parse().ok().with_context(|| format!("choose one of {}", JepsenModel::NAMES.join(", ")))
}

impl JudgeHistoryArgs {
    pub fn run(self) -> Result<CliExitStatus> {
        let name = self.history.display().to_string();
        let text = input::read_text(&self.history, MAX_FILE_MIB).with_context(|| format!("cannot read {name}"))?;
        let model = self.model.unwrap_or_else(|| JepsenModel::recognize(&text));
        self.refuse_idle_options(model)?;
        let order = match self.order {
            None => JepsenEntryOrder::Consistent,
            Some(HistoryOrderOption::Time) => JepsenEntryOrder::Time,
            Some(HistoryOrderOption::File) => JepsenEntryOrder::File,
        };
        let history = match model {
            JepsenModel::CasRegister => JepsenHistory::parse(&text, &self.initial, order),
            JepsenModel::Mutex => JepsenHistory::parse_locks(&text, order),
            _ => {
                let redelivers = self.allow.contains(&AnomalyKind::Duplicated);
                let options = JepsenCheckOptions { order, initial: self.initial, total: self.total, redelivers };
                let findings = JepsenFindings::find(&text, model, &options).context(name)?;
                return anomalies::AnomalyVerdict::new(findings, model, self.consistency, self.allow).print(self.json);
            }
        };
        drop(text);
        linearizability::judge(&history.context(name)?, model, self.budget, self.json)
    }

    /// Refuses an option that would have no effect on this kind of history.
    fn refuse_idle_options(&self, model: JepsenModel) -> Result<()> {
        use JepsenModel::{Bank, CasRegister, Counter, ListAppend, Mutex, RwRegister, Set};
        for (option, is_given, applies) in [
            ("--consistency", self.consistency.is_some(), matches!(model, ListAppend | RwRegister | Set)),
            ("--allow", !self.allow.is_empty(), !matches!(model, CasRegister | Mutex)),
            ("--initial", !self.initial.is_null(), matches!(model, CasRegister | RwRegister | Counter)),
            ("--total", self.total.is_some(), model == Bank),
        ] {
            ensure!(
                applies || !is_given,
                "{option} does not apply to a {} history; remove it, or choose another --model",
                model.name()
            );
        }
        Ok(())
    }
}
