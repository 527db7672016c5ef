//! Outcomes by when and where their faults struck.

use super::NamedRow;
use super::fault_description::{parse_memory_location, parse_register_bit, parse_time_us};
use super::outcome_counts::{OrderedNameMap, OutcomeCounts, get_or_insert_default};
use std::ops::Range;

const FAULTS_PER_COLUMN: usize = 50;
const MEMORY_BANDS: usize = 14;
const FAULTS_PER_BAND: usize = 25;
const MAX_REGISTERS: usize = 12;

pub struct OutcomeMaps {
    /// Whether moments are in microseconds, as no instructions were counted.
    pub is_timed: bool,
    /// The whole golden run, unless the faults keep to a small part of it.
    pub time_range: Range<f64>,
    /// Equal stretches of those, if the faults' moments are known.
    pub over_time: Vec<OutcomeCounts>,
    pub memory: Vec<OutcomeMapBand>,
    pub registers: Vec<OutcomeMapBand>,
    /// Whether the bands have a dot for only some of their faults.
    pub is_sampled: bool,
}

/// A stretch of memory, or a register.
pub struct OutcomeMapBand {
    pub name: String,
    pub range_label: String,
    pub counts: OutcomeCounts,
    pub points: Vec<FaultScatterPoint>,
}

pub struct FaultScatterPoint {
    pub time: f64,
    /// Where in the band it is, from 0 to 1.
    pub height: f32,
    pub outcome: usize,
}

struct LocatedFault {
    /// An address, or a register's bit.
    location: u64,
    time: Option<f64>,
    variable: Option<u32>,
    outcome: u8,
}

pub struct OutcomeMapsBuilder {
    is_timed: bool,
    /// Of the golden run.
    run_length: f64,
    fault_times: Vec<(f64, u8)>,
    areas: OrderedNameMap<Vec<LocatedFault>>,
    registers: OrderedNameMap<Vec<LocatedFault>>,
    variables: OrderedNameMap<()>,
}

impl OutcomeMapsBuilder {
    pub fn new(summary: &NamedRow) -> Self {
        let (instructions, [areas, registers]) = (summary.number("instructions"), Default::default());
        let (is_timed, length) =
            (instructions.is_none(), instructions.unwrap_or(1e6 * summary.number_or_zero("golden_s")));
        Self {
            is_timed,
            run_length: length,
            fault_times: Vec::new(),
            areas,
            registers,
            variables: OrderedNameMap::default(),
        }
    }

    pub fn add(&mut self, model: &str, fault: &str, instruction: Option<f64>, outcome: usize) {
        let (moment, outcome) = (if self.is_timed { parse_time_us(fault) } else { instruction }, outcome as u8);
        self.fault_times.extend(moment.map(|moment| (moment, outcome)));
        let hit = |place, variable| LocatedFault { location: place, time: moment, variable, outcome };
        if let Some(byte) = (model == "mem").then(|| parse_memory_location(fault)).flatten() {
            let variable = byte.variable.map(|name| get_or_insert_default(&mut self.variables, name).0 as u32);
            get_or_insert_default(&mut self.areas, byte.area).1.push(hit(byte.address, variable));
        } else if let Some((name, bit)) = (model == "reg").then(|| parse_register_bit(fault)).flatten() {
            get_or_insert_default(&mut self.registers, name).1.push(hit(bit, None));
        }
    }

    pub fn finish(mut self, max_points: usize) -> OutcomeMaps {
        // A single moment, as a machine's `at` gives, makes no picture.
        if self.is_timed && self.fault_times.windows(2).all(|pair| pair[0].0 == pair[1].0) {
            self.fault_times.clear();
            self.areas.values_mut().chain(self.registers.values_mut()).flatten().for_each(|hit| hit.time = None);
        }
        let count = |all: &OrderedNameMap<Vec<LocatedFault>>| all.values().map(Vec::len).sum::<usize>();
        let in_memory = count(&self.areas);
        let stride = in_memory.max(count(&self.registers)).div_ceil(max_points).max(1);
        let mut memory = Vec::new();
        self.areas.values_mut().for_each(|hits| hits.sort_by_key(|hit| hit.location));
        self.areas.sort_by(|_, one, _, other| one[0].location.cmp(&other[0].location));
        for (area, hits) in self.areas.iter().take(MEMORY_BANDS) {
            // Faults are uniform over the bytes in use, so equal counts are equal sizes, whatever gaps lie between.
            let bands = (MEMORY_BANDS * hits.len() / in_memory).min(hits.len() / FAULTS_PER_BAND).max(1);
            for part in hits.chunks(hits.len().div_ceil(bands)) {
                let (name, from) = match (self.dominant_variable(part), part[0].location) {
                    (Some(variable), offset) if variable == area => (area.clone(), format!("from its byte {offset}")),
                    (Some(variable), address) => (format!("{area}: {variable}"), format!("from {address:#x}")),
                    (None, address) => (area.clone(), format!("from {address:#x}")),
                };
                let height = |rank: usize, _: &LocatedFault| (rank as f32 + 0.5) / part.len() as f32;
                memory.push(OutcomeMapBand::from_faults(name, from, part, stride, height));
            }
        }
        self.registers.sort_by(|_, one, _, other| other.len().cmp(&one.len()));
        let register = |(name, hits): (&String, &Vec<LocatedFault>)| {
            let last = hits.iter().map(|hit| hit.location).max().unwrap_or(0);
            let height = |_, hit: &LocatedFault| (hit.location as f32 + 0.5) / (last as f32 + 1.0);
            OutcomeMapBand::from_faults(name.clone(), format!("bits 0 to {last}"), hits, stride, height)
        };
        let registers = self.registers.iter().take(MAX_REGISTERS).map(register).collect();
        let (moments, is_timed) = (self.time_range(), self.is_timed);
        OutcomeMaps {
            over_time: self.columns(&moments),
            is_timed,
            time_range: moments,
            memory,
            registers,
            is_sampled: stride > 1,
        }
    }

    fn time_range(&self) -> Range<f64> {
        let (all, moments) = (self.run_length, self.fault_times.iter().map(|(moment, _)| *moment));
        let hit = moments.clone().fold(all, f64::min)..moments.fold(0.0, f64::max) + 1.0;
        if (1.0..all / 2.0).contains(&(hit.end - hit.start)) { hit } else { 0.0..all.max(hit.end) }
    }

    fn columns(&self, stretch: &Range<f64>) -> Vec<OutcomeCounts> {
        let count = (self.fault_times.len() / FAULTS_PER_COLUMN).clamp(10, 120);
        let mut columns = vec![OutcomeCounts::default(); if self.fault_times.is_empty() { 0 } else { count }];
        for &(moment, outcome) in &self.fault_times {
            columns[((fraction_along(stretch, moment) * count as f64) as usize).min(count - 1)].add(outcome.into());
        }
        columns
    }

    /// The one that at least half of the faults are in.
    fn dominant_variable(&self, hits: &[LocatedFault]) -> Option<&String> {
        let longest = hits.chunk_by(|one, other| one.variable == other.variable).max_by_key(|alike| alike.len())?;
        let index = longest[0].variable.filter(|_| 2 * longest.len() >= hits.len())?;
        Some(self.variables.get_index(index as usize)?.0)
    }
}

pub fn fraction_along(whole: &Range<f64>, place: f64) -> f64 {
    (place - whole.start) / (whole.end - whole.start)
}

impl OutcomeMapBand {
    fn from_faults(
        name: String,
        place: String,
        hits: &[LocatedFault],
        stride: usize,
        height: impl Fn(usize, &LocatedFault) -> f32,
    ) -> Self {
        let mut outcome_counts = OutcomeCounts::default();
        hits.iter().for_each(|hit| outcome_counts.add(hit.outcome.into()));
        let dot = |(rank, hit): (usize, &LocatedFault)| {
            Some(FaultScatterPoint { time: hit.time?, height: height(rank, hit), outcome: hit.outcome.into() })
        };
        Self {
            name,
            range_label: place,
            counts: outcome_counts,
            points: hits.iter().enumerate().step_by(stride).filter_map(dot).collect(),
        }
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
            let mut builder = OutcomeMapsBuilder::new(&NamedRow([("instructions".into(), 1000.into())].into_iter().collect()));
            for &(area, address, instruction, outcome) in &faults {
                let fault = format!("{} {address:#x} bit 1", ["stack", "heap", "static"][area]);
                builder.add("mem", &fault, Some(instruction.into()), outcome);
            }
            let maps = builder.finish(100);
            for outcome in 0..5 {
                let expected = faults.iter().filter(|fault| fault.3 == outcome).count() as f64;
                prop_assert_eq!(maps.over_time.iter().map(|outcome_counts| outcome_counts.0[outcome]).sum::<f64>(), expected);
                prop_assert_eq!(maps.memory.iter().map(|band| band.counts.0[outcome]).sum::<f64>(), expected);
            }
            prop_assert!(maps.memory.iter().map(|band| band.points.len()).sum::<usize>() <= 100 + maps.memory.len());
        }
    }
}
