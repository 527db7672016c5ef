//! Puts a crash state into words, and lists the calls that a report draws for it.

use crate::blame::CrashBlame;
use crate::recorded_run::{RecordedRun, STORE_CALL, changed_file};
use disk::{CrashState, DiskOperation, Loss, LostOperation};
use results::{CallPersistence, CrashStateCall};
use std::collections::BTreeSet;

/// The most calls that are drawn for one state.
const MAX_DRAWN_CALLS: usize = 14;
const REPLACE_ADVICE: &str = "write a new file, fsync it, and rename it over the old one";

fn place_clause(run: &RecordedRun, index: usize) -> String {
    run.place(index).and_then(|place| place.label()).map(|place| format!(" at {place}")).unwrap_or_default()
}

/// Names a call with its place, as in `rename(sum.new, sum) at careful.c:10`.
fn call_at(run: &RecordedRun, index: usize) -> String {
    let (call, place) = (&run.calls[index], place_clause(run, index));
    match run.operation(index) {
        DiskOperation::Print => format!("the {call}{place}"),
        _ if call.name == STORE_CALL => format!("a store to {} (mapped{place})", call.path()),
        _ => format!("{call}{place}"),
    }
}

/// Says what has to be synced for the operation at `index` to be on the disk before the one at `later`.
fn sync_advice(run: &RecordedRun, index: usize, later: usize) -> String {
    let call = &run.calls[index];
    let operation = run.operation(index);
    if call.name == STORE_CALL {
        "msync the mapping first".into()
    } else if changed_file(operation).is_none() && !matches!(operation, DiskOperation::SetMode { .. }) {
        format!("fsync {} first", call.directory())
    } else if run.calls[later].paths.iter().all(|path| path != call.path()) && !run.calls[later].paths.is_empty() {
        format!("fsync {} first", call.path())
    } else {
        "fsync the file first".into()
    }
}

fn atomicity_advice(run: &RecordedRun, opens: usize, closes: usize) -> &'static str {
    let completes_file = changed_file(run.operation(closes)).is_some();
    match run.operation(opens) {
        DiskOperation::Rename { .. } if completes_file => {
            "flush and fsync the new file before it takes the old one's place"
        }
        DiskOperation::Remove { .. } if completes_file => {
            "remove the old data only when its replacement is complete and synced"
        }
        DiskOperation::Remove { .. } => "rename the new file over the old one, which is atomic",
        DiskOperation::Truncate { .. } => REPLACE_ADVICE,
        _ => "make the change in one step, with a rename or a journal",
    }
}

/// Says which calls are to blame for a bad state, and how to mend the program. `event` names the crash, as in `a kill`.
pub fn explain(run: &RecordedRun, blame: CrashBlame, event: &str) -> String {
    let at = |index| call_at(run, index);
    let [first, last] = blame.operations();
    let stores = &run.calls[first..=last.max(first)];
    if stores[0].name == STORE_CALL && last > first && stores[1..].iter().all(|call| call.is_unordered) {
        let (path, place) = (stores[0].path(), place_clause(run, first));
        return format!(
            "the stores to {path}, mapped{place}, can reach the disk in any order; {REPLACE_ADVICE}, or keep a journal"
        );
    }
    match blame {
        CrashBlame::NotAtomic { opens, closes } => {
            format!(
                "{event} can come after {} and before {}; {}",
                at(opens),
                at(closes),
                atomicity_advice(run, opens, closes)
            )
        }
        CrashBlame::Torn(lost) => {
            format!("{} can reach the disk in part; {REPLACE_ADVICE}, or keep a journal", at(lost.index))
        }
        CrashBlame::Reordered { lost, later } => {
            let file = changed_file(run.operation(later));
            let advice = match file.is_some() && file == changed_file(run.operation(lost.index)) {
                true => format!("fsync between them if their order is enough, or else {REPLACE_ADVICE}"),
                false => sync_advice(run, lost.index, later),
            };
            format!("{} can reach the disk before {}; {advice}", at(later), at(lost.index))
        }
        CrashBlame::Acknowledged { lost, acknowledgement } => {
            format!(
                "{} can still be lost after {}; {}",
                at(lost.index),
                at(acknowledgement),
                sync_advice(run, lost.index, acknowledgement)
            )
        }
        CrashBlame::Locked(index) => {
            format!("{event} can leave the lock that {} makes; use flock, which ends with its process", at(index))
        }
    }
}

/// Describes a state that is no finding by its crash point and its losses.
pub fn summarize(run: &RecordedRun, state: &CrashState, losses: &[LostOperation], event: &str) -> String {
    let moment = match state.crash_point.checked_sub(1) {
        Some(last) => format!("{event} after {} (call {})", call_at(run, last), last + 1),
        None => format!("{event} before any change"),
    };
    let Some(first) = losses.iter().find(|lost| lost.is_cause).or(losses.first()) else { return moment };
    let part = if first.loss == Loss::Whole { "" } else { "a part of " };
    let others = if losses.len() > 1 { format!(" and {} more", losses.len() - 1) } else { String::new() };
    format!("{moment}, which loses {part}{} (call {}){others}", run.calls[first.index], first.index + 1)
}

/// Classifies a state for the `kind` column.
pub fn kind_of(losses: &[LostOperation]) -> &'static str {
    match losses {
        [] => "in order",
        _ if losses.iter().any(|lost| lost.loss != Loss::Whole) => "torn",
        _ => "reordered",
    }
}

/// Lists the calls that matter most to a state, with how much of each has reached the disk.
pub fn draw_calls(
    run: &RecordedRun,
    state: &CrashState,
    losses: &[LostOperation],
    blame: Option<CrashBlame>,
) -> Vec<CrashStateCall> {
    let blamed: Vec<_> = blame.into_iter().flat_map(CrashBlame::operations).collect();
    let anchors: Vec<_> = blamed.iter().copied().chain([state.crash_point.saturating_sub(1)]).collect();
    let causes = losses.iter().filter(|lost| lost.is_cause).map(|lost| lost.index).take(MAX_DRAWN_CALLS / 4);
    let neighbours = (1..MAX_DRAWN_CALLS).flat_map(|distance| {
        anchors.iter().flat_map(move |&anchor| [anchor.saturating_sub(distance), anchor + distance])
    });
    let mut shown = BTreeSet::new();
    for index in anchors.iter().copied().chain(causes).chain(neighbours).filter(|&index| index < run.end()) {
        if shown.len() < MAX_DRAWN_CALLS {
            shown.insert(index);
        }
    }
    let draw = |index: usize| {
        let loss = losses.binary_search_by_key(&index, |lost| lost.index).ok().map(|position| losses[position].loss);
        let persistence = match (loss, run.operation(index)) {
            _ if index >= state.crash_point => CallPersistence::NotMade,
            (_, DiskOperation::Print | DiskOperation::Sync(_)) => CallPersistence::Returned,
            (None, _) => CallPersistence::OnDisk,
            (Some(Loss::Whole), _) => CallPersistence::Lost,
            (Some(Loss::Torn | Loss::Data), _) => CallPersistence::Torn,
        };
        CrashStateCall {
            number: index + 1,
            call: run.calls[index].to_string(),
            place: run.place(index).and_then(|place| place.label()),
            persistence,
            is_blamed: blamed.contains(&index),
        }
    };
    shown.into_iter().map(draw).collect()
}
