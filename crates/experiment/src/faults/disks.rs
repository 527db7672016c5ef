//! Faults of the disk that holds a node's directory.

use super::{ApplyAndUndoSteps, FaultKeyError, FaultStep, required_key};
use crate::file::fault::{Fault, FaultKind};
use node::disk::{DiskAccessKind, DiskCommand, DiskFault, DiskFaultKind, DiskFeatures};
use rng::SeededRng;
use spec::{suggest_name, values};

const ACCESSES: [(&str, DiskAccessKind); 4] = [
    ("open", DiskAccessKind::Open),
    ("read", DiskAccessKind::Read),
    ("write", DiskAccessKind::Write),
    ("sync", DiskAccessKind::Sync),
];
#[rustfmt::skip]
const ERRORS: [(&str, i32); 9] = [
    ("EIO", libc::EIO), ("ENOSPC", libc::ENOSPC), ("EDQUOT", libc::EDQUOT), ("EROFS", libc::EROFS), ("EACCES", libc::EACCES),
    ("EPERM", libc::EPERM), ("EUCLEAN", libc::EUCLEAN), ("EBADMSG", libc::EBADMSG), ("ETIMEDOUT", libc::ETIMEDOUT),
];

/// What the fault needs of a disk, if it needs one.
pub fn disk_features_for(fault: &Fault) -> Option<DiskFeatures> {
    use FaultKind::*;
    match fault.kind {
        PowerLoss => Some(DiskFeatures { loses_power: true, loses_entries: fault.entries, has_io_faults: false }),
        Io | DiskFull | ReadOnly | SlowDisk | DiskError | BadBlocks | CorruptReads | LostDisk => {
            Some(DiskFeatures { has_io_faults: true, ..DiskFeatures::default() })
        }
        _ => None,
    }
}

fn lookup_by_name<T: Copy>(key: &'static str, given: &str, known: &[(&str, T)]) -> Result<T, FaultKeyError> {
    let found = known.iter().find(|(name, _)| name.eq_ignore_ascii_case(given.trim())).map(|(_, it)| *it);
    found.ok_or_else(|| {
        (key, format!("a disk has no {given}; {}", suggest_name(given, known.iter().map(|(name, _)| *name))))
    })
}

pub fn steps(fault: &Fault, rng: &mut SeededRng) -> ApplyAndUndoSteps {
    let seed = rng.below(u64::MAX);
    let fault_kind = match fault.kind {
        FaultKind::PowerLoss => {
            let kill = FaultStep::Terminate { grace: None, may_restart: fault.length.is_none() };
            let loss = DiskCommand::LosePower { tears: fault.tear.then_some(seed), drops_entries: fault.entries };
            return Ok((
                FaultStep::All(vec![FaultStep::CheckDisk, kill, FaultStep::Disk(loss)]),
                Some(FaultStep::Start),
            ));
        }
        FaultKind::DiskFull => DiskFaultKind::Full(
            fault.limit.as_ref().map_or(Ok(0.0), values::parse_size).map_err(|why| ("limit", why))? as u64,
        ),
        FaultKind::ReadOnly => DiskFaultKind::ReadOnly,
        FaultKind::SlowDisk => DiskFaultKind::Slow(required_key(fault, "delay", &fault.delay)?.0),
        FaultKind::DiskError if fault.errors.len() > 1 => {
            return Err(("errors", "give one error, and another fault for the next".into()));
        }
        FaultKind::DiskError => DiskFaultKind::Errors(lookup_by_name(
            "errors",
            fault.errors.first().map_or("EIO", String::as_str),
            &ERRORS,
        )?),
        FaultKind::BadBlocks if fault.blocks == Some(0) => return Err(("blocks", "blocks is from 1".into())),
        FaultKind::BadBlocks => DiskFaultKind::BadBlocks(fault.blocks.unwrap_or(1)),
        FaultKind::CorruptReads => DiskFaultKind::CorruptReads,
        _ => DiskFaultKind::Lost,
    };
    let accesses = fault
        .on
        .iter()
        .flat_map(|list| list.split(','))
        .map(|name| lookup_by_name("on", name, &ACCESSES))
        .collect::<Result<_, _>>()?;
    let share = fault.share.map_or(1.0, |share| share.0);
    let paths = super::validated_paths(fault)?;
    if paths.iter().any(|path| path.starts_with('/')) {
        return Err(("path", "a disk fault hits only the node's directory; give a path from there".into()));
    }
    Ok((
        FaultStep::All(vec![
            FaultStep::CheckDisk,
            FaultStep::BeginDiskFault(DiskFault { kind: fault_kind, paths, accesses, share, seed }),
        ]),
        Some(FaultStep::EndDiskFault),
    ))
}
