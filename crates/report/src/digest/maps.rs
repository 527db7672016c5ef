//! Outcomes by when and where their faults struck.

use super::Fields;
use super::strike::{in_memory, in_register, microseconds};
use super::tally::{ByName, Tally, slot};
use std::ops::Range;

const FAULTS_PER_COLUMN: usize = 50;
const MEMORY_BANDS: usize = 14;
const FAULTS_PER_BAND: usize = 25;
const MOST_REGISTERS: usize = 12;

pub struct Maps {
    /// Whether moments are in microseconds, as no instructions were counted.
    pub is_timed: bool,
    /// The whole golden run, unless the faults keep to a small part of it.
    pub moments: Range<f64>,
    /// Equal stretches of those, if the faults' moments are known.
    pub over_time: Vec<Tally>,
    pub memory: Vec<Band>,
    pub registers: Vec<Band>,
    /// Whether the bands have a dot for only some of their faults.
    pub is_sampled: bool,
}

/// A stretch of memory, or a register.
pub struct Band {
    pub name: String,
    pub place: String,
    pub tally: Tally,
    pub dots: Vec<Dot>,
}

pub struct Dot {
    pub moment: f64,
    /// Where in the band it is, from 0 to 1.
    pub height: f32,
    pub outcome: usize,
}

struct Hit {
    /// An address, or a register's bit.
    place: u64,
    moment: Option<f64>,
    variable: Option<u32>,
    outcome: u8,
}

pub struct Survey {
    is_timed: bool,
    /// Of the golden run.
    length: f64,
    moments: Vec<(f64, u8)>,
    areas: ByName<Vec<Hit>>,
    registers: ByName<Vec<Hit>>,
    variables: ByName<()>,
}

impl Survey {
    pub fn of(summary: &Fields) -> Self {
        let (instructions, [areas, registers]) = (summary.number("instructions"), Default::default());
        let (is_timed, length) = (instructions.is_none(), instructions.unwrap_or(1e6 * summary.total("golden_s")));
        Self { is_timed, length, moments: Vec::new(), areas, registers, variables: ByName::default() }
    }

    pub fn add(&mut self, model: &str, fault: &str, instruction: Option<f64>, outcome: usize) {
        let (moment, outcome) = (if self.is_timed { microseconds(fault) } else { instruction }, outcome as u8);
        self.moments.extend(moment.map(|moment| (moment, outcome)));
        let hit = |place, variable| Hit { place, moment, variable, outcome };
        if let Some(byte) = (model == "mem").then(|| in_memory(fault)).flatten() {
            let variable = byte.variable.map(|name| slot(&mut self.variables, name).0 as u32);
            slot(&mut self.areas, byte.area).1.push(hit(byte.address, variable));
        } else if let Some((name, bit)) = (model == "reg").then(|| in_register(fault)).flatten() {
            slot(&mut self.registers, name).1.push(hit(bit, None));
        }
    }

    pub fn finish(mut self, most_dots: usize) -> Maps {
        // A single moment, as a machine's `at` gives, makes no picture.
        if self.is_timed && self.moments.windows(2).all(|pair| pair[0].0 == pair[1].0) {
            self.moments.clear();
            self.areas.values_mut().chain(self.registers.values_mut()).flatten().for_each(|hit| hit.moment = None);
        }
        let count = |all: &ByName<Vec<Hit>>| all.values().map(Vec::len).sum::<usize>();
        let in_memory = count(&self.areas);
        let stride = in_memory.max(count(&self.registers)).div_ceil(most_dots).max(1);
        let mut memory = Vec::new();
        self.areas.values_mut().for_each(|hits| hits.sort_by_key(|hit| hit.place));
        self.areas.sort_by(|_, one, _, other| one[0].place.cmp(&other[0].place));
        for (area, hits) in self.areas.iter().take(MEMORY_BANDS) {
            // Faults are uniform over the bytes in use, so equal counts are equal sizes, whatever gaps lie between.
            let bands = (MEMORY_BANDS * hits.len() / in_memory).min(hits.len() / FAULTS_PER_BAND).max(1);
            for part in hits.chunks(hits.len().div_ceil(bands)) {
                let (name, from) = match (self.main_variable(part), part[0].place) {
                    (Some(variable), offset) if variable == area => (area.clone(), format!("from its byte {offset}")),
                    (Some(variable), address) => (format!("{area}: {variable}"), format!("from {address:#x}")),
                    (None, address) => (area.clone(), format!("from {address:#x}")),
                };
                let height = |rank: usize, _: &Hit| (rank as f32 + 0.5) / part.len() as f32;
                memory.push(Band::of(name, from, part, stride, height));
            }
        }
        self.registers.sort_by(|_, one, _, other| other.len().cmp(&one.len()));
        let register = |(name, hits): (&String, &Vec<Hit>)| {
            let last = hits.iter().map(|hit| hit.place).max().unwrap_or(0);
            let height = |_, hit: &Hit| (hit.place as f32 + 0.5) / (last as f32 + 1.0);
            Band::of(name.clone(), format!("bits 0 to {last}"), hits, stride, height)
        };
        let registers = self.registers.iter().take(MOST_REGISTERS).map(register).collect();
        let (moments, is_timed) = (self.stretch(), self.is_timed);
        Maps { over_time: self.columns(&moments), is_timed, moments, memory, registers, is_sampled: stride > 1 }
    }

    fn stretch(&self) -> Range<f64> {
        let (all, moments) = (self.length, self.moments.iter().map(|(moment, _)| *moment));
        let hit = moments.clone().fold(all, f64::min)..moments.fold(0.0, f64::max) + 1.0;
        if (1.0..all / 2.0).contains(&(hit.end - hit.start)) { hit } else { 0.0..all.max(hit.end) }
    }

    fn columns(&self, stretch: &Range<f64>) -> Vec<Tally> {
        let count = (self.moments.len() / FAULTS_PER_COLUMN).clamp(10, 120);
        let mut columns = vec![Tally::default(); if self.moments.is_empty() { 0 } else { count }];
        for &(moment, outcome) in &self.moments {
            columns[((share_of(stretch, moment) * count as f64) as usize).min(count - 1)].add(outcome.into());
        }
        columns
    }

    /// The one that at least half of the faults are in.
    fn main_variable(&self, hits: &[Hit]) -> Option<&String> {
        let longest = hits.chunk_by(|one, other| one.variable == other.variable).max_by_key(|alike| alike.len())?;
        let index = longest[0].variable.filter(|_| 2 * longest.len() >= hits.len())?;
        Some(self.variables.get_index(index as usize)?.0)
    }
}

pub fn share_of(whole: &Range<f64>, place: f64) -> f64 {
    (place - whole.start) / (whole.end - whole.start)
}

impl Band {
    fn of(name: String, place: String, hits: &[Hit], stride: usize, height: impl Fn(usize, &Hit) -> f32) -> Self {
        let mut tally = Tally::default();
        hits.iter().for_each(|hit| tally.add(hit.outcome.into()));
        let dot = |(rank, hit): (usize, &Hit)| {
            Some(Dot { moment: hit.moment?, height: height(rank, hit), outcome: hit.outcome.into() })
        };
        Self { name, place, tally, dots: hits.iter().enumerate().step_by(stride).filter_map(dot).collect() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn every_fault_is_in_one_column_and_one_band(
            faults in prop::collection::vec((0usize..3, 0u64..5000, 0u32..=1000, 0usize..5), 1..900),
        ) {
            let mut survey = Survey::of(&Fields([("instructions".into(), 1000.into())].into_iter().collect()));
            for &(area, address, instruction, outcome) in &faults {
                let fault = format!("{} {address:#x} bit 1", ["stack", "heap", "static"][area]);
                survey.add("mem", &fault, Some(instruction.into()), outcome);
            }
            let maps = survey.finish(100);
            for outcome in 0..5 {
                let expected = faults.iter().filter(|fault| fault.3 == outcome).count() as f64;
                prop_assert_eq!(maps.over_time.iter().map(|tally| tally.0[outcome]).sum::<f64>(), expected);
                prop_assert_eq!(maps.memory.iter().map(|band| band.tally.0[outcome]).sum::<f64>(), expected);
            }
            prop_assert!(maps.memory.iter().map(|band| band.dots.len()).sum::<usize>() <= 100 + maps.memory.len());
        }
    }
}
