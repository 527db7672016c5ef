//! The DNS server of a node that `dns` faults can hit. It answers from a table of the experiment's hosts, or forwards to
//! the server that a container had, and spoils the lookups that a fault selects.

#![forbid(unsafe_code)]

mod answer;
mod faults;
mod server;

pub use faults::{DnsFaultAction, DnsFaultRule, DnsFaults};
pub use server::{DnsAnswerSource, DnsServer};
