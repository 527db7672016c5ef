//! The `duplication` fault.

use crate::families::links::impairment_fault;

impairment_fault! {
    /// A fault that delivers a fraction of the packets on a host's links twice.
    pub struct PacketDuplicationFault requires duplication;
}
