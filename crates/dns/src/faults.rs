//! The DNS faults that are active on a node, and the choice of the queries that they hit.

use anyhow::{Context, Result, ensure};
use globset::{GlobBuilder, GlobSet};
use rng::SeededRng;
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::Duration;

/// The most names of other queries that are kept, to show why a fault has hit none.
const MAX_OTHER_NAMES: usize = 5;

/// What a fault does to a query.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum DnsFaultAction {
    NoSuchName,
    ServerFailure,
    NoAnswer,
    Delay(Duration),
    /// The name has this address and no other.
    Address(IpAddr),
}

/// One firing of a DNS fault on one node.
#[derive(Clone, Serialize, Deserialize)]
pub struct DnsFaultRule {
    /// Globs for the names that are hit.
    pub names: Vec<String>,
    pub action: DnsFaultAction,
    /// The probability that a query for such a name is hit.
    pub share: f64,
    pub seed: u64,
}

impl DnsFaultRule {
    /// Compiles the globs, which ignore case and a final dot, as DNS does.
    pub fn compile_names(&self) -> Result<GlobSet> {
        let compile = |name: &String| {
            let is_name = !name.is_empty() && !name.contains([' ', ':', '/', ',']) && name.parse::<IpAddr>().is_err();
            ensure!(is_name, "{name:?} is no name of a host; write one such as \"db\" or \"*.example.com\"");
            Ok(GlobBuilder::new(name.trim_end_matches('.')).case_insensitive(true).build()?)
        };
        Ok(GlobSet::new(self.names.iter().map(compile).collect::<Result<Vec<_>>>()?)?)
    }
}

struct ActiveDnsFault {
    firing: u64,
    rule: DnsFaultRule,
    names: GlobSet,
    rng: SeededRng,
    queries: u64,
    hits: u64,
    other_names: BTreeSet<String>,
}

/// What all active faults together do to one query.
#[derive(Default, Debug, PartialEq)]
pub(crate) struct DnsQueryFate {
    pub delay: Duration,
    /// The action that takes the place of the right answer. It is never a delay.
    pub action: Option<DnsFaultAction>,
}

/// The active DNS faults of a node, in the order in which they began.
#[derive(Default)]
pub struct DnsFaults(Vec<ActiveDnsFault>);

impl DnsFaults {
    pub fn activate(&mut self, firing: u64, rule: DnsFaultRule) -> Result<()> {
        let (names, rng) = (rule.compile_names()?, SeededRng::new(rule.seed, 0));
        self.0.push(ActiveDnsFault { firing, rule, names, rng, queries: 0, hits: 0, other_names: BTreeSet::new() });
        Ok(())
    }

    /// Ends a fault, and returns its evidence. Fails if it has hit no query.
    pub fn deactivate(&mut self, firing: u64) -> Result<String> {
        let index = self.0.iter().position(|fault| fault.firing == firing).context("the fault is not active")?;
        let ActiveDnsFault { queries, hits, other_names, .. } = self.0.remove(index);
        let evidence = format!("it hit {hits} of {queries} DNS queries");
        ensure!(queries > 0, "{evidence}; a program that keeps its connections or its addresses looks up no name");
        let others = Vec::from_iter(other_names).join(", ");
        ensure!(hits > 0 || others.is_empty(), "{evidence}; the node asked for names such as {others}");
        ensure!(hits > 0, evidence);
        Ok(evidence)
    }

    /// Decides the fate of a query. `names` has its name, and then that name without each of the resolver's search
    /// domains. Delays add up, and of the other actions the earliest fault's is taken.
    pub(crate) fn decide(&mut self, names: &[&str]) -> DnsQueryFate {
        let mut fate = DnsQueryFate::default();
        for fault in &mut self.0 {
            fault.queries += 1;
            if !names.iter().any(|name| fault.names.is_match(name)) {
                let has_room = fault.other_names.len() < MAX_OTHER_NAMES;
                fault
                    .other_names
                    .extend(names.first().filter(|_| has_room).map(|name| name.escape_default().to_string()));
            } else if fault.rng.chance(fault.rule.share) {
                match fault.rule.action {
                    DnsFaultAction::Delay(delay) => fate.delay += delay,
                    _ if fate.action.is_some() => continue,
                    action => fate.action = Some(action),
                }
                fault.hits += 1;
            }
        }
        fate
    }
}

#[cfg(test)]
mod tests {
    use super::DnsFaultAction::*;
    use super::*;

    #[test]
    fn delays_add_up_the_first_answer_wins_and_a_fault_without_a_hit_fails() {
        let (mut faults, second) = (DnsFaults::default(), Duration::from_secs(1));
        let rules = [
            ("DB-*.", Delay(second)),
            ("*", Delay(second)),
            ("db-1", NoAnswer),
            ("db-?", NoSuchName),
            ("web", NoAnswer),
        ];
        for (firing, (name, action)) in (0..).zip(rules) {
            faults.activate(firing, DnsFaultRule { names: vec![name.into()], action, share: 1.0, seed: 1 }).unwrap();
        }
        assert_eq!(faults.decide(&["db-1.lan", "db-1"]), DnsQueryFate { delay: 2 * second, action: Some(NoAnswer) });
        assert_eq!(faults.deactivate(2).unwrap(), "it hit 1 of 1 DNS queries");
        assert!(faults.deactivate(3).is_err());
        assert!(faults.deactivate(4).unwrap_err().to_string().ends_with("such as db-1.lan"));
    }
}
