//! Names the operations and the values of a Jepsen history as its file has them.

use super::origin::JepsenOperationOrigin;
use super::pairing::JepsenFileContext;
use crate::timed::{HistoryLabels, HistoryOutcome};
use serde_json::Value as Json;

/// The most characters of a value that an explanation shows.
const MAX_VALUE_CHARS: usize = 60;

/// The file of a history that is checked for anomalies. An operation's id is its position in `origins`.
pub struct JepsenHistorySource {
    pub context: JepsenFileContext,
    pub origins: Vec<JepsenOperationOrigin>,
}

impl JepsenHistorySource {
    pub fn count(&self, outcome: HistoryOutcome) -> usize {
        self.origins.iter().filter(|origin| origin.outcome == outcome).count()
    }
}

impl HistoryLabels for JepsenHistorySource {
    fn origin(&self, id: usize) -> String {
        let JepsenOperationOrigin { process, invoked, completed, .. } = self.origins[id];
        let process = process.map_or("nil".into(), |process| self.scalar(process));
        match completed.filter(|completed| completed.line != invoked.line) {
            Some(completed) => format!("process {process}, lines {} and {}", invoked.line, completed.line),
            None => format!("process {process}, line {}", invoked.line),
        }
    }

    fn scalar(&self, number: i64) -> String {
        let text = match self.context.values.resolve(Some(number)) {
            Json::String(keyword) if keyword.starts_with(':') => keyword,
            value => value.to_string(),
        };
        text.chars().take(MAX_VALUE_CHARS).collect()
    }
}
