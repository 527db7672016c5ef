//! Chooses the operations for each consistency check. Every written value is distinct, which lets the checkers tell
//! which write a read has seen.

use super::exchange::WorkloadOperation;
use super::register_rereads::RegisterRereadTracker;
use crate::check_keys::WorkloadOperationFamily;
use results::service::{OperationAction, OperationOutcome, TransactionStep};
use rng::SeededRng;
use std::collections::HashMap;

/// The random stream that chooses keys, and chooses between reads and writes.
const RNG_STREAM: u64 = 1 << 60;
const MAX_TRANSACTION_STEPS: u64 = 4;
/// A list is replaced by a new one after this many appends, so that reads stay short however long the run is.
const APPENDS_PER_LIST: u32 = 16;
const MAX_TRANSFER_AMOUNT: u64 = 20;
/// The share of a queue's operations that enqueue. It is above a half, so that a fault finds messages in the queue.
const ENQUEUE_SHARE: f64 = 0.6;
/// How many messages a dequeue asks for outside the measured time. Within it, each asks for one, since one that gets
/// no answer excuses the loss of as many as it asked for.
pub const FINAL_DEQUEUE_LIMIT: u32 = 20;

/// A list that transactions are using.
struct LiveList {
    key: i64,
    appends: u32,
}

/// The state from which a workload's next operation is chosen.
pub struct OperationPlanner {
    mix: WorkloadOperationFamily,
    rng: SeededRng,
    pub register_rereads: RegisterRereadTracker,
    /// The value that each register was last seen to hold, which a compare-and-set expects.
    register_values: HashMap<i64, i64>,
    /// The lists that are in use, by a number below the mix's `count`.
    live_lists: HashMap<u64, LiveList>,
    list_count: i64,
    last_element: i64,
}

impl OperationPlanner {
    pub fn new(mix: WorkloadOperationFamily, seed: u64) -> Self {
        Self {
            mix,
            rng: SeededRng::new(seed, RNG_STREAM),
            register_rereads: RegisterRereadTracker::default(),
            register_values: HashMap::new(),
            live_lists: HashMap::new(),
            list_count: 0,
            last_element: 0,
        }
    }

    /// How many lists have been used. Their keys count from 0.
    pub fn list_count(&self) -> i64 {
        self.list_count
    }

    /// Chooses the operation with this number, which no other has.
    pub fn next(&mut self, number: u64) -> WorkloadOperation {
        match self.mix {
            WorkloadOperationFamily::Registers { count, has_cas } => {
                self.register_action(number, count, has_cas).into()
            }
            WorkloadOperationFamily::ListTransactions { count } => self.list_transaction(number, count),
            WorkloadOperationFamily::BankTransfers { .. } if self.rng.chance(0.5) => {
                OperationAction::ReadBalances.into()
            }
            WorkloadOperationFamily::CounterIncrements if self.rng.chance(0.25) => {
                OperationAction::ReadCounter(None).into()
            }
            WorkloadOperationFamily::QueueMessages { count } => {
                let key = self.rng.below(count.into()) as i64;
                if self.rng.chance(ENQUEUE_SHARE) {
                    self.write(number, key)
                } else {
                    OperationAction::Dequeue { key, limit: 1 }.into()
                }
            }
            _ => self.write(number, 0),
        }
    }

    /// Chooses an operation that changes data. `key` is its register or its queue.
    pub fn write(&mut self, number: u64, key: i64) -> WorkloadOperation {
        let value = number as i64;
        let action = match self.mix {
            WorkloadOperationFamily::Requests => OperationAction::Request(number),
            WorkloadOperationFamily::SetAdditions => OperationAction::Add(value),
            WorkloadOperationFamily::Registers { .. } => OperationAction::Write { key, value },
            WorkloadOperationFamily::ListTransactions { count } => {
                return WorkloadOperation::transaction(number, vec![self.list_step(count, true)]);
            }
            WorkloadOperationFamily::BankTransfers { count } => {
                let count = u64::from(count);
                let from = self.rng.below(count);
                let to = (from + 1 + self.rng.below(count - 1)) % count;
                let amount = 1 + self.rng.below(MAX_TRANSFER_AMOUNT) as i64;
                OperationAction::Transfer { from: from as i64, to: to as i64, amount }
            }
            WorkloadOperationFamily::CounterIncrements => OperationAction::Increment(1),
            WorkloadOperationFamily::QueueMessages { .. } => OperationAction::Enqueue { key, value },
        };
        action.into()
    }

    fn register_action(&mut self, number: u64, count: u32, has_cas: bool) -> OperationAction {
        let (key, value) = (self.rng.below(count.into()) as i64, number as i64);
        if !(self.rng.chance(0.5) && self.register_rereads.admit_write(key)) {
            return OperationAction::Read { key, value: None };
        }
        let wants_cas = has_cas && self.rng.chance(0.5);
        match self.register_values.get(&key) {
            Some(&from) if wants_cas => OperationAction::Cas { key, from: Some(from), to: value, swapped: true },
            _ => OperationAction::Write { key, value },
        }
    }

    fn list_step(&mut self, count: u32, is_append: bool) -> TransactionStep {
        let slot = self.rng.below(count.into());
        let list = self.live_lists.entry(slot).or_insert_with(|| {
            self.list_count += 1;
            LiveList { key: self.list_count - 1, appends: 0 }
        });
        let key = list.key;
        if !is_append {
            return TransactionStep::Read { key, list: None };
        }
        list.appends += 1;
        if list.appends == APPENDS_PER_LIST {
            self.live_lists.remove(&slot);
        }
        self.last_element += 1;
        TransactionStep::Append { key, value: self.last_element }
    }

    fn list_transaction(&mut self, number: u64, count: u32) -> WorkloadOperation {
        let mut steps = Vec::new();
        for _ in 0..=self.rng.below(MAX_TRANSACTION_STEPS) {
            let is_append = self.rng.chance(0.5);
            steps.push(self.list_step(count, is_append));
        }
        // Appends go in the order of their keys. Otherwise writers would deadlock, which PostgreSQL notices only after
        // a second, and a healthy server would seem not to answer.
        let mut appends: Vec<_> = steps
            .iter_mut()
            .filter_map(
                |step| if let TransactionStep::Append { key, value } = step { Some((key, value)) } else { None },
            )
            .collect();
        let mut sorted: Vec<_> = appends.iter().map(|(key, value)| (**key, **value)).collect();
        sorted.sort_unstable();
        for ((key, value), pair) in appends.iter_mut().zip(sorted) {
            (**key, **value) = pair;
        }
        WorkloadOperation::transaction(number, steps)
    }

    /// Takes note of how an operation that was due at `due_s` has ended.
    pub fn observe(&mut self, action: OperationAction, outcome: OperationOutcome, due_s: f64) {
        if let (OperationAction::Read { key, .. }, OperationOutcome::Ok | OperationOutcome::Wrong) = (action, outcome) {
            self.register_rereads.note_answered_read(key, due_s);
        }
        if let OperationAction::Read { key, value: Some(value) }
        | OperationAction::Write { key, value }
        | OperationAction::Cas { key, to: value, swapped: true, .. } = action
            && outcome == OperationOutcome::Ok
        {
            self.register_values.insert(key, value);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use results::service::OperationData;
    use std::collections::HashSet;

    #[test]
    fn appended_values_are_distinct_lists_stay_short_and_no_two_writers_can_deadlock() {
        let mut planner = OperationPlanner::new(WorkloadOperationFamily::ListTransactions { count: 3 }, 1);
        let (mut values, mut lengths) = (HashSet::new(), HashMap::<i64, u32>::new());
        for number in 0..1000 {
            let OperationData::Steps(steps) = planner.next(number).data else { panic!("no transaction") };
            let mut keys = Vec::new();
            for step in steps {
                if let TransactionStep::Append { key, value } = step {
                    assert!(values.insert(value) && key < planner.list_count());
                    *lengths.entry(key).or_default() += 1;
                    keys.push(key);
                }
            }
            assert!(keys.is_sorted());
        }
        assert_eq!(lengths.values().max(), Some(&APPENDS_PER_LIST));
        assert!(lengths.values().filter(|&&length| length < APPENDS_PER_LIST).count() <= 3);
    }
}
