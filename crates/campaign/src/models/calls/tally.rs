//! The calls of a golden run by where they are made from, and which of them stand for the rest if there are many.

use crate::models::{Dice, Listed, Listing, Tools, scope};
use crate::stacks::Frame;
use rustc_hash::{FxBuildHasher, FxHashMap};
use std::hash::{BuildHasher, Hash};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

/// Up to so many calls, every one is faulted.
const FEW: usize = 1000;
/// Beyond that, so many of each call site: those at its two ends, and a random sample of the others.
const PER_SITE: usize = 16;
const AT_EACH_END: usize = 3;
/// How many frames outside the C library tell one call site from another.
const DEPTH: usize = 8;

struct Site<T> {
    /// The calls that may yet be chosen, each with its rank: the lowest go first.
    kept: Vec<(u64, T)>,
    seen: usize,
}

pub struct Tally<T> {
    tools: Tools,
    /// In the order of their first calls.
    sites: Vec<Site<T>>,
    by_key: FxHashMap<u64, usize>,
    /// What `--in` names in each object.
    scopes: FxHashMap<Arc<str>, Vec<Range<u64>>>,
    dice: Dice,
}

impl<T> Tally<T> {
    pub fn new(tools: &Tools) -> Self {
        let (sites, by_key, scopes) = Default::default();
        Self { tools: tools.clone(), sites, by_key, scopes, dice: Dice::new(tools.spec.seed, 0) }
    }

    /// A number for the call site of a backtrace and whatever else sets a call apart. `None` if `--in` leaves it out.
    pub fn site_of(&mut self, frames: &[Frame], particulars: impl Hash) -> Option<u64> {
        let Self { tools, scopes, .. } = self;
        let is_in_scope = |frame: &Frame| {
            let Some((path, elf)) = frame.object.as_ref().zip(tools.objects.of(frame)) else { return false };
            let ranges = scopes
                .entry(path.clone())
                .or_insert_with(|| scope::named_in(&tools.spec.scope, Path::new(&**path), &elf));
            ranges.iter().any(|range| range.contains(&frame.address))
        };
        // Generated code is somewhere else in every run.
        let own = frames.iter().filter(|frame| !frame.is_in_runtime() && frame.object.is_some()).take(DEPTH);
        (tools.spec.scope.is_empty() || frames.iter().any(is_in_scope))
            .then(|| FxBuildHasher.hash_one((own.collect::<Vec<_>>(), particulars)))
    }

    fn most_per_site(&self) -> usize {
        FEW.max(self.tools.spec.faults.unwrap_or(0) as usize)
    }

    pub fn add(&mut self, site: u64, call: T) {
        let (most, index) = (self.most_per_site(), *self.by_key.entry(site).or_insert(self.sites.len()));
        if index == self.sites.len() {
            self.sites.push(Site { kept: Vec::new(), seen: 0 });
        }
        let site = &mut self.sites[index];
        site.kept.push((if site.seen < AT_EACH_END { 0 } else { 1 + self.dice.below(u64::MAX) }, call));
        site.seen += 1;
        if site.kept.len() > 2 * most {
            let latest = site.kept.split_off(site.kept.len() - AT_EACH_END);
            site.kept.sort_by_key(|(rank, _)| *rank);
            site.kept.truncate(most);
            site.kept.extend(latest);
        }
    }

    /// The faults of the calls that are chosen, which are enough for `-n` if there are that many.
    pub fn list(mut self, faults_of: impl Fn(&T) -> Vec<Listed>) -> Listing {
        for site in &mut self.sites {
            site.kept.iter_mut().rev().take(AT_EACH_END).for_each(|(rank, _)| *rank = 0);
            site.kept.sort_by_key(|(rank, _)| *rank);
        }
        let seen: usize = self.sites.iter().map(|site| site.seen).sum();
        let mut per_site = if seen <= FEW { FEW } else { PER_SITE };
        loop {
            let chosen = self.sites.iter().flat_map(|site| site.kept.iter().take(per_site));
            let mut faults: Vec<_> = chosen.clone().flat_map(|(_, call)| faults_of(call)).collect();
            if faults.len() as u64 >= self.tools.spec.faults.unwrap_or(0) || per_site >= self.most_per_site() {
                faults.sort_by_key(|fault| fault.moment);
                let note = (chosen.clone().count() < seen).then(|| {
                    let ends = format!("the first and last {AT_EACH_END} among them");
                    format!("Of {seen} calls, up to {per_site} for each call site stand for the rest, {ends}; a larger -n takes more.")
                });
                return Listing { faults, calls: seen as u64, note };
            }
            per_site = (2 * per_site).min(self.most_per_site());
        }
    }
}
