//! When two outputs count as the same: `--ignore`, `--mask` and `--tolerance`.

use anyhow::{Context, Result, anyhow, ensure};
use models::{OptionError, OutputComparisonOptions, PathGlobs};
use regex::bytes::{Regex, RegexBuilder};
use sandbox::content::FileComparison;
use std::fs;
use std::path::Path;
use std::sync::LazyLock;

/// Digits inside a word, as in a hash, are not a number.
static NUMBER_PATTERN: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"(?-u)[-+]?(\b[0-9]+\.?[0-9]*|\B\.[0-9]+)([eE][-+]?[0-9]+)?").expect("the pattern is valid")
});

pub struct OutputComparator {
    pub ignored: PathGlobs,
    masks: Vec<Regex>,
    tolerance: Option<f64>,
}

impl OutputComparator {
    pub fn new(options: &OutputComparisonOptions, directory: &Path) -> Result<Self> {
        let mask = |text: &String| {
            let reason = |error| anyhow!(input::regex_error_reason(&error));
            let built = RegexBuilder::new(text).multi_line(true).crlf(true).build().map_err(reason);
            built.with_context(|| OptionError::sentence("--mask", format!("{text} is not a regular expression")))
        };
        let tolerance = options.tolerance;
        ensure!(
            tolerance.is_none_or(|error| error.is_finite() && error >= 0.0),
            OptionError::sentence("--tolerance", "is a relative error, such as 1e-9")
        );
        Ok(Self {
            ignored: PathGlobs::new("--ignore", &options.ignore, directory)?,
            masks: options.masks.iter().map(mask).collect::<Result<_>>()?,
            tolerance,
        })
    }

    /// Where `actual` first differs from `golden`, unless it counts as the same.
    pub fn difference(&self, actual: &Path, golden: &Path) -> Result<Option<FileComparison>> {
        let likeness = FileComparison::compare(actual, golden)?;
        let same = likeness.is_same()
            || (self.allows_fuzzy_match(likeness) && self.fuzzy_matches(&fs::read(actual)?, &fs::read(golden)?, false));
        Ok((!same).then_some(likeness))
    }

    /// Whether `actual` is right as far as it goes.
    pub fn is_prefix_of(&self, actual: &Path, golden: &Path) -> Result<bool> {
        let likeness = FileComparison::compare(actual, golden)?;
        if likeness.is_prefix() || !self.allows_fuzzy_match(likeness) {
            return Ok(likeness.is_prefix());
        }
        // A line that was cut short may hold half a number, or half of what a mask would match.
        let (actual, golden) = (fs::read(actual)?, fs::read(golden)?);
        let whole_lines = actual.iter().rposition(|&byte| byte == b'\n').map_or(0, |last| last + 1);
        Ok(self.fuzzy_matches(&actual[..whole_lines], &golden, true))
    }

    /// The size of a runaway output is difference enough, and it is not read into memory.
    fn allows_fuzzy_match(&self, FileComparison { lengths: [actual, golden], .. }: FileComparison) -> bool {
        (!self.masks.is_empty() || self.tolerance.is_some()) && actual <= 4 * golden + (16 << 20)
    }

    fn fuzzy_matches(&self, actual: &[u8], golden: &[u8], as_start: bool) -> bool {
        let masked =
            |text: &[u8]| self.masks.iter().fold(text.to_vec(), |text, mask| mask.replace_all(&text, b"").into_owned());
        let (actual, golden) = (masked(actual), masked(golden));
        let (mut actual_from, mut golden_from) = (0, 0);
        if let Some(tolerance) = self.tolerance {
            for (one, other) in NUMBER_PATTERN.find_iter(&actual).zip(NUMBER_PATTERN.find_iter(&golden)) {
                if actual[actual_from..one.start()] != golden[golden_from..other.start()]
                    || !within_tolerance(one.as_bytes(), other.as_bytes(), tolerance)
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

fn within_tolerance(actual: &[u8], golden: &[u8], tolerance: f64) -> bool {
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

    fn comparison(options: OutputComparisonOptions) -> OutputComparator {
        OutputComparator::new(&options, Path::new("/tmp/job")).unwrap()
    }

    fn within(tolerance: f64) -> OutputComparator {
        comparison(OutputComparisonOptions { tolerance: Some(tolerance), ..OutputComparisonOptions::default() })
    }

    #[test]
    fn a_mask_leaves_out_only_what_it_matches() {
        let masking = comparison(OutputComparisonOptions {
            masks: vec![r"^took .*$".into()],
            ..OutputComparisonOptions::default()
        });
        assert!(masking.fuzzy_matches(b"took 3 s\nsum 5\n", b"took 11 s\nsum 5\n", false));
        assert!(!masking.fuzzy_matches(b"took 3 s\nsum 6\n", b"took 11 s\nsum 5\n", false));
    }

    #[test]
    fn a_tolerance_excuses_no_missing_number_no_other_word_and_no_hash() {
        for (actual, golden) in
            [("1 2", "1 2 3"), ("x=1", "y=1"), ("nan", "1"), ("ab123456", "ab123457"), ("1e999", "2e999"), ("-1", "1")]
        {
            assert!(!within(0.01).fuzzy_matches(actual.as_bytes(), golden.as_bytes(), false), "{actual}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn numbers_agree_exactly_when_within_the_tolerance(golden in -1e12..1e12f64, error in -2e-6..2e-6f64) {
            prop_assume!((error.abs() - 1e-6).abs() > 1e-12);
            let (actual, golden) = (format!("x = {:e}, y = 4\n", golden * (1.0 + error)), format!("x = {golden}, y = 4\n"));
            prop_assert_eq!(within(1e-6).fuzzy_matches(actual.as_bytes(), golden.as_bytes(), false), error.abs() < 1e-6);
        }
    }
}
