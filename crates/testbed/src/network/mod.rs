//! The emulated network. Each host has a cable to one switch, which is the kernel's bridge if nothing is ever emulated.

mod emulator;
mod link;
mod proxies;
mod switch;
mod topology;

pub use emulator::NetworkEmulator;
pub use link::LinkConditions;
pub use proxies::NodeProxies;
pub use switch::{EmulatedSwitch, LinkFaultRule};
pub use topology::{base_conditions, excess_delay_warning, stub_names};

use crate::file::types::ExperimentConfig;

/// The index of the bridge's interface.
pub const BRIDGE_INDEX: u32 = 999;

/// The index of the interface at the switch's end of a host's cable.
pub fn switch_port(host: usize) -> u32 {
    1000 + host as u32
}

pub fn is_emulated(experiment: &ExperimentConfig) -> bool {
    experiment.has_control_api
        || experiment.hosts.is_some()
        || experiment.network.is_some()
        || experiment.faults.iter().any(crate::faults::is_link_fault)
}

/// Whether hosts have to send real packets, where they would rather hand over 64 KiB at once.
pub fn needs_segmentation(experiment: &ExperimentConfig) -> bool {
    let none = LinkConditions::default();
    let of_network =
        experiment.network.iter().flat_map(|it| it.links.iter().map(|link| link.over(none)).chain([it.over(none)]));
    // A frame for another machine has to fit a datagram.
    experiment.has_control_api
        || experiment.hosts.is_some()
        || of_network.chain(experiment.faults.iter().map(|fault| fault.over(none))).any(LinkConditions::is_per_packet)
}
