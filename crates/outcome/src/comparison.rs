//! The rules by which two outputs count as the same: `--ignore`, `--mask` and `--tolerance`.

use crate::numbers::{
    NUMBER_PATTERN, NumberArrayLayout, NumericErrorSize, OutputNumberFormat, OutputNumberFormats, ToleranceGap,
    parse_number,
};
use anyhow::{Context, Result, anyhow, ensure};
use models::{CliOptionError, OutputComparisonOptions, PathGlobs};
use regex::bytes::{Regex, RegexBuilder};
use sandbox::content::FileContentComparison;
use secrets::{KnownSecrets, SecretRedactor};
use std::fs;
use std::path::Path;

/// Compares a run's output files with the golden run's, allowing for the differences that the user has excused.
pub struct OutputComparator {
    /// The files that are left out of the results.
    pub ignored: PathGlobs,
    /// Finds the secrets from the environment, which must not be quoted from an output.
    pub redactor: SecretRedactor,
    /// Patterns whose matches are removed from both sides before they are compared.
    masks: Vec<Regex>,
    /// The relative error by which a number may differ from the golden one.
    tolerance: Option<f64>,
    tolerance_covers_arrays: bool,
    pub formats: OutputNumberFormats,
}

impl OutputComparator {
    pub fn new(options: &OutputComparisonOptions, directory: &Path) -> Result<Self> {
        let mask = |text: &String| {
            let reason = |error| anyhow!(input::regex_error_reason(&error));
            let built = RegexBuilder::new(text).multi_line(true).crlf(true).build().map_err(reason);
            built.with_context(|| CliOptionError::sentence("--mask", format!("{text} is not a regular expression")))
        };
        let tolerance = options.tolerance;
        ensure!(
            tolerance.is_none_or(|error| error.is_finite() && error >= 0.0),
            CliOptionError::sentence("--tolerance", "is a relative error, such as 1e-9")
        );
        let mut secrets = KnownSecrets::default();
        secrets.add_environment();
        Ok(Self {
            redactor: secrets.into_redactor(),
            ignored: PathGlobs::new("--ignore", &options.ignore, directory)?,
            masks: options.masks.iter().map(mask).collect::<Result<_>>()?,
            tolerance,
            tolerance_covers_arrays: options.tolerance_covers_arrays,
            formats: OutputNumberFormats::new(options, directory)?,
        })
    }

    pub fn has_tolerance(&self) -> bool {
        self.tolerance.is_some()
    }

    /// Says which of the golden outputs the tolerance does not apply to, if there is a tolerance and there are any.
    pub fn tolerance_gap(&self) -> Result<Option<ToleranceGap>> {
        if self.tolerance_covers_arrays { self.formats.tolerance_gap() } else { Ok(None) }
    }

    /// Returns the layout of a golden output and its tolerance, if it is a binary array that has one.
    fn tolerant_array(&self, golden: &Path) -> Option<(NumberArrayLayout, f64)> {
        match self.formats.of(golden) {
            OutputNumberFormat::Array(layout) if self.tolerance_covers_arrays => Some((layout, self.tolerance?)),
            _ => None,
        }
    }

    /// Measures the errors of the numbers in an output. Returns `None` if it differs from `golden` in more than those.
    pub fn numeric_error(&self, actual: &Path, golden: &Path) -> Result<Option<NumericErrorSize>> {
        let comparison = FileContentComparison::compare(actual, golden)?;
        if comparison.is_same() {
            return Ok(Some(NumericErrorSize::default()));
        }
        Ok(match self.formats.of(golden) {
            OutputNumberFormat::Unknown => None,
            _ if is_runaway(comparison) => None,
            OutputNumberFormat::Text => {
                OutputNumberFormat::Text.measure(&self.masked(&fs::read(actual)?), &self.masked(&fs::read(golden)?))
            }
            array => array.measure(&fs::read(actual)?, &fs::read(golden)?),
        })
    }

    /// Returns where `actual` first differs from `golden`, or `None` if the two count as the same.
    pub fn difference(&self, actual: &Path, golden: &Path) -> Result<Option<FileContentComparison>> {
        let comparison = FileContentComparison::compare(actual, golden)?;
        let same = match self.tolerant_array(golden) {
            _ if comparison.is_same() => true,
            _ if !self.allows_fuzzy_match(comparison) => false,
            Some((layout, tolerance)) => OutputNumberFormat::Array(layout)
                .measure(&fs::read(actual)?, &fs::read(golden)?)
                .is_some_and(|size| size.relative <= tolerance),
            None => self.fuzzy_matches(&fs::read(actual)?, &fs::read(golden)?, false),
        };
        Ok((!same).then_some(comparison))
    }

    /// Whether `actual` is correct as far as it goes, although it may stop short of `golden`.
    pub fn is_prefix_of(&self, actual: &Path, golden: &Path) -> Result<bool> {
        let comparison = FileContentComparison::compare(actual, golden)?;
        if comparison.is_prefix() || !self.allows_fuzzy_match(comparison) {
            return Ok(comparison.is_prefix());
        }
        if let Some((layout, tolerance)) = self.tolerant_array(golden) {
            let size = layout.measure_start(&fs::read(actual)?, &fs::read(golden)?);
            return Ok(size.is_some_and(|size| size.relative <= tolerance));
        }
        // A line that was cut short may hold half a number, or half of what a mask would match.
        let actual = fs::read(actual)?;
        let golden = fs::read(golden)?;
        let whole_lines = actual.iter().rposition(|&byte| byte == b'\n').map_or(0, |last| last + 1);
        Ok(self.fuzzy_matches(&actual[..whole_lines], &golden, true))
    }

    /// Whether there are masks or a tolerance.
    pub fn is_fuzzy(&self) -> bool {
        !self.masks.is_empty() || self.tolerance.is_some()
    }

    /// Whether masks or a tolerance could excuse a difference.
    fn allows_fuzzy_match(&self, comparison: FileContentComparison) -> bool {
        self.is_fuzzy() && !is_runaway(comparison)
    }

    pub(crate) fn masked(&self, text: &[u8]) -> Vec<u8> {
        self.masks.iter().fold(text.to_vec(), |text, mask| mask.replace_all(&text, b"").into_owned())
    }

    /// Compares two texts under the masks and the tolerance. With `as_prefix`, `actual` may stop early.
    pub fn fuzzy_matches(&self, actual: &[u8], golden: &[u8], as_prefix: bool) -> bool {
        let (actual, golden) = (self.masked(actual), self.masked(golden));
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
        if as_prefix { golden.starts_with(actual) } else { actual == golden }
    }
}

/// Whether an output is so much larger than the golden one that it differs by its size alone. It is then not read into
/// memory.
fn is_runaway(FileContentComparison { lengths: [actual, golden], .. }: FileContentComparison) -> bool {
    actual > 4 * golden + (16 << 20)
}

fn within_tolerance(actual: &[u8], golden: &[u8], tolerance: f64) -> bool {
    let value = |digits| parse_number(digits).filter(|value| value.is_finite());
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

    /// Writes both texts to files, and returns whether `actual` counts as the same as `golden`, and as a prefix of it.
    fn compare_files(comparator: &OutputComparator, actual: &str, golden: &str) -> (bool, bool) {
        let directory = tempfile::tempdir().unwrap();
        let [actual, golden] = [("actual", actual), ("golden", golden)].map(|(name, text)| {
            let path = directory.path().join(name);
            fs::write(&path, text).unwrap();
            path
        });
        (comparator.difference(&actual, &golden).unwrap().is_none(), comparator.is_prefix_of(&actual, &golden).unwrap())
    }

    #[test]
    fn by_default_every_byte_counts() {
        let exact = comparison(OutputComparisonOptions::default());
        assert_eq!(compare_files(&exact, "1.0\n", "1.0\n"), (true, true));
        assert_eq!(compare_files(&exact, "1.", "1.0\n"), (false, true));
        assert_eq!(compare_files(&exact, "1.00\n", "1.0\n"), (false, false));
        assert_eq!(compare_files(&exact, "1.0\n\n", "1.0\n"), (false, false));
    }

    #[test]
    fn a_line_that_was_cut_short_is_not_held_against_a_prefix() {
        let golden = "100.0\n200.0\n";
        assert_eq!(compare_files(&within(0.01), "100.1\n199.9\n", golden), (true, true));
        assert_eq!(compare_files(&within(0.01), "100.1\n19", golden), (false, true));
        assert_eq!(compare_files(&within(0.01), "110.0\n19", golden), (false, false));
    }

    #[test]
    fn a_bad_mask_or_tolerance_is_refused_with_its_option() {
        let refused = |masks: &[&str], tolerance| {
            let options = OutputComparisonOptions {
                masks: masks.iter().map(|&mask| mask.into()).collect(),
                tolerance,
                ..Default::default()
            };
            OutputComparator::new(&options, Path::new("/"))
                .err()
                .map(|error| error.downcast::<CliOptionError>().unwrap().option)
        };
        assert_eq!(refused(&["a+"], Some(0.0)), None);
        assert_eq!(refused(&["("], None), Some("--mask"));
        for tolerance in [-1.0, f64::NAN, f64::INFINITY] {
            assert_eq!(refused(&[], Some(tolerance)), Some("--tolerance"));
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_mask_hides_its_matches_and_nothing_around_them(pids: [u32; 2], words in ["[a-c]{0,2}", "[a-c]{0,2}"]) {
            let masking = comparison(OutputComparisonOptions { masks: vec![r"pid \d+".into()], ..Default::default() });
            let [actual, golden] = [0, 1].map(|index| format!("pid {}: {}\n", pids[index], words[index]));
            prop_assert_eq!(masking.fuzzy_matches(actual.as_bytes(), golden.as_bytes(), false), words[0] == words[1]);
        }

        #[test]
        fn numbers_agree_exactly_when_within_the_tolerance(golden in -1e12..1e12f64, error in -2e-6..2e-6f64) {
            prop_assume!((error.abs() - 1e-6).abs() > 1e-12);
            let (actual, golden) = (format!("x = {:e}, y = 4\n", golden * (1.0 + error)), format!("x = {golden}, y = 4\n"));
            prop_assert_eq!(within(1e-6).fuzzy_matches(actual.as_bytes(), golden.as_bytes(), false), error.abs() < 1e-6);
        }
    }
}
