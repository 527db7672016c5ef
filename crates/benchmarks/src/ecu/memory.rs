//! The control unit's memory, which is where faults land. Every access is a real one.

use std::sync::atomic::{AtomicI32, Ordering::Relaxed};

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

macro_rules! words {
    ($(#[$about:meta])* $name:ident: $type:ident { $($(#[$unit:meta])* $word:ident),* $(,)? }) => {
        pub struct $type { $($(#[$unit])* pub $word: EcuMemoryWord),* }
        $(#[$about])*
        pub static $name: $type = $type { $($word: EcuMemoryWord::new()),* };
    };
}

words! {
    /// The input latches. Each is wrong after a fault until its sensor is next sampled.
    SENSOR_LINES: SensorLines {
        /// In bar.
        rail_pressure,
        /// In thousandths.
        throttle,
        /// In millibar.
        air_pressure,
        /// In microseconds: when the latest tooth passed.
        tooth_time,
        /// The number of that tooth.
        tooth,
    }
}

words! {
    /// DBench's engine status register.
    ENGINE_STATUS: EngineStatus {
        /// In revolutions a minute.
        speed,
        last_tooth_time,
        tooth_period,
        /// In tenths of a milligram a stroke.
        fuel,
        /// In tenths of a degree before the top.
        advance,
        rail_target,
        rail_integral,
        /// In microseconds.
        control_period,
        /// The outputs. These two are in microseconds.
        injection_delay,
        injection_length,
        /// In thousandths of the discharge valve's period.
        valve_duty,
        air_valves,
    }
}

pub const GRID_SIZE: usize = 8;
pub const SPEED_STEP: i32 = 800;
pub const THROTTLE_STEP: i32 = 150;

/// By speed, and then by throttle.
pub type EcuCalibrationMap = [[EcuMemoryWord; GRID_SIZE]; GRID_SIZE];

pub struct EcuCalibration {
    pub fuel: EcuCalibrationMap,
    pub advance: EcuCalibrationMap,
}

pub static CALIBRATION: EcuCalibration = EcuCalibration {
    fuel: [const { [const { EcuMemoryWord::new() }; GRID_SIZE] }; GRID_SIZE],
    advance: [const { [const { EcuMemoryWord::new() }; GRID_SIZE] }; GRID_SIZE],
};

pub fn boot(speed: i32, control_period: i32) {
    // The compiler must keep each variable whole, under its name.
    let (_, status, maps) = std::hint::black_box((&SENSOR_LINES, &ENGINE_STATUS, &CALIBRATION));
    status.speed.set(speed);
    status.control_period.set(control_period);
    for (row, column) in (0..GRID_SIZE * GRID_SIZE).map(|cell| (cell / GRID_SIZE, cell % GRID_SIZE)) {
        let (speed, throttle) = (row as i32, column as i32);
        maps.fuel[row][column].set(60 + throttle * (70 - 2 * (speed - 3).pow(2)));
        maps.advance[row][column].set(20 + 22 * speed + 6 * throttle);
    }
}
