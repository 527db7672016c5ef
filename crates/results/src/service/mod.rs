//! The results of a service experiment: what is recorded while it runs, and the measures computed afterwards.

mod checks;
mod measures;
mod record;
mod recorder;
mod schema;
mod timeline;

pub use record::{
    ConsistencyCheck, ExperimentMetadata, ExperimentRecord, FailureMode, FaultRecord, OperationAction,
    OperationOutcome, OperationRecord, RemoteHostRecord,
};
pub use schema::BUILT_IN_SENSORS;
pub(crate) use schema::create_tables;

pub use recorder::ResultsRecorder;
