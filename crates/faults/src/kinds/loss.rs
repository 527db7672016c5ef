//! The `loss` fault.

use crate::families::links::impairment_fault;

impairment_fault! {
    /// A fault that drops a fraction of the packets on a host's links.
    pub struct PacketLossFault requires loss;
}
