//! The simulated engine, on a test bed whose brake holds its speed nearly constant. No faults are injected into it.

use super::memory::{ENGINE_STATUS as STATUS, SENSOR_LINES as LINES};
use super::tasks::{TEETH, WASTE_GATE};

/// A physical model of the diesel engine, which feeds the control unit's sensors and responds to its actuators.
pub struct SimulatedDieselEngine {
    target_speed: f64,
    speed: f64,
    rail_pressure: f64,
    air_pressure: f64,
    /// The simulated time in microseconds.
    time: i32,
    /// The number of crankshaft teeth that have passed the sensor.
    teeth: i32,
    /// The time in microseconds at which the next tooth passes.
    pub next_tooth: i32,
}

impl SimulatedDieselEngine {
    pub fn new(speed: i32) -> Self {
        let speed = f64::from(speed);
        let mut engine = Self {
            target_speed: speed,
            speed,
            rail_pressure: 700.0,
            air_pressure: 1100.0,
            time: 0,
            teeth: 0,
            next_tooth: 0,
        };
        engine.pass_tooth();
        engine
    }

    pub fn advance_to(&mut self, time: i32) {
        let seconds = f64::from(time - std::mem::replace(&mut self.time, time)) * 1e-6;
        let duty = f64::from(STATUS.valve_duty.get().clamp(0, 1000)) / 1000.0;
        self.rail_pressure += seconds * (6000.0 - self.rail_pressure * (3.0 + 15.0 * duty));
        let boost = if STATUS.air_valves.get() & WASTE_GATE == 0 { self.speed / 4.0 } else { 0.0 };
        self.air_pressure += seconds * 15.0 * (1000.0 + boost - self.air_pressure);
        self.speed += seconds * 40.0 * (self.target_speed - self.speed);
    }

    /// Samples the sensors into the control unit's input latches. Over one run, the driver presses the pedal and
    /// releases it.
    pub fn update_sensors(&self) {
        LINES.throttle.set(900 - (self.time / 125 - 800).abs().min(800));
        LINES.rail_pressure.set(self.rail_pressure as i32);
        LINES.air_pressure.set(self.air_pressure as i32);
    }

    /// Latches the passing of a crankshaft tooth, and schedules the next.
    pub fn pass_tooth(&mut self) {
        LINES.tooth.set(self.teeth % TEETH);
        LINES.tooth_time.set(self.time);
        self.teeth += 1;
        self.next_tooth = self.time + (60e6 / f64::from(TEETH) / self.speed) as i32;
    }

    /// Injects fuel for `length` microseconds.
    pub fn inject_fuel(&mut self, length: i32) {
        let fuel = f64::from(length.clamp(0, 3000)) * self.rail_pressure.sqrt() / 80.0;
        self.rail_pressure = (self.rail_pressure - fuel / 40.0).max(0.0);
        self.speed += fuel / 20.0;
    }
}
