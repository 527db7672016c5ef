//! Takes passwords and tokens out of a service experiment's records, before any of them reaches the file.

use crate::file::ResultsFile;
use crate::record::final_state::{NodeWorkloadData, StoredWorkloadValue};
use crate::record::operation_data::OperationData;
use crate::record::service::ServiceEventRecord;
use anyhow::Result;
use secrets::SecretRedactor;

impl ResultsFile {
    /// Sets the secrets that are kept out of all that is added to a service experiment's file from now on.
    pub fn set_redactor(&mut self, redactor: SecretRedactor) {
        self.redactor = redactor;
    }
}

/// Redacts the strings of a JSON document, so that it stays well-formed.
pub(super) fn redact_json_text(redactor: &SecretRedactor, json: &str) -> Result<String> {
    let mut document = serde_json::from_str(json)?;
    redactor.redact_json(&mut document);
    Ok(document.to_string())
}

/// The values among a node's data that are not numbers.
fn stored_texts(data: &mut NodeWorkloadData) -> impl Iterator<Item = &mut String> {
    let values: Vec<_> = match data {
        NodeWorkloadData::None => Vec::new(),
        NodeWorkloadData::Set(members) => members.iter_mut().collect(),
        NodeWorkloadData::Registers(registers) => {
            registers.iter_mut().filter_map(|(_, value)| value.as_mut()).collect()
        }
    };
    values.into_iter().filter_map(|value| if let StoredWorkloadValue::Text(text) = value { Some(text) } else { None })
}

fn label(data: &mut OperationData) -> Option<&mut String> {
    if let OperationData::AcknowledgedWrite(label) = data { Some(label) } else { None }
}

impl ServiceEventRecord {
    /// Redacts the record's free text. Names, such as those of nodes, stay as they are.
    pub(super) fn redact(&mut self, redactor: &SecretRedactor) {
        let redact = |text: &mut String| redactor.redact_in_place(text);
        match self {
            Self::Operation(operation) => {
                operation.detail.iter_mut().chain(label(&mut operation.data)).for_each(redact)
            }
            Self::AnswersFoundWrong { detail: text, .. } | Self::Log { line: text, .. } | Self::Note { text, .. } => {
                redact(text)
            }
            Self::Fault(fault) => fault.evidence.iter_mut().chain(&mut fault.undo).for_each(redact),
            Self::SafetyViolation(violation) | Self::Violations(violation) => {
                violation.sample.iter_mut().chain(&mut violation.detail).for_each(redact)
            }
            Self::FinalOperation(operation) => {
                operation.detail.iter_mut().chain(label(&mut operation.data)).for_each(redact)
            }
            Self::FinalState(state) => {
                state.write_error.iter_mut().chain(&mut state.role_error).for_each(redact);
                for node in &mut state.nodes {
                    node.detail.iter_mut().chain(stored_texts(&mut node.data)).for_each(redact);
                }
            }
            Self::Verification(verification) => {
                [&mut verification.ending, &mut verification.output].into_iter().for_each(redact)
            }
            Self::DiskOperations { counted, .. } => redact(&mut counted.path),
            Self::Sample { .. }
            | Self::MeasurementStart(_)
            | Self::MeasuredSeconds(_)
            | Self::WorkloadPace { .. }
            | Self::InitialRegisters(_)
            | Self::CheckParameters(_)
            | Self::RemoteHost(_)
            | Self::Finished => {}
        }
    }
}
