//! The satellite's two control algorithms.

use super::environment::{AttitudeSensorReading, REFERENCE_DIRECTIONS, target_attitude};

const STIFFNESS: f64 = 16.0;
const DAMPING: f64 = 6.0;

/// Estimates the gyro's error from the attitude that the two reference sightings give. This is the TRIAD algorithm, for
/// one axis.
pub fn gyro_error(reading: &AttitudeSensorReading) -> f64 {
    let attitude = |(direction, [sine, cosine]): (f64, [f64; 2])| direction - sine.atan2(cosine).to_degrees();
    reading.angle - REFERENCE_DIRECTIONS.into_iter().zip(reading.reference_vectors).map(attitude).sum::<f64>() / 2.0
}

/// Computes the command for the reaction wheel, which is the work of the CMDATT task.
pub fn wheel_command(reading: &AttitudeSensorReading, gyro_error: f64) -> f64 {
    let [angle, rate, acceleration] = target_attitude(reading.time);
    acceleration + STIFFNESS * (angle - reading.angle + gyro_error) + DAMPING * (rate - reading.rate)
}

#[cfg(test)]
mod tests {
    use super::super::environment::SimulatedSatellite;
    use super::*;

    /// Returns the worst pointing error in a simulated minute, in which the control tasks skip the periods that
    /// `is_kept_out` selects.
    fn worst_error(is_kept_out: impl Fn(u32) -> bool) -> f64 {
        let (mut satellite, mut error, mut worst) = (SimulatedSatellite::INITIAL, 0.0, 0f64);
        for period in 0..16 * 60 {
            satellite.advance_to(f64::from(period) / 16.0);
            worst = worst.max(satellite.pointing_error());
            if !is_kept_out(period) {
                error = if period % 8 == 0 { gyro_error(&satellite.read_sensors()) } else { error };
                satellite.wheel_command = wheel_command(&satellite.read_sensors(), error);
            }
        }
        worst
    }

    #[test]
    fn it_keeps_its_target_unless_it_misses_deadlines() {
        assert!(worst_error(|_| false) < 0.05);
        assert!(worst_error(|period| (16..48).contains(&period)) > 0.5);
    }
}
