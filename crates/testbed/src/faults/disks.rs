//! Faults of the disk that holds a node's directory.

use super::{Objection, Step, Steps, needed};
use crate::disk::{Access, Build, DiskFault, Order, Trouble};
use crate::file::fault::{Fault, Kind};
use crate::file::{advice, values};
use dice::Dice;

const ACCESSES: [(&str, Access); 4] =
    [("open", Access::Open), ("read", Access::Read), ("write", Access::Write), ("sync", Access::Sync)];
#[rustfmt::skip]
const ERRORS: [(&str, i32); 9] = [
    ("EIO", libc::EIO), ("ENOSPC", libc::ENOSPC), ("EDQUOT", libc::EDQUOT), ("EROFS", libc::EROFS), ("EACCES", libc::EACCES),
    ("EPERM", libc::EPERM), ("EUCLEAN", libc::EUCLEAN), ("EBADMSG", libc::EBADMSG), ("ETIMEDOUT", libc::ETIMEDOUT),
];

/// What the fault needs of a disk, if it needs one.
pub fn disk_for(fault: &Fault) -> Option<Build> {
    use Kind::*;
    match fault.kind {
        PowerLoss => Some(Build { loses_power: true, loses_entries: fault.entries, ails: false }),
        Io | DiskFull | ReadOnly | SlowDisk | DiskError | BadBlocks | CorruptReads | LostDisk => {
            Some(Build { ails: true, ..Build::default() })
        }
        _ => None,
    }
}

fn named<T: Copy>(key: &'static str, given: &str, known: &[(&str, T)]) -> Result<T, Objection> {
    let found = known.iter().find(|(name, _)| name.eq_ignore_ascii_case(given.trim())).map(|(_, it)| *it);
    found.ok_or_else(|| (key, format!("a disk has no {given}; {}", advice(given, known.iter().map(|(name, _)| *name)))))
}

pub fn steps(fault: &Fault, dice: &mut Dice) -> Steps {
    let seed = dice.below(u64::MAX);
    let trouble = match fault.kind {
        Kind::PowerLoss => {
            let kill = Step::End { grace: None, may_restart: fault.length.is_none() };
            let loss = Order::LosePower { tears: fault.tear.then_some(seed), drops_entries: fault.entries };
            return Ok((Step::All(vec![Step::CheckDisk, kill, Step::Disk(loss)]), Some(Step::Start)));
        }
        Kind::DiskFull => {
            Trouble::Full(fault.limit.as_ref().map_or(Ok(0.0), values::size).map_err(|why| ("limit", why))? as u64)
        }
        Kind::ReadOnly => Trouble::ReadOnly,
        Kind::SlowDisk => Trouble::Slow(needed(fault, "delay", &fault.delay)?.0),
        Kind::DiskError if fault.errors.len() > 1 => {
            return Err(("errors", "give one error, and another fault for the next".into()));
        }
        Kind::DiskError => {
            Trouble::Errors(named("errors", fault.errors.first().map_or("EIO", String::as_str), &ERRORS)?)
        }
        Kind::BadBlocks if fault.blocks == Some(0) => return Err(("blocks", "blocks is from 1".into())),
        Kind::BadBlocks => Trouble::BadBlocks(fault.blocks.unwrap_or(1)),
        Kind::CorruptReads => Trouble::CorruptReads,
        _ => Trouble::Lost,
    };
    let accesses = fault
        .on
        .iter()
        .flat_map(|list| list.split(','))
        .map(|name| named("on", name, &ACCESSES))
        .collect::<Result<_, _>>()?;
    let share = fault.share.map_or(1.0, |share| share.0);
    let paths = super::paths(fault)?;
    if paths.iter().any(|path| path.starts_with('/')) {
        return Err(("path", "a disk fault hits only the node's directory; give a path from there".into()));
    }
    Ok((
        Step::All(vec![Step::CheckDisk, Step::Ail(DiskFault { trouble, paths, accesses, share, seed })]),
        Some(Step::Cure),
    ))
}
