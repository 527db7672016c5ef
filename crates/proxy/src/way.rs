//! The two directions of a connection.

use serde::{Deserialize, Serialize};
use std::ops::{Index, IndexMut};

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Way {
    /// From the client to the server.
    #[default]
    #[serde(alias = "upstream")]
    In,
    #[serde(alias = "downstream")]
    Out,
}

impl Way {
    pub const BOTH: [Self; 2] = [Self::In, Self::Out];

    pub fn back(self) -> Self {
        if self == Self::In { Self::Out } else { Self::In }
    }

    /// As Toxiproxy calls it.
    pub fn stream(self) -> &'static str {
        if self == Self::In { "upstream" } else { "downstream" }
    }
}

/// One for each way.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Ways<T>(pub [T; 2]);

impl<T> Index<Way> for Ways<T> {
    type Output = T;

    fn index(&self, way: Way) -> &T {
        &self.0[way as usize]
    }
}

impl<T> IndexMut<Way> for Ways<T> {
    fn index_mut(&mut self, way: Way) -> &mut T {
        &mut self.0[way as usize]
    }
}
