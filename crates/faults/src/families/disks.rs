//! What the faults of the disk that holds a node's directory have in common.

use super::files;
use crate::context::HostFaultContext;
use crate::effect::{FaultApplier, FaultEndingEvent, UndoPlan, join_evidence};
use crate::hit::PlannedHostFault;
use crate::kind::{FaultConfigError, FaultKeyResult, require};
use crate::requirements::FaultRequirements;
use anyhow::Result;
use async_trait::async_trait;
use node::disk::{DiskAccessKind, DiskFaultCommand, DiskFaultKind, DiskFaultRequirements, FuseDiskFaultRule};
use node::protocol::NodeAgentJob;
use spec::suggest_name;
use spec::values::Fraction;

/// The values of the key `on`.
const ACCESSES: [(&str, DiskAccessKind); 4] = [
    ("open", DiskAccessKind::Open),
    ("read", DiskAccessKind::Read),
    ("write", DiskAccessKind::Write),
    ("sync", DiskAccessKind::Sync),
];

/// The requirements of a fault that changes how a node's disk answers for as long as it lasts.
pub fn requirements() -> FaultRequirements<'static> {
    let disk = DiskFaultRequirements { has_io_faults: true, ..DiskFaultRequirements::default() };
    FaultRequirements { disk: Some(disk), ..FaultRequirements::default() }
}

/// Finds the value of `key` in a table of names, whatever its case.
pub fn lookup_by_name<T: Copy>(key: &str, given: &str, known: &[(&str, T)]) -> FaultKeyResult<T> {
    if let Some((_, value)) = known.iter().find(|(name, _)| name.eq_ignore_ascii_case(given.trim())) {
        return Ok(*value);
    }
    let suggestion = suggest_name(given, known.iter().map(|(name, _)| *name));
    Err(FaultConfigError::new(key, format!("a disk has no {given}; {suggestion}")))
}

/// Fails if the node keeps its data outside its directory, where a disk fault would miss it.
pub async fn check_data_location(hit: &HostFaultContext) -> Result<String> {
    hit.agent().spawn_job(NodeAgentJob::CheckDisk).wait().await
}

/// The keys that narrow a disk fault to some accesses. The default selects all.
#[derive(Default)]
pub struct DiskAccessFilter<'a> {
    pub path: &'a [String],
    pub on: &'a [String],
    pub share: Option<Fraction>,
}

/// The effect that makes a node's disk misbehave. Its undo fails if the fault should have affected an access and
/// did not.
pub struct DiskFaultApplier(FuseDiskFaultRule);

impl DiskFaultApplier {
    /// Builds the effect, and checks the keys of the filter.
    pub fn boxed(
        kind: DiskFaultKind,
        filter: DiskAccessFilter,
        hit: &PlannedHostFault,
    ) -> FaultKeyResult<Box<dyn FaultApplier>> {
        let access_names = filter.on.iter().flat_map(|list| list.split(','));
        let accesses = access_names.map(|name| lookup_by_name("on", name, &ACCESSES)).collect::<FaultKeyResult<_>>()?;
        let paths = files::checked_globs(filter.path)?;
        let are_relative = paths.iter().all(|path| !path.starts_with('/'));
        require(are_relative, "path", "a disk fault hits only the node's directory; give a path from there")?;
        let share = filter.share.map_or(1.0, |share| share.0);
        Ok(Box::new(Self(FuseDiskFaultRule { kind, paths, accesses, share, seed: hit.seed })))
    }
}

#[async_trait(?Send)]
impl FaultApplier for DiskFaultApplier {
    async fn apply(&mut self, hit: &HostFaultContext) -> Result<String> {
        let checked = check_data_location(hit).await?;
        let command = DiskFaultCommand::Activate { firing: hit.id.firing, fault: self.0.clone() };
        Ok(join_evidence([checked, hit.agent().disk(command).await?]))
    }

    fn undo_plan(&self) -> Option<UndoPlan> {
        // Bad blocks are blocks of the files that the node has now.
        let ended_by = matches!(self.0.kind, DiskFaultKind::BadBlocks(_)).then_some(FaultEndingEvent::NodeLeaves);
        Some(UndoPlan { ended_by, ..UndoPlan::with_evidence("end the disk's fault") })
    }

    async fn undo(&mut self, hit: &HostFaultContext) -> Result<String> {
        hit.agent().disk(DiskFaultCommand::Deactivate { firing: hit.id.firing }).await
    }
}
