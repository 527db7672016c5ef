//! Outcomes by when and where their faults struck.

use super::tally::{ByName, Tally, slot};
use std::ops::Range;

const FAULTS_PER_COLUMN: usize = 50;
const MEMORY_BANDS: usize = 14;
const FAULTS_PER_BAND: usize = 25;
const MOST_REGISTERS: usize = 12;

pub struct Maps {
    /// The whole golden run, unless the faults keep to a small part of it.
    pub instructions: Range<f64>,
    /// Equal stretches of those. Timed mode has none.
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
    pub instruction: f64,
    /// Where in the band it is, from 0 to 1.
    pub height: f32,
    pub outcome: usize,
}

struct Hit {
    /// An address, or a register's bit.
    place: u64,
    instruction: Option<f64>,
    variable: Option<u32>,
    outcome: u8,
}

pub struct Survey {
    instructions: Option<f64>,
    moments: Vec<(f64, u8)>,
    areas: ByName<Vec<Hit>>,
    registers: ByName<Vec<Hit>>,
    variables: ByName<()>,
}

/// Reads the likes of `static 0x4040 bit 3 (table+12)`.
fn in_memory(fault: &str) -> Option<(&str, u64, Option<&str>)> {
    let (area, rest) = fault.split_once(" 0x")?;
    let (address, rest) = rest.split_once(' ')?;
    let variable = rest.split_once('(').and_then(|(_, name)| Some(name.split_once('+')?.0));
    Some((area, u64::from_str_radix(address, 16).ok()?, variable))
}

/// Reads the likes of ``rax bits 3,17 before `add rax,rcx` ``.
fn in_register(fault: &str) -> Option<(&str, u64)> {
    let (name, rest) = fault.split_once(" bit")?;
    Some((name, rest.split([' ', ',']).nth(1)?.parse().ok()?))
}

impl Survey {
    pub fn new(instructions: Option<f64>) -> Self {
        let [areas, registers] = Default::default();
        Self { instructions, moments: Vec::new(), areas, registers, variables: ByName::default() }
    }

    pub fn add(&mut self, model: &str, fault: &str, instruction: Option<f64>, outcome: usize) {
        let (instruction, outcome) = (self.instructions.and(instruction), outcome as u8);
        self.moments.extend(instruction.map(|instruction| (instruction, outcome)));
        let hit = |place, variable| Hit { place, instruction, variable, outcome };
        if let Some((area, address, variable)) = (model == "mem").then(|| in_memory(fault)).flatten() {
            let variable = variable.map(|name| slot(&mut self.variables, name).0 as u32);
            slot(&mut self.areas, area).1.push(hit(address, variable));
        } else if let Some((name, bit)) = (model == "reg").then(|| in_register(fault)).flatten() {
            slot(&mut self.registers, name).1.push(hit(bit, None));
        }
    }

    pub fn finish(mut self, most_dots: usize) -> Maps {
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
                let name = self.main_variable(part).map_or(area.clone(), |variable| format!("{area}: {variable}"));
                let height = |rank: usize, _: &Hit| (rank as f32 + 0.5) / part.len() as f32;
                memory.push(Band::of(name, format!("from {:#x}", part[0].place), part, stride, height));
            }
        }
        self.registers.sort_by(|_, one, _, other| other.len().cmp(&one.len()));
        let register = |(name, hits): (&String, &Vec<Hit>)| {
            let last = hits.iter().map(|hit| hit.place).max().unwrap_or(0);
            let height = |_, hit: &Hit| (hit.place as f32 + 0.5) / (last as f32 + 1.0);
            Band::of(name.clone(), format!("bits 0 to {last}"), hits, stride, height)
        };
        let registers = self.registers.iter().take(MOST_REGISTERS).map(register).collect();
        let instructions = self.stretch();
        Maps { over_time: self.columns(&instructions), instructions, memory, registers, is_sampled: stride > 1 }
    }

    fn stretch(&self) -> Range<f64> {
        let (all, moments) = (self.instructions.unwrap_or(1.0), self.moments.iter().map(|(moment, _)| *moment));
        let hit = moments.clone().fold(all, f64::min)..moments.fold(0.0, f64::max) + 1.0;
        if (1.0..all / 2.0).contains(&(hit.end - hit.start)) { hit } else { 0.0..all.max(hit.end) }
    }

    fn columns(&self, instructions: &Range<f64>) -> Vec<Tally> {
        let count = (self.moments.len() / FAULTS_PER_COLUMN).clamp(10, 120);
        let mut columns = vec![Tally::default(); if self.moments.is_empty() { 0 } else { count }];
        for &(moment, outcome) in &self.moments {
            columns[((share_of(instructions, moment) * count as f64) as usize).min(count - 1)].add(outcome.into());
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
            Some(Dot { instruction: hit.instruction?, height: height(rank, hit), outcome: hit.outcome.into() })
        };
        Self { name, place, tally, dots: hits.iter().enumerate().step_by(stride).filter_map(dot).collect() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    #[test]
    fn a_fault_tells_its_place() {
        assert_eq!(in_memory("static 0x4040 bits 3,9 (table+12), stuck at 1"), Some(("static", 0x4040, Some("table"))));
        assert_eq!(in_memory("heap 0xff bit 0"), Some(("heap", 255, None)));
        assert_eq!(in_register("rax bits 3,17 before `add rax,rcx`"), Some(("rax", 3)));
        assert_eq!(in_register("flags bit 6 after `cmp al,1`"), Some(("flags", 6)));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn every_fault_is_in_one_column_and_one_band(
            faults in prop::collection::vec((0usize..3, 0u64..5000, 0u32..=1000, 0usize..5), 1..900),
        ) {
            let mut survey = Survey::new(Some(1000.0));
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
