//! The columns of the `injections` view that a campaign's statistics and charts are made from.

use anyhow::Result;
use results::{HexAddress, InjectionModel, InjectionOutcome, MemoryRegion, ResultsFile};
use serde::Deserialize;

const COLUMNS: &str = "id, model, kind, odc, outcome, leaked, damaged, latency, mechanism, cause, denied, call, object, \
    function, file, line, address, instruction, time_s, register, bit, region, memory_address, variable, \
    variable_offset";

/// One fault of a campaign with its outcome, time and location, borrowed from a running query.
#[derive(Default, Deserialize)]
pub struct InjectionRow<'a> {
    pub id: u64,
    pub model: InjectionModel,
    pub kind: Option<&'a str>,
    /// The type of a mutation in the Orthogonal Defect Classification.
    pub odc: Option<&'a str>,
    pub outcome: InjectionOutcome,
    pub leaked: bool,
    pub damaged: bool,
    /// The number of instructions from the fault to its detection.
    pub latency: Option<f64>,
    /// The check of the guard library that reported an error first.
    pub mechanism: Option<&'a str>,
    /// The cause of a crash, such as its signal.
    pub cause: Option<&'a str>,
    /// The process, thread or timer that the faulted program asked for and was refused.
    pub denied: Option<&'a str>,
    /// The system call or function that was faulted.
    pub call: Option<&'a str>,
    /// The executable or library that holds the faulted instruction.
    pub object: Option<&'a str>,
    pub function: Option<&'a str>,
    pub file: Option<&'a str>,
    pub line: Option<usize>,
    /// The address of the faulted instruction in `object`, in hexadecimal.
    pub address: Option<&'a str>,
    /// How many instructions ran before the fault, if they were counted.
    pub instruction: Option<f64>,
    /// The time into the run, for a fault that was injected by the clock.
    pub time_s: Option<f64>,
    pub register: Option<&'a str>,
    /// The lowest of the faulted bits.
    pub bit: Option<u64>,
    pub region: Option<MemoryRegion>,
    pub memory_address: Option<HexAddress>,
    pub variable: Option<&'a str>,
    pub variable_offset: Option<u64>,
}

/// Passes each fault of the campaign to `visit`, in the order of their ids.
pub fn for_each_injection(file: &ResultsFile, mut visit: impl FnMut(&InjectionRow)) -> Result<()> {
    file.for_each_row(&format!("SELECT {COLUMNS} FROM injections"), |row| {
        visit(&row.read()?);
        Ok(())
    })
}
