//! Finds the anomalies and the dependencies on one list. Its longest read gives the order of its versions.

use super::history::{RecordedStepAction, StepIndex};
use super::key::{IndexedWrite, KeyAnomaly, KeyFindingsSink, KeySteps};
use crate::anomaly::DependencyKind;
use crate::level::TransactionOrdering;
use rustc_hash::FxHashMap;

/// One of the longest reads of a key, with the append of each element and the first flaw of each kind. A shorter read
/// has a flaw if it is longer than the flaw's position.
#[derive(Default)]
struct ObservedList {
    appends: Vec<Option<IndexedWrite>>,
    /// The first position of each element.
    positions: FxHashMap<i64, usize>,
    garbage: Option<usize>,
    duplicate: Option<usize>,
    aborted: Option<(usize, StepIndex)>,
    out_of_order: Option<(usize, [StepIndex; 2])>,
}

impl ObservedList {
    fn new(key: &KeySteps, elements: &[i64]) -> Self {
        let mut list = Self { appends: Vec::with_capacity(elements.len()), ..Self::default() };
        list.positions.reserve(elements.len());
        for (position, element) in elements.iter().enumerate() {
            let is_first = *list.positions.entry(*element).or_insert(position) == position;
            let append = key.writes.get(element).copied();
            match append {
                None => list.garbage = list.garbage.or(Some(position)),
                Some(_) if !is_first => list.duplicate = list.duplicate.or(Some(position)),
                Some(IndexedWrite { step, has_failed: true, .. }) => {
                    list.aborted = list.aborted.or(Some((position, step)))
                }
                Some(IndexedWrite { step, previous: Some(previous), .. })
                    if !list.positions.contains_key(&key.history.values(previous)[0]) =>
                {
                    list.out_of_order = list.out_of_order.or(Some((position, [previous, step])));
                }
                Some(_) => {}
            }
            list.appends.push(append.filter(|append| is_first && !append.has_failed));
        }
        list
    }

    fn check_read(&self, read: StepIndex, elements: &[i64], sink: &mut impl KeyFindingsSink) {
        let is_read = |position: &usize| *position < elements.len();
        if let Some(position) = self.garbage.filter(is_read) {
            sink.anomaly(KeyAnomaly::GarbageRead { read, value: elements[position] });
        }
        if let Some(position) = self.duplicate.filter(is_read) {
            sink.anomaly(KeyAnomaly::DuplicateElements { read, value: elements[position] });
        }
        if let Some((_, write)) = self.aborted.filter(|(position, _)| is_read(position)) {
            sink.anomaly(KeyAnomaly::AbortedRead { read, write });
        }
        if let Some((_, appends)) = self.out_of_order.filter(|(position, _)| is_read(position)) {
            sink.anomaly(KeyAnomaly::AppendsOutOfOrder { read, appends });
        }
    }
}

/// The index of the list that a read shares, or `None` for a write.
fn list_index(key: &KeySteps, step: StepIndex) -> Option<usize> {
    match key.history.step(step).action {
        RecordedStepAction::ReadList { list, .. } => Some(list as usize),
        _ => None,
    }
}

/// Analyses one key. `is_committed` says which transactions are known to have taken effect.
pub(super) fn analyze(key: &KeySteps, is_committed: &[bool], sink: &mut impl KeyFindingsSink) {
    let history = key.history;
    let Some(longest_read) = key.reads().max_by_key(|&read| history.values(read).len()) else { return };
    let recorded_lists = &history.keys[history.step(longest_read).key as usize].lists;
    let lists: Vec<_> = recorded_lists.iter().map(|elements| ObservedList::new(key, elements)).collect();
    let longest = &lists[list_index(key, longest_read).unwrap_or_default()];

    // These are the reads that agree with the longest, and so have a place in its order of versions.
    let mut ordered_reads = Vec::new();
    let mut contradiction = None;
    for read in key.reads() {
        let elements = history.values(read);
        lists[list_index(key, read).unwrap_or_default()].check_read(read, elements, sink);
        let differs = |(one, other): (&i64, &i64)| one != other;
        let difference = || elements.iter().zip(history.values(longest_read)).position(differs);
        match if lists.len() > 1 { difference() } else { None } {
            Some(position) => contradiction = contradiction.or(Some((read, position))),
            None => ordered_reads.push(read),
        }
    }
    if let Some((read, position)) = contradiction {
        sink.anomaly(KeyAnomaly::ContradictoryReads { reads: [read, longest_read], position });
    }
    if let Some((position, failed)) = longest.aborted
        && let Some(committed) =
            longest.appends[position..].iter().flatten().find(|it| history.span_of(it.step).is_ok())
    {
        sink.anomaly(KeyAnomaly::DirtyUpdate { read: longest_read, failed, committed: committed.step });
    }
    for own_steps in key.by_transaction().filter(|own_steps| own_steps.len() > 1) {
        check_transaction(key, &lists, own_steps, sink);
    }
    key.check_observed_writes(sink);
    key.check_lost_updates(sink);

    // An append that no read has comes after all that one has. That says little if reads contradict each other.
    let is_unread = |&step: &StepIndex| {
        history.is_write(step)
            && is_committed[history.owner(step) as usize]
            && !longest.positions.contains_key(&history.values(step)[0])
    };
    let unread: Vec<_> = key.steps.iter().copied().filter(is_unread).filter(|_| contradiction.is_none()).collect();
    add_version_order(key, longest, &ordered_reads, &unread, sink);
}

/// Checks the reads of one transaction against its own steps on the key.
fn check_transaction(key: &KeySteps, lists: &[ObservedList], own_steps: &[StepIndex], sink: &mut impl KeyFindingsSink) {
    let history = key.history;
    let mut latest_read = None;
    let mut appended = Vec::new();
    for (index, &step) in own_steps.iter().enumerate() {
        let elements = history.values(step);
        let Some(list) = list_index(key, step) else {
            appended.extend_from_slice(elements);
            continue;
        };
        match (elements.strip_suffix(&appended[..]), latest_read) {
            (None, _) => sink.anomaly(KeyAnomaly::Internal { earlier: own_steps[index - 1], read: step }),
            (Some(start), Some(earlier)) if start != history.values(earlier) => {
                sink.anomaly(KeyAnomaly::Internal { earlier, read: step });
            }
            _ => {}
        }
        let is_seen = |write: &&StepIndex| {
            let position = || lists[list].positions.get(&history.values(**write)[0]);
            history.is_write(**write) && position().is_some_and(|&position| position < elements.len())
        };
        if let Some(&write) = own_steps[index..].iter().find(is_seen) {
            sink.anomaly(KeyAnomaly::FutureRead { read: step, write });
        }
        latest_read = Some(step);
        appended.clear();
    }
}

/// Reports the write-write and read-write dependencies that follow from the order of the key's versions.
fn add_version_order(
    key: &KeySteps,
    longest: &ObservedList,
    reads: &[StepIndex],
    unread: &[StepIndex],
    sink: &mut impl KeyFindingsSink,
) {
    let history = key.history;
    let appends = longest.appends.iter().enumerate();
    let versions: Vec<_> = appends.filter_map(|(position, append)| Some((position, (*append)?.step))).collect();
    for pair in versions.windows(2) {
        sink.dependency(DependencyKind::WriteWrite, pair[0].1, pair[1].1);
    }
    if let Some(&(_, last)) = versions.last() {
        sink.dependencies(DependencyKind::WriteWrite, TransactionOrdering::None, &[last], unread);
    }
    let mut latest_reads = Vec::new();
    for &read in reads {
        let length = history.values(read).len();
        let next = versions.partition_point(|&(position, _)| position < length);
        // The write-write dependency says more than a read of one's own append does.
        if next > 0 && history.owner(versions[next - 1].1) == history.owner(read) {
            continue;
        }
        match versions.get(next) {
            Some(&(_, append)) => sink.dependency(DependencyKind::ReadWrite, read, append),
            None => latest_reads.push(read),
        }
    }
    sink.dependencies(DependencyKind::ReadWrite, TransactionOrdering::None, &latest_reads, unread);
}
