//! The columns of the `injections` view that a campaign's statistics and charts are made from.

use anyhow::Result;
use results::{HexAddress, InjectionOutcome, MemoryRegionKind, RecordedFaultModelKind, ResultsFile};
use serde::Deserialize;

const OUTCOME_COLUMNS: &str =
    "id, model, kind, odc, outcome, leaked, damaged, latency, mechanism, call, object, function, file, line, address";
const MAP_COLUMNS: &str = "register, iif(model = 'reg', bit, NULL) AS bit, region, memory_address, variable";

/// Which of the columns for a campaign's charts a pass over its faults reads. The others read as `None`, which saves
/// much time on a format-1 file, where each of them is parsed out of a sentence.
#[derive(Clone, Copy)]
pub enum ChartColumnSelection {
    /// Neither the time of a fault nor the register or memory that it hit.
    Skipped,
    /// The columns for charts whose time axis counts instructions.
    ByInstruction,
    /// The columns for charts whose time axis is the clock's.
    ByClock,
}

impl ChartColumnSelection {
    fn sql(self) -> String {
        match self {
            Self::Skipped => "NULL AS instruction, NULL AS time_s, NULL AS variable_offset, NULL AS register, \
                NULL AS bit, NULL AS region, NULL AS memory_address, NULL AS variable"
                .into(),
            Self::ByInstruction => format!("instruction, NULL AS time_s, NULL AS variable_offset, {MAP_COLUMNS}"),
            Self::ByClock => format!("NULL AS instruction, time_s, variable_offset, {MAP_COLUMNS}"),
        }
    }
}

/// One fault of a campaign with its outcome, time and location, borrowed from a running query.
#[derive(Default, Deserialize)]
pub struct InjectionRow<'a> {
    pub id: u64,
    pub model: RecordedFaultModelKind,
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
    /// The lowest of the faulted bits of `register`.
    pub bit: Option<u64>,
    pub region: Option<MemoryRegionKind>,
    pub memory_address: Option<HexAddress>,
    pub variable: Option<&'a str>,
    pub variable_offset: Option<u64>,
}

/// Passes each fault of the campaign to `visit`, in the order of their ids.
pub fn for_each_injection(
    file: &ResultsFile,
    charts: ChartColumnSelection,
    mut visit: impl FnMut(&InjectionRow),
) -> Result<()> {
    file.for_each_row(&format!("SELECT {OUTCOME_COLUMNS}, {} FROM injections", charts.sql()), |row| {
        visit(&row.read()?);
        Ok(())
    })
}
