//! The two control algorithms.

use super::environment::{REFERENCES, Reading, target};

const STIFFNESS: f64 = 16.0;
const DAMPING: f64 = 6.0;

/// TRIAD, for one axis: how far the gyro is off from the attitude that the two sights give.
pub fn gyro_error(reading: &Reading) -> f64 {
    let attitude = |(direction, [sine, cosine]): (f64, [f64; 2])| direction - sine.atan2(cosine).to_degrees();
    reading.angle - REFERENCES.into_iter().zip(reading.sights).map(attitude).sum::<f64>() / 2.0
}

/// CMDATT: the wheel's command.
pub fn command(reading: &Reading, gyro_error: f64) -> f64 {
    let [angle, rate, acceleration] = target(reading.time);
    acceleration + STIFFNESS * (angle - reading.angle + gyro_error) + DAMPING * (rate - reading.rate)
}

#[cfg(test)]
mod tests {
    use super::super::environment::Body;
    use super::*;

    /// The worst pointing error in a minute, with the control tasks kept from running in some of their periods.
    fn worst_error(is_kept_out: impl Fn(u32) -> bool) -> f64 {
        let (mut body, mut error, mut worst) = (Body::START, 0.0, 0f64);
        for period in 0..16 * 60 {
            body.advance_to(f64::from(period) / 16.0);
            worst = worst.max(body.pointing_error());
            if !is_kept_out(period) {
                error = if period % 8 == 0 { gyro_error(&body.read()) } else { error };
                body.command = command(&body.read(), error);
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
