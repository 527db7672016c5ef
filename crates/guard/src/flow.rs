//! Control-flow signatures, which prove just before output that every check has run and passed.

use crate::handling::{Detected, detected};
use std::hint::black_box;

/// A control-flow signature: a hash of the checks that have run so far, and of their outcomes.
#[derive(Default)]
#[repr(transparent)]
pub struct Flow(u64);

/// Mixes one step into a signature. Each step applies a different permutation, so a single wrong step always ends in a
/// wrong signature.
fn update_signature(signature: u64, step: u32, held: bool) -> u64 {
    (signature.rotate_left(29) ^ (u64::from(step) << 2 | u64::from(held) << 1 | 1)).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

impl Flow {
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a step and its check's outcome to the signature, and returns the outcome unchanged.
    #[inline]
    pub fn step<T, E>(&mut self, step: u32, outcome: Result<T, E>) -> Result<T, E> {
        *black_box(&mut self.0) = update_signature(*black_box(&self.0), step, outcome.is_ok());
        outcome
    }

    /// Checks that exactly these steps were taken, in this order, and that every check passed. The signature is then
    /// reset.
    #[inline]
    pub fn verify(&mut self, steps: &[u32]) -> Result<(), Detected> {
        let expected = steps.iter().fold(0, |signature, &step| update_signature(signature, step, true));
        match std::mem::take(black_box(&mut self.0)) == expected {
            true => Ok(()),
            false => Err(detected("control-flow", "a check was skipped, repeated or ignored")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Handling, set_handling};
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn only_the_planned_path_with_every_check_held_passes(
            planned in vec(0..2u32, 0..4), taken in vec((0..2u32, prop::bool::weighted(0.9)), 0..4),
        ) {
            set_handling(Handling::GoOn);
            let mut flow = Flow::new();
            for &(step, held) in &taken {
                prop_assert_eq!(flow.step(step, held.then_some(()).ok_or(())).is_ok(), held);
            }
            let is_right = taken.into_iter().eq(planned.iter().map(|&step| (step, true)));
            prop_assert_eq!(flow.verify(&planned).is_ok(), is_right);
            prop_assert!(flow.verify(&[]).is_ok());
        }
    }
}
