//! `clock`: a node's clock is off, jumps or drifts.

use super::{ApplyAndUndoSteps, FaultStep};
use crate::file::fault::{AffectedClocks, Fault};
use node::ClockChange;
use spec::values;

pub fn steps(fault: &Fault) -> ApplyAndUndoSteps {
    let [offset, jump] = [fault.offset, fault.jump].map(|shift| shift.map_or(0, |shift| shift.nanoseconds));
    let drift = fault.drift.as_ref().map_or(Ok(0.0), values::parse_ratio).map_err(|why| ("drift", why))?;
    let clocks = [fault.clock != AffectedClocks::Monotonic, fault.clock != AffectedClocks::Wall];
    let error = match () {
        () if !(-0.99..=1000.0).contains(&drift) => ("drift", "drift is from \"-99%\" to \"100000%\""),
        () if offset == 0 && jump == 0 && drift == 0.0 => ("", "a clock fault needs offset, jump or drift"),
        () if clocks[1] && offset.min(jump) < 0 => {
            ("clock", "a monotonic clock never goes back; slow it with a drift below 0")
        }
        () => {
            let undo = (offset != 0 || drift != 0.0).then_some(FaultStep::SetClock(None));
            if undo.is_some() || fault.length.is_none() {
                return Ok((FaultStep::SetClock(Some(ClockChange { clocks, offset, jump, drift })), undo));
            }
            ("for", "a jump is for good; use offset for one that is taken back")
        }
    };
    Err((error.0, error.1.into()))
}
