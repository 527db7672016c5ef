//! When two outputs count as the same: `--ignore`, `--mask` and `--tolerance`.

use crate::Judging;
use crate::globs::Globs;
use anyhow::{Context, Result, anyhow, ensure};
use regex::bytes::{Regex, RegexBuilder};
use sandbox::content::Likeness;
use std::fs;
use std::path::Path;
use std::sync::LazyLock;

/// Digits inside a word, as in a hash, are not a number.
static NUMBER: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"(?-u)[-+]?(\b[0-9]+\.?[0-9]*|\B\.[0-9]+)([eE][-+]?[0-9]+)?").expect("the pattern is valid")
});

pub struct Comparison {
    pub ignored: Globs,
    masks: Vec<Regex>,
    tolerance: Option<f64>,
}

impl Comparison {
    pub fn new(judging: &Judging, directory: &Path) -> Result<Self> {
        let mask = |text: &String| {
            let reason = |error| anyhow!(input::pattern_mistake(&error));
            let built = RegexBuilder::new(text).multi_line(true).crlf(true).build().map_err(reason);
            built.with_context(|| format!("--mask {text} is not a regular expression"))
        };
        let tolerance = judging.tolerance;
        ensure!(
            tolerance.is_none_or(|error| error.is_finite() && error >= 0.0),
            "--tolerance is a relative error, such as 1e-9"
        );
        Ok(Self {
            ignored: Globs::new("--ignore", &judging.ignore, directory)?,
            masks: judging.masks.iter().map(mask).collect::<Result<_>>()?,
            tolerance,
        })
    }

    /// Where `actual` first differs from `golden`, unless it counts as the same.
    pub fn difference(&self, actual: &Path, golden: &Path) -> Result<Option<Likeness>> {
        let likeness = Likeness::of(actual, golden)?;
        let same = likeness.is_same()
            || (self.may_excuse(likeness) && self.agree(&fs::read(actual)?, &fs::read(golden)?, false));
        Ok((!same).then_some(likeness))
    }

    /// Whether `actual` is right as far as it goes.
    pub fn is_start_of(&self, actual: &Path, golden: &Path) -> Result<bool> {
        let likeness = Likeness::of(actual, golden)?;
        if likeness.is_prefix() || !self.may_excuse(likeness) {
            return Ok(likeness.is_prefix());
        }
        // A line that was cut short may hold half a number, or half of what a mask would match.
        let (actual, golden) = (fs::read(actual)?, fs::read(golden)?);
        let whole_lines = actual.iter().rposition(|&byte| byte == b'\n').map_or(0, |last| last + 1);
        Ok(self.agree(&actual[..whole_lines], &golden, true))
    }

    /// The size of a runaway output is difference enough, and it is not read into memory.
    fn may_excuse(&self, Likeness { lengths: [actual, golden], .. }: Likeness) -> bool {
        (!self.masks.is_empty() || self.tolerance.is_some()) && actual <= 4 * golden + (16 << 20)
    }

    fn agree(&self, actual: &[u8], golden: &[u8], as_start: bool) -> bool {
        let masked =
            |text: &[u8]| self.masks.iter().fold(text.to_vec(), |text, mask| mask.replace_all(&text, b"").into_owned());
        let (actual, golden) = (masked(actual), masked(golden));
        let (mut actual_from, mut golden_from) = (0, 0);
        if let Some(tolerance) = self.tolerance {
            for (one, other) in NUMBER.find_iter(&actual).zip(NUMBER.find_iter(&golden)) {
                if actual[actual_from..one.start()] != golden[golden_from..other.start()]
                    || !near(one.as_bytes(), other.as_bytes(), tolerance)
                {
                    return false;
                }
                (actual_from, golden_from) = (one.end(), other.end());
            }
        }
        let (actual, golden) = (&actual[actual_from..], &golden[golden_from..]);
        if as_start { golden.starts_with(actual) } else { actual == golden }
    }
}

fn near(actual: &[u8], golden: &[u8], tolerance: f64) -> bool {
    let value = |digits| str::from_utf8(digits).ok()?.parse::<f64>().ok().filter(|value| value.is_finite());
    actual == golden
        || value(actual)
            .zip(value(golden))
            .is_some_and(|(actual, golden)| (actual - golden).abs() <= tolerance * golden.abs())
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    fn comparison(judging: Judging) -> Comparison {
        Comparison::new(&judging, Path::new("/tmp/job")).unwrap()
    }

    fn within(tolerance: f64) -> Comparison {
        comparison(Judging { tolerance: Some(tolerance), ..Judging::default() })
    }

    #[test]
    fn a_mask_leaves_out_only_what_it_matches() {
        let masking = comparison(Judging { masks: vec![r"^took .*$".into()], ..Judging::default() });
        assert!(masking.agree(b"took 3 s\nsum 5\n", b"took 11 s\nsum 5\n", false));
        assert!(!masking.agree(b"took 3 s\nsum 6\n", b"took 11 s\nsum 5\n", false));
    }

    #[test]
    fn a_tolerance_excuses_no_missing_number_no_other_word_and_no_hash() {
        for (actual, golden) in
            [("1 2", "1 2 3"), ("x=1", "y=1"), ("nan", "1"), ("ab123456", "ab123457"), ("1e999", "2e999"), ("-1", "1")]
        {
            assert!(!within(0.01).agree(actual.as_bytes(), golden.as_bytes(), false), "{actual}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn numbers_agree_exactly_when_within_the_tolerance(golden in -1e12..1e12f64, error in -2e-6..2e-6f64) {
            prop_assume!((error.abs() - 1e-6).abs() > 1e-12);
            let (actual, golden) = (format!("x = {:e}, y = 4\n", golden * (1.0 + error)), format!("x = {golden}, y = 4\n"));
            prop_assert_eq!(within(1e-6).agree(actual.as_bytes(), golden.as_bytes(), false), error.abs() < 1e-6);
        }
    }
}
