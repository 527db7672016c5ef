//! The messages between the command that submits a batch job and the job's tasks.
//!
//! A task gets its assignment when it starts, and answers only through its log. The log also holds text for people,
//! such as error messages and the scheduler's own remarks, so every message line starts with a marker.

use crate::shard::CampaignShard;
use anyhow::Result;
use results::InjectionRecord;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use std::ops::Range;

/// The version of faultload, which must be the same in the submitting command and in the tasks.
pub const VERSION: &str = env!("CARGO_PKG_VERSION");
const MESSAGE_MARKER: &str = "@faultload ";

/// The instructions that all tasks of one batch job are given.
#[derive(Serialize, Deserialize)]
pub struct BatchJobAssignment<Backend, Manifest> {
    pub version: String,
    pub source: BatchTaskCampaignSpec<Backend, Manifest>,
    /// The work of each task, by the task's index in the job.
    pub tasks: Vec<BatchTaskAssignment>,
}

/// The faults that one task of a batch job is to inject.
#[derive(Serialize, Deserialize)]
pub struct BatchTaskAssignment {
    pub shard: CampaignShard,
    /// Ranges of fault ids, of which the task injects those that belong to its shard.
    pub ids: Vec<Range<u64>>,
}

/// The form in which a batch task is told which campaign to run.
#[derive(Serialize, Deserialize)]
pub enum BatchTaskCampaignSpec<Backend, Manifest> {
    /// No golden run has been made yet, so the task gets the settings and plans the campaign itself.
    Settings(Backend),
    /// The campaign is planned, so the task must reproduce its golden run.
    Planned { manifest: Manifest, fingerprint: String, workers: Option<usize> },
}

/// A message in a batch task's log. Each stands on its own, as a cluster may drop the start of a long log.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum BatchTaskLogMessage<Manifest> {
    /// The task has made the golden run and planned the campaign.
    Profiled(Manifest),
    /// The task has injected faults. The fingerprint identifies the manifest that the rows belong to.
    Rows { fingerprint: String, rows: Vec<InjectionRecord> },
}

/// One decoded line of a batch task's log.
pub enum DecodedBatchTaskLogLine<Manifest> {
    Message(BatchTaskLogMessage<Manifest>),
    /// A message that cannot be decoded, usually because the task was killed while it wrote the line.
    DamagedMessage,
    /// Text that is meant for people.
    Text,
}

impl<Manifest: Serialize> BatchTaskLogMessage<Manifest> {
    /// Encodes the message as one line of the log, with its line break.
    pub fn to_line(&self) -> Result<String> {
        Ok(format!("{MESSAGE_MARKER}{}\n", serde_json::to_string(self)?))
    }
}

impl<Manifest: DeserializeOwned> DecodedBatchTaskLogLine<Manifest> {
    pub fn decode(line: &str) -> Self {
        match line.strip_prefix(MESSAGE_MARKER).map(serde_json::from_str) {
            Some(Ok(message)) => Self::Message(message),
            Some(Err(_)) => Self::DamagedMessage,
            None => Self::Text,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_that_was_cut_short_is_neither_a_message_nor_text() {
        let line = BatchTaskLogMessage::Profiled(vec![1, 2]).to_line().unwrap();
        let decode = DecodedBatchTaskLogLine::<Vec<u8>>::decode;
        assert!(
            matches!(decode(&line), DecodedBatchTaskLogLine::Message(BatchTaskLogMessage::Profiled(list)) if list == [1, 2])
        );
        assert!(matches!(decode(&line[..line.len() - 3]), DecodedBatchTaskLogLine::DamagedMessage));
        assert!(matches!(decode(r#"{"level": "error"}"#), DecodedBatchTaskLogLine::Text));
    }
}
