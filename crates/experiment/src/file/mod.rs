//! Experiment files, which are read, checked and resolved into their variants before anything starts.

mod api_fault;
mod config;
mod environment;
mod external;
mod hosts;
mod load;
mod redaction;
mod search;
mod validation;
mod variant;

pub use api_fault::parse_api_fault;
pub use config::{SensorConfig, fault_kind_names, schema};
pub use hosts::{NodePlacementRequirements, PlacementRequirements, RemoteHostsConfig};
pub use load::{ExperimentFile, ExperimentPurpose, MAX_FILE_MIB, PortableExperimentVariant};
pub use search::{NodeGroupOutline, ServiceOutline};
pub use variant::ExperimentVariant;
