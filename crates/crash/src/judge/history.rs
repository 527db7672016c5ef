//! Places the content of a crash state among the contents that a store had in the course of the run.

use anyhow::Result;
use rustc_hash::FxHashMap;

/// How the content of a store in a crash state relates to the contents that it had in the run.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PlaceInHistory {
    /// It is no older than the last content that the program had acknowledged.
    Current,
    /// It is an earlier content than the one that the program acknowledged with the operation at this index.
    OlderThan(usize),
    Unknown,
}

/// The points of a run at which a store is consistent. Its content there is read only when it is needed.
pub struct StoreHistory<Content> {
    /// The points in order, from the start of the run to its end, each with whether the operation before it acknowledges.
    points: Vec<(usize, bool)>,
    /// The content at the points that have been read, or `None` where it cannot be.
    contents: FxHashMap<usize, Option<Content>>,
}

impl<Content> StoreHistory<Content> {
    /// `between` has the points after the start and before the `end`, in order.
    pub fn new(between: impl Iterator<Item = (usize, bool)>, end: usize) -> Self {
        let points = [(0, false)].into_iter().chain(between.filter(|&(point, _)| point < end)).chain([(end, true)]);
        Self { points: points.collect(), contents: FxHashMap::default() }
    }

    /// Looks for the latest point whose content `matches` that of a crash at `crash_point`.
    pub fn place(
        &mut self,
        crash_point: usize,
        matches: impl Fn(&Content) -> bool,
        mut read_at: impl FnMut(usize) -> Result<Option<Content>>,
    ) -> Result<PlaceInHistory> {
        let last = self.points.len() - 1;
        let next = self.points.partition_point(|&(point, _)| point < crash_point).min(last);
        let mut acknowledged = None;
        for index in [last].into_iter().chain((0..=next).rev()) {
            let (point, acknowledges) = self.points[index];
            if let std::collections::hash_map::Entry::Vacant(unread) = self.contents.entry(point) {
                unread.insert(read_at(point)?);
            }
            match &self.contents[&point] {
                Some(content) if matches(content) => {
                    return Ok(acknowledged.map_or(PlaceInHistory::Current, PlaceInHistory::OlderThan));
                }
                Some(_) if acknowledges && point <= crash_point => acknowledged = acknowledged.or(Some(point - 1)),
                _ => {}
            }
        }
        Ok(PlaceInHistory::Unknown)
    }
}

#[cfg(test)]
mod tests {
    use super::PlaceInHistory::*;
    use super::*;

    #[test]
    fn content_may_be_older_than_the_crash_but_not_than_an_acknowledgement() {
        // The content at each point is the point itself.
        let mut history = StoreHistory::new([(2, false), (4, true), (6, false)].into_iter(), 9);
        let mut place = |crash_point, content| {
            history.place(crash_point, |&known| known == content, |point| Ok(Some(point))).unwrap()
        };
        assert_eq!([place(3, 0), place(3, 4), place(7, 4), place(1, 9)], [Current; 4]);
        assert_eq!([place(4, 2), place(9, 6)], [OlderThan(3), OlderThan(8)]);
        assert_eq!([place(5, 5), place(1, 6)], [Unknown; 2]);
    }
}
