//! Reads a Jepsen history of transactions on lists or on registers.

use super::fields::{JepsenEntry, excerpt, keyword_name};
use super::labels::JepsenHistorySource;
use super::order::{JepsenEntryOrder, order_by_time};
use super::origin::JepsenOperationOrigin;
use super::pairing::{JepsenOperationReader, PairedOperation, read_operations};
use super::values::JepsenValueInterner;
use crate::transactions::{TransactionDataModel, TransactionHistory};
use anyhow::{Context, Result, bail, ensure};
use serde_json::Value as Json;

/// Parses the text of a history of transactions. An error names its line.
pub fn parse_transactions(
    text: &str,
    model: TransactionDataModel,
    initial: &Json,
    order: JepsenEntryOrder,
) -> Result<(TransactionHistory, JepsenHistorySource)> {
    let mut reader = TransactionReader { history: TransactionHistory::new(model), model, initial, origins: Vec::new() };
    let context = read_operations(text, order, &mut reader)?;
    let TransactionReader { mut history, mut origins, .. } = reader;
    if order == JepsenEntryOrder::Time {
        order_by_time(&mut origins)?;
        history.spans_mut().zip(&origins).for_each(|(span, origin)| *span = origin.span());
    }
    Ok((history, JepsenHistorySource { context, origins }))
}

/// A step as its invocation asks for it.
#[derive(Clone, Copy, PartialEq)]
struct RequestedStep {
    key: i64,
    /// It is `None` for a read.
    written: Option<i64>,
}

struct TransactionReader<'a> {
    history: TransactionHistory,
    model: TransactionDataModel,
    /// What a read of a register returns before the first write, besides nil.
    initial: &'a Json,
    origins: Vec<JepsenOperationOrigin>,
}

impl TransactionReader<'_> {
    fn steps_of<'e>(&self, entry: &'e JepsenEntry) -> Result<&'e [Json]> {
        let value = entry.get(":value").unwrap_or(&Json::Null);
        let steps = value.as_array().map(Vec::as_slice);
        steps.with_context(|| {
            format!("the :value is {}; a transaction is a list of steps such as [:r 1 nil]", excerpt(value))
        })
    }

    fn parse_step(&self, step: &Json, values: &mut JepsenValueInterner) -> Result<RequestedStep> {
        let write = if self.model == TransactionDataModel::ListAppend { "append" } else { "w" };
        let (key, written) = match step.as_array().map(Vec::as_slice) {
            Some([function, key, _]) if keyword_name(function) == Some("r") => (key, None),
            Some([function, key, value]) if keyword_name(function) == Some(write) => {
                ensure!(value != self.initial, "a step writes {value}, which keys start as; write another value");
                (key, Some(values.intern_non_nil(value)?))
            }
            _ => bail!("a step is {}; it must be [:r key value] or [:{write} key value]", excerpt(step)),
        };
        Ok(RequestedStep { key: values.intern_non_nil(key)?, written })
    }

    fn parse_read(&self, value: &Json, values: &mut JepsenValueInterner) -> Result<Vec<i64>> {
        match (value, self.model) {
            _ if value.is_null() || value == self.initial => Ok(Vec::new()),
            (Json::Array(list), TransactionDataModel::ListAppend) => {
                list.iter().map(|it| values.intern_non_nil(it)).collect()
            }
            (_, TransactionDataModel::ListAppend) => {
                bail!("a read returned {}; it must be a list or nil", excerpt(value))
            }
            (_, TransactionDataModel::Register) => Ok(vec![values.intern_non_nil(value)?]),
        }
    }
}

impl JepsenOperationReader for TransactionReader<'_> {
    type Request = Vec<RequestedStep>;
    const MAY_LACK_INVOCATIONS: bool = true;
    const SUBJECT: &'static str = "database";

    fn knows_function(function: &str) -> bool {
        function == "txn"
    }

    fn invoke(&mut self, entry: &JepsenEntry, values: &mut JepsenValueInterner) -> Result<Self::Request> {
        self.steps_of(entry)?.iter().map(|step| self.parse_step(step, values)).collect()
    }

    fn complete(&mut self, operation: PairedOperation<Self::Request>, values: &mut JepsenValueInterner) -> Result<()> {
        let PairedOperation { request, origin, answer } = operation;
        let answered = answer.map(|entry| self.steps_of(entry)).transpose()?;
        if let Some(entry) = answer {
            ensure!(
                self.invoke(entry, values)? == request,
                "the steps are not those of the invocation on line {}; repeat them, with the reads filled in",
                origin.invoked.line
            );
        }
        self.history.begin(origin.span(), origin.process);
        self.origins.push(origin);
        for (index, RequestedStep { key, written }) in request.into_iter().enumerate() {
            match (written, answered) {
                (Some(value), _) => self.history.write(key, value),
                (None, Some(steps)) => {
                    let elements = self.parse_read(&steps[index][2], values)?;
                    self.history.read(key, &elements);
                }
                (None, None) => {}
            }
        }
        Ok(())
    }
}
