//! The `jitter` fault.

use crate::families::links::impairment_fault;

impairment_fault! {
    /// A fault that makes the delay of the packets on a host's links vary at random.
    pub struct LinkJitterFault requires jitter;
}
