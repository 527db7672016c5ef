//! When a fault fires.

use crate::kind::{FaultConfigError, FaultKeyResult, require};
use results::service::DiskOperationKind;
use rng::SeededRng;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use spec::values::{ConfigDuration, StringList};
use std::time::Duration;

/// The start of each line that a program's guard library writes to the log.
pub const GUARD_LINE_PREFIX: &str = "faultload-guard: ";

/// The event that makes a fault fire.
#[derive(Clone)]
pub enum ServiceFaultTrigger {
    /// The fault fires once, as soon as its `at` and `after` allow.
    Once,
    Every(PeriodicTrigger),
    Random(PoissonTrigger),
    OnLog(LogTrigger),
    OnMark(GuardMarkTrigger),
    OnFault(FaultAppliedTrigger),
    OnNode(NodeEventTrigger),
    OnChange(SensorChangeTrigger),
    OnDisk(DiskOperationTrigger),
    When(ResultsQueryTrigger),
    Slots(WeightedTimeSlotTrigger),
}

/// Fires a fault at a fixed interval.
#[derive(Clone)]
pub struct PeriodicTrigger {
    pub interval: Duration,
}

/// Fires a fault at random, with exponentially distributed intervals.
#[derive(Clone)]
pub struct PoissonTrigger {
    pub mean_interval: Duration,
}

/// Fires a fault when a node logs a line that matches a regular expression.
#[derive(Clone)]
pub struct LogTrigger {
    pub pattern: String,
    /// The names of the nodes whose logs are watched. If it is empty, all are.
    pub nodes: StringList,
}

/// Fires a fault when a program reports a named mark through the guard library.
#[derive(Clone)]
pub struct GuardMarkTrigger {
    pub mark: String,
    /// The names of the nodes whose marks count. If it is empty, all do.
    pub nodes: StringList,
}

/// Fires a fault each time another fault has been applied.
#[derive(Clone)]
pub struct FaultAppliedTrigger {
    /// The name of the other fault.
    pub fault: String,
}

/// An event in the life of a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum NodeLifeEvent {
    /// The node's command is started, so that its recovery begins.
    Start,
    /// The node passes its readiness check.
    Ready,
    /// The node ends, by itself or by a fault.
    Exit,
}

/// Fires a fault when a node starts, becomes ready or ends.
#[derive(Clone)]
pub struct NodeEventTrigger {
    pub event: NodeLifeEvent,
    /// The names of the nodes that are watched. If it is empty, all are.
    pub nodes: StringList,
}

/// Fires a fault when a sensor takes a new value other than 0, as that of a leader does after an election.
#[derive(Clone)]
pub struct SensorChangeTrigger {
    pub sensor: String,
    /// The query for each node's name and its latest value of the sensor.
    pub sql: String,
    /// The names of the nodes that are watched. If it is empty, all are.
    pub nodes: StringList,
}

/// Fires a fault in the middle of a file operation, which the node's disk holds until the fault is applied.
#[derive(Clone)]
pub struct DiskOperationTrigger {
    pub operation: DiskOperationKind,
    /// Globs for the files. If it is empty, all count.
    pub paths: StringList,
    /// How many operations of any kind after the matching one, on the same disk, the fault fires.
    pub operations_later: u32,
    /// The names of the nodes whose disks are watched. If it is empty, all are.
    pub nodes: StringList,
}

/// Fires a fault when an SQL query on the run's results turns true.
#[derive(Clone)]
pub struct ResultsQueryTrigger {
    pub sql: String,
}

/// Fires a fault in its share of the time slots of the experiment's `[faultload]`.
#[derive(Clone)]
pub struct WeightedTimeSlotTrigger {
    pub weight: u32,
}

impl ServiceFaultTrigger {
    /// The regular expression for the log lines that fire the fault. A mark is such a line.
    pub fn log_pattern(&self) -> Option<String> {
        match self {
            Self::OnLog(log) => Some(log.pattern.clone()),
            Self::OnMark(mark) => Some(regex::escape(&format!("{GUARD_LINE_PREFIX}mark {}:", mark.mark))),
            _ => None,
        }
    }

    /// The names of the nodes that are watched, if an event on a node fires the fault. An empty list means all nodes.
    pub fn watched_nodes(&self) -> Option<&[String]> {
        match self {
            Self::OnLog(LogTrigger { nodes, .. })
            | Self::OnMark(GuardMarkTrigger { nodes, .. })
            | Self::OnNode(NodeEventTrigger { nodes, .. })
            | Self::OnChange(SensorChangeTrigger { nodes, .. })
            | Self::OnDisk(DiskOperationTrigger { nodes, .. }) => Some(nodes),
            _ => None,
        }
    }

    /// The key that names the watched nodes.
    pub fn watched_nodes_key(&self) -> &'static str {
        if matches!(self, Self::OnLog(_) | Self::OnMark(_)) { "log_nodes" } else { "on_nodes" }
    }

    /// The name of the fault whose firings fire this one.
    pub fn followed_fault(&self) -> Option<&String> {
        if let Self::OnFault(follow_up) = self { Some(&follow_up.fault) } else { None }
    }

    /// The SQL query that the trigger polls.
    pub fn query(&self) -> Option<&String> {
        match self {
            Self::When(ResultsQueryTrigger { sql }) | Self::OnChange(SensorChangeTrigger { sql, .. }) => Some(sql),
            _ => None,
        }
    }

    /// The fault's weight in the faultload.
    pub fn weight(&self) -> Option<u32> {
        if let Self::Slots(slots) = self { Some(slots.weight) } else { None }
    }

    /// Whether the event happens at some hosts, which the fault then hits unless it has a target.
    pub fn supplies_targets(&self) -> bool {
        self.watched_nodes().is_some() || self.followed_fault().is_some()
    }

    /// The time from one firing to the next. It is zero unless the clock fires the fault.
    pub fn draw_interval(&self, rng: &mut SeededRng) -> Duration {
        match self {
            Self::Every(periodic) => periodic.interval,
            Self::Random(poisson) => poisson.mean_interval.mul_f64(rng.exponential()),
            _ => Duration::ZERO,
        }
    }
}

/// A fault's trigger, together with the keys that delay and limit its firings.
#[derive(Clone, Serialize, Deserialize)]
#[serde(try_from = "FaultScheduleKeys", into = "FaultScheduleKeys")]
pub struct FaultFiringSchedule {
    pub trigger: ServiceFaultTrigger,
    /// The point of the measured time before which the trigger is not watched.
    pub at: Option<Duration>,
    /// The name of the fault that must be over before the trigger is watched.
    pub after: Option<String>,
    /// The delay between the trigger and each firing.
    pub wait: Option<Duration>,
    /// The SQL query that stops the firings once it is true.
    pub until: Option<String>,
    /// The most firings, if the file sets a limit.
    pub times: Option<u64>,
}

/// How far a fault's schedule got before it stopped being watched.
#[derive(Clone, Copy, Default)]
pub struct FaultScheduleProgress {
    pub firings: u64,
    /// Whether the fault's `until` query became true.
    pub has_met_until: bool,
}

impl FaultFiringSchedule {
    /// The most times that the fault fires, or `None` for no limit. The slots of a faultload set their own limit.
    pub fn max_firings(&self) -> Option<u64> {
        let repeats = matches!(
            self.trigger,
            ServiceFaultTrigger::Every(_) | ServiceFaultTrigger::Random(_) | ServiceFaultTrigger::OnFault(_)
        );
        if repeats || self.until.is_some() { self.times } else { Some(self.times.unwrap_or(1)) }
    }

    /// Whether the fault keeps firing until the run ends, so that no other fault can come after it.
    pub fn never_ends(&self) -> bool {
        self.max_firings().is_none() && self.until.is_none()
    }

    /// Whether `at` or `after` says when the trigger starts to be watched.
    pub fn has_explicit_start(&self) -> bool {
        self.at.is_some() || self.after.is_some()
    }

    /// Whether an interval passes before the first firing, as it does before the later ones.
    pub fn starts_with_interval(&self) -> bool {
        match self.trigger {
            ServiceFaultTrigger::Random(_) => true,
            ServiceFaultTrigger::Every(_) => !self.has_explicit_start(),
            _ => false,
        }
    }

    /// Whether the fault fires as soon as it is known, without waiting for anything.
    pub fn is_immediate(&self) -> bool {
        matches!(self.trigger, ServiceFaultTrigger::Once) && !self.has_explicit_start() && self.wait.is_none()
    }

    /// The earliest point of the measured time at which the fault can fire.
    pub fn earliest_firing(&self) -> Duration {
        let start = match &self.trigger {
            ServiceFaultTrigger::Every(periodic) if self.starts_with_interval() => periodic.interval,
            _ => self.at.unwrap_or_default(),
        };
        start + self.wait.unwrap_or_default()
    }

    /// The names of the faults that this one waits for, through `after` and `on_fault`.
    pub fn awaited_faults(&self) -> impl Iterator<Item = &String> {
        self.after.iter().chain(self.trigger.followed_fault())
    }

    /// The SQL queries of the trigger and of `until`.
    pub fn queries(&self) -> impl Iterator<Item = &String> {
        self.trigger.query().into_iter().chain(&self.until)
    }

    /// Says how the fault fell short of its schedule, if it did. `is_over` tells whether a named fault is over.
    pub fn shortfall(&self, progress: FaultScheduleProgress, is_over: impl Fn(&str) -> bool) -> Option<String> {
        if progress.firings > 0 {
            return (self.until.is_some() && !progress.has_met_until).then(|| "never met its until".into());
        }
        if progress.has_met_until {
            return Some("never fired: its until was true from the start".into());
        }
        if let Some(other) = self.after.as_ref().filter(|other| !is_over(other)) {
            return Some(format!("never fired: {other} was not over in time"));
        }
        let reason = match self.trigger {
            ServiceFaultTrigger::OnFault(_) => "nor did the fault that it follows, or not in time",
            ServiceFaultTrigger::When(_) => "its when was never true",
            ServiceFaultTrigger::OnLog(_) => "no log line matched",
            ServiceFaultTrigger::OnMark(_) => "no node made that mark",
            ServiceFaultTrigger::OnNode(_) => "that happened to no node",
            ServiceFaultTrigger::OnChange(_) => "that sensor took no new value",
            ServiceFaultTrigger::OnDisk(_) => "no node made such an operation in $NODE_DIR",
            ServiceFaultTrigger::Once
            | ServiceFaultTrigger::Every(_)
            | ServiceFaultTrigger::Random(_)
            | ServiceFaultTrigger::Slots(_) => "its time did not come",
        };
        Some(format!("never fired: {reason}"))
    }
}

/// The keys of a fault's table that say when it fires, as they are written.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
pub struct FaultScheduleKeys {
    /// The point of the measured time at which the fault fires. With another trigger, this is the earliest time.
    at: Option<ConfigDuration>,
    /// Fires the fault repeatedly, at this interval.
    every: Option<ConfigDuration>,
    /// Fires the fault repeatedly, at random times with this mean interval.
    random: Option<ConfigDuration>,
    /// Waits until the fault with this name is over.
    after: Option<String>,
    /// Fires the fault when a node logs a line that matches this regular expression. Without a target, the fault hits
    /// the node that wrote the line.
    on_log: Option<String>,
    /// Fires the fault when a program reports the mark with this name through its guard. Without a target, the fault
    /// hits that program's node.
    on_mark: Option<String>,
    /// The nodes that `on_log` and `on_mark` watch; all by default.
    #[serde(default)]
    log_nodes: StringList,
    /// Fires the fault when a node starts, becomes ready or ends. Without a target, the fault hits that node.
    on_node: Option<NodeLifeEvent>,
    /// Fires the fault when the sensor with this name takes a new value other than 0 on a node. Without a target, the
    /// fault hits that node.
    on_change: Option<String>,
    /// Fires the fault within a file operation of a node: before a sync, or after a write, rename, truncate or remove.
    /// Without a target, the fault hits that node.
    #[schemars(with = "Option<String>", example = &"sync")]
    on_disk: Option<DiskOperationKind>,
    /// Globs for the files that `on_disk` watches, within $NODE_DIR; all files by default.
    #[serde(default)]
    disk_path: StringList,
    /// Makes `on_disk` fire this many file operations of any kind after the matching one, on the same node.
    operations_later: Option<u32>,
    /// The nodes that `on_node`, `on_change` and `on_disk` watch; all by default.
    #[serde(default)]
    on_nodes: StringList,
    /// Fires the fault when this SQL query turns true.
    when: Option<String>,
    /// Fires the fault each time the fault with this name has been applied. Without a target, it hits the same nodes.
    on_fault: Option<String>,
    /// Fires the fault in the slots of `[faultload]`, which the faults share in proportion to their weights.
    weight: Option<u32>,
    /// The delay between the trigger and the fault.
    wait: Option<ConfigDuration>,
    /// Stops the fault from repeating when this SQL query is true.
    until: Option<String>,
    /// The most times that the fault fires. The default is no limit with `every`, `random`, `on_fault` or `until`, and
    /// otherwise 1.
    times: Option<u64>,
}

impl TryFrom<FaultScheduleKeys> for FaultFiringSchedule {
    type Error = FaultConfigError;

    /// Fails if the keys contradict each other.
    fn try_from(keys: FaultScheduleKeys) -> FaultKeyResult<Self> {
        let nodes = || keys.log_nodes.clone();
        let on_nodes = || keys.on_nodes.clone();
        require(keys.disk_path.is_empty() || keys.on_disk.is_some(), "disk_path", "disk_path needs on_disk")?;
        let message = "operations_later needs on_disk";
        require(keys.operations_later.is_none() || keys.on_disk.is_some(), "operations_later", message)?;
        let given = [
            keys.on_node.map(|event| ServiceFaultTrigger::OnNode(NodeEventTrigger { event, nodes: on_nodes() })),
            keys.on_change.map(|sensor| {
                let sql = format!("SELECT node, `{}` AS value FROM nodes", sensor.replace('`', "``"));
                ServiceFaultTrigger::OnChange(SensorChangeTrigger { sensor, sql, nodes: on_nodes() })
            }),
            keys.on_disk.map(|operation| {
                ServiceFaultTrigger::OnDisk(DiskOperationTrigger {
                    operation,
                    paths: keys.disk_path,
                    operations_later: keys.operations_later.unwrap_or(0),
                    nodes: on_nodes(),
                })
            }),
            keys.every.map(|time| ServiceFaultTrigger::Every(PeriodicTrigger { interval: time.0 })),
            keys.random.map(|time| ServiceFaultTrigger::Random(PoissonTrigger { mean_interval: time.0 })),
            keys.on_log.map(|pattern| ServiceFaultTrigger::OnLog(LogTrigger { pattern, nodes: nodes() })),
            keys.on_mark.map(|mark| ServiceFaultTrigger::OnMark(GuardMarkTrigger { mark, nodes: nodes() })),
            keys.on_fault.map(|fault| ServiceFaultTrigger::OnFault(FaultAppliedTrigger { fault })),
            keys.when.map(|sql| ServiceFaultTrigger::When(ResultsQueryTrigger { sql })),
        ];
        let mut given: Vec<_> = given.into_iter().flatten().collect();
        let can_repeat = !given.is_empty();
        if let Some(weight) = keys.weight {
            let has_timing = keys.at.is_some() || keys.after.is_some() || keys.until.is_some() || keys.times.is_some();
            let message = "weight is from 1, and takes the place of any other trigger";
            require(weight > 0 && !can_repeat && !has_timing, "weight", message)?;
            given.push(ServiceFaultTrigger::Slots(WeightedTimeSlotTrigger { weight }));
        }
        require(
            given.len() <= 1,
            "",
            "a fault has just one of every, random, on_log, on_mark, on_node, on_change, on_disk, on_fault and when",
        )?;
        let trigger = given.pop().unwrap_or(ServiceFaultTrigger::Once);
        require(can_repeat || keys.until.is_none(), "until", "until is for a fault that repeats; add every or random")?;
        require(
            keys.times.is_none_or(|times| times == 1 || (times > 1 && can_repeat)),
            "times",
            "times is from 1, and above 1 it needs a trigger that can repeat, such as every, random, on_log or when",
        )?;
        let takes = |key| trigger.watched_nodes().is_some() && trigger.watched_nodes_key() == key;
        require(keys.log_nodes.is_empty() || takes("log_nodes"), "log_nodes", "log_nodes needs on_log or on_mark")?;
        let message = "on_nodes needs on_node, on_change or on_disk; on_log and on_mark take log_nodes";
        require(keys.on_nodes.is_empty() || takes("on_nodes"), "on_nodes", message)?;
        Ok(Self {
            trigger,
            at: keys.at.map(|time| time.0),
            after: keys.after,
            wait: keys.wait.map(|time| time.0),
            until: keys.until,
            times: keys.times,
        })
    }
}

impl From<FaultFiringSchedule> for FaultScheduleKeys {
    fn from(schedule: FaultFiringSchedule) -> Self {
        let shared = Self {
            at: schedule.at.map(ConfigDuration),
            after: schedule.after,
            wait: schedule.wait.map(ConfigDuration),
            until: schedule.until,
            times: schedule.times,
            ..Self::default()
        };
        match schedule.trigger {
            ServiceFaultTrigger::Once => shared,
            ServiceFaultTrigger::Every(periodic) => Self { every: Some(ConfigDuration(periodic.interval)), ..shared },
            ServiceFaultTrigger::Random(poisson) => {
                Self { random: Some(ConfigDuration(poisson.mean_interval)), ..shared }
            }
            ServiceFaultTrigger::OnLog(log) => Self { on_log: Some(log.pattern), log_nodes: log.nodes, ..shared },
            ServiceFaultTrigger::OnMark(mark) => Self { on_mark: Some(mark.mark), log_nodes: mark.nodes, ..shared },
            ServiceFaultTrigger::OnFault(follow_up) => Self { on_fault: Some(follow_up.fault), ..shared },
            ServiceFaultTrigger::OnNode(life) => Self { on_node: Some(life.event), on_nodes: life.nodes, ..shared },
            ServiceFaultTrigger::OnChange(change) => {
                Self { on_change: Some(change.sensor), on_nodes: change.nodes, ..shared }
            }
            ServiceFaultTrigger::OnDisk(disk) => Self {
                on_disk: Some(disk.operation),
                disk_path: disk.paths,
                operations_later: Some(disk.operations_later).filter(|&count| count > 0),
                on_nodes: disk.nodes,
                ..shared
            },
            ServiceFaultTrigger::When(query) => Self { when: Some(query.sql), ..shared },
            ServiceFaultTrigger::Slots(slots) => Self { weight: Some(slots.weight), ..shared },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::{Value, json};

    fn schedule(keys: Value) -> FaultFiringSchedule {
        serde_json::from_value(keys).unwrap()
    }

    #[test]
    fn every_trigger_is_written_back_as_it_was_read() {
        for keys in [
            json!({ "at": "1s", "after": "a", "wait": "2s" }),
            json!({ "every": "1s", "until": "SELECT 1", "times": 3 }),
            json!({ "random": "1s" }),
            json!({ "on_log": "x", "log_nodes": ["web"] }),
            json!({ "on_mark": "x", "log_nodes": ["db"] }),
            json!({ "on_fault": "a" }),
            json!({ "on_node": "start", "on_nodes": ["db"] }),
            json!({ "on_change": "leader", "on_nodes": ["db"] }),
            json!({ "on_disk": "sync", "disk_path": ["*.wal"], "operations_later": 3, "on_nodes": ["db"] }),
            json!({ "when": "SELECT 1" }),
            json!({ "weight": 2, "wait": "1s" }),
        ] {
            let mut written = serde_json::to_value(schedule(keys.clone())).unwrap();
            written.as_object_mut().unwrap().retain(|_, value| !value.is_null() && *value != json!([]));
            assert_eq!(written, keys);
        }
    }

    #[test]
    fn keys_that_contradict_each_other_name_the_key_to_blame() {
        for (keys, blamed) in [
            (json!({ "every": "1s", "when": "SELECT 1" }), ""),
            (json!({ "until": "SELECT 1" }), "until"),
            (json!({ "times": 2 }), "times"),
            (json!({ "every": "1s", "times": 0 }), "times"),
            (json!({ "every": "1s", "log_nodes": "web" }), "log_nodes"),
            (json!({ "on_node": "exit", "log_nodes": "web" }), "log_nodes"),
            (json!({ "on_log": "x", "on_nodes": "web" }), "on_nodes"),
            (json!({ "on_log": "x", "disk_path": "a" }), "disk_path"),
            (json!({ "on_log": "x", "operations_later": 1 }), "operations_later"),
            (json!({ "weight": 0 }), "weight"),
            (json!({ "weight": 1, "at": "1s" }), "weight"),
            (json!({ "weight": 1, "random": "1s" }), "weight"),
        ] {
            let error =
                FaultFiringSchedule::try_from(serde_json::from_value::<FaultScheduleKeys>(keys.clone()).unwrap()).err();
            assert_eq!(error.map(|error| error.key).as_deref(), Some(blamed), "{keys}");
        }
    }

    #[test]
    fn only_intervals_follow_ups_and_until_repeat_without_limit() {
        for (keys, max_firings, never_ends) in [
            (json!({}), Some(1), false),
            (json!({ "on_log": "x" }), Some(1), false),
            (json!({ "on_log": "x", "times": 3 }), Some(3), false),
            (json!({ "when": "SELECT 1", "until": "SELECT 0" }), None, false),
            (json!({ "every": "1s" }), None, true),
            (json!({ "on_fault": "a" }), None, true),
            (json!({ "random": "1s", "times": 2 }), Some(2), false),
        ] {
            let schedule = schedule(keys.clone());
            assert_eq!((schedule.max_firings(), schedule.never_ends()), (max_firings, never_ends), "{keys}");
        }
    }

    #[test]
    fn a_periodic_fault_first_waits_one_interval_unless_it_is_told_when_to_start() {
        let earliest_s = |keys| schedule(keys).earliest_firing().as_secs();
        assert_eq!(earliest_s(json!({ "every": "5s", "wait": "1s" })), 6);
        assert_eq!(earliest_s(json!({ "every": "5s", "at": "2s" })), 2);
        assert_eq!(earliest_s(json!({ "every": "5s", "after": "a" })), 0);
        assert!(schedule(json!({ "random": "5s", "at": "2s" })).starts_with_interval());
    }

    #[test]
    fn a_fault_that_falls_short_of_its_schedule_says_why() {
        let shortfall = |keys, firings, has_met_until| {
            schedule(keys).shortfall(FaultScheduleProgress { firings, has_met_until }, |name| name == "over")
        };
        let repeating = || json!({ "every": "1s", "until": "SELECT 1" });
        assert_eq!(shortfall(json!({}), 1, false), None);
        assert_eq!(shortfall(repeating(), 2, true), None);
        assert_eq!(shortfall(repeating(), 2, false).unwrap(), "never met its until");
        assert_eq!(shortfall(repeating(), 0, true).unwrap(), "never fired: its until was true from the start");
        let after = |name| shortfall(json!({ "after": name, "on_log": "x" }), 0, false).unwrap();
        assert_eq!(after("slow"), "never fired: slow was not over in time");
        assert_eq!(after("over"), "never fired: no log line matched");
    }

    #[test]
    fn a_mark_matches_its_own_line_and_no_longer_name() {
        let pattern = regex::Regex::new(&schedule(json!({ "on_mark": "a.b" })).trigger.log_pattern().unwrap()).unwrap();
        let matches =
            ["a.b", "a.bc", "axb"].map(|name| pattern.is_match(&format!("{GUARD_LINE_PREFIX}mark {name}: 1")));
        assert_eq!(matches, [true, false, false]);
    }
}
