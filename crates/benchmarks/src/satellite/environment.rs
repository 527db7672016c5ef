//! The environment simulator: one axis of a satellite that scans the Earth's limb. Angles are in degrees.

/// The most acceleration that the reaction wheel can give, in degrees per second squared.
const MAX_WHEEL_ACCELERATION: f64 = 8.0;
const GYRO_DRIFT: f64 = 0.02;
const SCAN_AMPLITUDE: f64 = 1.0;
/// The angular frequency of the scan, in radians per second.
const SCAN_RATE: f64 = 1.5;
/// The directions of the sun and of a star.
pub const REFERENCE_DIRECTIONS: [f64; 2] = [20.0, 115.0];

/// Returns the angle at which the satellite should point at a given time, with its first two derivatives.
pub fn target_attitude(time: f64) -> [f64; 3] {
    let (sine, cosine) = (SCAN_RATE * time).sin_cos();
    [sine, SCAN_RATE * cosine, -SCAN_RATE * SCAN_RATE * sine].map(|part| SCAN_AMPLITUDE * part)
}

/// One reading of all the satellite's attitude sensors.
#[derive(Clone, Copy)]
pub struct AttitudeSensorReading {
    pub time: f64,
    /// The attitude according to the gyro, which drifts.
    pub angle: f64,
    pub rate: f64,
    /// The unit vectors to the sun and the star, in the satellite's frame.
    pub reference_vectors: [[f64; 2]; 2],
}

/// The true physical state of the simulated satellite, about one axis.
pub struct SimulatedSatellite {
    time: f64,
    angle: f64,
    rate: f64,
    /// The acceleration that the reaction wheel was last told to give, which it keeps up until the next command.
    pub wheel_command: f64,
}

impl SimulatedSatellite {
    pub const INITIAL: Self = Self { time: 0.0, angle: 0.0, rate: SCAN_AMPLITUDE * SCAN_RATE, wheel_command: 0.0 };

    /// Integrates the motion up to `time`. It catches up on any time during which the simulator's thread did not run.
    pub fn advance_to(&mut self, time: f64) {
        while self.time < time {
            let (step, disturbance) = ((time - self.time).min(0.001), 0.1 * (0.7 * self.time).cos());
            self.rate +=
                step * (self.wheel_command.clamp(-MAX_WHEEL_ACCELERATION, MAX_WHEEL_ACCELERATION) + disturbance);
            self.angle += step * self.rate;
            self.time = (self.time + 0.001).min(time);
        }
    }

    pub fn pointing_error(&self) -> f64 {
        (self.angle - target_attitude(self.time)[0]).abs()
    }

    pub fn read_sensors(&self) -> AttitudeSensorReading {
        let reference_vectors =
            REFERENCE_DIRECTIONS.map(|direction| (direction - self.angle).to_radians().sin_cos().into());
        AttitudeSensorReading {
            time: self.time,
            angle: self.angle + GYRO_DRIFT * self.time,
            rate: self.rate + GYRO_DRIFT,
            reference_vectors,
        }
    }
}
