//! Has each register read after a node has stopped, before the workload writes it again. A write would cover up a value
//! that the node has lost, and the history of a store that came back empty could be linearizable by chance.

use std::collections::HashSet;

/// Keeps track of the registers that have to be read before their next write. Times are in seconds of measured time.
#[derive(Default)]
pub struct RegisterRereadTracker {
    written_keys: HashSet<i64>,
    /// The registers that were written before the latest stop of a node, and have not been read since.
    unread_keys: HashSet<i64>,
    node_stops: u64,
    /// When the first operation after the latest stop was due.
    stop_seen_s: f64,
}

impl RegisterRereadTracker {
    /// Takes the count of nodes' stops as it is when the operation that is due at `due_s` is chosen.
    pub fn observe_node_stops(&mut self, node_stops: u64, due_s: f64) {
        if node_stops != self.node_stops {
            (self.node_stops, self.stop_seen_s) = (node_stops, due_s);
            self.unread_keys.clone_from(&self.written_keys);
        }
    }

    /// Whether the register may be written now. If so, it counts as written.
    pub fn admit_write(&mut self, key: i64) -> bool {
        self.written_keys.insert(key);
        !self.unread_keys.contains(&key)
    }

    /// Takes note that the service has answered a read that was due at `due_s`.
    pub fn note_answered_read(&mut self, key: i64, due_s: f64) {
        if due_s >= self.stop_seen_s {
            self.unread_keys.remove(&key);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_register_is_not_overwritten_until_a_read_from_after_the_latest_stop_is_answered() {
        let mut tracker = RegisterRereadTracker::default();
        tracker.observe_node_stops(0, 0.0);
        assert!(tracker.admit_write(7) && tracker.admit_write(7));

        tracker.observe_node_stops(1, 2.0);
        assert!(tracker.admit_write(8), "it had nothing to lose");
        tracker.note_answered_read(7, 1.9);
        assert!(!tracker.admit_write(7));
        tracker.note_answered_read(7, 2.0);
        tracker.observe_node_stops(1, 2.5);
        assert!(tracker.admit_write(7));

        tracker.observe_node_stops(2, 3.0);
        assert!(!tracker.admit_write(7) && !tracker.admit_write(8));
    }
}
