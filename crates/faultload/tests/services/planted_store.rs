//! Experiments on `programs/store.py`, a small store into which one bug at a time can be planted.

use crate::experiments::LONG_TIMEOUT;
use crate::support::{FinishedCommand, TestEnvironment, TestResultsFile};

/// A fault that comes at once. It leaves the file by which the store's bugs know that there has been a fault.
pub const MARKER_FAULT: &str = "[[faults]]\nkind = 'command'\ntarget = 'kv'\ncommand = 'touch faulted'\n";

/// A fault that kills `kv-1` once the store has acknowledged a write. With [`UNTIL_THE_END`] the node comes back.
pub const KILL_FAULT: &str = "[[faults]]\nkind = 'kill'\ntarget = 'kv-1'
    when = \"SELECT count(*) FROM operations WHERE node = 'kv-1' AND outcome = 'ok' AND action != 'read'\"\n";
pub const UNTIL_THE_END: &str = "for = '1h'\n";

/// The parts of an experiment on the store. Each is a fragment of TOML.
#[derive(Clone, Copy)]
pub struct StoreExperiment<'a> {
    /// The name of the planted bug.
    pub bug: &'a str,
    /// More keys of `[nodes.kv]`.
    pub node_keys: &'a str,
    /// The names of the nodes that copy their writes to each other.
    pub peers: &'a str,
    /// The keys of `[workload]` that choose its kind and its check.
    pub workload: &'a str,
    /// More keys of `[workload]`.
    pub workload_keys: &'a str,
    pub faults: &'a str,
}

pub const SET: StoreExperiment = StoreExperiment {
    bug: "none",
    node_keys: "",
    peers: "",
    workload: "kind = 'redis'",
    workload_keys: "",
    faults: MARKER_FAULT,
};
pub const REGISTER: StoreExperiment =
    StoreExperiment { workload: "kind = 'redis'\ncheck = 'register'\nkeys = 2", ..SET };
pub const PAGES: StoreExperiment =
    StoreExperiment { workload: "kind = 'http'\nport = 8080\npath = ['/', '/cart']", ..SET };

/// A key for a workload whose store will never settle, so that the test does not wait for it.
pub const NO_SETTLING: &str = "settle = '0s'\n";

impl StoreExperiment<'_> {
    /// Runs the experiment. It has one connection to each node, so the store sees the same history in every run.
    pub fn run<'e>(&self, env: &'e TestEnvironment) -> (FinishedCommand, TestResultsFile<'e>) {
        let Self { bug, node_keys, peers, workload, workload_keys, faults } = self;
        env.write("store.py", include_str!("../programs/store.py"));
        let text = format!(
            "vars = {{ BUG = '{bug}', PEERS = '{peers}' }}
            [nodes.kv]\ncommand = 'exec python3 -S $EXPERIMENT_DIR/store.py'\nready.port = 6379\n{node_keys}
            [workload]\ntarget = 'kv'\nconnections = 1\n{LONG_TIMEOUT}{workload}\n{workload_keys}\n{faults}"
        );
        // A fault that waits for a write needs a run that is long enough for one, however busy the machine is.
        env.attempt(if faults.contains("when =") { 3.0 } else { 0.5 }, &text)
    }
}

impl TestResultsFile<'_> {
    /// Returns the measures that the run has violated, in alphabetical order and joined by spaces.
    pub fn violated_measures(&self) -> String {
        self.query_column("SELECT DISTINCT measure FROM safety_violations ORDER BY 1")
    }
}
