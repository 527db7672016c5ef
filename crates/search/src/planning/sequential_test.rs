//! Decides from as few runs as possible whether a schedule fails often or seldom.

/// How often a schedule has been run, and how often it has failed.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Tally {
    pub runs: u32,
    pub failures: u32,
}

impl Tally {
    pub fn add(&mut self, has_failed: bool) {
        self.runs += 1;
        self.failures += u32::from(has_failed);
    }

    /// Estimates the probability of a failure, with Jeffreys's prior so that a few runs never give 0 or 1.
    pub fn rate(self) -> f64 {
        (f64::from(self.failures) + 0.5) / (f64::from(self.runs) + 1.0)
    }
}

/// Wald's sequential probability ratio test between a high and a low rate of failure.
#[derive(Clone, Copy)]
pub struct SequentialTest {
    pub high: f64,
    pub low: f64,
    /// The high rate is accepted once it is this many times as likely as the low one.
    pub odds_to_accept: f64,
    /// The high rate is rejected once the low one is this many times as likely.
    pub odds_to_reject: f64,
}

impl SequentialTest {
    /// A test that is undecided after this many runs rejects the high rate.
    const MAX_RUNS: u32 = 20;

    /// Returns whether the rate is the high one, or `None` if that takes more runs.
    pub fn decide(self, Tally { runs, failures }: Tally) -> Option<bool> {
        let per_failure = self.high / self.low;
        let per_pass = (1.0 - self.high) / (1.0 - self.low);
        let odds = per_failure.powi(failures as i32) * per_pass.powi((runs - failures) as i32);
        if odds >= self.odds_to_accept {
            Some(true)
        } else {
            (odds * self.odds_to_reject <= 1.0 || runs >= Self::MAX_RUNS).then_some(false)
        }
    }

    /// The fewest further runs after which the test could be decided, which can as well be made side by side.
    pub fn runs_wanted(self, tally: Tally) -> u32 {
        let could_decide = |&more: &u32| {
            let runs = tally.runs + more;
            [tally.failures, tally.failures + more]
                .into_iter()
                .any(|failures| self.decide(Tally { runs, failures }).is_some())
        };
        (0..Self::MAX_RUNS).find(could_decide).unwrap_or(0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use rng::SeededRng;

    #[test]
    fn the_test_is_seldom_wrong_about_either_rate() {
        let test = SequentialTest { high: 0.8, low: 0.25, odds_to_accept: 8.0, odds_to_reject: 20.0 };
        let accepted_share = |rate| {
            let mut rng = SeededRng::new(1, 0);
            let mut run_test = || {
                let mut tally = Tally::default();
                while test.runs_wanted(tally) > 0 {
                    tally.add(rng.chance(rate));
                }
                test.decide(tally).unwrap()
            };
            (0..2000).filter(|_| run_test()).count() as f64 / 2000.0
        };
        assert!(accepted_share(0.8) > 0.95);
        assert!(accepted_share(0.25) < 0.125);
        assert_eq!(accepted_share(0.0), 0.0);
    }
}
