//! The control unit's memory, into which the faults are injected.

use std::sync::atomic::{AtomicI32, Ordering::Relaxed};

/// One 32-bit word of the engine control unit's memory. It is atomic so that the compiler does not keep it in a
/// register.
pub struct EcuMemoryWord(AtomicI32);

impl EcuMemoryWord {
    const fn new() -> Self {
        Self(AtomicI32::new(0))
    }

    pub fn get(&self) -> i32 {
        self.0.load(Relaxed)
    }

    pub fn set(&self, value: i32) {
        self.0.store(value, Relaxed);
    }
}

/// Declares a struct of memory words, and a static variable of that type.
macro_rules! words {
    ($(#[$about:meta])* $name:ident: $type:ident { $($(#[$unit:meta])* $word:ident),* $(,)? }) => {
        pub struct $type { $($(#[$unit])* pub $word: EcuMemoryWord),* }
        $(#[$about])*
        pub static $name: $type = $type { $($word: EcuMemoryWord::new()),* };
    };
}

words! {
    /// The input latches. A fault in one lasts until its sensor is next sampled.
    SENSOR_LINES: SensorLines {
        /// The fuel rail's pressure in bar.
        rail_pressure,
        /// The throttle's position in thousandths.
        throttle,
        /// The intake air's pressure in millibar.
        air_pressure,
        /// The time in microseconds at which the latest crankshaft tooth passed.
        tooth_time,
        /// The number of the latest crankshaft tooth.
        tooth,
    }
}

words! {
    /// The control unit's state and outputs, which DBench calls the engine status register.
    ENGINE_STATUS: EngineStatus {
        /// The engine's speed in revolutions per minute.
        speed,
        last_tooth_time,
        tooth_period,
        /// The amount of fuel, in tenths of a milligram per stroke.
        fuel,
        /// The injection's advance, in tenths of a degree before top dead centre.
        advance,
        rail_target,
        rail_integral,
        /// The period of the control tasks in microseconds.
        control_period,
        /// An output: the time in microseconds from the tooth to the start of the injection.
        injection_delay,
        /// An output: the duration of the injection in microseconds.
        injection_length,
        /// An output: the duty cycle of the rail's discharge valve, in thousandths.
        valve_duty,
        /// An output: one bit for each air valve that is open.
        air_valves,
    }
}

pub const GRID_SIZE: usize = 8;
pub const SPEED_STEP: i32 = 800;
pub const THROTTLE_STEP: i32 = 150;

/// A lookup table of the engine control unit, indexed by engine speed and then by throttle.
pub type EcuCalibrationMap = [[EcuMemoryWord; GRID_SIZE]; GRID_SIZE];

/// The engine control unit's lookup tables for the amount of fuel and the injection's advance.
pub struct EcuCalibration {
    pub fuel: EcuCalibrationMap,
    pub advance: EcuCalibrationMap,
}

pub static CALIBRATION: EcuCalibration = EcuCalibration {
    fuel: [const { [const { EcuMemoryWord::new() }; GRID_SIZE] }; GRID_SIZE],
    advance: [const { [const { EcuMemoryWord::new() }; GRID_SIZE] }; GRID_SIZE],
};

/// Initialises the control unit's state and calibration tables.
pub fn boot(speed: i32, control_period: i32) {
    // This makes the compiler keep each variable whole and under its name, so that faults can be aimed at it.
    let (_, status, maps) = std::hint::black_box((&SENSOR_LINES, &ENGINE_STATUS, &CALIBRATION));
    status.speed.set(speed);
    status.control_period.set(control_period);
    for (row, column) in (0..GRID_SIZE * GRID_SIZE).map(|cell| (cell / GRID_SIZE, cell % GRID_SIZE)) {
        let (speed, throttle) = (row as i32, column as i32);
        maps.fuel[row][column].set(60 + throttle * (70 - 2 * (speed - 3).pow(2)));
        maps.advance[row][column].set(20 + 22 * speed + 6 * throttle);
    }
}
