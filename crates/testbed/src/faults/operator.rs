//! What an operator does to a node, by mistake or to repair it.

use super::{Step, Steps, needed, paths};
use crate::file::fault::{Fault, Kind};
use crate::file::values::or_millis;
use crate::host::protocol::Job;
use crate::host::{Mishap, Slip};
use dice::Dice;

pub fn steps(fault: &Fault, dice: &mut Dice) -> Steps {
    let (is_temporary, grace) = (fault.length.is_some(), or_millis(fault.grace, 10_000));
    let shell = |command: &String| Step::Run(Job::Shell(command.clone()));
    let slip = match fault.kind {
        Kind::Command if is_temporary && fault.undo.is_none() => {
            return Err(("for", "for needs an undo command".into()));
        }
        Kind::Command => {
            return Ok((
                Step::Command(needed(fault, "command", &fault.command)?.clone(), fault.length.map(|time| time.0)),
                fault.undo.as_ref().map(shell),
            ));
        }
        Kind::Restart if is_temporary => return Err(("for", "a restart is over at once; use stop".into())),
        Kind::Restart => return Ok((Step::Restart { grace, repair: fault.command.clone(), may_fail: false }, None)),
        Kind::Delete => Slip::Delete,
        Kind::CorruptFile => match (fault.truncate, fault.bits) {
            (Some(share), None) => Slip::Truncate(share.0),
            (None, None | Some(1..=1_000_000)) => Slip::FlipBits(fault.bits.unwrap_or(1)),
            _ => return Err(("bits", "give either bits, from 1 to a million, or truncate".into())),
        },
        _ => Slip::Replace(
            needed(fault, "replace", &fault.replace)?.clone(),
            needed(fault, "with", &fault.with)?.clone(),
        ),
    };
    needed(fault, "path", &fault.path.first())?;
    let (mishap, seed) = (Mishap { paths: paths(fault)?, slip, is_temporary }, dice.below(u64::MAX));
    // A server reads its configuration when it starts.
    let then_restart = |job, may_fail| match fault.kind {
        Kind::Misconfigure => Step::All(vec![Step::Run(job), Step::Restart { grace, repair: None, may_fail }]),
        _ => Step::Run(job),
    };
    Ok((then_restart(Job::Mishap(mishap, seed), true), is_temporary.then(|| then_restart(Job::Mend(seed), false))))
}
