//! The results of a service experiment: what is recorded while it runs, and the measures computed afterwards.

mod checks;
mod final_store;
mod history;
mod measures;
mod recorder;
mod store;
mod timeline;

pub use crate::record::final_state::{
    FinalNodeRecord, FinalNodeStatus, FinalStateRecord, NodeWorkloadData, StoredWorkloadValue, VerifyCommandOutcome,
    VerifyCommandRecord,
};
pub use crate::record::safety::{MeasuredTimeWindow, SafetyMeasure, SafetyViolation};
pub use crate::record::service::{
    ConsistencyCheckKind, FinalOperationRecord, NoteEffect, OperationAction, OperationFailureMode, OperationOutcome,
    RemoteHostRecord, ServiceEventRecord, ServiceFaultRecord, ServiceRunMetadata, WorkloadOperationRow,
};
pub use crate::schema::service::BUILT_IN_SENSORS;
pub use recorder::ExperimentRecorderHandle;
