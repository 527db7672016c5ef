//! Finds the anomalies and the dependencies on one register.
//!
//! A read shows only the latest write, so the order of the versions is known only in part. Every level that forbids a
//! cycle with a read-write edge implies the orders that are inferred here, so none of them can cause a false alarm.

use super::history::StepIndex;
use super::key::{KeyAnomaly, KeyFindingsSink, KeySteps};
use crate::anomaly::DependencyKind::ReadWrite;
use crate::level::TransactionOrdering;
use rustc_hash::FxHashMap;

/// How many of the versions that follow one in real time get an edge. Later ones are mostly reached through these.
const MAX_REALTIME_SUCCESSORS: usize = 8;

/// A value that the register held, with the steps that show it.
struct RegisterVersion {
    write: StepIndex,
    /// The reads by other transactions.
    reads: Vec<StepIndex>,
    /// The earliest completion of a transaction that wrote or read it.
    first_known: u64,
    /// The latest invocation of a transaction that wrote or read it.
    last_current: u64,
}

/// Analyses one key. `is_committed` says which transactions are known to have taken effect.
pub(super) fn analyze(key: &KeySteps, is_committed: &[bool], sink: &mut impl KeyFindingsSink) {
    for own_steps in key.by_transaction() {
        check_transaction(key, own_steps, sink);
    }
    key.check_observed_writes(sink);
    key.check_lost_updates(sink);

    let history = key.history;
    let mut versions = Vec::new();
    let mut indices = FxHashMap::default();
    for own_steps in key.by_transaction().filter(|own_steps| is_committed[history.owner(own_steps[0]) as usize]) {
        if let Some(&write) = own_steps.iter().rfind(|&&step| history.is_write(step)) {
            indices.insert(history.values(write)[0], versions.len());
            versions.push(RegisterVersion { write, reads: Vec::new(), first_known: u64::MAX, last_current: 0 });
        }
    }
    let mut initial_reads = Vec::new();
    let mut latest_of_process = FxHashMap::default();
    // Each entry is an earlier version, the order that makes it so, and the write of a later one.
    let mut successions = Vec::new();
    for own_steps in key.by_transaction() {
        let transaction = history.transaction(history.owner(own_steps[0]));
        let first_write = own_steps.iter().position(|&step| history.is_write(step)).unwrap_or(own_steps.len());
        let last_write = own_steps.iter().rfind(|&&step| history.is_write(step));
        let mut previous = None;
        for &step in own_steps[..first_write].iter().chain(last_write) {
            let Some(value) = history.values(step).first() else {
                initial_reads.push(step);
                continue;
            };
            let Some(&index) = indices.get(value) else { continue };
            let version = &mut versions[index];
            if step != version.write {
                version.reads.push(step);
            } else if let Some(read_version) = previous {
                successions.push((read_version, TransactionOrdering::None, step));
            }
            previous = Some(index);
            version.last_current = version.last_current.max(transaction.span.invoked);
            if let Some(&earlier) = latest_of_process.get(&transaction.process) {
                successions.push((earlier, TransactionOrdering::Process, version.write));
            }
            if transaction.span.is_ok() {
                version.first_known = version.first_known.min(transaction.span.completed);
            }
        }
        if let Some(index) = previous.filter(|_| transaction.span.is_ok() && transaction.process.is_some()) {
            latest_of_process.insert(transaction.process, index);
        }
    }
    let writes: Vec<_> = versions.iter().map(|version| version.write).collect();
    sink.dependencies(ReadWrite, TransactionOrdering::None, &initial_reads, &writes);

    successions.extend(realtime_successions(&versions));
    successions.retain(|&(index, _, write)| versions[index].write != write && !versions[index].reads.is_empty());
    // Of the reasons for one succession, the one that assumes least is kept.
    successions.sort_unstable_by_key(|&(index, assuming, write)| (index, write, assuming));
    successions.dedup_by_key(|&mut (index, _, write)| (index, write));
    successions.sort_unstable();
    for group in successions.chunk_by(|one, next| (one.0, one.1) == (next.0, next.1)) {
        let (index, assuming, _) = group[0];
        let later_writes: Vec<_> = group.iter().map(|&(_, _, write)| write).collect();
        sink.dependencies(ReadWrite, assuming, &versions[index].reads, &later_writes);
    }
}

/// In real time, a version follows another if it was still written or read after the other had become known.
fn realtime_successions(versions: &[RegisterVersion]) -> Vec<(usize, TransactionOrdering, StepIndex)> {
    let mut by_last_use: Vec<_> = versions.iter().map(|version| (version.last_current, version.write)).collect();
    by_last_use.sort_unstable();
    let mut successions = Vec::new();
    for (index, version) in versions.iter().enumerate().filter(|(_, version)| !version.reads.is_empty()) {
        let start = by_last_use.partition_point(|&(time, _)| time <= version.first_known);
        let later = by_last_use[start..].iter().take(MAX_REALTIME_SUCCESSORS);
        successions.extend(later.map(|&(_, write)| (index, TransactionOrdering::Realtime, write)));
    }
    successions
}

/// Checks where the value of each read of one transaction came from.
fn check_transaction(key: &KeySteps, own_steps: &[StepIndex], sink: &mut impl KeyFindingsSink) {
    let history = key.history;
    for (index, &read) in own_steps.iter().enumerate().filter(|(_, step)| !history.is_write(**step)) {
        if let Some(&earlier) = own_steps[..index].last()
            && history.values(earlier) != history.values(read)
        {
            sink.anomaly(KeyAnomaly::Internal { earlier, read });
        }
        let &[value] = history.values(read) else { continue };
        match key.write_seen_by(read) {
            None => sink.anomaly(KeyAnomaly::GarbageRead { read, value }),
            Some(write) if write.has_failed => sink.anomaly(KeyAnomaly::AbortedRead { read, write: write.step }),
            Some(write) if write.step > read && history.owner(write.step) == history.owner(read) => {
                sink.anomaly(KeyAnomaly::FutureRead { read, write: write.step });
            }
            Some(_) => {}
        }
    }
}
