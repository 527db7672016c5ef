//! The order in which a sweep of calls spends a limited number of faults, and the share of the calls that it covers.

use crate::{EnumeratedProgramFault, FaultModelName, SeededRng};
use rustc_hash::FxHashSet;
use stacks::SymbolizedStack;
use std::path::Path;

/// The directories whose files belong to the system, unless they are in the program's working directory.
const SYSTEM_DIRECTORIES: [&str; 8] = ["/usr", "/lib", "/lib64", "/etc", "/opt", "/proc", "/sys", "/dev"];
/// The files under `/dev` that hold the user's data.
const USER_DEVICES: [&str; 3] = ["/dev/stdin", "/dev/stdout", "/dev/shm"];
/// The start of the directory in which every Java process keeps its performance counters.
const JAVA_COUNTERS: &str = "/tmp/hsperfdata_";

/// The order in which calls get their faults when `-n` allows fewer than there are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum SweepPriority {
    /// A call on one of the user's files, sockets or pipes.
    UserFile,
    /// Any other call that the program's own code makes.
    UserCode,
    /// A call with which a runtime starts, loads code or looks after itself.
    Runtime,
}

impl SweepPriority {
    pub const ALL: [Self; 3] = [Self::UserFile, Self::UserCode, Self::Runtime];

    /// Ranks a call by its stack and its file. `changes_file` says whether the call writes, and `directory` is the
    /// program's working directory.
    pub fn of_call(stack: &SymbolizedStack, file: Option<&Path>, changes_file: bool, directory: &Path) -> Self {
        let is_local = file.is_some_and(|file| file.starts_with(directory) && directory.parent().is_some());
        let is_data = file.is_some_and(|file| {
            let is_under = |start: &&str| file.starts_with(start);
            let is_system = SYSTEM_DIRECTORIES.iter().any(is_under) && !USER_DEVICES.iter().any(is_under);
            (is_local || !is_system) && !file.to_string_lossy().starts_with(JAVA_COUNTERS)
        });
        let has_own_code = stack.own_frames().next().is_some();
        match () {
            () if stack.is_loading_code() => Self::Runtime,
            () if has_own_code && is_data => Self::UserFile,
            () if has_own_code => Self::UserCode,
            // A thread pool, a shell or the flush at exit works on the user's files without a frame of the user's.
            () if is_data && changes_file && file.is_some_and(Path::is_absolute) => Self::UserFile,
            () if is_local || file == Some(Path::new("/dev/stdin")) => Self::UserCode,
            () => Self::Runtime,
        }
    }
}

/// The size of one model's sweep of a golden run.
#[derive(Clone, Copy, Default)]
pub struct SweepTotals {
    /// The number of calls that the model could fault.
    pub calls: usize,
    /// The number of distinct pairs of calling code and file among those calls.
    pub sites: usize,
    /// The number of faults that the sampled calls have.
    pub faults: usize,
}

/// The place of one fault in its model's sweep.
#[derive(Clone, Copy)]
pub struct SweepPosition {
    pub priority: SweepPriority,
    /// A number that the faults of one call share.
    pub call: usize,
    /// A number that the faults of one pair of calling code and file share.
    pub site: usize,
    pub totals: SweepTotals,
}

/// Draws `count` of a model's listed faults, and returns them in the order of the list. With `by_priority`, the faults
/// of a sweep are drawn in the order of [`SweepPriority`].
pub fn draw_listed_faults(
    faults: Vec<EnumeratedProgramFault>,
    count: usize,
    by_priority: bool,
    rng: &mut SeededRng,
) -> Vec<EnumeratedProgramFault> {
    let mut chosen = Vec::new();
    let mut rest: Vec<_> = faults.into_iter().enumerate().collect();
    for priority in SweepPriority::ALL {
        let is_due = |(_, listed): &mut (usize, EnumeratedProgramFault)| {
            !by_priority || listed.fault.label.sweep.is_none_or(|position| position.priority == priority)
        };
        let due = rest.extract_if(.., is_due).collect();
        chosen.extend(rng.sample(due, count - chosen.len()));
    }
    chosen.sort_by_key(|(position, _)| *position);
    chosen.into_iter().map(|(_, fault)| fault).collect()
}

/// Says what share of a model's sweep the chosen faults cover. Returns `None` if they cover all of it, or if the model
/// makes no sweep.
pub fn describe_sample(model: FaultModelName, chosen: &[&EnumeratedProgramFault]) -> Option<String> {
    let later = chosen.iter().flat_map(|listed| listed.fault.action.later_faults()).map(|later| &later.fault);
    let faults = chosen.iter().map(|listed| &listed.fault).chain(later);
    let positions: Vec<_> = faults.filter_map(|fault| fault.label.sweep).collect();
    let totals = positions.first()?.totals;
    let count = |number: fn(&SweepPosition) -> usize| positions.iter().map(number).collect::<FxHashSet<_>>().len();
    let (calls, sites) = (count(|position| position.call), count(|position| position.site));
    if positions.len() > chosen.len() {
        let (model, runs) = (model.name(), chosen.len());
        return Some(format!(
            "The {model} sweep drew {runs} combinations of faults, among {calls} of {} calls. No other was tested.",
            totals.calls
        ));
    }
    if calls == totals.calls && positions.len() == totals.faults {
        return None;
    }
    // The share is rounded down, so that a sample never shows as 100%.
    let share = (1000 * calls / totals.calls) as f64 / 10.0;
    let ways = match positions.len() < totals.faults {
        true => format!(", with {} of {} listed faults", positions.len(), totals.faults),
        false => String::new(),
    };
    Some(format!(
        "The {} sweep sampled {calls} of {} calls ({share:.1}%), at {sites} of {} call sites by code and file{ways}. \
         The rest was not tested; a larger -n takes more.",
        model.name(),
        totals.calls,
        totals.sites,
    ))
}
