//! The emulated network. Each host has a cable to one switch, which is the kernel's bridge if nothing is ever emulated.

mod fronts;
mod path;
mod pump;
mod switch;
mod topology;

pub use fronts::Fronts;
pub use path::Conditions;
pub use pump::Emulator;
pub use switch::{Rule, Switch};
pub use topology::{conditions, excess_delay, stub_names};

use crate::file::types::Experiment;

/// The index of the bridge's interface.
pub const BRIDGE: u32 = 999;

/// The index of the interface at the switch's end of a host's cable.
pub fn port_of(host: usize) -> u32 {
    1000 + host as u32
}

pub fn is_emulated(experiment: &Experiment) -> bool {
    experiment.is_controlled
        || experiment.hosts.is_some()
        || experiment.network.is_some()
        || experiment.faults.iter().any(crate::faults::is_on_links)
}

/// Whether hosts have to send real packets, where they would rather hand over 64 KiB at once.
pub fn needs_single_packets(experiment: &Experiment) -> bool {
    let none = Conditions::default();
    let of_network =
        experiment.network.iter().flat_map(|it| it.links.iter().map(|link| link.over(none)).chain([it.over(none)]));
    // A frame for another machine has to fit a datagram.
    experiment.is_controlled
        || experiment.hosts.is_some()
        || of_network
            .chain(experiment.faults.iter().map(|fault| fault.over(none)))
            .any(Conditions::treats_packets_singly)
}
