//! Rules: which messages to strike, and the count of those that were.

mod checks;
mod spec;

pub use spec::{Action, Matching, RuleSpec};

use crate::codecs::{Protocol, Subject};
use crate::way::Way;
use anyhow::Result;
use dice::{Dice, seed_for};
use ipnet::IpNet;
use regex::bytes::Regex;
use serde::Serialize;
use std::cell::{Cell, RefCell};
use std::net::IpAddr;
use std::rc::Rc;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Counts {
    /// Messages that fit the rule, before `nth`, `first` and `share` choose among them.
    pub matched: u64,
    /// Those to which the action was done.
    pub hits: u64,
    /// Those that were chosen, and to which it could not be done.
    pub missed: u64,
}

pub struct Rule {
    pub spec: RuleSpec,
    pub counts: Cell<Counts>,
    /// It has been removed, and what it holds back is to go on.
    pub is_lifted: Cell<bool>,
    patterns: Vec<(usize, Regex)>,
    networks: Vec<IpNet>,
    choices: RefCell<Dice>,
    places: RefCell<Dice>,
}

impl Rule {
    pub fn new(spec: RuleSpec, protocol: Protocol, seed: u64) -> Result<Rc<Self>> {
        spec.check(protocol)?;
        let [choices, places] = [0, 1].map(|stream| Dice::new(seed_for(seed, &spec.name), stream).into());
        let (patterns, networks) = (spec.patterns(protocol)?, spec.networks()?);
        let (counts, is_lifted) = Default::default();
        Ok(Rc::new(Self { spec, counts, is_lifted, patterns, networks, choices, places }))
    }

    /// Counts the message if it fits, and says whether it is chosen.
    pub fn consider(self: &Rc<Self>, way: Way, peer: IpAddr, subject: &Subject) -> Option<Strike> {
        let fits = way == self.spec.direction
            && (self.networks.is_empty() || self.networks.iter().any(|network| network.contains(&peer)))
            && self.patterns.iter().all(|(field, pattern)| pattern.is_match(&subject[*field]));
        if !fits {
            return None;
        }
        let number = self.count(|counts| counts.matched += 1).matched;
        let is_chosen = self.spec.share.is_none_or(|share| self.choices.borrow_mut().fraction() < share)
            && self.spec.nth.is_none_or(|nth| number == nth)
            && self.spec.first.is_none_or(|first| number <= first);
        is_chosen.then(|| Strike { rule: self.clone(), has_landed: false })
    }

    pub fn place_below(&self, bound: usize) -> usize {
        self.places.borrow_mut().below(bound as u64) as usize
    }

    fn count(&self, change: impl FnOnce(&mut Counts)) -> Counts {
        let mut counts = self.counts.get();
        change(&mut counts);
        self.counts.set(counts);
        counts
    }
}

/// A rule's claim on one message. Unless it lands, it counts as missed, so that no path can lose one in silence.
pub struct Strike {
    pub rule: Rc<Rule>,
    has_landed: bool,
}

impl Strike {
    pub fn land(&mut self) {
        if !std::mem::replace(&mut self.has_landed, true) {
            self.rule.count(|counts| counts.hits += 1);
        }
    }

    pub fn has_landed(&self) -> bool {
        self.has_landed
    }
}

impl Drop for Strike {
    fn drop(&mut self) {
        if !self.has_landed {
            self.rule.count(|counts| counts.missed += 1);
        }
    }
}
