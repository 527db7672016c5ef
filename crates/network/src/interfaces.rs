//! The indices of the network interfaces in the switch's namespace.

/// The interface index of the kernel's bridge, when that is the switch.
pub const BRIDGE_INDEX: u32 = 999;
const FIRST_PORT_INDEX: u32 = 1000;

/// Returns the interface index of the switch's end of a host's veth pair.
pub fn switch_port(host: usize) -> u32 {
    FIRST_PORT_INDEX + host as u32
}

/// Returns the host that would be connected to the interface with this index.
pub fn host_at_port(interface: u32) -> Option<usize> {
    interface.checked_sub(FIRST_PORT_INDEX).map(|host| host as usize)
}
