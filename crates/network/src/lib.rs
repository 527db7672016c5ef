//! The emulated network. Each host has a cable to one switch, which is the kernel's bridge if nothing is ever emulated.

#![forbid(unsafe_code)]

mod config;
mod emulator;
mod link;
mod switch;
mod topology;
mod tunnel;

pub use config::{LinkOverride, NetworkConfig, TransitStubTopology};
pub use emulator::NetworkEmulator;
pub use link::LinkConditions;
pub use switch::{EmulatedSwitch, LinkFaultRule};
pub use topology::{base_conditions, excess_delay_warning, stub_names};
pub use tunnel::{FrameLossReport, FrameTunnel, SentFrameCount};

/// The index of the bridge's interface.
pub const BRIDGE_INDEX: u32 = 999;

/// The index of the interface at the switch's end of a host's cable.
pub fn switch_port(host: usize) -> u32 {
    1000 + host as u32
}
