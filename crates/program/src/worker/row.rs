//! Fills the columns of a campaign's row from the typed facts about a fault and about the end of its run.

use linux::process::signal_name;
use models::{FaultDescriptionColumns, FaultHitLocation, FaultModelName, MemoryArea};
use results::{InjectionOutcome, InjectionRecord, MemoryRegionKind, RecordedFaultModelKind};
use tracer::hook::CallingThread;
use tracer::run::ProgramTermination;

/// Starts the row of a fault, with the outcome `not_injected`. `campaign_model` is the model that planned the fault.
pub fn new_row(id: u64, campaign_model: FaultModelName, label: FaultDescriptionColumns) -> InjectionRecord {
    let FaultDescriptionColumns { fault, model, kind, odc, call, path, level, site, sweep: _, details } = label;
    let fallback = site.as_ref().and_then(|site| site.fallback.clone());
    let FaultHitLocation { register, bit, memory_address, area, variable, opcode } = details;
    InjectionRecord {
        id,
        model: stored_model(model.unwrap_or(campaign_model)),
        fault,
        kind,
        odc,
        call,
        path,
        level,
        site: site.map(|site| site.name),
        function: fallback.as_ref().and_then(|position| position.function.as_deref()).map(String::from),
        file: fallback.as_ref().map(|position| position.file.to_string()),
        line: fallback.and_then(|position| position.line),
        register,
        bit,
        memory_address,
        region: area.map(stored_region),
        variable_offset: variable.as_ref().map(|variable| variable.offset),
        variable: variable.map(|variable| variable.name),
        opcode,
        ..InjectionRecord::default()
    }
}

/// Records the thread and the process that get a fault. `program` is the file name of the process's executable.
pub fn set_task(row: &mut InjectionRecord, thread: CallingThread, program: String) {
    row.thread = Some(thread.number);
    row.process = Some(thread.process_number);
    row.program = Some(program);
}

/// Records a run's outcome, and how the run ended.
pub fn set_outcome(row: &mut InjectionRecord, outcome: InjectionOutcome, termination: ProgramTermination) {
    row.outcome = outcome;
    row.ending = Some(termination.to_string());
    row.cause = (outcome == InjectionOutcome::Crash).then(|| termination.to_string());
    match termination {
        ProgramTermination::Exit(status) => row.exit_status = Some(status),
        ProgramTermination::Signal { number, .. } => row.signal = Some(signal_name(number)),
        ProgramTermination::Hang(_) | ProgramTermination::Unsupported(_) | ProgramTermination::Spins => {}
    }
}

fn stored_model(model: FaultModelName) -> RecordedFaultModelKind {
    match model {
        FaultModelName::Reg => RecordedFaultModelKind::Reg,
        FaultModelName::Mem => RecordedFaultModelKind::Mem,
        FaultModelName::Code => RecordedFaultModelKind::Code,
        FaultModelName::Bus => RecordedFaultModelKind::Bus,
        FaultModelName::Skip => RecordedFaultModelKind::Skip,
        FaultModelName::Syscall => RecordedFaultModelKind::Syscall,
        FaultModelName::Param => RecordedFaultModelKind::Param,
        FaultModelName::Call => RecordedFaultModelKind::Call,
        FaultModelName::Mutate => RecordedFaultModelKind::Mutate,
        FaultModelName::Resource => RecordedFaultModelKind::Resource,
        FaultModelName::Kill => RecordedFaultModelKind::Kill,
        FaultModelName::PowerLoss => RecordedFaultModelKind::PowerLoss,
        FaultModelName::Schedule => RecordedFaultModelKind::Schedule,
        FaultModelName::List => RecordedFaultModelKind::List,
    }
}

fn stored_region(area: MemoryArea) -> MemoryRegionKind {
    match area {
        MemoryArea::Stack => MemoryRegionKind::Stack,
        MemoryArea::Heap => MemoryRegionKind::Heap,
        MemoryArea::Static => MemoryRegionKind::Static,
        MemoryArea::JavaHeap => MemoryRegionKind::JavaHeap,
    }
}
