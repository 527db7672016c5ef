//! The faults that an experiment injects into a service.
//!
//! A [`ServiceFaultSpec`] is one `[[faults]]` table of an experiment file. Its [`FaultFiringSchedule`] says when it
//! fires, its [`NodeSelector`] chooses the hosts, and its [`ServiceFaultKind`] says what happens to them. Each firing
//! is planned as one [`PlannedHostFault`] for each host, and the kind turns a hit into an [`FaultApplier`], which is
//! applied and later undone. An effect reaches the running experiment only through the [`ServiceFaultPrimitives`]
//! trait.
//!
//! To add a kind, write a file in `kinds/` with a struct of its keys that implements [`ServiceFaultBehavior`], and list
//! it in `kinds/mod.rs`. Code outside that file learns about a kind only from its [`FaultRequirements`].

#![forbid(unsafe_code)]

mod context;
mod effect;
mod families;
mod fault;
mod faultload;
mod hit;
mod kind;
mod kinds;
mod provisioning;
mod requirements;
mod schema;
mod target;
mod trigger;
mod validation;

pub use context::{HostFaultContext, HostFaultFiringId, NodeStatus, ServiceFaultPrimitives};
pub use effect::{FaultApplier, FaultApplyOrUndoScope, FaultEndingEvent, UndoPlan, join_evidence};
pub use fault::{CommonFaultKeys, FaultOrigin, ServiceFaultSpec, matches_wildcard};
pub use faultload::WeightedFaultSchedule;
pub use hit::{PlannedHostFault, format_hosts};
pub use kind::ServiceFaultBehavior;
pub use kinds::ServiceFaultKind;
pub use provisioning::{node_features, proxied_ports, require_provisioned, unsupported_on_external};
pub use requirements::{EligibleHosts, FaultRequirements, ProxiedPort, ProxiedPorts, ServiceEndpoint};
pub use target::{FaultTargetHostChooser, NodeSelector};
pub use trigger::{
    DiskOperationTrigger, FaultFiringSchedule, FaultScheduleProgress, GUARD_LINE_PREFIX, NodeEventTrigger,
    NodeLifeEvent, SensorChangeTrigger, ServiceFaultTrigger,
};
pub use validation::{FaultValidationContext, ServiceFaultValidator};
