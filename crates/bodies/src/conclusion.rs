//! Sums up the checks of one path's bodies on all nodes, once the run is over.

use crate::baseline::BodyBaseline;
use crate::difference::{BodySection, quote};
use crate::history::{FaultTimes, ValueChangeVerdict};
use std::collections::BTreeMap;

/// How many of the parts that vary are named in a note.
const MAX_NAMED_PARTS: usize = 5;

/// Answers of one node that were accepted during the run, and have turned out to be wrong.
pub struct WrongAnswerSeries {
    pub node: usize,
    pub requests: Vec<u64>,
    pub detail: String,
}

/// What the checks of one path's bodies have come to.
#[derive(Default)]
pub struct BodyCheckConclusion {
    /// The parts that vary by themselves, each with a value that it had.
    varying_parts: BTreeMap<BodySection, String>,
    /// Why it cannot be told whether some part of the body was right.
    doubts: Vec<String>,
    pub wrong_answers: Vec<WrongAnswerSeries>,
}

impl BodyCheckConclusion {
    /// Concludes from the baseline of each node, which comes with the node's index.
    pub fn new(baselines: &[(usize, &BodyBaseline)], faults: &FaultTimes) -> Self {
        let mut conclusion = Self::default();
        for (_, baseline) in baselines {
            conclusion.varying_parts.extend(baseline.varied_sections.clone());
            conclusion.doubts.extend_from_slice(&baseline.unlearnable_reasons);
        }
        let histories = baselines
            .iter()
            .flat_map(|(node, baseline)| baseline.histories.iter().map(move |history| (*node, history)));
        let judged: Vec<_> = histories.map(|(node, history)| (node, history, history.verdict(faults))).collect();
        for (node, history, verdict) in &judged {
            let difference = &history.first_difference;
            // A counter that has shown itself on one node is a counter on the others too.
            if judged
                .iter()
                .any(|(_, other, verdict)| *verdict == ValueChangeVerdict::Varies && other.is_about(difference))
            {
                conclusion.varying_parts.insert(difference.section.clone(), difference.expected.clone());
            } else if *verdict == ValueChangeVerdict::Unexplained {
                conclusion.doubts.push(history.describe());
            } else {
                let (requests, detail) = (history.differing_requests.clone(), history.describe());
                conclusion.wrong_answers.push(WrongAnswerSeries { node: *node, requests, detail });
            }
        }
        conclusion
    }

    /// A note that names the parts whose values were not compared, if there are any.
    pub fn note_on_varying_parts(&self, path: &str) -> Option<String> {
        let describe = |(section, example): (&BodySection, &String)| match section {
            BodySection::Line(_) => format!("{} in {section}", quote(example)),
            _ => section.to_string(),
        };
        let mut parts: Vec<_> = self.varying_parts.iter().take(MAX_NAMED_PARTS).map(describe).collect();
        if self.varying_parts.len() > MAX_NAMED_PARTS {
            parts.push(format!("and {} more", self.varying_parts.len() - MAX_NAMED_PARTS));
        }
        (!parts.is_empty())
            .then(|| format!("The body of {path} was checked apart from what varies by itself: {}.", parts.join(", ")))
    }

    /// A note that says why the body could not be checked in full, if it could not.
    pub fn note_on_unchecked_parts(&self, path: &str) -> Option<String> {
        let doubt = self.doubts.first()?;
        Some(format!(
            "The right body of {path} could not be learnt: before any fault, {doubt}. If that is as it should be, leave \
             that part out with mask."
        ))
    }
}
