//! Describes what each thread of a deadlocked run waits in.

use anyhow::Result;
use stacks::{StackReader, Symbolizer};
use tracer::objects::ElfCache;
use tracer::run::{ExactModeRun, HangReason, InspectedThread, ProgramTermination};

/// The most threads that are described.
const MAX_THREADS: usize = 32;

/// Returns a sentence with the call stack of each thread, if a run has ended in a deadlock.
pub fn describe_threads(
    run: &mut ExactModeRun,
    termination: ProgramTermination,
    objects: &ElfCache,
) -> Result<Vec<String>> {
    if termination != ProgramTermination::Hang(HangReason::Deadlock) {
        return Ok(Vec::new());
    }
    let mut symbolizer = Symbolizer::new(objects);
    let mut sentences = Vec::new();
    run.inspect_threads(|InspectedThread { number, program, blocked_in, tracee, .. }| {
        if sentences.len() < MAX_THREADS {
            let call = blocked_in.and_then(|call| syscalls::Sysno::new(call as usize));
            let state = call.map_or("is suspended".into(), |call| format!("waits in {}", call.name()));
            let backtrace = symbolizer.stack(&StackReader::new(objects).read(tracee)?).backtrace();
            let frames: Vec<_> = backtrace.lines().collect();
            sentences.push(format!("thread {number} of {program} {state}: {}", frames.join(" < ")));
        }
        Ok(())
    })?;
    Ok(sentences)
}
