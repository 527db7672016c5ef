//! The `reordering` fault.

use crate::families::links::impairment_fault;

impairment_fault! {
    /// A fault that holds back a fraction of the packets on a host's links, so that later ones overtake them.
    pub struct PacketReorderingFault requires reordering;
}
