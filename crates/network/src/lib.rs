//! The network of a service experiment.
//!
//! Each host has a veth pair to one switch. If the experiment never delays, drops or limits a frame, the switch is the
//! kernel's bridge. Otherwise it is an emulator in a thread of faultload.

#![forbid(unsafe_code)]

mod config;
mod emulator;
mod interfaces;
mod link;
mod packet;
mod switch;
mod topology;
mod tunnel;

pub use config::{EmulatedNetworkConfig, LinkOverride, TransitStubTopology};
pub use emulator::NetworkEmulator;
pub use interfaces::{BRIDGE_INDEX, switch_port};
pub use link::LinkConditions;
pub use packet::{PacketFilter, TransportProtocol};
pub use switch::{EmulatedSwitch, LinkFaultRule};
pub use topology::{base_conditions, excess_delay_warning, stub_names};
pub use tunnel::{EthernetFrameTunnel, RealNetworkLossReport, TunnelSentFrameCount};
