//! The calls of a golden run by where they are made from, and which of them stand for the rest if there are many.

use crate::{FaultListing, FaultModelContext, ListedFault, SeededRng, scope};
use rustc_hash::{FxBuildHasher, FxHashMap};
use std::hash::{BuildHasher, Hash};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use tracer::backtrace::CodeLocation;

/// Up to so many calls, every one is faulted.
const MAX_UNSAMPLED_CALLS: usize = 1000;
/// Beyond that, so many of each call site: those at its two ends, and a random sample of the others.
const SAMPLES_PER_SITE: usize = 16;
const KEPT_AT_EACH_END: usize = 3;
/// How many frames outside the C library tell one call site from another.
const CALL_SITE_DEPTH: usize = 8;

struct CallSiteSamples<T> {
    /// The calls that may yet be chosen, each with its rank: the lowest go first.
    kept: Vec<(u64, T)>,
    call_count: usize,
}

pub struct CallSiteSampler<T> {
    context: FaultModelContext,
    /// In the order of their first calls.
    sites: Vec<CallSiteSamples<T>>,
    by_key: FxHashMap<u64, usize>,
    /// What `--in` names in each object.
    scopes: FxHashMap<Arc<str>, Vec<Range<u64>>>,
    rng: SeededRng,
}

impl<T> CallSiteSampler<T> {
    pub fn new(context: &FaultModelContext) -> Self {
        Self {
            context: context.clone(),
            sites: Vec::new(),
            by_key: FxHashMap::default(),
            scopes: FxHashMap::default(),
            rng: SeededRng::new(context.spec.seed, 0),
        }
    }

    /// A number for the call site of a backtrace and whatever else sets a call apart. `None` if `--in` leaves it out.
    pub fn site_key(&mut self, frames: &[CodeLocation], discriminator: impl Hash) -> Option<u64> {
        let Self { context, scopes, .. } = self;
        let is_in_scope = |frame: &CodeLocation| {
            let Some((path, elf)) = frame.object.as_ref().zip(context.objects.for_location(frame)) else {
                return false;
            };
            let ranges = scopes
                .entry(path.clone())
                .or_insert_with(|| scope::object_scope_ranges(&context.spec.scope, Path::new(&**path), &elf));
            ranges.iter().any(|range| range.contains(&frame.address))
        };
        // Generated code is somewhere else in every run.
        let program_frames =
            frames.iter().filter(|frame| !frame.is_in_runtime() && frame.object.is_some()).take(CALL_SITE_DEPTH);
        (context.spec.scope.is_empty() || frames.iter().any(is_in_scope))
            .then(|| FxBuildHasher.hash_one((program_frames.collect::<Vec<_>>(), discriminator)))
    }

    fn max_per_site(&self) -> usize {
        MAX_UNSAMPLED_CALLS.max(self.context.spec.faults.unwrap_or(0) as usize)
    }

    pub fn add(&mut self, site: u64, call: T) {
        let max = self.max_per_site();
        let index = *self.by_key.entry(site).or_insert(self.sites.len());
        if index == self.sites.len() {
            self.sites.push(CallSiteSamples { kept: Vec::new(), call_count: 0 });
        }
        let site = &mut self.sites[index];
        let rank = if site.call_count < KEPT_AT_EACH_END { 0 } else { 1 + self.rng.below(u64::MAX) };
        site.kept.push((rank, call));
        site.call_count += 1;
        if site.kept.len() > 2 * max {
            let latest = site.kept.split_off(site.kept.len() - KEPT_AT_EACH_END);
            site.kept.sort_by_key(|(rank, _)| *rank);
            site.kept.truncate(max);
            site.kept.extend(latest);
        }
    }

    /// The faults of the calls that are chosen, which are enough for `-n` if there are that many.
    pub fn list_faults(mut self, faults_of: impl Fn(&T) -> Vec<ListedFault>) -> FaultListing {
        for site in &mut self.sites {
            for (rank, _) in site.kept.iter_mut().rev().take(KEPT_AT_EACH_END) {
                *rank = 0;
            }
            site.kept.sort_by_key(|(rank, _)| *rank);
        }
        let seen: usize = self.sites.iter().map(|site| site.call_count).sum();
        let mut per_site = if seen <= MAX_UNSAMPLED_CALLS { MAX_UNSAMPLED_CALLS } else { SAMPLES_PER_SITE };
        loop {
            let chosen = self.sites.iter().flat_map(|site| site.kept.iter().take(per_site));
            let mut faults: Vec<_> = chosen.clone().flat_map(|(_, call)| faults_of(call)).collect();
            if faults.len() as u64 >= self.context.spec.faults.unwrap_or(0) || per_site >= self.max_per_site() {
                faults.sort_by_key(|fault| fault.moment);
                let note = (chosen.clone().count() < seen).then(|| {
                    let ends = format!("the first and last {KEPT_AT_EACH_END} among them");
                    format!("Of {seen} calls, up to {per_site} for each call site stand for the rest, {ends}; a larger -n takes more.")
                });
                return FaultListing { faults, calls: seen as u64, note };
            }
            per_site = (2 * per_site).min(self.max_per_site());
        }
    }
}
