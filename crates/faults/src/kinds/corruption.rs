//! The `corruption` fault.

use crate::families::links::impairment_fault;

impairment_fault! {
    /// A fault that flips a bit in a fraction of the packets on a host's links.
    pub struct PacketCorruptionFault requires corruption;
}
