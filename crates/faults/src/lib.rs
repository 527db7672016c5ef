//! The faults that an experiment injects into a service.
//!
//! A [`Fault`] is one `[[faults]]` table of an experiment file. Its [`FaultSchedule`] says when it fires, its
//! [`NodeSelector`] chooses the hosts, and its [`FaultKind`] says what happens to them. Each firing is planned as one
//! [`PlannedHostFault`] for each host, and the kind turns a hit into an [`FaultEffect`], which is applied and later undone. An effect
//! reaches the running experiment only through the [`FaultContext`] trait.
//!
//! To add a kind, write a file in `kinds/` with a struct of its keys that implements [`ServiceFault`], and list it in
//! `kinds/mod.rs`. Code outside that file learns about a kind only from its [`FaultRequirements`].

#![forbid(unsafe_code)]

mod context;
mod effect;
mod families;
mod fault;
mod faultload;
mod hit;
mod kind;
mod kinds;
mod profile;
mod provisioning;
mod schema;
mod target;
mod trigger;
mod validation;

pub use context::{FaultContext, HostFaultContext, HostFaultId, NodeStatus};
pub use effect::{FaultEffect, FaultStepScope, UndoPlan, join_evidence};
pub use fault::{CommonFaultKeys, Fault, FaultOrigin, matches_wildcard};
pub use faultload::FaultloadSchedule;
pub use hit::{PlannedHostFault, format_hosts};
pub use kind::ServiceFault;
pub use kinds::FaultKind;
pub use profile::{FaultRequirements, ProxiedPorts, ServiceEndpoint};
pub use provisioning::{node_features, proxied_ports, require_provisioned, unsupported_on_external};
pub use target::{NodeSelector, TargetChooser};
pub use trigger::{FaultSchedule, GUARD_LINE_PREFIX, Trigger, TriggerProgress};
pub use validation::{FaultValidator, ValidationInputs};
