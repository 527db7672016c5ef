//! Tells when faults get in each other's way, and which faults may do so without failing the run.
//!
//! The author of a fixed schedule can keep its faults apart, so a collision there is a mistake. Once chance decides
//! times or targets, collisions are bound to happen, and say nothing about the service.

use faults::{ServiceFaultSpec, ServiceFaultTrigger};
use rustc_hash::{FxHashMap, FxHashSet};
use spec::layout::ExperimentHostList;
use std::cell::{Cell, RefCell};
use std::rc::{Rc, Weak};

/// The part that chance plays for one fault of a run.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct FaultRandomness {
    /// Whether the fault fires at random times, or waits for one that does. It may then never come due.
    pub has_random_times: bool,
    /// Whether the fault, or another that can hit one of its nodes, has random times or targets.
    pub may_collide: bool,
}

impl FaultRandomness {
    /// Works out the part of chance for each of an experiment's faults.
    pub fn of_all(faults: &[ServiceFaultSpec], layout: &ExperimentHostList) -> Vec<Self> {
        let mut followers: FxHashMap<&str, Vec<usize>> = FxHashMap::default();
        for (index, fault) in faults.iter().enumerate() {
            for awaited in fault.schedule.awaited_faults() {
                followers.entry(awaited).or_default().push(index);
            }
        }
        let mut has_random_times = vec![false; faults.len()];
        let mut unvisited: Vec<_> = (0..faults.len()).filter(|&index| has_random_trigger(&faults[index])).collect();
        while let Some(index) = unvisited.pop() {
            has_random_times[index] = true;
            unvisited.extend(faults[index].name().and_then(|name| followers.remove(name)).unwrap_or_default());
        }
        let is_random = |index: usize| has_random_times[index] || faults[index].is_drawn_at_random();
        let random_targets: FxHashSet<_> = (0..faults.len())
            .filter(|&index| is_random(index))
            .flat_map(|index| faults[index].possible_targets(layout))
            .collect();
        let randomness = |(index, fault): (usize, &ServiceFaultSpec)| Self {
            has_random_times: has_random_times[index],
            may_collide: !random_targets.is_empty()
                && fault.possible_targets(layout).iter().any(|host| random_targets.contains(host)),
        };
        faults.iter().enumerate().map(randomness).collect()
    }

    /// The part of chance for a fault from the control API, whose sender is told of any collision at once.
    pub fn of_api_fault(fault: &ServiceFaultSpec) -> Self {
        let has_random_times = has_random_trigger(fault);
        Self { has_random_times, may_collide: has_random_times }
    }
}

fn has_random_trigger(fault: &ServiceFaultSpec) -> bool {
    matches!(fault.schedule.trigger, ServiceFaultTrigger::Random(_))
}

/// A hit's place among those that are in force on its host. The hit counts as over once this is dropped.
pub struct HitCollisionRecord {
    kind: &'static str,
    can_obstruct_others: bool,
    /// Whether the fault acts on the node's files or on its disk.
    acts_on_files: bool,
    has_collided: Cell<bool>,
}

impl HitCollisionRecord {
    /// Whether a fault that could get in this hit's way was in force on the host at any time during the hit.
    pub fn has_collided(&self) -> bool {
        self.has_collided.get()
    }

    fn meet(&self, other: &Self) {
        let is_alike = other.kind == self.kind || (other.acts_on_files && self.acts_on_files);
        self.has_collided.update(|has_collided| has_collided || other.can_obstruct_others || is_alike);
    }
}

/// The hits that are in force on each host, as far as this machine has fired them.
#[derive(Default)]
pub struct HitCollisionTracker(RefCell<FxHashMap<usize, Vec<Weak<HitCollisionRecord>>>>);

impl HitCollisionTracker {
    /// Adds a hit of `fault` on a host, and notes its collisions with the hits that are in force there.
    pub fn add(&self, fault: &ServiceFaultSpec, host: usize) -> Rc<HitCollisionRecord> {
        let requirements = fault.kind.requirements();
        let record = Rc::new(HitCollisionRecord {
            kind: fault.kind.name(),
            can_obstruct_others: requirements.can_obstruct_others(),
            acts_on_files: requirements.edits_files || requirements.disk.is_some(),
            has_collided: false.into(),
        });
        let mut hosts = self.0.borrow_mut();
        let others = hosts.entry(host).or_default();
        others.retain(|other| other.strong_count() > 0);
        for other in others.iter().filter_map(Weak::upgrade) {
            record.meet(&other);
            other.meet(&record);
        }
        others.push(Rc::downgrade(&record));
        record
    }

    /// Whether a hit is in force on any host.
    pub fn has_any(&self) -> bool {
        self.0.borrow().values().flatten().any(|record| record.strong_count() > 0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::{Value, json};

    fn faults(tables: Value) -> Vec<ServiceFaultSpec> {
        serde_json::from_value(tables).unwrap()
    }

    #[test]
    fn chance_spreads_to_followers_and_to_faults_on_the_same_nodes() {
        let groups = json!({ "a": {}, "b": {}, "c": { "count": 2 }, "d": {} });
        let layout = ExperimentHostList::new(&serde_json::from_value(groups).unwrap(), None, &[]);
        let faults = faults(json!([
            { "kind": "pause", "target": "b", "after": "follower" },
            { "kind": "kill", "target": "a", "name": "random", "random": "1s" },
            { "kind": "pause", "target": "a", "name": "follower", "on_fault": "random", "times": 1 },
            { "kind": "kill", "target": "a", "at": "1s" },
            { "kind": "kill", "target": { "group": "c", "pick": 1 } },
            { "kind": "kill", "target": "d", "every": "1s" },
        ]));
        let found: Vec<_> =
            FaultRandomness::of_all(&faults, &layout).iter().map(|it| (it.has_random_times, it.may_collide)).collect();
        assert_eq!(found, [(true, true), (true, true), (true, true), (false, true), (false, true), (false, false)]);
    }

    #[test]
    fn a_hit_collides_with_its_own_kind_and_with_a_kill_but_only_on_its_host_and_while_they_last() {
        let faults = faults(json!([{ "kind": "kill" }, { "kind": "read-only" }, { "kind": "delay", "delay": "1ms" }]));
        let [kill, disk, delay] = &faults[..] else { unreachable!() };
        let tracker = HitCollisionTracker::default();
        drop(tracker.add(kill, 0));
        assert!(!tracker.has_any());
        let (first, slow, elsewhere) = (tracker.add(disk, 0), tracker.add(delay, 0), tracker.add(kill, 1));
        assert!(!first.has_collided() && !slow.has_collided() && !elsewhere.has_collided());
        assert!(tracker.add(disk, 0).has_collided() && first.has_collided() && !slow.has_collided());
        assert!(!tracker.add(kill, 0).has_collided() && slow.has_collided());
    }
}
