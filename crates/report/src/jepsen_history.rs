//! Writes the history of a service experiment in Jepsen's format, as one EDN map on each line.

use anyhow::{Result, ensure};
use results::ResultsFile;
use results::service::{HistoryOutcome, OperationAction, OperationData, RecordedOperation, TransactionStep};
use serde_json::Value as Json;
use std::fmt::{Display, Write};

const NANOSECONDS_PER_SECOND: f64 = 1e9;

/// One operation in Jepsen's terms. Its values are EDN.
struct JepsenOperation {
    function: &'static str,
    argument: String,
    /// The value of the completion, if it differs from that of the invocation.
    result: Option<String>,
    outcome: HistoryOutcome,
    /// Further fields of both entries, each with a comma before it.
    fields: String,
    error: Option<String>,
    /// When it was invoked and when it ended, in nanoseconds. What came before the run has negative times.
    times: [i64; 2],
}

fn or_nil(value: Option<impl Display>) -> String {
    value.map_or("nil".into(), |value| value.to_string())
}

fn spaced(items: impl IntoIterator<Item = impl Display>) -> String {
    Vec::from_iter(items.into_iter().map(|item| item.to_string())).join(" ")
}

fn format_steps(steps: &[TransactionStep], has_answers: bool) -> String {
    let format = |step: &TransactionStep| match step {
        TransactionStep::Append { key, value } => format!("[:append {key} {value}]"),
        TransactionStep::Read { key, list: Some(list) } if has_answers => format!("[:r {key} [{}]]", spaced(list)),
        TransactionStep::Read { key, .. } => format!("[:r {key} nil]"),
    };
    format!("[{}]", spaced(steps.iter().map(format)))
}

impl JepsenOperation {
    fn succeeded(function: &'static str, argument: String, result: Option<String>, time: i64) -> Self {
        Self {
            function,
            argument,
            result,
            outcome: HistoryOutcome::Ok,
            fields: String::new(),
            error: None,
            times: [time; 2],
        }
    }

    fn of(operation: RecordedOperation) -> Option<Self> {
        use OperationAction::*;
        let nil = || "nil".to_owned();
        let (function, argument, result) = match (operation.action, &operation.data) {
            (Add(value) | Increment(value), _) => ("add", value.to_string(), None),
            (Write { key, value }, _) => ("write", format!("[{key} {value}]"), None),
            (Read { key, value }, _) => ("read", format!("[{key} nil]"), Some(format!("[{key} {}]", or_nil(value)))),
            (Cas { key, from, to, .. }, _) => ("cas", format!("[{key} [{} {to}]]", or_nil(from)), None),
            (Transfer { from, to, amount }, _) => {
                ("transfer", format!("{{:from {from}, :to {to}, :amount {amount}}}"), None)
            }
            (ReadCounter(count), _) => ("read", nil(), Some(or_nil(count))),
            (Enqueue { value, .. }, _) => ("enqueue", value.to_string(), None),
            (Dequeue { limit: 1, .. }, OperationData::Messages(messages)) if messages.len() <= 1 => {
                ("dequeue", nil(), Some(or_nil(messages.first())))
            }
            (Dequeue { limit, .. }, OperationData::Messages(messages)) => {
                ("poll", limit.to_string(), Some(format!("[{}]", spaced(messages))))
            }
            (_, OperationData::Steps(steps)) => ("txn", format_steps(steps, false), Some(format_steps(steps, true))),
            (_, OperationData::Balances(balances)) => {
                let accounts = balances.iter().map(|(account, balance)| format!("{account} {}", or_nil(*balance)));
                ("read", nil(), Some(format!("{{{}}}", spaced(accounts))))
            }
            _ => return None,
        };
        let mut fields = operation.node.map_or(String::new(), |node| format!(", :node {}", Json::from(node)));
        if let Enqueue { key, .. } | Dequeue { key, .. } = operation.action {
            fields += &format!(", :key {key}");
        }
        let was_declined = matches!(operation.action, Cas { swapped: false, .. } | Transfer { amount: 0, .. });
        Some(Self {
            function,
            argument,
            result: result.filter(|_| operation.span.is_ok()),
            outcome: if was_declined && operation.span.is_ok() {
                HistoryOutcome::Failed
            } else {
                operation.span.outcome
            },
            fields,
            error: operation.detail.map(String::from),
            times: [operation.span.invoked as i64, operation.span.completed as i64],
        })
    }
}

/// Reads what each node held of the set at the end.
fn final_set_reads(file: &ResultsFile, workload: Option<&str>) -> Result<Vec<JepsenOperation>> {
    let sql = "SELECT workload, node, read_s,
            (SELECT json_group_array(value) FROM final_reads AS r WHERE r.node = n.node AND r.workload IS n.workload)
        FROM final_nodes AS n WHERE status = 'answered' AND read_s NOTNULL";
    let to_read = |(_, node, read_s, members): (Option<String>, String, f64, String)| JepsenOperation {
        fields: format!(", :node {}", Json::from(node)),
        // A JSON array of numbers and strings is also an EDN vector.
        ..JepsenOperation::succeeded("read", "nil".into(), Some(members), (read_s * NANOSECONDS_PER_SECOND) as i64)
    };
    let mut reads: Vec<(Option<String>, _, _, _)> = file.rows(sql)?;
    reads.retain(|(name, ..)| name.as_deref() == workload);
    Ok(reads.into_iter().map(to_read).collect())
}

/// Returns the history of the selected variant, or of its workload with this name. The load generator has no sessions,
/// so each operation gets a process of its own.
pub fn jepsen_history(file: &ResultsFile, workload: Option<&str>) -> Result<String> {
    let mut operations = Vec::new();
    let mut is_set = false;
    file.for_each_recorded_operation(workload, |operation| {
        is_set |= matches!(operation.action, OperationAction::Add(_));
        operations.extend(JepsenOperation::of(operation));
    })?;
    ensure!(
        !operations.is_empty(),
        "the run has no history; only the operations of a `check` make one, and neither scenarios nor your own SQL do"
    );
    if is_set {
        operations.extend(final_set_reads(file, workload)?);
    }
    let initial_write = |(key, value)| JepsenOperation::succeeded("write", format!("[{key} {value}]"), None, -1);
    operations.extend(file.initial_registers(workload)?.into_iter().map(initial_write));
    operations.sort_by_key(|operation| operation.times[0]);

    // At equal times the invocations come first, so that the operations count as concurrent.
    let mut entries = Vec::new();
    for (process, operation) in operations.iter().enumerate() {
        entries.extend([(operation.times[0], false, process), (operation.times[1], true, process)]);
    }
    entries.sort_unstable();
    let mut text = String::new();
    for (index, (time, is_completion, process)) in entries.into_iter().enumerate() {
        let JepsenOperation { function, argument, result, outcome, fields, error, .. } = &operations[process];
        let entry_type = match outcome {
            _ if !is_completion => "invoke",
            HistoryOutcome::Ok => "ok",
            HistoryOutcome::Failed => "fail",
            HistoryOutcome::Unknown => "info",
        };
        let value = result.as_ref().filter(|_| is_completion).unwrap_or(argument);
        write!(
            text,
            "{{:index {index}, :time {time}, :type :{entry_type}, :process {process}, :f :{function}, :value {value}{fields}"
        )?;
        if let Some(error) = error.as_deref().filter(|_| is_completion) {
            write!(text, ", :error {}", Json::from(error))?;
        }
        text += "}\n";
    }
    Ok(text)
}
