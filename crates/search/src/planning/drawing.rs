//! Draws the steps of new schedules at random.

use super::classics::BRIEF_MS;
use crate::schedule::catalogue::{FaultFamily, SearchFault};
use crate::schedule::{FaultAction, Moment, NodeEvent, Schedule, SearchSpace, Step, Target, Trigger};
use faults::NodeLifeEvent;
use results::service::DiskOperationKind;
use rng::SeededRng;

/// The shortest fault, in milliseconds.
const MIN_LENGTH_MS: u32 = 50;
/// How long a run allows for a moment that is expected at once, in milliseconds.
const MOMENT_SLACK_MS: u32 = 600;
/// The order in which crashes are tried at the file operations after a moment, from coarse to fine. Replacing one file
/// safely takes four operations, so the first few cover an update of three files.
const OPERATIONS_LATER: [u32; 13] = [0, 4, 8, 12, 2, 6, 10, 1, 5, 9, 3, 7, 11];

/// Chooses an item with a probability in proportion to its weight. Returns `None` if no item has any.
pub fn choose<T>(rng: &mut SeededRng, items: impl IntoIterator<Item = (T, f64)>) -> Option<T> {
    // The first arrival among Poisson processes is that of each in proportion to its rate.
    let arrivals =
        items.into_iter().filter(|(_, weight)| *weight > 0.0).map(|(item, weight)| (item, rng.exponential() / weight));
    arrivals.min_by(|one, other| one.1.total_cmp(&other.1)).map(|(item, _)| item)
}

/// Rounds a time to two significant digits, so that schedules are easy to read.
fn round_ms(time: f64) -> u32 {
    let unit = if time < 100.0 {
        5.0
    } else if time < 1000.0 {
        10.0
    } else {
        100.0
    };
    ((time / unit).round() * unit) as u32
}

/// Whether a step is one that [`StepDrawer::crash_at`] draws, or as good as one.
pub fn is_brief_crash_at_moment(step: &Step) -> bool {
    matches!(step.action.fault.name, "kill" | "power-loss")
        && matches!(step.trigger, Trigger::Moment { wait_ms: 0, .. })
        && matches!(step.target, Target::Cause | Target::All)
        && step.length_ms <= BRIEF_MS
}

/// Draws the parts of a schedule.
pub struct StepDrawer<'a> {
    pub space: &'a SearchSpace,
    pub rng: &'a mut SeededRng,
    /// The measured time before which the service does no work, so that a fault would test little.
    pub lead_in_ms: u32,
    /// The weight of each kind of fault.
    pub weight_of: &'a dyn Fn(SearchFault) -> f64,
}

impl StepDrawer<'_> {
    fn uniform_ms(&mut self, low: u32, high: u32) -> u32 {
        round_ms(f64::from(low) + self.rng.next_f64() * f64::from(high.saturating_sub(low)))
    }

    /// Draws a time whose logarithm is uniform, since the time scales of a service are not known.
    fn log_uniform_ms(&mut self, low: u32, high: u32) -> u32 {
        round_ms(f64::from(low) * (f64::from(high.max(low)) / f64::from(low)).powf(self.rng.next_f64()))
    }

    /// Draws a schedule in which every kind, target, time and length is as likely as any other.
    pub fn uniform_schedule(&mut self) -> Option<Schedule> {
        let space = self.space;
        let count = 1 + self.rng.below(space.max_faults as u64);
        let mut steps = Vec::new();
        for _ in 0..count {
            let fault = choose(self.rng, space.faults().map(|fault| (fault, 1.0)))?;
            let groups = space.groups.iter().enumerate().filter(|(_, group)| group.action_named(fault.name).is_some());
            let (group, members) = choose(self.rng, groups.map(|group| (group, 1.0)))?;
            let variants = members.actions.iter().filter(|action| action.fault == fault);
            let action = choose(self.rng, variants.map(|action| (action, 1.0)))?.clone();
            let count = 1 + self.rng.below(members.nodes.len() as u64) as usize;
            let is_all = count == members.nodes.len() || action.nodes_to_split().is_some();
            let target = if is_all { Target::All } else { Target::Pick(count) };
            let start_ms = self.lead_in_ms + self.uniform_ms(0, space.max_length_ms);
            let length_ms = self.uniform_ms(MIN_LENGTH_MS, space.max_length_ms).min(space.max_length_ms);
            steps.push(Step { action, group, target, trigger: Trigger::Time, start_ms, length_ms });
        }
        steps.sort_by_key(|step| step.start_ms);
        Some(Schedule(steps))
    }

    /// Draws a short schedule whose faults are close together, and often aimed at a moment.
    pub fn aimed_schedule(&mut self) -> Option<Schedule> {
        let counts = (1..=self.space.max_faults)
            .map(|count| (count, if count == 2 { 1.0 } else { 0.9f64.min(4.0 / (count * count) as f64) }));
        let mut schedule = Schedule::default();
        for _ in 0..choose(self.rng, counts)? {
            self.append_step(&mut schedule)?;
        }
        Some(schedule)
    }

    /// Adds a step that overlaps the last one, comes just after it, or waits for what it causes.
    pub fn append_step(&mut self, schedule: &mut Schedule) -> Option<()> {
        let previous = schedule.0.last();
        let stays_in_group = previous.filter(|_| self.rng.chance(0.6));
        let group = stays_in_group.map_or_else(|| self.group(), |previous| Some(previous.group))?;
        let action = self.action(group, 1.0)?;
        let start_ms = match previous {
            None => self.lead_in_ms + self.log_uniform_ms(300, 2000),
            Some(previous) if self.rng.chance(0.5) => previous.start_ms + self.uniform_ms(0, previous.length_ms),
            Some(previous) => previous.end_ms() + self.log_uniform_ms(10, 1500),
        };
        let may_follow = previous.is_some_and(|previous| previous.trigger != Trigger::Time || self.rng.chance(0.3));
        let trigger = if may_follow { Trigger::Follows } else { Trigger::Time };
        let mut step = self.step(action, group, trigger, start_ms)?;
        if self.rng.chance(0.45) {
            self.aim(&mut step, schedule);
        }
        schedule.0.push(step);
        Some(())
    }

    /// Draws a step that fires at a moment, which is expected between the two times.
    pub fn step_at(&mut self, moment: Moment, from_ms: u32, by_ms: u32) -> Option<Step> {
        let group = if self.rng.chance(0.85) { moment.group } else { self.group()? };
        let action = self.action(group, 3.0)?;
        let trigger = self.moment_trigger(moment, from_ms);
        let wait_ms = if let Trigger::Moment { wait_ms, .. } = trigger { wait_ms } else { 0 };
        self.step(action, group, trigger, round_ms(f64::from(by_ms.max(from_ms) + MOMENT_SLACK_MS)) + wait_ms)
    }

    /// Draws a brief crash of the node on which a moment comes, which tests its recovery from just that state.
    ///
    /// `earlier` is the number of such crashes that have hit the moment. The first is the one that does the most harm
    /// there. Later ones at a file operation move on to the operations that follow it, since an update of several files
    /// can be inconsistent between any two of its steps.
    pub fn crash_at(&mut self, moment: Moment, earlier: u32, from_ms: u32, by_ms: u32) -> Option<Step> {
        let group = moment.group;
        let members = &self.space.groups[group];
        let is_on_disk = matches!(moment.event, NodeEvent::Disk(..));
        let operations_later = if is_on_disk { OPERATIONS_LATER[earlier as usize % OPERATIONS_LATER.len()] } else { 0 };
        // A power loss right after an operation would only undo it. Elsewhere it does the most harm, and the disk that it
        // needs shows the node's file operations.
        let loses_power = match moment.event {
            NodeEvent::Disk(operation, _) if earlier == 0 => operation == DiskOperationKind::Sync,
            NodeEvent::Disk(..) => self.rng.chance(0.5),
            _ => earlier == 0,
        };
        let plainest = members.action_named(if loses_power { "power-loss" } else { "kill" })?;
        let variants = members.actions.iter().filter(|action| action.fault == plainest.fault);
        // Torn writes leave more kinds of state than the plainest variant, which always leaves the same.
        let weight = |action| if action == plainest { 1.0 } else { 3.0 * f64::from(earlier > 0) };
        let action = choose(self.rng, variants.map(|action| (action, weight(action))))?.clone();
        Some(Step {
            action,
            group,
            target: if members.nodes.len() == 1 { Target::All } else { Target::Cause },
            trigger: Trigger::Moment { moment, from_ms, wait_ms: 0, operations_later },
            start_ms: round_ms(f64::from(by_ms.max(from_ms) + MOMENT_SLACK_MS)),
            length_ms: BRIEF_MS.min(self.space.max_length_ms),
        })
    }

    fn step(&mut self, action: FaultAction, group: usize, trigger: Trigger, start_ms: u32) -> Option<Step> {
        let target = self.target(&action, group, &trigger)?;
        let longest = self.space.max_length_ms;
        // A node that is down for a moment tests its recovery, and one that is away for long tests a failover.
        let is_brief = self.rng.chance(if action.fault.is_crash() { 0.65 } else { 0.15 });
        let length_ms =
            if is_brief { self.log_uniform_ms(MIN_LENGTH_MS, 400) } else { self.log_uniform_ms(longest / 16, longest) };
        Some(Step { action, group, target, trigger, start_ms, length_ms: length_ms.clamp(MIN_LENGTH_MS, longest) })
    }

    fn group(&mut self) -> Option<usize> {
        let groups = self.space.groups.iter().enumerate();
        choose(self.rng, groups.map(|(index, group)| (index, if group.is_workload_target { 3.0 } else { 1.0 })))
    }

    /// Draws a fault for a group. Crashes and power losses get `crash_bias` times their usual weight.
    fn action(&mut self, group: usize, crash_bias: f64) -> Option<FaultAction> {
        let actions = &self.space.groups[group].actions;
        let weight = |fault: SearchFault| (self.weight_of)(fault) * if fault.is_crash() { crash_bias } else { 1.0 };
        let faults = SearchFault::all().filter(|fault| actions.iter().any(|action| action.fault == *fault));
        let fault = choose(self.rng, faults.map(|fault| (fault, weight(fault))))?;
        let variants = actions.iter().filter(|action| action.fault == fault);
        let is_favoured = |action: &FaultAction| fault.family == FaultFamily::Partition && action.keys.is_empty();
        choose(self.rng, variants.map(|action| (action, if is_favoured(action) { 5.0 } else { 1.0 }))).cloned()
    }

    fn target(&mut self, action: &FaultAction, group: usize, trigger: &Trigger) -> Option<Target> {
        let members = &self.space.groups[group];
        let size = members.nodes.len();
        if size == 1 || action.nodes_to_split().is_some() || !action.fault.has_target() {
            return Some(Target::All);
        }
        let has_leader = f64::from(members.name.is_some());
        let cause_weight = match trigger {
            Trigger::Time => 0.0,
            Trigger::Follows => 4.0,
            Trigger::Moment { moment, .. } => 12.0 * f64::from(moment.group == group),
        };
        let node = Target::Node(self.rng.below(size as u64) as usize);
        let weights = [
            (node, 1.5),
            (Target::Leader, 3.0 * has_leader),
            (Target::Follower, 1.5 * has_leader),
            (Target::Pick(members.minority()), f64::from(members.minority() > 1)),
            (Target::Pick(size / 2 + 1), f64::from(size > 2)),
            (Target::All, if action.needs_other_nodes() && size == self.space.node_count { 0.0 } else { 3.0 }),
            (Target::Cause, cause_weight),
        ];
        choose(self.rng, weights)
    }

    fn moment_trigger(&mut self, moment: Moment, from_ms: u32) -> Trigger {
        let wait_ms = match moment.event {
            NodeEvent::Life(NodeLifeEvent::Start) => self.log_uniform_ms(10, 600),
            // While a sync is held up, the node may acknowledge what is not yet durable.
            NodeEvent::Disk(DiskOperationKind::Sync, _) if self.rng.chance(0.7) => self.log_uniform_ms(30, 200),
            NodeEvent::Disk(..) => 0,
            _ if self.rng.chance(0.65) => 0,
            _ => self.log_uniform_ms(5, 300),
        };
        Trigger::Moment { moment, from_ms, wait_ms, operations_later: 0 }
    }

    /// Makes a step wait for a moment that is likely to come after the schedule so far, if there is one.
    fn aim(&mut self, step: &mut Step, schedule: &Schedule) {
        let members = &self.space.groups[step.group];
        let on_disk = f64::from(step.action.fault.is_crash() && members.has_watchable_disks);
        let previous = schedule.0.last().filter(|previous| previous.group == step.group);
        let after_crash = f64::from(previous.is_some_and(|previous| previous.action.fault.is_crash()));
        let after_outage = previous.is_some_and(|previous| previous.action.fault.takes_node_down());
        let events = [
            (NodeEvent::Disk(DiskOperationKind::Sync, None), 3.0 * on_disk),
            (NodeEvent::Disk(DiskOperationKind::Write, None), 0.5 * on_disk),
            (NodeEvent::Disk(DiskOperationKind::Rename, None), 0.5 * on_disk),
            (NodeEvent::Life(NodeLifeEvent::Start), 3.0 * after_crash),
            (NodeEvent::Life(NodeLifeEvent::Ready), after_crash),
            (NodeEvent::Election, 3.0 * f64::from(after_outage && members.leader_sensor.is_some())),
        ];
        let Some(event) = choose(self.rng, events) else { return };
        let (from_ms, by_ms) = match (&event, previous) {
            (NodeEvent::Life(_) | NodeEvent::Election, Some(previous)) => {
                (schedule.earliest_ms(schedule.0.len() - 1), previous.end_ms() + MOMENT_SLACK_MS)
            }
            _ => (step.start_ms, step.start_ms),
        };
        step.trigger = self.moment_trigger(Moment { group: step.group, event }, from_ms);
        step.start_ms = by_ms + MOMENT_SLACK_MS;
        step.target = self.target(&step.action, step.group, &step.trigger).unwrap_or(step.target);
    }
}
