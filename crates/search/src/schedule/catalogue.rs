//! The faults from which a search makes up its schedules.

use anyhow::{Result, bail};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use std::hash::{Hash, Hasher};

/// The word in a list of faults that stands for all which are used by default.
const DEFAULT_WORD: &str = "default";

/// The keys of the partitions that cut their targets off from the other nodes, and so need other nodes.
pub const PARTITIONS_FROM_OTHERS: [&str; 2] = ["", r#"shape = "one-way""#];
pub const HALVES: &str = r#"shape = "halves""#;
pub const BRIDGE: &str = r#"shape = "bridge""#;

/// A set of kinds of fault that a service meets in much the same way. Two failures with the same symptom are the same
/// failure if they need the same families.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum FaultFamily {
    /// The node ends, and keeps its files.
    Crash,
    PowerLoss,
    Pause,
    Partition,
    /// The node or its links still work, but slowly or unreliably.
    Degradation,
    /// Some of the node's calls fail.
    Errors,
    Clock,
    Membership,
    /// Data is forged or destroyed, or the user's own command does something unknown.
    Damage,
}

/// One kind of fault as a search uses it.
#[derive(Debug)]
pub struct CatalogueEntry {
    /// The name in `--faults`. It is the fault's `kind`, except for the forged messages.
    pub name: &'static str,
    pub family: FaultFamily,
    /// How often the kind is drawn, relative to the others.
    pub weight: f64,
    /// The kind's own keys as lines of TOML, for each of its variants. The plainest comes first. A kind without any
    /// takes its keys from the user's own faults of that kind.
    pub variants: &'static [&'static str],
}

const fn entry(
    name: &'static str,
    family: FaultFamily,
    weight: f64,
    variants: &'static [&'static str],
) -> CatalogueEntry {
    CatalogueEntry { name, family, weight, variants }
}

/// The faults that a correct service must survive. Crashes and partitions have the most weight, since they cause most
/// of the published failures of distributed systems.
static DEFAULT_FAULTS: &[CatalogueEntry] = {
    use FaultFamily::*;
    &[
        entry("kill", Crash, 16.0, &[""]),
        entry("stop", Crash, 2.0, &[r#"grace = "2s""#]),
        entry("restart", Crash, 1.0, &[r#"grace = "2s""#]),
        entry("oom", Crash, 0.5, &[""]),
        entry("leak", Crash, 0.3, &["limit = \"64MiB\"\nspeed = \"64MiB\""]),
        entry("memory", Crash, 0.5, &[r#"limit = "16MiB""#, r#"limit = "64MiB""#]),
        entry("power-loss", PowerLoss, 22.0, &["", "tear = true"]),
        entry("pause", Pause, 8.0, &[""]),
        entry("partition", Partition, 20.0, &["", PARTITIONS_FROM_OTHERS[1], HALVES, BRIDGE, r#"peers = "workload""#]),
        entry("delay", Degradation, 2.0, &[r#"delay = "50ms""#, r#"delay = "400ms""#]),
        entry("jitter", Degradation, 0.5, &[r#"jitter = "100ms""#]),
        entry("loss", Degradation, 1.5, &[r#"loss = "20%""#, r#"loss = "60%""#]),
        entry("duplication", Degradation, 0.5, &[r#"duplication = "50%""#]),
        entry("reordering", Degradation, 0.5, &["reordering = \"30%\"\ndelay = \"20ms\""]),
        entry("bandwidth", Degradation, 0.5, &[r#"bandwidth = "200kbit""#]),
        entry("congestion", Degradation, 0.3, &["bandwidth = \"1Mbit\"\ntraffic = \"90%\""]),
        entry(
            "message",
            Degradation,
            1.5,
            &[
                "action = \"delay\"\ndelay = \"500ms\"\nshare = \"20%\"",
                // A connection that stayed open would pair later replies with the wrong requests.
                "action = \"lose-reply\"\nclose = true\nshare = \"20%\"",
                "action = \"drop\"\nclose = true\nshare = \"20%\"",
            ],
        ),
        entry(
            "dns",
            Errors,
            1.0,
            &[r#"problem = "no-answer""#, r#"problem = "server-failure""#, r#"problem = "no-such-name""#],
        ),
        entry("tls", Degradation, 0.5, &["problem = \"stall\"\nclose = true"]),
        entry("cpu", Degradation, 1.0, &[r#"limit = "2%""#]),
        entry("cpu-load", Degradation, 0.3, &["limit = \"10%\"\nworkers = 4"]),
        entry("slow-disk", Degradation, 4.0, &[r#"delay = "50ms""#, "delay = \"500ms\"\non = \"sync\""]),
        entry("io", Degradation, 0.5, &[r#"limit = "20kB/s""#]),
        entry("rate", Degradation, 0.5, &["factor = 3"]),
        entry("disk-full", Errors, 2.0, &[""]),
        entry("disk-error", Errors, 3.0, &[r#"on = "write""#, r#"on = "sync""#, r#"share = "10%""#]),
        entry("read-only", Errors, 0.7, &[""]),
        entry("lost-disk", Errors, 0.7, &[""]),
        entry("bad-blocks", Errors, 0.5, &["blocks = 8"]),
        entry("syscall", Errors, 0.5, &[r#"share = "5%""#]),
        entry("open-files", Errors, 0.7, &["limit = 8"]),
        entry("processes", Errors, 0.3, &["limit = 2"]),
        entry("device", Errors, 0.2, &[r#"device = "/dev/urandom""#]),
        entry(
            "clock",
            Clock,
            2.0,
            &[r#"offset = "+1m""#, r#"offset = "-1m""#, r#"offset = "+24h""#, r#"drift = "50%""#],
        ),
        entry("join", Membership, 2.0, &[""]),
    ]
};

/// The faults that forge or destroy data, which are used only if they are asked for.
static OPT_IN_FAULTS: &[CatalogueEntry] = {
    use FaultFamily::*;
    &[
        entry("leave", Membership, 4.0, &[r#"grace = "2s""#]),
        entry("churn", Membership, 4.0, &[""]),
        entry("flip", Damage, 4.0, &[r#"model = "mem""#, r#"model = "reg""#]),
        entry("corruption", Degradation, 2.0, &[r#"corruption = "20%""#]),
        entry("corrupt-reads", Damage, 4.0, &[r#"share = "10%""#]),
        entry("corrupt-file", Damage, 4.0, &[r#"path = "**/*""#, "path = \"**/*\"\ntruncate = \"90%\""]),
        entry("delete", Damage, 4.0, &[r#"path = "*""#]),
        entry("message-corrupt", Damage, 4.0, &["action = \"corrupt\"\nshare = \"10%\""]),
        entry("message-duplicate", Damage, 4.0, &["action = \"duplicate\"\nshare = \"10%\""]),
        entry("message-error", Damage, 4.0, &["action = \"error\"\nshare = \"10%\""]),
        entry("misconfigure", Damage, 4.0, &[]),
        entry("command", Damage, 4.0, &[]),
    ]
};

/// A reference to an entry of the catalogue, which is stored by its name.
#[derive(Clone, Copy, Debug)]
pub struct SearchFault(&'static CatalogueEntry);

impl SearchFault {
    pub fn all() -> impl Iterator<Item = Self> + Clone {
        DEFAULT_FAULTS.iter().chain(OPT_IN_FAULTS).map(Self)
    }

    pub fn named(name: &str) -> Option<Self> {
        Self::all().find(|fault| fault.name == name)
    }

    /// Lists the names in a user's list of faults, any of whose items may have several with commas between them.
    pub fn split_names(list: &[String]) -> impl Iterator<Item = String> {
        list.iter()
            .flat_map(|item| item.split(','))
            .map(|name| name.trim().to_lowercase())
            .filter(|name| !name.is_empty())
    }

    /// Reads a user's list of faults. An empty list stands for the default ones.
    pub fn select(names: &[String]) -> Result<Vec<Self>> {
        let names: Vec<_> = Self::split_names(names).collect();
        if let Some(unknown) = names.iter().find(|name| *name != DEFAULT_WORD && Self::named(name).is_none()) {
            let known = Self::all().map(|fault| fault.0.name).chain([DEFAULT_WORD]);
            bail!("a search has no fault {unknown}; {}", spec::suggest_name(unknown, known));
        }
        let has_defaults = names.is_empty() || names.iter().any(|name| name == DEFAULT_WORD);
        let is_default = |fault: &Self| DEFAULT_FAULTS.iter().any(|entry| entry.name == fault.name);
        Ok(Self::all()
            .filter(|fault| has_defaults && is_default(fault) || names.iter().any(|name| name == fault.name))
            .collect())
    }

    /// The value of the fault's key `kind`.
    pub fn kind(self) -> &'static str {
        if self.name.starts_with("message") { "message" } else { self.0.name }
    }

    /// Whether the fault is given a `for`. The others take no time, or would destroy data as they are undone.
    pub fn has_length(self) -> bool {
        !matches!(self.name, "restart" | "join" | "churn" | "flip")
    }

    /// Whether the fault is given a `target`.
    pub fn has_target(self) -> bool {
        self.name != "rate"
    }

    /// Whether the fault ends its node at once, and starts it again when it is over.
    pub fn is_crash(self) -> bool {
        matches!(self.name, "kill" | "power-loss" | "oom" | "stop")
    }

    /// Whether a correct program may end by itself under the fault, and then needs something to start it again.
    pub fn needs_restart_policy(self) -> bool {
        matches!(self.family, FaultFamily::Errors | FaultFamily::Damage) || matches!(self.name, "leak" | "memory")
    }

    /// Whether the fault can take its node out of service, and so counts for `max_down`.
    pub fn takes_node_down(self) -> bool {
        !matches!(self.family, FaultFamily::Degradation | FaultFamily::Clock) && self.name != "join"
    }

    /// How long the fault may wait for its node to stop, on top of its length, in milliseconds.
    pub fn grace_ms(self) -> u32 {
        match self.name {
            "stop" | "restart" | "leave" => 2000,
            // It has the default grace, and restarts its node twice.
            "misconfigure" => 20_000,
            _ => 0,
        }
    }

    /// Whether the fault attaches to its node with ptrace, which rules out a `clock` fault in the same run.
    pub fn traces_node(self) -> bool {
        matches!(self.name, "syscall" | "flip")
    }
}

impl std::ops::Deref for SearchFault {
    type Target = CatalogueEntry;

    fn deref(&self) -> &CatalogueEntry {
        self.0
    }
}

impl PartialEq for SearchFault {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl Eq for SearchFault {}

impl Hash for SearchFault {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.name.hash(state)
    }
}

impl Serialize for SearchFault {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.name)
    }
}

impl<'de> Deserialize<'de> for SearchFault {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let name = String::deserialize(deserializer)?;
        Self::named(&name).ok_or_else(|| serde::de::Error::custom(format!("there is no fault {name}")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_kind_of_fault_can_be_searched() {
        for kind in experiment::fault_kind_names() {
            assert!(SearchFault::named(kind).is_some(), "{kind} is missing from the catalogue");
        }
    }

    #[test]
    fn faults_that_destroy_data_are_used_only_if_they_are_named() {
        let select = |list: &[&str]| {
            let faults = SearchFault::select(&Vec::from_iter(list.iter().map(|name| name.to_string())))?;
            anyhow::Ok(Vec::from_iter(faults.iter().map(|fault| fault.0.name)))
        };
        let defaults = select(&[]).unwrap();
        assert!(["flip", "delete", "churn", "leave", "message-error"].iter().all(|name| !defaults.contains(name)));
        assert_eq!(select(&["flip", "Default"]).unwrap(), [defaults, vec!["flip"]].concat());
        assert_eq!(select(&["pause, kill"]).unwrap(), ["kill", "pause"]);
        assert!(select(&["paus"]).unwrap_err().to_string().contains("did you mean pause"));
    }
}
