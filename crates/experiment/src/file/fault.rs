//! The keys of a fault in an experiment file.

use network::with_link_keys;
use spec::values::{ClockShift, ConfigDuration, Fraction, ScalarValue, StringList, TargetCount};

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::de::value::{MapAccessDeserializer, SeqAccessDeserializer};
use serde::de::{Deserializer, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Serialize};
use std::fmt;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema, strum::IntoStaticStr)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum FaultKind {
    Cpu,
    CpuLoad,
    Memory,
    Oom,
    Leak,
    Device,
    Io,
    Processes,
    OpenFiles,
    DiskFull,
    ReadOnly,
    SlowDisk,
    DiskError,
    BadBlocks,
    CorruptReads,
    LostDisk,
    PowerLoss,
    Clock,
    Delete,
    CorruptFile,
    Misconfigure,
    Restart,
    Kill,
    Stop,
    Pause,
    Join,
    Leave,
    Churn,
    Partition,
    Delay,
    Jitter,
    Loss,
    Duplication,
    Reordering,
    Corruption,
    Bandwidth,
    Congestion,
    Rate,
    Flip,
    Syscall,
    Message,
    Command,
}

impl FaultKind {
    pub fn name(self) -> &'static str {
        self.into()
    }
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum PartitionShape {
    /// The targets are cut off from the other nodes.
    #[default]
    Isolate,
    /// The targets are split in two at random.
    Halves,
    /// The same, but one of them still reaches both halves.
    Bridge,
    /// The targets hear the other nodes, and are not heard.
    OneWay,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum TrafficDirection {
    #[default]
    Both,
    Out,
    In,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum BitFlipModel {
    Reg,
    #[default]
    Mem,
    Code,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum AffectedClocks {
    #[default]
    Wall,
    Monotonic,
    Both,
}

with_link_keys! {
    #[derive(Clone, Deserialize, JsonSchema)]
    #[serde(deny_unknown_fields)]
    pub struct Fault {
        pub kind: FaultKind,
        /// For `after`, and for the results.
        pub name: Option<String>,
        pub target: Option<FaultTarget>,
        /// How long it lasts; by default to the end.
        #[serde(rename = "for")]
        pub length: Option<ConfigDuration>,
        /// When it fires. With another trigger, the earliest time.
        pub at: Option<ConfigDuration>,
        /// It fires again and again at this interval.
        pub every: Option<ConfigDuration>,
        /// It fires at random, with this mean interval.
        pub random: Option<ConfigDuration>,
        /// It waits until the fault with this name is over.
        pub after: Option<String>,
        /// It fires on a log line that matches this regular expression. Without a target it hits that line's node.
        pub on_log: Option<String>,
        /// The same, on a mark of this name from a program's guard.
        pub on_mark: Option<String>,
        /// Whose logs and marks; all by default.
        #[serde(default)]
        pub log_nodes: StringList,
        /// It fires when this SQL turns true.
        pub when: Option<String>,
        /// It fires whenever the fault with this name begins. Without a target it hits the same nodes.
        pub on_fault: Option<String>,
        /// It fires in the slots of [faultload], as often as this says against the other weights.
        pub weight: Option<u32>,
        /// It is a repair, and the measures of the fault before it run on through it.
        #[serde(default)]
        pub corrective: bool,
        /// So long after its trigger.
        pub wait: Option<ConfigDuration>,
        /// It stops repeating when this SQL is true.
        pub until: Option<String>,
        /// How often it fires at most: by default once, or without limit with `every`, `random` or `until`.
        pub times: Option<u64>,
        /// The run does not fail if it never fires, or finds no node.
        #[serde(default)]
        pub optional: bool,
        /// stop and leave: how long a node gets to end by itself; 10s by default.
        pub grace: Option<ConfigDuration>,
        #[serde(default)]
        pub shape: PartitionShape,
        /// The other ends of the links that it hits. By default all nodes, and except in a partition the workload.
        #[serde(default)]
        pub peers: StringList,
        #[serde(default)]
        pub direction: TrafficDirection,
        /// congestion: how much of the bandwidth cross traffic takes.
        pub traffic: Option<Fraction>,
        /// rate: the new rate of the workload, or by how much to multiply it.
        pub rate: Option<f64>,
        pub factor: Option<f64>,
        /// flip: as in a campaign.
        #[serde(default)]
        pub model: BitFlipModel,
        #[serde(default)]
        pub region: StringList,
        #[serde(default, rename = "in")]
        pub scope: StringList,
        pub bits: Option<u32>,
        /// syscall: as in a campaign; by default `io` fails with EIO.
        #[serde(default)]
        pub calls: StringList,
        #[serde(default)]
        pub path: StringList,
        #[serde(default)]
        pub errors: StringList,
        /// syscall: how many of those calls fail; all by default.
        pub share: Option<Fraction>,
        /// message: the port on which the target listens; by default the workload's.
        pub port: Option<u16>,
        /// message: http, grpc, redis, postgres or giop; on the workload's port, its own by default.
        #[schemars(with = "Option<String>")]
        pub protocol: Option<proxy::ProxyProtocol>,
        /// message: delay, drop, lose-reply, duplicate, reorder, corrupt, error or bogus.
        #[schemars(with = "Option<String>")]
        pub action: Option<proxy::MessageFaultAction>,
        /// message: patterns for the protocol's fields, such as { command = "SET", key = "user:*" }.
        #[serde(default, rename = "match")]
        pub matching: proxy::MessageMatchPatterns,
        /// message: only the Nth that matches, or the first N.
        pub nth: Option<u64>,
        pub first: Option<u64>,
        /// message: the code and the text of an error, or the text of a bogus message.
        pub code: Option<ScalarValue>,
        pub text: Option<String>,
        /// message: the connection is closed after a message that is dropped or lost.
        #[serde(default)]
        pub close: bool,
        #[serde(skip)]
        pub is_from_outside: bool,
        /// Among those of the file.
        #[serde(skip)]
        pub position: Option<usize>,
        /// The variants that have it, by name or with * for any letters; all by default.
        #[serde(default)]
        pub variants: StringList,
        /// command: run on each target when the fault begins, and when it ends.
        pub command: Option<String>,
        pub undo: Option<String>,
        /// A share of a core, a size, a size a second or a count. For disk-full, the room that is left.
        pub limit: Option<ScalarValue>,
        /// The limit starts here, and comes to `limit` in the time `over`, in so many `steps` or smoothly.
        pub from: Option<ScalarValue>,
        pub over: Option<ConfigDuration>,
        pub steps: Option<u32>,
        /// cpu-load: how many threads compete with the node; 8 by default.
        pub workers: Option<usize>,
        /// leak: bytes a second; by default the limit in 5s.
        pub speed: Option<ScalarValue>,
        /// device: its path.
        pub device: Option<String>,
        /// disk-error and slow-disk: which accesses; all by default.
        #[serde(default)]
        pub on: StringList,
        /// bad-blocks: how many, of 4 KiB; 1 by default.
        pub blocks: Option<usize>,
        /// power-loss: each unsynced sector may or may not reach the disk.
        #[serde(default)]
        pub tear: bool,
        /// power-loss: changes to directories that were not synced are dropped too.
        #[serde(default)]
        pub entries: bool,
        #[serde(default)]
        pub clock: AffectedClocks,
        /// clock: it is off by so much while the fault lasts.
        pub offset: Option<ClockShift>,
        /// clock: it is set forward or back for good.
        pub jump: Option<ClockShift>,
        /// clock: it runs so much fast, or with a minus slow.
        pub drift: Option<ScalarValue>,
        /// corrupt-file: the share of each file that is kept, in place of flipping `bits`.
        pub truncate: Option<Fraction>,
        /// misconfigure: a regular expression, and what takes the place of each match.
        pub replace: Option<String>,
        pub with: Option<String>,
    }
}

impl Fault {
    /// Of the lines that fire it. A mark is such a line.
    pub fn log_pattern(&self) -> Option<String> {
        self.on_log.clone().or(self.on_mark.as_deref().map(crate::guard::mark_pattern))
    }
}

/// Chooses nodes when the fault fires.
#[derive(Clone, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NodeSelector {
    /// Groups or nodes; all by default.
    #[serde(default, alias = "nodes", alias = "node")]
    pub group: StringList,
    #[serde(default)]
    pub site: StringList,
    /// An SQL condition on the `nodes` view.
    #[serde(rename = "where")]
    pub condition: Option<String>,
    pub pick: Option<TargetCount>,
}

/// Names alone are short for a table with just those.
#[derive(Clone)]
pub struct FaultTarget(pub NodeSelector);

impl JsonSchema for FaultTarget {
    fn schema_name() -> std::borrow::Cow<'static, str> {
        "Target".into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        json_schema!({ "anyOf": [generator.subschema_for::<StringList>(), generator.subschema_for::<NodeSelector>()] })
    }
}

// An untagged enum would hide the mistakes inside the table.
impl<'de> Deserialize<'de> for FaultTarget {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(FaultTargetVisitor).map(Self)
    }
}

struct FaultTargetVisitor;

impl<'de> Visitor<'de> for FaultTargetVisitor {
    type Value = NodeSelector;

    fn expecting(&self, output: &mut fmt::Formatter) -> fmt::Result {
        output.write_str("a name, a list of names, or a table such as { group = \"web\", pick = 1 }")
    }

    fn visit_str<E>(self, name: &str) -> Result<NodeSelector, E> {
        Ok(NodeSelector { group: StringList(vec![name.into()]), ..Default::default() })
    }

    fn visit_seq<A: SeqAccess<'de>>(self, names: A) -> Result<NodeSelector, A::Error> {
        let names = Vec::deserialize(SeqAccessDeserializer::new(names))?;
        if names.is_empty() {
            return Err(serde::de::Error::invalid_length(0, &self));
        }
        Ok(NodeSelector { group: StringList(names), ..Default::default() })
    }

    fn visit_map<A: MapAccess<'de>>(self, table: A) -> Result<NodeSelector, A::Error> {
        NodeSelector::deserialize(MapAccessDeserializer::new(table))
    }
}
