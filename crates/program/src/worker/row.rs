//! Fills the columns of a campaign's row from the typed facts about a fault and about the end of its run.

use linux::process::signal_name;
use models::{FaultDetails, FaultLabel, FaultModelName, MemoryArea};
use results::{InjectionModel, InjectionOutcome, InjectionRecord, MemoryRegion};
use tracer::run::Termination;

/// Starts the row of a fault, with the outcome `not_injected`. `campaign_model` is the model that planned the fault.
pub fn new_row(id: u64, campaign_model: FaultModelName, label: FaultLabel) -> InjectionRecord {
    let FaultLabel { fault, model, kind, odc, call, path, level, details } = label;
    let FaultDetails { register, bit, memory_address, area, variable, opcode } = details;
    InjectionRecord {
        id,
        model: stored_model(model.unwrap_or(campaign_model)),
        fault,
        kind,
        odc,
        call,
        path,
        level,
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

/// Records a run's outcome, and how the run ended.
pub fn set_outcome(row: &mut InjectionRecord, outcome: InjectionOutcome, termination: Termination) {
    row.outcome = outcome;
    row.ending = Some(termination.to_string());
    row.cause = (outcome == InjectionOutcome::Crash).then(|| termination.to_string());
    match termination {
        Termination::Exit(status) => row.exit_status = Some(status),
        Termination::Signal { number, .. } => row.signal = Some(signal_name(number)),
        Termination::Hang(_) | Termination::Unsupported(_) => {}
    }
}

fn stored_model(model: FaultModelName) -> InjectionModel {
    match model {
        FaultModelName::Reg => InjectionModel::Reg,
        FaultModelName::Mem => InjectionModel::Mem,
        FaultModelName::Code => InjectionModel::Code,
        FaultModelName::Bus => InjectionModel::Bus,
        FaultModelName::Syscall => InjectionModel::Syscall,
        FaultModelName::Param => InjectionModel::Param,
        FaultModelName::Call => InjectionModel::Call,
        FaultModelName::Mutate => InjectionModel::Mutate,
        FaultModelName::Resource => InjectionModel::Resource,
        FaultModelName::List => InjectionModel::List,
    }
}

fn stored_region(area: MemoryArea) -> MemoryRegion {
    match area {
        MemoryArea::Stack => MemoryRegion::Stack,
        MemoryArea::Heap => MemoryRegion::Heap,
        MemoryArea::Static => MemoryRegion::Static,
        MemoryArea::JavaHeap => MemoryRegion::JavaHeap,
    }
}
