//! Outcomes by when and where their faults struck.

use super::tally::{ByName, Tally, slot};

/// So that it can be cut into equal columns in many ways.
const FINEST: usize = 240;
const FAULTS_PER_COLUMN: f64 = 40.0;
const MEMORY_BANDS: usize = 14;
const FAULTS_PER_BAND: usize = 25;
const MOST_REGISTERS: usize = 12;

pub struct Maps {
    /// Equal stretches of the golden run's instructions. Timed mode has none.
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
    /// From 0 to 1: how far the run was, and where in the band the fault is.
    pub time: f32,
    pub height: f32,
    pub outcome: usize,
}

struct Hit {
    /// An address, or a register's bit.
    place: u64,
    time: Option<f32>,
    variable: Option<u32>,
    outcome: u8,
}

pub struct Survey {
    instructions: Option<f64>,
    over_time: Vec<Tally>,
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
        Self { instructions, over_time: vec![Tally::default(); FINEST], areas, registers, variables: ByName::default() }
    }

    pub fn add(&mut self, model: &str, fault: &str, instruction: Option<f64>, outcome: usize) {
        let time = instruction.zip(self.instructions).map(|(before, all)| (before / all.max(1.0)).clamp(0.0, 1.0));
        if let Some(time) = time {
            self.over_time[((time * FINEST as f64) as usize).min(FINEST - 1)].add(outcome);
        }
        let hit = |place, variable| Hit { place, time: time.map(|time| time as f32), variable, outcome: outcome as u8 };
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
        Maps { over_time: coarsened(&self.over_time), memory, registers, is_sampled: stride > 1 }
    }

    /// The one that at least half of the faults are in.
    fn main_variable(&self, hits: &[Hit]) -> Option<&String> {
        let longest = hits.chunk_by(|one, other| one.variable == other.variable).max_by_key(|alike| alike.len())?;
        let index = longest[0].variable.filter(|_| 2 * longest.len() >= hits.len())?;
        Some(self.variables.get_index(index as usize)?.0)
    }
}

/// Into as many columns as leave enough faults in each.
fn coarsened(finest: &[Tally]) -> Vec<Tally> {
    let faults: f64 = finest.iter().map(|tally| tally.total()).sum();
    let columns = [120, 80, 60, 40, 30, 20].into_iter().find(|&columns| faults / columns as f64 >= FAULTS_PER_COLUMN);
    let joined = |part: &[Tally]| {
        let mut sum = Tally::default();
        part.iter().for_each(|&tally| sum += tally);
        sum
    };
    finest.chunks(FINEST / columns.unwrap_or(10)).map(joined).filter(|_| faults > 0.0).collect()
}

impl Band {
    fn of(name: String, place: String, hits: &[Hit], stride: usize, height: impl Fn(usize, &Hit) -> f32) -> Self {
        let mut tally = Tally::default();
        hits.iter().for_each(|hit| tally.add(hit.outcome.into()));
        let dot = |(rank, hit): (usize, &Hit)| {
            Some(Dot { time: hit.time?, height: height(rank, hit), outcome: hit.outcome.into() })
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
