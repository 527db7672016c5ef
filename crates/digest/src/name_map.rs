//! A map by name that is quick to fill from a million rows.

use indexmap::IndexMap;
use rustc_hash::FxBuildHasher;

/// A map from names to values that keeps the order in which the names were first inserted.
pub type OrderedNameMap<T> = IndexMap<String, T, FxBuildHasher>;

/// Returns the index of `name` in the map, inserting a default value if the name is new. Only a new name is copied.
pub fn index_or_insert<T: Default>(map: &mut OrderedNameMap<T>, name: &str) -> usize {
    map.get_index_of(name).unwrap_or_else(|| map.insert_full(name.into(), T::default()).0)
}

/// Returns the value for `name`, inserting a default value if the name is new. Only a new name is copied.
pub fn get_or_insert_default<'a, T: Default>(map: &'a mut OrderedNameMap<T>, name: &str) -> &'a mut T {
    let index = index_or_insert(map, name);
    &mut map[index]
}
