//! Reduces a log line to a pattern that stands for all lines of its kind.

/// The most words of a line that its pattern has.
const MAX_WORDS: usize = 18;
/// The most bytes of a line that are looked at.
const MAX_LINE_BYTES: usize = 400;
/// A longer run of letters is taken for a random identifier.
const MAX_WORD_BYTES: usize = 24;
/// The words of time stamps, which would tie a pattern to the day of its search.
const DATE_WORDS: [&str; 19] = [
    "Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec", "Mon", "Tue", "Wed", "Thu",
    "Fri", "Sat", "Sun",
];

/// Whether a run of letters and digits is likely to be the same whenever its line is logged.
fn is_fixed_word(word: &str) -> bool {
    let count = |test: fn(&u8) -> bool| word.bytes().filter(test).count();
    let capitals = count(u8::is_ascii_uppercase);
    // An identifier in base 62 has capitals and small letters alike, and a name in camel case has few capitals.
    let is_random_case = word.len() >= 6 && capitals < word.len() && 3 * capitals > word.len();
    let is_hexadecimal = word.len() >= 4 && count(u8::is_ascii_hexdigit) == word.len() && !word.ends_with("ed");
    (2..=MAX_WORD_BYTES).contains(&word.len())
        && count(u8::is_ascii_alphabetic) == word.len()
        && !is_random_case
        && !is_hexadecimal
        && !DATE_WORDS.contains(&word)
}

/// Makes a regular expression of a line's fixed words, which matches the line and those that differ from it only in
/// numbers, identifiers and punctuation. Returns `None` for a line without such words, and for an indented one, which
/// only continues a message, as the frames of a stack trace do.
pub fn log_pattern(line: &str) -> Option<String> {
    let text = line.trim_start();
    // Some time stamps are padded with spaces.
    if text.len() < line.len() && !text.starts_with(|letter: char| letter.is_ascii_digit()) {
        return None;
    }
    let line = &line[..line.floor_char_boundary(MAX_LINE_BYTES)];
    let runs = line.as_bytes().chunk_by(|one, next| one.is_ascii_alphanumeric() == next.is_ascii_alphanumeric());
    let mut pattern = String::new();
    let (mut words, mut start, mut end_of_last) = (0, 0, 0);
    for run in runs {
        let end = start + run.len();
        let is_cut_short = end == MAX_LINE_BYTES;
        if let Some(word) =
            line.get(start..end).filter(|word| words < MAX_WORDS && !is_cut_short && is_fixed_word(word))
        {
            if words > 0 {
                let gap = &line[end_of_last..start];
                pattern += if [" ", "-", "_", "/", ": "].contains(&gap) { gap } else { ".*" };
            }
            pattern += word;
            (words, end_of_last) = (words + 1, end);
        }
        start = end;
    }
    (words > 0).then_some(pattern)
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    #[test]
    fn lines_of_one_kind_have_one_pattern() {
        for (lines, pattern) in [
            (
                [
                    "7:X 04 Jan 2027 12:00:01.5 # +switch-master m 10.0.0.1 6379",
                    "9:X 5 Feb 2027 01:00:00.1 # +switch-master m 10.0.0.2 6379",
                ],
                "switch-master",
            ),
            (
                [
                    "raft2027/01/04 INFO: 8e9e05c5 became leader at term 2",
                    "raft2027/01/05 INFO: abcdefab became leader at term 31",
                ],
                "INFO.*became leader at term",
            ),
            (
                ["[INF] RAFT [yrzKKRBu] Snapshot added", "[INF] RAFT [cnrTT3eg] Snapshot added"],
                "INF.*RAFT.*Snapshot added",
            ),
        ] {
            assert_eq!(lines.map(log_pattern), [pattern; 2].map(|pattern| Some(pattern.to_owned())));
        }
        assert_eq!(log_pattern("12 34 -- é"), None);
        assert_eq!(["  File \"db.py\", line 3", "\tat org.db.Log.append"].map(log_pattern), [None, None]);
        assert_eq!(log_pattern("  12.5 snapshot saved").as_deref(), Some("snapshot saved"));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_pattern_matches_its_own_line_and_names_no_variable(line in "([a-zA-Z]{1,9}|[ -~]|é|: ){0,200}") {
            if let Some(pattern) = log_pattern(&line) {
                prop_assert!(regex::Regex::new(&pattern).unwrap().is_match(&line));
                prop_assert!(!pattern.contains('$'));
            }
        }
    }
}
