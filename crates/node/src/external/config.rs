//! What an experiment says about its external nodes.

use crate::disk::DiskFaultRequirements;
use indexmap::IndexMap;
use sandbox::cgroup::CgroupController;
use spec::layout::ExperimentHostList;
use spec::values::StringList;
use spec::{ConfigKeyValidationError, ExperimentSource, NodeGroupConfig};
use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

/// The part of an experiment that is needed to find its external nodes and attach to them. Discovery adds what it
/// learns about each node to `groups` and `layout`.
pub struct ExternalNodeDiscoveryContext<'a> {
    /// The experiment's name, for error messages.
    pub name: &'a str,
    pub source: &'a ExperimentSource,
    /// The directory that holds the experiment file.
    pub directory: &'a Path,
    pub vars: BTreeMap<String, String>,
    /// The paths of the Compose files.
    pub compose: StringList,
    pub groups: IndexMap<String, NodeGroupConfig>,
    pub layout: ExperimentHostList,
    /// The needs of each external node, by its index in `layout`.
    pub needs: BTreeMap<usize, ExternalNodeNeeds>,
}

/// What the workload and the faults need of one external node.
pub struct ExternalNodeNeeds {
    /// The ports that clients connect to.
    pub ports: BTreeSet<u16>,
    /// The cgroup controllers of the resource faults that may hit the node.
    pub controllers: BTreeSet<CgroupController>,
    /// The features of the disk that takes the place of the node's volumes, if disk faults may hit it.
    pub disk: Option<DiskFaultRequirements>,
    /// Whether clock faults may hit the node.
    pub has_clock: bool,
}

impl ExternalNodeDiscoveryContext<'_> {
    pub(crate) fn has_external_nodes(&self) -> bool {
        self.layout.hosts.iter().any(|host| host.external.is_some())
    }

    /// Builds an error that names the line of `key` in the experiment file.
    pub(super) fn error_at_key(&self, key: &str, message: String) -> anyhow::Error {
        self.source.locate_error(ConfigKeyValidationError { key: key.into(), message })
    }
}
