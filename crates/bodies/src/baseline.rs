//! Learns from the answers before the run which parts of a body vary, and checks later answers in all other parts.

use crate::difference::{BodyDifference, BodyDifferenceKind, BodySection, ParsedBody, quote};
use crate::history::{AnswerTiming, ValueHistory, step_between};
use crate::tokens::{is_word, parse_number};
use crate::volatility::is_generated_identifier;
use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;
use tokio::time::Instant;

/// A value that goes back and forth between this many values or fewer may be right in only one of them.
const MAX_ALTERNATING_VALUES: usize = 4;
/// The most tokens of a part that varies in length. A longer one would hide too much.
const MAX_VARYING_TOKENS: usize = 8;
/// The most values of one body whose changes are followed. A body that differs in more has become another body.
const MAX_HISTORIES: usize = 16;

/// What may stand in a part of a body that varies.
#[derive(Clone, Copy, PartialEq)]
enum AllowedVariation {
    AnyNumber,
    AnyWord,
    AnyTokens,
    AnyOrder,
    /// Nobody can tell what is right here, so nothing is checked and the run cannot pass.
    Unlearnable,
}

/// A part of a body that was seen to vary before the run.
#[derive(Clone)]
struct VaryingBodyPart {
    section: BodySection,
    tokens: Range<usize>,
    allowed: AllowedVariation,
}

impl VaryingBodyPart {
    fn excuses(&self, difference: &BodyDifference) -> bool {
        use BodyDifferenceKind::{Length, Order, Value, VolatileValue};
        let BodyDifference { section, tokens, found, .. } = difference;
        let is_inside = self.tokens.start <= tokens.start && tokens.end <= self.tokens.end;
        let is_here = self.section == *section && is_inside;
        match (self.allowed, difference.kind) {
            (AllowedVariation::AnyNumber, Value | VolatileValue) => is_here && parse_number(found).is_some(),
            (AllowedVariation::AnyWord, Value | VolatileValue) => is_here && is_word(found),
            (AllowedVariation::AnyTokens, Value | VolatileValue | Length) | (AllowedVariation::AnyOrder, Order) => {
                is_here
            }
            // A body that is sometimes of another kind altogether is still checked when it is of the usual kind.
            (AllowedVariation::Unlearnable, _) if self.section == BodySection::Whole => is_here,
            (AllowedVariation::Unlearnable, _) => self.section.contains(section) && is_inside,
            _ => false,
        }
    }
}

/// How a sequence of values from before the run behaves.
#[derive(PartialEq)]
enum ValueSequencePattern {
    /// It changed once, as when a service finishes starting, and is taken to stay as it is.
    Settled,
    Rising,
    /// It keeps taking new values.
    Fresh,
    /// It keeps returning to a few values, or to one.
    Alternating,
}

fn sequence_pattern(values: &[&str]) -> ValueSequencePattern {
    let mut runs = values.to_vec();
    runs.dedup();
    let mut counts = BTreeMap::<&str, usize>::new();
    for value in values {
        *counts.entry(value).or_default() += 1;
    }
    if runs.windows(2).all(|pair| step_between(pair[0], pair[1]).is_some_and(|step| step > 0.0)) {
        ValueSequencePattern::Rising
    } else if counts.len() == runs.len() {
        let is_fresh = runs.len() > 2 || runs.iter().all(|value| is_generated_identifier(value));
        if is_fresh { ValueSequencePattern::Fresh } else { ValueSequencePattern::Settled }
    } else if counts.len() <= MAX_ALTERNATING_VALUES || counts.values().any(|&count| 3 * count > values.len()) {
        ValueSequencePattern::Alternating
    } else {
        ValueSequencePattern::Fresh
    }
}

/// One answer during the run, with what is known about its moment.
pub struct BodyObservation<'a> {
    pub body: &'a [u8],
    /// The number of the request, as the `operations` view has it.
    pub request: u64,
    /// From the sending of the request to the arrival of its answer.
    pub period: Range<Instant>,
    pub is_before_faults: bool,
}

/// What one node answers to one request when nothing is wrong.
pub struct BodyBaseline {
    /// The bodies from before the run, or only one if all were the same. Later bodies are compared with the last.
    samples: Vec<Vec<u8>>,
    reference: ParsedBody,
    node_names: Rc<[String]>,
    varying_parts: Vec<VaryingBodyPart>,
    /// The parts that have varied in an accepted way, each with a value that it had, for a note.
    pub varied_sections: BTreeMap<BodySection, String>,
    /// Why parts of the body could not be learnt.
    pub unlearnable_reasons: Vec<String>,
    /// The values that were steady before the run, and whose changes since are judged when it is over.
    pub histories: Vec<ValueHistory>,
    answers: u64,
    last_sent: Instant,
}

impl BodyBaseline {
    /// Learns from bodies in the order in which they came, of which there is at least one. A body may name any of
    /// `node_names` as the node that served it.
    pub fn learn(mut samples: Vec<Vec<u8>>, node_names: Rc<[String]>) -> Self {
        let answers = samples.len() as u64;
        if samples.iter().all(|sample| *sample == samples[0]) {
            samples.truncate(1);
        }
        let reference = ParsedBody::parse(samples.last().map_or(&[], Vec::as_slice));
        let differences: Vec<_> =
            samples.iter().map(|sample| reference.differences(&ParsedBody::parse(sample), &node_names)).collect();
        let mut baseline = Self {
            samples,
            reference,
            node_names,
            varying_parts: Vec::new(),
            varied_sections: BTreeMap::new(),
            unlearnable_reasons: Vec::new(),
            histories: Vec::new(),
            answers,
            last_sent: Instant::now(),
        };
        baseline.learn_differences(&differences);
        baseline
    }

    /// Learns what varies from each sample's differences from the last sample.
    fn learn_differences(&mut self, differences: &[Vec<BodyDifference>]) {
        let mut by_section = BTreeMap::<&BodySection, Vec<(usize, &BodyDifference)>>::new();
        for (sample, differences) in differences.iter().enumerate() {
            for difference in differences {
                by_section.entry(&difference.section).or_default().push((sample, difference));
            }
        }
        let (mut varying_words, mut has_fresh_values) = (0, false);
        for in_section in by_section.values() {
            let is_value = |kind| matches!(kind, BodyDifferenceKind::Value | BodyDifferenceKind::VolatileValue);
            let mut places = BTreeMap::<usize, Vec<_>>::new();
            // The first answer often differs from the rest, as from a cache that is still cold.
            let varies_in_form =
                in_section.iter().any(|(sample, difference)| *sample > 0 && !is_value(difference.kind));
            for &(sample, difference) in in_section {
                if varies_in_form {
                    if difference.kind != BodyDifferenceKind::VolatileValue {
                        places.entry(0).or_default().push((sample, difference));
                    }
                } else if is_value(difference.kind) {
                    places.entry(difference.tokens.start).or_default().push((sample, difference));
                }
            }
            for at_place in places.values() {
                let pattern = self.learn_place(at_place, differences.len());
                let tokens = &at_place[0].1.tokens;
                varying_words += if pattern == Some(ValueSequencePattern::Settled) {
                    0
                } else {
                    tokens.len().min(MAX_VARYING_TOKENS)
                };
                has_fresh_values |= pattern == Some(ValueSequencePattern::Fresh);
            }
        }
        if has_fresh_values && varying_words >= self.reference.word_count() {
            self.unlearnable_reasons.push("every value in it differs from one answer to the next".into());
        }
    }

    /// Learns what may stand at one place, from the samples that differ there, each with its index. Returns how the
    /// values behave, unless that does not matter.
    fn learn_place(
        &mut self,
        differences: &[(usize, &BodyDifference)],
        sample_count: usize,
    ) -> Option<ValueSequencePattern> {
        use BodyDifferenceKind::{Length, Order, Structure, VolatileValue};
        let first = differences[0].1;
        let kinds = || differences.iter().map(|(_, difference)| difference.kind);
        let ranges = || differences.iter().map(|(_, difference)| &difference.tokens);
        let tokens = ranges().map(|range| range.start).min()?..ranges().map(|range| range.end).max()?;
        let mut values = vec![first.expected.as_str(); sample_count];
        for (sample, difference) in differences {
            values[*sample] = &difference.found;
        }
        let are_numbers = values.iter().all(|value| parse_number(value).is_some());
        let any_value = if are_numbers { AllowedVariation::AnyNumber } else { AllowedVariation::AnyWord };
        let (allowed, pattern) = if kinds().all(|kind| kind == Order) {
            (AllowedVariation::AnyOrder, None)
        } else if kinds().all(|kind| kind == VolatileValue) {
            (any_value, None)
        } else if kinds().any(|kind| kind == Structure || kind == Order) || tokens.len() > MAX_VARYING_TOKENS {
            (AllowedVariation::Unlearnable, None)
        } else {
            match sequence_pattern(&values) {
                ValueSequencePattern::Settled => return Some(ValueSequencePattern::Settled),
                ValueSequencePattern::Alternating => (AllowedVariation::Unlearnable, None),
                pattern if kinds().any(|kind| kind == Length) => (AllowedVariation::AnyTokens, Some(pattern)),
                pattern => (any_value, Some(pattern)),
            }
        };
        if allowed == AllowedVariation::Unlearnable {
            let BodyDifference { section, expected, found, .. } = first;
            let reason = format!("{section} has {} in some answers and {} in others", quote(expected), quote(found));
            self.unlearnable_reasons.push(reason);
        } else {
            self.varied_sections.entry(first.section.clone()).or_insert_with(|| first.expected.clone());
        }
        self.varying_parts.push(VaryingBodyPart { section: first.section.clone(), tokens, allowed });
        pattern
    }

    fn reference_bytes(&self) -> &[u8] {
        self.samples.last().map_or(&[], Vec::as_slice)
    }

    fn unexcused_differences(&self, body: &[u8]) -> Vec<BodyDifference> {
        let mut differences = self.reference.differences(&ParsedBody::parse(body), &self.node_names);
        differences.retain(|difference| !self.varying_parts.iter().any(|part| part.excuses(difference)));
        differences
    }

    /// Whether another node's body differs from this one only in what varies anyway.
    pub fn agrees_with(&self, other: &Self) -> bool {
        let differences = self.unexcused_differences(other.reference_bytes());
        differences.iter().all(|difference| difference.kind == BodyDifferenceKind::VolatileValue)
    }

    /// The baseline for a node that has joined during the run. It must answer as this one does, or, given its
    /// `own_first_body`, only vary in the same parts.
    pub fn for_new_node(&self, own_first_body: Option<&[u8]>) -> Self {
        let mut baseline = Self::learn(self.samples.clone(), self.node_names.clone());
        if let Some(body) = own_first_body {
            baseline.reference = ParsedBody::parse(body);
            *baseline.samples.last_mut().expect("a baseline has a sample") = body.into();
        }
        baseline
    }

    fn describe_first_differing_byte(&self, body: &[u8]) -> String {
        let offset = self.reference_bytes().iter().zip(body).take_while(|(one, other)| one == other).count();
        format!("the body differs at byte {offset}")
    }

    /// Checks one answer, and returns what is wrong with it. A value that could be a slow counter is accepted for now,
    /// and is followed in [`histories`](Self::histories).
    pub fn check(&mut self, observation: &BodyObservation) -> Result<(), String> {
        let BodyObservation { body, request, period, is_before_faults } = observation;
        let is_identical = *body == self.reference_bytes();
        let is_steady_text = self.samples.len() == 1 && matches!(self.reference, ParsedBody::Text(_));
        let mut differences = if is_identical { Vec::new() } else { self.unexcused_differences(body) };
        // Here white space counts, and in binary data nothing is a clock.
        if !is_identical
            && is_steady_text
            && (differences.is_empty() || str::from_utf8(self.reference_bytes()).is_err())
        {
            return Err(self.describe_first_differing_byte(body));
        }
        for volatile in differences.extract_if(.., |difference| difference.kind == BodyDifferenceKind::VolatileValue) {
            self.varied_sections.entry(volatile.section).or_insert(volatile.expected);
        }
        let mut newly_changed = Vec::new();
        for difference in &differences {
            let step = step_between(&difference.expected, &difference.found);
            let is_followed = self.histories.iter().any(|history| history.is_about(difference));
            let could_be_right = *is_before_faults || step.is_some_and(|step| step > 0.0 || is_followed);
            let has_room = is_followed || self.histories.len() + newly_changed.len() < MAX_HISTORIES;
            let changed_before_faults =
                || self.histories.iter().any(|history| history.is_about(difference) && history.began_before_faults());
            if difference.kind != BodyDifferenceKind::Value || !has_room || !(could_be_right || changed_before_faults())
            {
                let is_only_difference = is_steady_text && self.varied_sections.is_empty() && self.histories.is_empty();
                return Err(if is_only_difference {
                    self.describe_first_differing_byte(body)
                } else {
                    difference.to_string()
                });
            }
            if !is_followed {
                newly_changed.push(ValueHistory::new(difference.clone(), self.answers));
            }
        }
        self.histories.extend(newly_changed);
        let previous_sent = std::mem::replace(&mut self.last_sent, period.start);
        let answer = AnswerTiming {
            request: *request,
            previous_sent,
            period: period.clone(),
            is_before_faults: *is_before_faults,
        };
        for history in &mut self.histories {
            let difference = differences.iter().find(|difference| history.is_about(difference));
            history.observe(difference.map(|difference| difference.found.as_str()), &answer);
        }
        self.answers += 1;
        Ok(())
    }
}
