//! The `bandwidth` fault.

use crate::families::links::impairment_fault;

impairment_fault! {
    /// A fault that limits the bandwidth of a host's links.
    pub struct LinkBandwidthFault requires bandwidth;
}
