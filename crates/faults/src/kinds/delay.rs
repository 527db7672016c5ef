//! The `delay` fault.

use crate::families::links::impairment_fault;

impairment_fault! {
    /// A fault that delays the packets on a host's links.
    pub struct LinkDelayFault requires delay;
}
