//! Tells a shrunk schedule in source lines: a sentence for each forced switch, and the steps that a report draws.

use super::steps::{ObservedStep, StepAction, StepKind};
use results::{InjectionRecord, InterleavingStep, InterleavingStepRole, ShrunkInterleaving};
use std::collections::BTreeSet;
use std::path::Path;

/// The most forced switches that are told. They are the last ones, which are nearest to the failure.
const MAX_TOLD_SWITCHES: usize = 8;
/// A run with more steps than this is drawn only around those that matter.
const MAX_STEPS_IN_FULL: usize = 24;
/// How many of a stopped thread's events are searched for an earlier one on the same word or file.
const EARLIER_EVENTS: usize = 4;
/// How many steps at the end of a run are always drawn.
const FINAL_STEPS: usize = 3;

/// A forced switch with the steps around it, by their positions in the run.
struct ForcedSwitch {
    stop: usize,
    /// The event of the stopped thread after which it was stopped.
    earlier: Option<usize>,
    /// The step of another thread in between that matters most.
    intruder: Option<usize>,
    /// The step with which the stopped thread goes on.
    resumed: Option<usize>,
}

impl ForcedSwitch {
    fn at(stop: usize, steps: &[ObservedStep]) -> Self {
        let stopped = &steps[stop];
        let object_of = |index: usize| steps[index].event.map(|event| event.object);
        let is_own_event =
            |&index: &usize| (steps[index].thread, steps[index].kind) == (stopped.thread, StepKind::Event);
        let mut recent = (0..stop).rev().filter(is_own_event).take(EARLIER_EVENTS);
        let earlier = recent.clone().find(|&index| object_of(index) == object_of(stop)).or(recent.next());
        let resumed = (stop..steps.len()).find(is_own_event);
        let significance = |&index: &usize| {
            let step = &steps[index];
            let is_on = |other: usize| step.event.is_some() && object_of(other) == object_of(index);
            let is_named = step.action != StepAction::Unnamed;
            let writes = step.event.is_some_and(|event| event.writes);
            let is_access = matches!(step.action, StepAction::Access { .. });
            let function_of = |step: &ObservedStep| step.frame.as_ref()?.function.clone();
            let is_in_same_function = function_of(step) == function_of(stopped);
            let is_related = is_named && (is_on(stop) || earlier.is_some_and(is_on));
            (
                is_related && is_access == matches!(stopped.action, StepAction::Access { .. }),
                is_access,
                writes && is_named,
                is_in_same_function,
                step.frame.is_some(),
            )
        };
        let is_other =
            |&index: &usize| steps[index].thread != stopped.thread && steps[index].kind != StepKind::ForcedSwitch;
        // Among equals the first is taken.
        let intruder = (stop..resumed.unwrap_or(steps.len())).rev().filter(is_other).max_by_key(significance);
        Self { stop, earlier, intruder, resumed }
    }

    fn sentence(&self, steps: &[ObservedStep]) -> String {
        let stopped = &steps[self.stop];
        let earlier = self.earlier.and_then(|index| noun(&steps[index]));
        let position = match (earlier, noun(stopped)) {
            (Some(earlier), Some(next)) => format!(" between {earlier} and {next}"),
            (None, Some(next)) => format!(" before {next}"),
            (_, None) => at_place(stopped),
        };
        let intrusion = self.intruder.map(|index| &steps[index]).map(|step| {
            let verb = match &step.action {
                StepAction::Access { writes: true, .. } => "wrote".into(),
                StepAction::Access { writes: false, .. } => "read".into(),
                StepAction::Call(call) if step.kind == StepKind::Event => format!("called {call}"),
                _ => "ran".into(),
            };
            format!(", and thread {} {verb}{}", step.thread, at_place(step))
        });
        format!("thread {} was stopped{position}{}", stopped.thread, intrusion.unwrap_or_default())
    }
}

/// Returns a step's source line as `bank.c:14`, or else its function.
fn place(step: &ObservedStep) -> Option<String> {
    let frame = step.frame.as_ref()?;
    Some(match (frame.file.as_deref().and_then(|file| Path::new(file).file_name()), frame.line) {
        (Some(file), Some(line)) => format!("{}:{line}", file.display()),
        (Some(file), None) => file.display().to_string(),
        (None, _) => frame.to_string(),
    })
}

fn at_place(step: &ObservedStep) -> String {
    place(step).map(|place| format!(" at {place}")).unwrap_or_default()
}

fn noun(step: &ObservedStep) -> Option<String> {
    let action = match &step.action {
        StepAction::Access { writes: true, .. } => "the write",
        StepAction::Access { writes: false, .. } => "the read",
        StepAction::Call(call) => call,
        StepAction::Unnamed => return None,
    };
    Some(format!("{action}{}", at_place(step)))
}

/// Says in a few words what happens in a step.
fn label(step: &ObservedStep) -> String {
    match (step.kind, &step.action) {
        (StepKind::Event, StepAction::Access { writes, variable }) => {
            format!("{} {}", if *writes { "writes" } else { "reads" }, variable.as_deref().unwrap_or("memory"))
        }
        (StepKind::Event | StepKind::FailedCall, StepAction::Call(call)) => call.clone(),
        (StepKind::Event | StepKind::FailedCall, _) => "runs".into(),
        (StepKind::ForcedSwitch, _) => "is stopped".into(),
        (StepKind::Blocked, _) => "waits".into(),
        (StepKind::SliceUsedUp, _) => "has used up its time slice".into(),
        (StepKind::Ended, _) => "ends".into(),
        (StepKind::TimePasses(time), _) => format!("{time:.1?} pass"),
        (StepKind::Termination(termination), _) => termination.to_string(),
    }
}

/// Says in which order the threads of a run without a forced switch have got to work.
fn describe_order(steps: &[ObservedStep]) -> String {
    let mut order = Vec::from_iter(steps.iter().map(|step| step.thread.to_string()));
    order.dedup();
    let omitted = if order.len() > MAX_TOLD_SWITCHES { "…, " } else { "" };
    let last = &order[order.len().saturating_sub(MAX_TOLD_SWITCHES)..];
    format!("no switch was forced, and the threads ran in the order {omitted}{}", last.join(", "))
}

/// Finds the last two events of different threads on one word or file, of which the later one writes.
fn last_conflict(steps: &[ObservedStep]) -> Option<[usize; 2]> {
    let is_named = |step: &ObservedStep| step.kind == StepKind::Event && step.action != StepAction::Unnamed;
    let events = || {
        (0..steps.len())
            .rev()
            .filter_map(|index| Some((index, steps[index].event.filter(|_| is_named(&steps[index]))?)))
    };
    events().filter(|(_, event)| event.writes && event.object != 0).find_map(|(later, event)| {
        let is_rival = |index: usize| index < later && steps[index].thread != steps[later].thread;
        Some([events().find(|&(index, other)| is_rival(index) && other.object == event.object)?.0, later])
    })
}

/// Explains the steps of a run that has this row.
pub fn explain(steps: &[ObservedStep], row: &InjectionRecord) -> ShrunkInterleaving {
    let positions_of = |kind| (0..steps.len()).filter(move |&index| steps[index].kind == kind);
    let forced_switches = positions_of(StepKind::ForcedSwitch).count();
    let told = positions_of(StepKind::ForcedSwitch).skip(forced_switches.saturating_sub(MAX_TOLD_SWITCHES));
    let switches: Vec<_> = told.map(|stop| ForcedSwitch::at(stop, steps)).collect();
    let mut sentences: Vec<_> = switches.iter().map(|switch| switch.sentence(steps)).collect();
    let conflict = switches.is_empty().then(|| last_conflict(steps)).flatten();
    if switches.is_empty() {
        sentences.push(describe_order(steps));
    }
    sentences.extend(conflict.and_then(|pair| {
        let [first, second] =
            pair.map(|index| Some(format!("{} in thread {}", noun(&steps[index])?, steps[index].thread)));
        Some(format!("{} came before {}", first?, second?))
    }));

    let mut involved = BTreeSet::from_iter(positions_of(StepKind::FailedCall));
    involved.extend(switches.iter().flat_map(|switch| [switch.earlier, switch.intruder, switch.resumed]).flatten());
    involved.extend(conflict.into_iter().flatten());
    let is_drawn = |&index: &usize| {
        let is_near = |other: usize| index.abs_diff(other) <= 1;
        steps.len() <= MAX_STEPS_IN_FULL
            || index + FINAL_STEPS >= steps.len()
            || involved.iter().any(|&other| is_near(other) && steps[other].thread == steps[index].thread)
            || switches.iter().any(|switch| is_near(switch.stop))
    };
    let mut drawn: Vec<InterleavingStep> = Vec::new();
    let mut next = 0;
    for index in (0..steps.len()).filter(is_drawn) {
        let step = &steps[index];
        let role = match step.kind {
            StepKind::ForcedSwitch => InterleavingStepRole::ForcedSwitch,
            StepKind::Termination(_) | StepKind::FailedCall => InterleavingStepRole::Failure,
            _ if involved.contains(&index) => InterleavingStepRole::Involved,
            _ => InterleavingStepRole::Context,
        };
        let skipped = index - std::mem::replace(&mut next, index + 1);
        drawn.push(InterleavingStep { thread: step.thread, action: label(step), place: place(step), role, skipped });
    }
    drawn.dedup();

    // A crash has a line of its own. Any other finding is shown at its deciding switch.
    let frame = switches.last().filter(|_| row.signal.is_none()).and_then(|switch| steps[switch.stop].frame.as_ref());
    ShrunkInterleaving {
        forced_switches,
        sentences,
        steps: drawn,
        function: frame.and_then(|frame| frame.function.as_deref()).map(String::from),
        file: frame.and_then(|frame| frame.file.as_deref()).map(String::from),
        line: frame.and_then(|frame| frame.line),
    }
}
