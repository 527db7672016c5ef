//! A campaign's outcomes by the time of each fault, and by the register or the memory that it hit.

use super::injection_row::InjectionRow;
use super::name_map::{OrderedNameMap, get_or_insert_default, index_or_insert};
use super::outcome_counts::OutcomeCounts;
use results::{HexAddress, InjectionOutcome, RecordedFaultModelKind};
use std::ops::{Range, RangeInclusive};

/// How many faults a column of the chart over time should stand for, and how many columns the chart may have.
const FAULTS_PER_COLUMN: usize = 50;
const COLUMN_COUNTS: RangeInclusive<usize> = 10..=120;
/// How many bands the memory map aims at, and how many faults a band needs before its area is split further.
const MEMORY_BANDS: usize = 14;
const FAULTS_PER_BAND: usize = 25;
const MAX_REGISTERS: usize = 12;

/// The data of a campaign's three charts: outcomes over the run, over memory and over registers.
pub struct CampaignOutcomeCharts {
    /// Whether times are in microseconds. Otherwise they are counts of instructions.
    pub is_timed: bool,
    /// The range of the time axis. It is the whole golden run, unless the faults fall in less than half of that.
    pub time_range: Range<f64>,
    /// The outcomes in equal slices of `time_range`. It is empty if the times of the faults are unknown.
    pub over_time: Vec<OutcomeCounts>,
    pub memory: Vec<OutcomeMapBand>,
    pub registers: Vec<OutcomeMapBand>,
    /// Whether the bands have dots for only a sample of their faults.
    pub is_sampled: bool,
}

/// One row of the memory map or the register map: a range of memory or a register, with the faults that hit it.
pub struct OutcomeMapBand {
    pub name: String,
    /// The addresses or bits that the band covers, in words.
    pub range_label: String,
    pub counts: OutcomeCounts,
    pub points: Vec<FaultScatterPoint>,
}

/// One fault as a dot in the memory map or the register map.
pub struct FaultScatterPoint {
    pub time: f64,
    /// The dot's position across its band, from 0 for the first byte or bit to 1 for the last.
    pub height: f32,
    pub outcome: InjectionOutcome,
}

/// A fault in memory or in a register, reduced to what the maps need.
struct OutcomeMapPoint {
    /// The address in memory, or the bit of the register.
    location: u64,
    time: Option<f64>,
    /// The index of the variable that holds the address, in the builder's list of variables.
    variable: Option<u32>,
    outcome: InjectionOutcome,
}

/// Collects a campaign's faults one at a time, and then makes [`CampaignOutcomeCharts`] of them.
#[derive(Default)]
pub struct CampaignOutcomeChartsBuilder {
    is_timed: bool,
    /// The length of the golden run, in microseconds if `is_timed` and otherwise in instructions.
    run_length: f64,
    fault_times: Vec<(f64, InjectionOutcome)>,
    /// The faults in each area of memory. An area is a region such as the heap, or one variable of a machine.
    areas: OrderedNameMap<Vec<OutcomeMapPoint>>,
    registers: OrderedNameMap<Vec<OutcomeMapPoint>>,
    variables: OrderedNameMap<()>,
}

impl CampaignOutcomeChartsBuilder {
    /// Starts maps whose time axis counts the golden run's `instructions` if they are known, and otherwise its time.
    pub fn new(instructions: Option<f64>, golden_s: f64) -> Self {
        Self { is_timed: instructions.is_none(), run_length: instructions.unwrap_or(1e6 * golden_s), ..Self::default() }
    }

    /// Adds a fault to the maps, unless it was not injected.
    pub fn add(&mut self, row: &InjectionRow) {
        let outcome = row.outcome;
        if outcome == InjectionOutcome::NotInjected {
            return;
        }
        // Times are measured in whole nanoseconds, and rounding to those removes the error of the conversion.
        let time_us = row.time_s.map(|seconds| (seconds * 1e9).round() / 1e3);
        let time = if self.is_timed { time_us } else { row.instruction };
        self.fault_times.extend(time.map(|time| (time, outcome)));
        if row.model == RecordedFaultModelKind::Mem
            && let Some((area, location)) = self.memory_area_and_location(row)
        {
            let variable = row.variable.map(|name| index_or_insert(&mut self.variables, name) as u32);
            get_or_insert_default(&mut self.areas, area).push(OutcomeMapPoint { location, time, variable, outcome });
        } else if row.model == RecordedFaultModelKind::Reg
            && let (Some(register), Some(bit)) = (row.register, row.bit)
        {
            let fault = OutcomeMapPoint { location: bit, time, variable: None, outcome };
            get_or_insert_default(&mut self.registers, register).push(fault);
        }
    }

    /// Returns the area of the memory map that a fault belongs to, and its position there. A fault in a whole machine's
    /// variable has no region, so the variable is its area and the offset its position. The only other faults without
    /// a region are those that the user listed by hand, which count instructions and are not mapped.
    fn memory_area_and_location<'a>(&self, row: &InjectionRow<'a>) -> Option<(&'a str, u64)> {
        match row.region {
            Some(region) => row.memory_address.map(|HexAddress(address)| (region.name(), address)),
            None if self.is_timed => row.variable.zip(row.variable_offset),
            None => None,
        }
    }

    /// Makes the maps, each with about `max_points` dots at most.
    pub fn finish(mut self, max_points: usize) -> CampaignOutcomeCharts {
        // A machine's `at` gives all faults the same time, which makes no chart.
        if self.is_timed && self.fault_times.windows(2).all(|pair| pair[0].0 == pair[1].0) {
            self.fault_times.clear();
            for fault in self.areas.values_mut().chain(self.registers.values_mut()).flatten() {
                fault.time = None;
            }
        }
        let stride = count_faults(&self.areas).max(count_faults(&self.registers)).div_ceil(max_points).max(1);
        let time_range = self.time_range();
        CampaignOutcomeCharts {
            is_timed: self.is_timed,
            over_time: self.columns(&time_range),
            time_range,
            memory: self.memory_bands(stride),
            registers: self.register_bands(stride),
            is_sampled: stride > 1,
        }
    }

    fn memory_bands(&mut self, stride: usize) -> Vec<OutcomeMapBand> {
        for faults in self.areas.values_mut() {
            faults.sort_by_key(|fault| fault.location);
        }
        self.areas.sort_by(|_, one, _, other| one[0].location.cmp(&other[0].location));
        let all_faults = count_faults(&self.areas);
        let mut bands = Vec::new();
        for (area, faults) in self.areas.iter().take(MEMORY_BANDS) {
            // Faults are uniform over the bytes in use, so equal counts are equal sizes, whatever gaps lie between.
            let band_count = (MEMORY_BANDS * faults.len() / all_faults).min(faults.len() / FAULTS_PER_BAND).max(1);
            for part in faults.chunks(faults.len().div_ceil(band_count)) {
                let (name, range_label) = match (self.dominant_variable(part), part[0].location) {
                    (Some(variable), offset) if variable == area => (area.clone(), format!("from its byte {offset}")),
                    (Some(variable), address) => (format!("{area}: {variable}"), format!("from {address:#x}")),
                    (None, address) => (area.clone(), format!("from {address:#x}")),
                };
                let height = |rank: usize, _: &OutcomeMapPoint| (rank as f32 + 0.5) / part.len() as f32;
                bands.push(OutcomeMapBand::from_faults(name, range_label, part, stride, height));
            }
        }
        bands
    }

    fn register_bands(&mut self, stride: usize) -> Vec<OutcomeMapBand> {
        self.registers.sort_by(|_, one, _, other| other.len().cmp(&one.len()));
        let band = |(name, faults): (&String, &Vec<OutcomeMapPoint>)| {
            let last_bit = faults.iter().map(|fault| fault.location).max().unwrap_or(0);
            let height = |_, fault: &OutcomeMapPoint| (fault.location as f32 + 0.5) / (last_bit as f32 + 1.0);
            OutcomeMapBand::from_faults(name.clone(), format!("bits 0 to {last_bit}"), faults, stride, height)
        };
        self.registers.iter().take(MAX_REGISTERS).map(band).collect()
    }

    fn time_range(&self) -> Range<f64> {
        let times = self.fault_times.iter().map(|(time, _)| *time);
        let start = times.clone().fold(self.run_length, f64::min);
        let end = times.fold(0.0, f64::max) + 1.0;
        if (1.0..self.run_length / 2.0).contains(&(end - start)) { start..end } else { 0.0..self.run_length.max(end) }
    }

    fn columns(&self, time_range: &Range<f64>) -> Vec<OutcomeCounts> {
        if self.fault_times.is_empty() {
            return Vec::new();
        }
        let count = (self.fault_times.len() / FAULTS_PER_COLUMN).clamp(*COLUMN_COUNTS.start(), *COLUMN_COUNTS.end());
        let mut columns = vec![OutcomeCounts::default(); count];
        for &(time, outcome) in &self.fault_times {
            columns[((fraction_along(time_range, time) * count as f64) as usize).min(count - 1)].add(outcome);
        }
        columns
    }

    /// Returns the variable that holds at least half of these faults, which must be sorted by address.
    fn dominant_variable(&self, faults: &[OutcomeMapPoint]) -> Option<&String> {
        let longest = faults.chunk_by(|one, other| one.variable == other.variable).max_by_key(|run| run.len())?;
        let index = longest[0].variable.filter(|_| 2 * longest.len() >= faults.len())?;
        Some(self.variables.get_index(index as usize)?.0)
    }
}

fn count_faults(groups: &OrderedNameMap<Vec<OutcomeMapPoint>>) -> usize {
    groups.values().map(Vec::len).sum()
}

/// Returns where `value` lies in `range`, as 0 at its start and 1 at its end.
pub fn fraction_along(range: &Range<f64>, value: f64) -> f64 {
    (value - range.start) / (range.end - range.start)
}

impl OutcomeMapBand {
    /// Counts all of the faults, and makes a dot for every `stride`th. `height` gets a fault's index and the fault.
    fn from_faults(
        name: String,
        range_label: String,
        faults: &[OutcomeMapPoint],
        stride: usize,
        height: impl Fn(usize, &OutcomeMapPoint) -> f32,
    ) -> Self {
        let mut counts = OutcomeCounts::default();
        for fault in faults {
            counts.add(fault.outcome);
        }
        let point = |(index, fault): (usize, &OutcomeMapPoint)| {
            Some(FaultScatterPoint { time: fault.time?, height: height(index, fault), outcome: fault.outcome })
        };
        Self {
            name,
            range_label,
            counts,
            points: faults.iter().enumerate().step_by(stride).filter_map(point).collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::outcome_counts::OUTCOMES;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use results::MemoryRegionKind;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn every_fault_is_in_one_column_and_one_band(
            faults in prop::collection::vec((0usize..3, 0u64..5000, 0u32..=1000, 0usize..5), 1..900),
        ) {
            let mut builder = CampaignOutcomeChartsBuilder::new(Some(1000.0), 0.0);
            for &(region, address, instruction, outcome) in &faults {
                let row = InjectionRow {
                    model: RecordedFaultModelKind::Mem,
                    outcome: OUTCOMES[outcome],
                    region: Some([MemoryRegionKind::Stack, MemoryRegionKind::Heap, MemoryRegionKind::Static][region]),
                    memory_address: Some(HexAddress(address)),
                    instruction: Some(instruction.into()),
                    ..InjectionRow::default()
                };
                builder.add(&row);
            }
            let maps = builder.finish(100);
            for (index, outcome) in OUTCOMES.into_iter().enumerate() {
                let expected = faults.iter().filter(|fault| fault.3 == index).count() as f64;
                prop_assert_eq!(maps.over_time.iter().map(|counts| counts.count(outcome)).sum::<f64>(), expected);
                prop_assert_eq!(maps.memory.iter().map(|band| band.counts.count(outcome)).sum::<f64>(), expected);
            }
            prop_assert!(maps.memory.iter().map(|band| band.points.len()).sum::<usize>() <= 100 + maps.memory.len());
        }
    }
}
