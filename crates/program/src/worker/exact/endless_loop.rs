//! Finishes a faulted run whose thread is caught in a loop that only computes in registers, without executing the loop.
//!
//! The loop's instructions are still counted, so the other threads get the turns that they would get in a plain run,
//! and may yet end the program within its budget.

use anyhow::Result;
use tracer::run::{ExactModeRun, ExactRunStopReason, ProgramTermination};
use translator::{DecodedX86Instruction, Translator};

/// How a run that was caught in a loop has ended.
pub struct CaughtRunEnd {
    /// The termination, or `None` if something may have seen the registers that the loop would have changed. The run
    /// then has to be repeated.
    pub termination: Option<ProgramTermination>,
}

/// Takes the run to its end if its current thread stays in a loop until the run has executed `limit` instructions.
/// Otherwise returns `None`, after at most one instruction.
pub fn finish_if_caught(
    run: &mut ExactModeRun,
    translator: &mut Translator,
    limit: u64,
) -> Result<Option<CaughtRunEnd>> {
    // A run with `--timeout` has no limit, and has to take that time.
    if limit == u64::MAX || run.has_armed_fault() || !run.kernel.tasks.can_current_thread_run() {
        return Ok(None);
    }
    // A branch can be predicted only from a comparison that is yet to come.
    if DecodedX86Instruction::decode_next(&run.tracee)?.is_conditional_branch()
        && run.instructions() < limit
        && let ExactRunStopReason::Ended(termination) = run.step_over(translator)?
    {
        return Ok(Some(CaughtRunEnd { termination: Some(termination) }));
    }
    if !translator.skip_endless_loop(&run.tracee, &mut run.translator_state, limit) {
        return Ok(None);
    }
    let signals = run.signals_handled;
    let termination = run.finish_translated(translator, limit)?;
    let has_lost_code = run.translator_state.skipped_loop.is_some_and(|skipped| skipped.has_lost_code);
    Ok(Some(CaughtRunEnd { termination: (run.signals_handled == signals && !has_lost_code).then_some(termination) }))
}
