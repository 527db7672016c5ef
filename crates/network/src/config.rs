//! The `[network]` table of an experiment file.

use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::Deserialize;
use spec::values::{ConfigDuration, StringList};

/// Declares a table that has the keys of a link beside its own. `flatten` would lose the lines of mistakes.
#[macro_export]
macro_rules! with_link_keys {
    ($(#[$meta:meta])* pub struct $name:ident { $($fields:tt)* }) => {
        $(#[$meta])*
        pub struct $name {
            $($fields)*
            /// One way.
            pub delay: Option<::spec::values::ConfigDuration>,
            /// Each packet's delay is up to so much more or less. Packets stay in order.
            pub jitter: Option<::spec::values::ConfigDuration>,
            pub loss: Option<::spec::values::Fraction>,
            pub duplication: Option<::spec::values::Fraction>,
            /// So many packets are held back, and later ones overtake them.
            pub reordering: Option<::spec::values::Fraction>,
            /// So many packets get a bit flipped, which their checksum catches.
            pub corruption: Option<::spec::values::Fraction>,
            /// For each pair of hosts, each way.
            pub bandwidth: Option<::spec::values::Bandwidth>,
        }

        impl $name {
            /// `base`, with what this table sets in place of its own.
            pub fn over(&self, base: $crate::LinkConditions) -> $crate::LinkConditions {
                $crate::LinkConditions {
                    delay: self.delay.map_or(base.delay, |it| it.0),
                    jitter: self.jitter.map_or(base.jitter, |it| it.0),
                    loss: self.loss.map_or(base.loss, |it| it.0),
                    duplication: self.duplication.map_or(base.duplication, |it| it.0),
                    reordering: self.reordering.map_or(base.reordering, |it| it.0),
                    corruption: self.corruption.map_or(base.corruption, |it| it.0),
                    bandwidth: self.bandwidth.map(|it| it.0).or(base.bandwidth),
                    ..base
                }
            }
        }
    };
}

with_link_keys! {
    /// The links between any two hosts, the workload's included.
    #[derive(Clone, Deserialize, JsonSchema)]
    #[serde(deny_unknown_fields)]
    pub struct NetworkConfig {
        /// The delay from one site to another, and back unless that is given too: eu = { us = "40ms" }.
        #[serde(default)]
        pub latency: IndexMap<String, IndexMap<String, ConfigDuration>>,
        pub transit_stub: Option<TransitStubTopology>,
        /// Exceptions. A later one goes before an earlier one.
        #[serde(default)]
        pub links: Vec<LinkOverride>,
    }
}

with_link_keys! {
    #[derive(Clone, Deserialize, JsonSchema)]
    #[serde(deny_unknown_fields)]
    pub struct LinkOverride {
        /// Nodes, groups, sites or "workload".
        pub from: StringList,
        pub to: StringList,
        /// Otherwise the way back is the same.
        #[serde(default)]
        pub one_way: bool,
    }
}

/// A generated topology. Its sites are stub-1, stub-2 and so on, and hosts without a site are dealt out among them.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct TransitStubTopology {
    /// Routers of the backbone.
    pub transits: usize,
    /// Sites on each of them.
    pub stubs: usize,
    /// The mean delay between neighbouring transit routers; 20ms by default.
    pub transit_delay: Option<ConfigDuration>,
    /// The mean delay from a site to its transit router; 5ms by default.
    pub stub_delay: Option<ConfigDuration>,
    /// Within a site; 1ms by default.
    pub local_delay: Option<ConfigDuration>,
}
