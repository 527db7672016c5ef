//! Assertions, re-execution and voting.

use crate::handling::{Detected, detected, report_masked};
use std::hint::black_box;

/// Checks an executable assertion about `data`, and reports an error if it fails. `holds` should read nothing but its
/// argument, which is hidden from the optimiser.
#[inline]
pub fn assert<T: ?Sized>(what: &str, data: &T, holds: impl FnOnce(&T) -> bool) -> Result<(), Detected> {
    if holds(black_box(data)) { Ok(()) } else { Err(detected("assertion", what)) }
}

/// Calls `work` through an optimisation barrier, so that the call shares no computation with any other and is complete
/// when it returns.
#[inline]
pub(crate) fn call_opaque<I: ?Sized, O>(input: &I, work: &dyn Fn(&I) -> O) -> O {
    black_box(work)(input)
}

/// Computes a result twice, and returns it if both agree. Otherwise it reports an error.
#[inline]
pub fn twice<I: ?Sized, O: PartialEq>(what: &str, input: &I, work: impl Fn(&I) -> O) -> Result<O, Detected> {
    let (first, second) = (call_opaque(input, &work), call_opaque(input, &work));
    if *black_box(&first) == second { Ok(first) } else { Err(detected("re-execution", what)) }
}

/// Computes a result three times, and takes a majority [vote].
pub fn thrice<I: ?Sized, O: PartialEq>(what: &str, input: &I, work: impl Fn(&I) -> O) -> Result<O, Detected> {
    vote(what, [(); 3].map(|()| call_opaque(input, &work)))
}

/// Returns the value on which at least two of the three agree. An outvoted value is reported, but never stops the
/// program.
pub fn vote<T: PartialEq>(what: &str, values: [T; 3]) -> Result<T, Detected> {
    let [first, second, third] = black_box(values);
    let (winner, loser) = match (first == second, first == third) {
        (true, true) => return Ok(first),
        (true, false) => (first, 3),
        (false, true) => (first, 2),
        _ if second == third => (second, 1),
        _ => return Err(detected("vote", format_args!("{what} has no majority"))),
    };
    report_masked("vote", format_args!("number {loser} is outvoted on {what}"));
    Ok(winner)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Handling, set_handling};
    use std::cell::Cell;

    #[test]
    fn the_majority_wins_in_every_pattern_of_three() {
        set_handling(Handling::GoOn);
        for pattern in 0..27 {
            let values = [pattern % 3, pattern / 3 % 3, pattern / 9];
            let majority = (0..3).find(|value| values.iter().filter(|&other| other == value).count() > 1);
            assert_eq!(vote("x", values).ok(), majority, "{values:?}");
        }
    }

    #[test]
    fn one_wrong_execution_is_detected_by_two_and_masked_by_three() {
        set_handling(Handling::GoOn);
        for wrong in 0..4 {
            let work = |calls: &Cell<u32>| calls.replace(calls.get() + 1) == wrong;
            assert_eq!(twice("x", &Cell::new(0), work), if wrong < 2 { Err(Detected) } else { Ok(false) });
            assert_eq!(thrice("x", &Cell::new(0), work), Ok(false));
        }
    }
}
