//! The control unit's five tasks. They keep no state outside its memory, and their arithmetic wraps as a
//! microcontroller's does.

use super::memory::{
    CALIBRATION, ENGINE_STATUS as STATUS, EcuCalibrationMap, EcuMemoryWord, GRID_SIZE, SENSOR_LINES as LINES,
    SPEED_STEP, THROTTLE_STEP,
};
use std::ops::RangeInclusive;

pub const TEETH: i32 = 24;
pub const WASTE_GATE: i32 = 1;
const SWIRL: i32 = 2;
/// The crankshaft angle from the tooth at which an injection is planned to top dead centre, in tenths of a degree.
const LEAD_ANGLE: i64 = 600;

/// One of the five tasks of the engine control unit.
#[derive(Clone, Copy)]
pub enum EcuControlTask {
    Fuel,
    Tooth,
    AngleToTime,
    RailPressure,
    Air,
}

impl EcuControlTask {
    pub const ALL: [Self; 5] = [Self::Fuel, Self::Tooth, Self::AngleToTime, Self::RailPressure, Self::Air];

    pub fn run(self) {
        [fuel, tooth, angle_to_time, rail_pressure, air][self as usize]()
    }
}

/// Returns a sensor's reading, or stops the control unit if the sensor could not have given it.
fn assert_plausible(what: &str, reading: i64, range: RangeInclusive<i64>) -> i64 {
    // With the guard's default handling, a failed assertion does not return.
    let _ = guard::assert(what, &reading, |reading| range.contains(reading));
    reading
}

fn load_i64(word: &EcuMemoryWord) -> i64 {
    word.get().into()
}

/// Interpolates bilinearly in a calibration table.
fn interpolate(map: &EcuCalibrationMap, speed: i64, throttle: i64) -> i32 {
    let locate = |value: i64, step: i32| {
        let (step, last) = (i64::from(step), GRID_SIZE as i64 - 1);
        let value = value.clamp(0, last * step - 1);
        ((value / step) as usize, value % step, step)
    };
    let ((row, down, height), (column, across, width)) = (locate(speed, SPEED_STEP), locate(throttle, THROTTLE_STEP));
    let along =
        |cells: &[EcuMemoryWord]| load_i64(&cells[column]) * (width - across) + load_i64(&cells[column + 1]) * across;
    ((along(&map[row]) * (height - down) + along(&map[row + 1]) * down) / (width * height)) as i32
}

/// Looks up the amount of fuel and the advance, and sets the target for the rail's pressure.
#[inline(never)]
fn fuel() {
    let (speed, throttle) =
        (load_i64(&STATUS.speed), assert_plausible("throttle", load_i64(&LINES.throttle), 0..=1000));
    STATUS.fuel.set(interpolate(&CALIBRATION.fuel, speed, throttle));
    STATUS.advance.set(interpolate(&CALIBRATION.advance, speed, throttle));
    STATUS.rail_target.set((400 + speed / 8 + load_i64(&STATUS.fuel)).clamp(300, 1600) as i32);
}

/// Measures the engine's speed from the time between two crankshaft teeth.
#[inline(never)]
fn tooth() {
    let period =
        assert_plausible("tooth period", load_i64(&LINES.tooth_time) - load_i64(&STATUS.last_tooth_time), 300..=10_000);
    STATUS.last_tooth_time.set(LINES.tooth_time.get());
    STATUS.tooth_period.set(period as i32);
    STATUS.speed.set(((3 * load_i64(&STATUS.speed) + 60_000_000 / i64::from(TEETH) / period.max(1)) / 4) as i32);
}

/// Plans the delay and length of the next injection. The four cylinders make two injections per revolution, so at all
/// other teeth it plans none.
#[inline(never)]
fn angle_to_time() {
    if assert_plausible("tooth", load_i64(&LINES.tooth), 0..=i64::from(TEETH - 1)) % i64::from(TEETH / 2) != 1 {
        return STATUS.injection_length.set(0);
    }
    let pressure = assert_plausible("rail pressure", load_i64(&LINES.rail_pressure), 100..=2000);
    let delay =
        (LEAD_ANGLE - load_i64(&STATUS.advance)).wrapping_mul(load_i64(&STATUS.tooth_period)) / i64::from(3600 / TEETH);
    STATUS.injection_delay.set(delay as i32);
    STATUS.injection_length.set((load_i64(&STATUS.fuel) * 80 / pressure.max(1).isqrt()) as i32);
}

/// Regulates the rail's pressure with a PI controller, whose output is a pulse width.
#[inline(never)]
fn rail_pressure() {
    let excess =
        assert_plausible("rail pressure", load_i64(&LINES.rail_pressure), 100..=2000) - load_i64(&STATUS.rail_target);
    let integral =
        (load_i64(&STATUS.rail_integral) + excess * load_i64(&STATUS.control_period) / 100).clamp(0, 500_000);
    STATUS.rail_integral.set(integral as i32);
    STATUS.valve_duty.set((4 * excess + integral / 500).clamp(0, 1000) as i32);
}

/// Opens and shuts the waste gate and the swirl valve, with hysteresis.
#[inline(never)]
fn air() {
    let (pressure, speed) =
        (assert_plausible("air pressure", load_i64(&LINES.air_pressure), 500..=3000), load_i64(&STATUS.speed));
    let bits = |waste_gate: bool, swirl: bool| (i32::from(waste_gate) * WASTE_GATE) | (i32::from(swirl) * SWIRL);
    let (open, shut) = (bits(pressure > 1500, speed < 1800), bits(pressure < 1400, speed > 2200));
    STATUS.air_valves.set((STATUS.air_valves.get() | open) & !shut);
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The table of advances is a plane, so interpolation must be exact.
    #[test]
    fn a_map_is_interpolated_inside_and_clamped_outside() {
        super::super::memory::boot(800, 1000);
        let at = |(speed, throttle)| interpolate(&CALIBRATION.advance, speed, throttle);
        assert_eq!([(0, 0), (1200, 75), (4000, 300), (-5, -5), (i64::MAX, 0)].map(at), [20, 56, 142, 20, 173]);
    }
}
