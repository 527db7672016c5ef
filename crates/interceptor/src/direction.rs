//! The two directions of a connection.

use serde::{Deserialize, Serialize};
use std::ops::{Index, IndexMut};

/// The direction in which bytes travel through a proxied connection.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ProxyStreamDirection {
    /// From the client to the server.
    #[default]
    #[serde(alias = "upstream")]
    In,
    /// From the server to the client.
    #[serde(alias = "downstream")]
    Out,
}

impl ProxyStreamDirection {
    pub const BOTH: [Self; 2] = [Self::In, Self::Out];

    pub fn opposite(self) -> Self {
        if self == Self::In { Self::Out } else { Self::In }
    }

    /// Returns Toxiproxy's name for the direction.
    pub fn stream_name(self) -> &'static str {
        if self == Self::In { "upstream" } else { "downstream" }
    }
}

/// A pair of values, one for each direction of a connection, indexed by [`ProxyStreamDirection`].
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct PerDirection<T>(pub [T; 2]);

impl<T> Index<ProxyStreamDirection> for PerDirection<T> {
    type Output = T;

    fn index(&self, direction: ProxyStreamDirection) -> &T {
        match direction {
            ProxyStreamDirection::In => &self.0[0],
            ProxyStreamDirection::Out => &self.0[1],
        }
    }
}

impl<T> IndexMut<ProxyStreamDirection> for PerDirection<T> {
    fn index_mut(&mut self, direction: ProxyStreamDirection) -> &mut T {
        match direction {
            ProxyStreamDirection::In => &mut self.0[0],
            ProxyStreamDirection::Out => &mut self.0[1],
        }
    }
}
