//! The facts about a kind of fault that the rest of the program acts on.

use node::disk::DiskFaultRequirements;
use proxy::ProxyProtocol;
use sandbox::cgroup::CgroupController;
use spec::values::TargetNodeCountOrShare;
use std::collections::BTreeMap;
use std::time::Duration;
use tls::{TlsClientSettings, TlsTerminationKey, TlsTerminationSettings};

/// Which hosts a kind of fault can be applied to.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum EligibleHosts {
    /// Any node, whether it is running or not.
    #[default]
    AnyNode,
    /// A node that is running, and that no other fault is ending.
    RunningNode,
    /// A node that is spare or has left the service.
    AbsentNode,
    /// Any node, or the workload's host.
    AnyHost,
    /// The workload's host alone. Such a fault takes no `target`.
    Workload,
}

/// When a fault starts the node that it hits.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum WhenFaultStartsNode {
    #[default]
    Never,
    /// The fault's undo starts the node, which happens only if the fault has a `for`.
    OnUndo,
    Always,
}

/// What a link fault needs of the emulated network.
#[derive(Clone, Copy)]
pub struct LinkFaultRequirements<'a> {
    /// The names of the hosts at the far end of its links, as far as the fault gives them.
    pub peers: &'a [String],
    /// Whether it treats packets one by one, so that hosts must not hand over 64 KiB at once.
    pub is_per_packet: bool,
}

/// The fault proxy that a fault needs in front of its targets. What is left out is the workload's.
#[derive(Clone, Copy)]
pub struct RequiredProxyEndpoint<'a> {
    pub port: Option<u16>,
    pub protocol: Option<ProxyProtocol>,
    pub tls: Option<&'a TlsTerminationKey>,
    /// Whether the proxy has to end TLS even if neither the fault nor the workload has the key `tls`.
    pub needs_tls: bool,
}

/// The TCP port that a workload sends to, with what it speaks there.
#[derive(Clone)]
pub struct ServiceEndpoint {
    pub port: u16,
    pub protocol: ProxyProtocol,
    pub tls: Option<TlsClientSettings>,
}

/// The settings of the fault proxy in front of one port.
#[derive(Clone, Default)]
pub struct ProxiedPort {
    /// The protocol that the proxy parses, which a proxy for faults of TLS can do without.
    pub protocol: Option<ProxyProtocol>,
    /// The key `tls` of the first fault that has one.
    pub tls_key: Option<TlsTerminationKey>,
    /// How the proxy ends TLS, if it does.
    pub tls: Option<TlsTerminationSettings>,
    /// How the proxy connects to the server for the workload, if not as it does for the other clients.
    pub workload_upstream: Option<TlsClientSettings>,
}

/// For each host, the ports that have a fault proxy in front of them.
pub type ProxiedPorts = BTreeMap<usize, BTreeMap<u16, ProxiedPort>>;

/// Which hosts a fault can hit, what has to be set up for it, and what it does to a node's life. The default
/// describes a fault that can hit any node and needs nothing.
#[derive(Clone, Copy, Default)]
pub struct FaultRequirements<'a> {
    pub eligible_hosts: EligibleHosts,
    /// Whether the fault hits all nodes if it has no `target`. Otherwise a target is required.
    pub targets_all_by_default: bool,
    /// How many nodes are picked if the target has no `pick`. `None` takes all.
    pub default_pick: Option<TargetNodeCountOrShare>,
    /// How long the fault lasts if it has no `for`. `None` is until the end of the run.
    pub default_length: Option<Duration>,
    /// Whether the time that applying the fault takes counts as part of its `for`.
    pub length_includes_apply: bool,

    /// The controller that the node's cgroup must have.
    pub cgroup_controller: Option<CgroupController>,
    /// What the node's directory must be capable of, which makes it a FUSE file system.
    pub disk: Option<DiskFaultRequirements>,
    /// Whether the node must be traced from its start, so that its clock can be changed.
    pub skews_clock: bool,
    /// Whether the node's lookups of names must go to a DNS server of its own.
    pub spoils_dns: bool,
    /// What the fault needs of the network, if it acts on links.
    pub links: Option<LinkFaultRequirements<'a>>,
    /// The proxy that the fault needs, if it acts on messages.
    pub proxy: Option<RequiredProxyEndpoint<'a>>,
    /// Whether the fault needs a node that the experiment has started in its own sandbox. This rules out external
    /// nodes, as does a need for a skewed clock. A need for a disk rules out all but Compose services.
    pub needs_sandbox: bool,

    /// Whether the fault deletes or edits files, which must be there when it fires.
    pub edits_files: bool,
    /// Whether the fault attaches to the node's processes with ptrace, and so changes the program from inside.
    pub traces_node: bool,
    /// Whether the fault can be put on a node that is down, and then counts as applied only if the node runs.
    pub takes_effect_while_running: bool,
    /// Whether the fault ends the node, or leads the kernel to.
    pub may_end_node: bool,
    /// When the fault starts the node, which not every external node allows.
    pub starts_node: WhenFaultStartsNode,
    /// Whether the fault changes the workload or the service's membership, which only the controller can do.
    pub changes_service: bool,
    /// Whether the fault keeps a node out of the service, so that another fault can make it join.
    pub makes_node_absent: bool,
}

impl FaultRequirements<'_> {
    /// The requirements of a fault that needs only a running node.
    pub fn for_running_node() -> Self {
        Self { eligible_hosts: EligibleHosts::RunningNode, ..Self::default() }
    }

    /// Whether the host needs a cgroup, a disk, a clock or a DNS server of its own, which must be set up before its node starts.
    pub fn needs_node_features(&self) -> bool {
        self.cgroup_controller.is_some() || self.disk.is_some() || self.skews_clock || self.spoils_dns
    }

    /// Whether the fault has had no effect if its node was down for as long as it lasted.
    pub fn is_void_on_down_node(&self) -> bool {
        self.takes_effect_while_running || self.needs_node_features()
    }

    /// Whether the fault ends, starts, freezes or traces its node, which can get in the way of any other fault there.
    pub fn can_obstruct_others(&self) -> bool {
        self.eligible_hosts == EligibleHosts::RunningNode || self.starts_node != WhenFaultStartsNode::Never
    }

    /// Whether the fault is put on an external node anew after each restart, once faultload has noticed that.
    pub fn lapses_at_external_restart(&self) -> bool {
        let is_there_at_start = self.skews_clock || self.disk.is_some();
        self.links.is_some() || self.proxy.is_some() || (self.is_void_on_down_node() && !is_there_at_start)
    }

    /// Whether the fault changes nothing but the nodes that it hits, so that their own machine can fire it.
    pub fn is_node_local(&self) -> bool {
        self.links.is_none() && !self.changes_service
    }
}
