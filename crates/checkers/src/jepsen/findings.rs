//! Parses a Jepsen history of any kind that is checked for anomalies, and gives it to its checker.

use super::labels::JepsenHistorySource;
use super::model::JepsenModel;
use super::objects::{JepsenBalances, parse_objects};
use super::order::JepsenEntryOrder;
use super::transactions::parse_transactions;
use crate::anomaly::AnomalyTally;
use crate::bank::{BankRead, BankRules, check_bank};
use crate::counter::{CounterAction, check_counter};
use crate::queue::{QueueRules, check_queue};
use crate::set_history::{CollectionCheckResult, check_set_history};
use crate::timed::{HistoryOutcome, TimedOperation};
use crate::transactions::{TransactionDataModel, check_transactions};
use anyhow::{Context, Result, bail};
use serde_json::Value as Json;

/// What the file of a history does not say.
#[derive(Default)]
pub struct JepsenCheckOptions {
    pub order: JepsenEntryOrder,
    /// What a counter or a register starts as.
    pub initial: Json,
    /// The sum of a bank's balances. By default it is that of the first read.
    pub total: Option<i64>,
    /// Whether a queue delivers a message again after a dequeue that got no answer.
    pub redelivers: bool,
}

/// What limits the worth of a check that found nothing.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum JepsenCheckGap {
    /// No read succeeded, so nothing could have been found.
    NoRead,
    /// No transaction succeeded.
    NoTransaction,
    /// So many values were added to a set after its last read began. The others were checked.
    AddedAfterLastRead(usize),
    /// So many acknowledged values of a set or a queue may or may not be lost.
    UndecidedValues(usize),
}

/// The anomalies of a Jepsen history.
pub struct JepsenFindings {
    pub source: JepsenHistorySource,
    pub anomalies: AnomalyTally,
    pub gap: Option<JepsenCheckGap>,
}

impl JepsenFindings {
    /// Parses and checks the text of a history. An error names its line.
    pub fn find(text: &str, model: JepsenModel, options: &JepsenCheckOptions) -> Result<Self> {
        match model {
            JepsenModel::ListAppend => Self::of_transactions(text, TransactionDataModel::ListAppend, options),
            JepsenModel::RwRegister => Self::of_transactions(text, TransactionDataModel::Register, options),
            JepsenModel::Set => Self::of_sets(text, options),
            JepsenModel::Counter => Self::of_counters(text, options),
            JepsenModel::Bank => Self::of_banks(text, options),
            JepsenModel::Queue => Self::of_queues(text, options),
            JepsenModel::CasRegister | JepsenModel::Mutex => bail!("a {} is checked for linearizability", model.name()),
        }
    }

    fn of_transactions(text: &str, model: TransactionDataModel, options: &JepsenCheckOptions) -> Result<Self> {
        let (history, source) = parse_transactions(text, model, &options.initial, options.order)?;
        let gap = match source.count(HistoryOutcome::Ok) {
            0 => Some(JepsenCheckGap::NoTransaction),
            _ => (!history.has_reads()).then_some(JepsenCheckGap::NoRead),
        };
        Ok(Self { anomalies: check_transactions(&history, &source)?, source, gap })
    }

    fn of_sets(text: &str, options: &JepsenCheckOptions) -> Result<Self> {
        let (sets, source) = parse_objects(text, options.order)?;
        let mut total = CollectionCheckResult::default();
        sets.values().for_each(|operations| total.merge(check_set_history(operations, &source)));
        let gap = match (total.undecided, total.confirmed) {
            (0, 0) => Some(JepsenCheckGap::NoRead),
            (0, _) => None,
            (undecided, 0) => Some(JepsenCheckGap::UndecidedValues(undecided)),
            (undecided, _) => Some(JepsenCheckGap::AddedAfterLastRead(undecided)),
        };
        Ok(Self { anomalies: total.anomalies, source, gap })
    }

    fn of_counters(text: &str, options: &JepsenCheckOptions) -> Result<Self> {
        let initial = if options.initial.is_null() { Some(0) } else { options.initial.as_i64() };
        let initial = initial.context("the initial value of a counter must be a whole number")?;
        let (counters, source) = parse_objects(text, options.order)?;
        let mut anomalies = AnomalyTally::default();
        counters.values().for_each(|operations| anomalies.merge(check_counter(operations, initial, &source)));
        let has_read = counters.values().flatten().any(|operation| matches!(operation.action, CounterAction::Read(_)));
        Ok(Self { anomalies, source, gap: (!has_read).then_some(JepsenCheckGap::NoRead) })
    }

    fn of_banks(text: &str, options: &JepsenCheckOptions) -> Result<Self> {
        let (banks, source) = parse_objects::<JepsenBalances>(text, options.order)?;
        let gap = banks.is_empty().then_some(JepsenCheckGap::NoRead);
        let mut anomalies = AnomalyTally::default();
        for operations in banks.into_values() {
            let to_read = |TimedOperation { id, action: JepsenBalances(balances), .. }| BankRead { id, balances };
            let reads: Vec<_> = operations.into_iter().map(to_read).collect();
            let first = reads.iter().find(|read| !read.balances.is_empty()).unwrap_or(&reads[0]);
            let rules = BankRules {
                accounts: first.balances.iter().map(|&(account, _)| account).collect(),
                total: options.total.map_or(first.total(), i128::from),
                allows_negative_balances: false,
            };
            anomalies.merge(check_bank(&reads, &rules, &source));
        }
        Ok(Self { anomalies, source, gap })
    }

    fn of_queues(text: &str, options: &JepsenCheckOptions) -> Result<Self> {
        let (queues, source) = parse_objects(text, options.order)?;
        let rules = QueueRules { is_ordered: true, redelivers: options.redelivers };
        let mut total = CollectionCheckResult::default();
        for operations in queues.values() {
            total.merge(check_queue(operations, rules, &source)?.0);
        }
        let gap = match (total.undecided, total.confirmed) {
            (0, 0) => Some(JepsenCheckGap::NoRead),
            (0, _) => None,
            (undecided, _) => Some(JepsenCheckGap::UndecidedValues(undecided)),
        };
        Ok(Self { anomalies: total.anomalies, source, gap })
    }
}
