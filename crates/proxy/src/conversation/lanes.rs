//! Delayed frames, and those that have to wait behind them.

use super::Parcel;
use crate::rules::Rule;
use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;
use std::time::Instant;

/// Until when, and for which rule.
type Wait = Option<(Instant, Rc<Rule>)>;

#[derive(Default)]
pub struct Lanes {
    queues: BTreeMap<u32, VecDeque<(Parcel<'static>, Wait)>>,
    weight: usize,
}

impl Lanes {
    /// Gives the parcel back if it can go on at once.
    pub fn enter<'a>(&mut self, parcel: Parcel<'a>, wait: Wait) -> Option<Parcel<'a>> {
        if wait.is_none() && !self.queues.contains_key(&parcel.frame.lane) {
            return Some(parcel);
        }
        self.weight += parcel.weight();
        self.queues.entry(parcel.frame.lane).or_default().push_back((parcel.kept(), wait));
        None
    }

    pub fn take_due(&mut self, now: Instant) -> Vec<Parcel<'static>> {
        let is_due = |wait: &Wait| wait.as_ref().is_none_or(|(due, rule)| *due <= now || rule.is_lifted.get());
        let mut parcels = Vec::new();
        self.queues.retain(|_, queue| {
            parcels.extend(std::iter::from_fn(|| Some(queue.pop_front_if(|(_, wait)| is_due(wait))?.0)));
            !queue.is_empty()
        });
        self.weight -= parcels.iter().map(Parcel::weight).sum::<usize>();
        parcels
    }

    pub fn next_due(&self) -> Option<Instant> {
        self.queues.values().filter_map(|queue| Some(queue.front()?.1.as_ref()?.0)).min()
    }

    pub fn weight(&self) -> usize {
        self.weight
    }
}
