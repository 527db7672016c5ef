//! What an operator does to a node, by mistake or to repair it.

use super::{ApplyAndUndoSteps, FaultStep, required_key, validated_paths};
use crate::file::fault::{Fault, FaultKind};
use node::protocol::NodeJob;
use node::{FileFault, FileFaultKind};
use rng::SeededRng;
use spec::values::duration_or_millis;

pub fn steps(fault: &Fault, rng: &mut SeededRng) -> ApplyAndUndoSteps {
    let (is_temporary, grace) = (fault.length.is_some(), duration_or_millis(fault.grace, 10_000));
    let shell = |command: &String| FaultStep::Run(NodeJob::Shell(command.clone()));
    let fault_kind = match fault.kind {
        FaultKind::Command if is_temporary && fault.undo.is_none() => {
            return Err(("for", "for needs an undo command".into()));
        }
        FaultKind::Command => {
            return Ok((
                FaultStep::Command(
                    required_key(fault, "command", &fault.command)?.clone(),
                    fault.length.map(|time| time.0),
                ),
                fault.undo.as_ref().map(shell),
            ));
        }
        FaultKind::Restart if is_temporary => return Err(("for", "a restart is over at once; use stop".into())),
        FaultKind::Restart => {
            return Ok((FaultStep::Restart { grace, repair: fault.command.clone(), may_fail: false }, None));
        }
        FaultKind::Delete => FileFaultKind::Delete,
        FaultKind::CorruptFile => match (fault.truncate, fault.bits) {
            (Some(share), None) => FileFaultKind::Truncate(share.0),
            (None, None | Some(1..=1_000_000)) => FileFaultKind::FlipBits(fault.bits.unwrap_or(1)),
            _ => return Err(("bits", "give either bits, from 1 to a million, or truncate".into())),
        },
        _ => FileFaultKind::Replace(
            required_key(fault, "replace", &fault.replace)?.clone(),
            required_key(fault, "with", &fault.with)?.clone(),
        ),
    };
    required_key(fault, "path", &fault.path.first())?;
    let (file_fault, seed) =
        (FileFault { paths: validated_paths(fault)?, kind: fault_kind, is_temporary }, rng.below(u64::MAX));
    // A server reads its configuration when it starts.
    let then_restart = |job, may_fail| match fault.kind {
        FaultKind::Misconfigure => {
            FaultStep::All(vec![FaultStep::Run(job), FaultStep::Restart { grace, repair: None, may_fail }])
        }
        _ => FaultStep::Run(job),
    };
    Ok((
        then_restart(NodeJob::FileFault(file_fault, seed), true),
        is_temporary.then(|| then_restart(NodeJob::UndoFileFault(seed), false)),
    ))
}
