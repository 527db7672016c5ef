//! Describes what each thread of a deadlocked run waits for, and who holds that.

use anyhow::Result;
use linux::maps;
use linux::tracee::Tracee;
use models::VariableOffset;
use stacks::{StackReader, Symbolizer};
use tracer::objects::ElfCache;
use tracer::run::{AwaitedResource, ExactModeRun, HangReason, InspectedThread, ProgramTermination};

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
    let alive: Vec<_> = run.kernel.tasks.threads().map(|thread| thread.number()).collect();
    let mut symbolizer = Symbolizer::new(objects);
    let mut sentences = Vec::new();
    run.inspect_threads(|InspectedThread { number, program, blocked_in, awaited, tracee, .. }| {
        if sentences.len() < MAX_THREADS {
            let call = blocked_in.and_then(|call| syscalls::Sysno::new(call as usize));
            let state = call.map_or("is suspended".into(), |call| format!("waits in {}", call.name()));
            let resource = describe_resource(awaited, tracee, &alive, objects)?;
            let backtrace = symbolizer.stack(&StackReader::new(objects).read(tracee)?).backtrace();
            let frames: Vec<_> = backtrace.lines().collect();
            sentences.push(format!("thread {number} of {program} {state}{resource}: {}", frames.join(" < ")));
        }
        Ok(())
    })?;
    Ok(sentences)
}

/// Returns the words that follow "waits". `alive` has the numbers of the threads that have not ended.
fn describe_resource(awaited: AwaitedResource, tracee: &Tracee, alive: &[u32], objects: &ElfCache) -> Result<String> {
    let loaded = objects.all_loaded(&maps::read(tracee.pid())?);
    let variable_at = |address| {
        let VariableOffset { name, offset } = VariableOffset::find(address, &loaded)?;
        Some(if offset == 0 { name } else { format!("{name}+{offset}") })
    };
    Ok(match awaited {
        AwaitedResource::Mutex { address, holder } => {
            let name = variable_at(address).unwrap_or(format!("at {address:#x}"));
            let holds = if alive.contains(&holder) { "holds" } else { "held when it ended" };
            format!(" for the mutex {name}, which thread {holder} {holds}")
        }
        AwaitedResource::Futex { address } => {
            variable_at(address).map(|name| format!(" on {name}")).unwrap_or_default()
        }
        AwaitedResource::EndOfThread(thread) => format!(" for thread {thread} to end"),
        AwaitedResource::EndOfChild | AwaitedResource::Unknown => String::new(),
    })
}
