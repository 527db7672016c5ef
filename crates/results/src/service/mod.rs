//! The results of a service experiment: what is recorded while it runs, and the measures computed afterwards.

mod allowances;
mod answers;
mod checks;
mod expectations;
mod final_store;
mod findings;
mod history;
mod lost_write_causes;
mod measures;
mod operations;
mod recorder;
mod recovery;
mod redaction;
mod store;
mod timeline;
mod workloads;

pub use crate::record::final_state::{
    FinalNodeRecord, FinalNodeStatus, FinalStateRecord, NodeWorkloadData, StoredWorkloadValue, VerifyCommandOutcome,
    VerifyCommandRecord,
};
pub use crate::record::operation_data::{HistoryCheckParameters, OperationData, TransactionStep};
pub use crate::record::safety::{MeasuredTimeWindow, SafetyMeasure, SafetyViolation};
pub use crate::record::service::{
    ConsistencyCheckKind, DiskOperationCount, DiskOperationKind, FinalOperationRecord, NoteEffect, OperationAction,
    OperationFailureMode, OperationOutcome, RemoteHostRecord, ServiceEventRecord, ServiceFaultRecord,
    ServiceRunMetadata, WorkloadOperationRow,
};
pub use crate::schema::service::BUILT_IN_SENSORS;
pub use allowances::{SafetyAllowanceSource, SafetyAllowances, ServiceVerdictRules};
pub use checkers::{AnomalyExample, ConsistencyLevel, DependencyKind, HistoryOutcome};
pub(crate) use findings::ServiceRunFindings;
pub use operations::RecordedOperation;
pub use recorder::ExperimentRecorderHandle;
pub use recovery::RecoveryStatus;
