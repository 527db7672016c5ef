//! The `[network]` table of an experiment file.

use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::Deserialize;
use spec::values::{ConfigDuration, StringList};

/// Declares a struct for a TOML table that has the keys of a link besides its own fields. With serde's `flatten`,
/// errors would lose their line numbers.
#[macro_export]
macro_rules! with_link_keys {
    ($(#[$meta:meta])* pub struct $name:ident { $($fields:tt)* }) => {
        $(#[$meta])*
        pub struct $name {
            $($fields)*
            /// The time that a packet takes in one direction.
            pub delay: Option<::spec::values::ConfigDuration>,
            /// The most by which each packet's delay is randomly longer or shorter. Packets stay in order.
            pub jitter: Option<::spec::values::ConfigDuration>,
            /// The share of packets that are dropped.
            pub loss: Option<::spec::values::Fraction>,
            /// The share of packets that arrive twice.
            pub duplication: Option<::spec::values::Fraction>,
            /// The share of packets that are held back, so that later ones overtake them.
            pub reordering: Option<::spec::values::Fraction>,
            /// The share of packets that get a bit flipped, which their checksum catches.
            pub corruption: Option<::spec::values::Fraction>,
            /// The bandwidth between each pair of hosts, in each direction.
            pub bandwidth: Option<::spec::values::Bandwidth>,
        }

        impl $name {
            /// Returns `base` with the values that this table sets in place of its own.
            pub fn over(&self, base: $crate::LinkConditions) -> $crate::LinkConditions {
                $crate::LinkConditions {
                    delay: self.delay.map_or(base.delay, |value| value.0),
                    jitter: self.jitter.map_or(base.jitter, |value| value.0),
                    loss: self.loss.map_or(base.loss, |value| value.0),
                    duplication: self.duplication.map_or(base.duplication, |value| value.0),
                    reordering: self.reordering.map_or(base.reordering, |value| value.0),
                    corruption: self.corruption.map_or(base.corruption, |value| value.0),
                    bandwidth: self.bandwidth.map(|value| value.0).or(base.bandwidth),
                    ..base
                }
            }
        }
    };
}

with_link_keys! {
    /// The conditions on the link between any two hosts, including the workload's host.
    #[derive(Clone, Deserialize, JsonSchema)]
    #[serde(deny_unknown_fields)]
    pub struct EmulatedNetworkConfig {
        /// The delay from one site to another, as in eu = { us = "40ms" }. It holds for the way back too, unless that
        /// is given.
        #[serde(default)]
        pub latency: IndexMap<String, IndexMap<String, ConfigDuration>>,
        pub transit_stub: Option<TransitStubTopology>,
        /// Exceptions for particular links. A later entry overrides an earlier one.
        #[serde(default)]
        pub links: Vec<LinkOverride>,
    }
}

with_link_keys! {
    /// Conditions that replace the network's general ones on the links between some hosts.
    #[derive(Clone, Deserialize, JsonSchema)]
    #[serde(deny_unknown_fields)]
    pub struct LinkOverride {
        /// The senders: nodes, groups, sites or "workload".
        pub from: StringList,
        /// The receivers: nodes, groups, sites or "workload".
        pub to: StringList,
        /// Whether the conditions hold only from the senders to the receivers. By default they hold in both directions.
        #[serde(default)]
        pub one_way: bool,
    }
}

/// A generated transit-stub topology: sites that hang off a backbone of routers. The sites are stub-1, stub-2 and so
/// on, and hosts without a site are dealt out among them.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct TransitStubTopology {
    /// The number of transit routers in the backbone.
    pub transits: usize,
    /// The number of sites on each transit router.
    pub stubs: usize,
    /// The mean delay between neighbouring transit routers; 20ms by default.
    pub transit_delay: Option<ConfigDuration>,
    /// The mean delay from a site to its transit router; 5ms by default.
    pub stub_delay: Option<ConfigDuration>,
    /// The delay within a site; 1ms by default.
    pub local_delay: Option<ConfigDuration>,
}
