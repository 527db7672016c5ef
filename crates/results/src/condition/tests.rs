use super::expand_percentages;
use super::tokens::tokenize;
use crate::SqlValidator;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

fn expanded(sql: &str) -> String {
    expand_percentages(sql).split_whitespace().collect::<Vec<_>>().join(" ")
}

#[test]
fn a_percentage_becomes_its_fraction() {
    for (sql, expected) in [
        ("a < 1%", "a < 0.01"),
        ("(a < 0.7 %)AND b>=99.5%OR c", "(a < 0.007 )AND b>= 0.995 OR c"),
        ("a < '1%'", "a < 0.01"),
        ("'20 %' > a", "0.2 > a"),
        ("a BETWEEN 1% AND '2%' -- 3%", "a BETWEEN 0.01 AND 0.02 -- 3%"),
        ("a < 5% * b", "a < 0.05 * b"),
    ] {
        assert_eq!(expanded(sql), expected);
    }
}

#[test]
fn a_remainder_and_a_pattern_stay_as_they_are() {
    for sql in ["id % 2 = 0", "7%2", "7% -2", "7%(2)", "7%id", "a LIKE '1%'", "a = '25%'", "a = 'it''s 1%)'", "\"1%\""]
    {
        assert_eq!(expand_percentages(sql), sql);
    }
}

#[test]
fn a_condition_that_cannot_fail_is_refused() {
    let campaign = SqlValidator::for_campaign().unwrap();
    let service = SqlValidator::for_service(&[], &["lag"]).unwrap();
    for (validator, condition, reason) in [
        (&campaign, "silent < '5'", "is text"),
        (&campaign, "crash = 0 AND 'one' > \"Silent\"", "is text"),
        (&campaign, "silent NOT IN (1, 'many')", "is text"),
        (&campaign, "silent_rate BETWEEN 0 AND 'half'", "is text"),
        (&campaign, "(SELECT count(*) FROM injections WHERE latency > '1k') = 0", "is text"),
        (&campaign, "crash = 0 AND silent_rate < 5", "write 5%"),
        (&campaign, "correct > 99%", "correct_rate"),
        (&campaign, "(silent + damaged) < '1'", "never be false"),
        (&campaign, "high + medium >= 0", "never be false"),
        (&campaign, "silent >= 0", "never be false"),
        (&campaign, "silent_high <= 100%", "never be false"),
        (&campaign, "silent = silent", "never be false"),
        (&campaign, "silent = 0 OR silent > 0", "never be false"),
        (&campaign, "1", "never be false"),
        (&campaign, "silent <= faults", "never be false"),
        (&campaign, "faults - crash - hang >= silent", "never be false"),
        (&campaign, "high + medium <= faults", "never be false"),
        (&campaign, "silent_rate <= silent_high", "never be false"),
        (&service, "ok + failed <= operations", "never be false"),
        (&service, "availability_low <= availability", "never be false"),
        (&service, "downtime_s < '1s'", "is text"),
        (&service, "p99_ms < '200ms'", "is text"),
        (&service, "linearizable != 'no'", "is text"),
        (&service, "lag < '2 s'", "is text"),
        (&service, "availability <= 1", "never be false"),
    ] {
        let message = validator.validate_expectation(condition).expect_err(condition).to_string();
        assert!(message.contains(reason), "{condition}: {message}");
    }
}

#[test]
fn a_condition_that_can_fail_is_accepted() {
    let campaign = SqlValidator::for_campaign().unwrap();
    let service = SqlValidator::for_service(&[], &["leader"]).unwrap();
    for (validator, condition) in [
        (&campaign, "silent + damaged = 0;"),
        (&campaign, "silent_rate < 1% -- the target"),
        (&campaign, "silent_rate < '1%'"),
        (&campaign, "silent_rate < 1"),
        (&campaign, "100 * silent_rate < 5"),
        (&campaign, "1.0 * silent / faults < 5%"),
        (&campaign, "silent < 5% * faults"),
        (&campaign, "3 * silent != 21"),
        (&campaign, "silent < faults"),
        (&campaign, "silent <= 0.9 * faults"),
        (&campaign, "silent + damaged + leaked <= faults"),
        (&campaign, "correct + detected = faults"),
        (&campaign, "silent < 5 OR crash < 5 OR faults > 20"),
        (&campaign, "silent_high - silent_low < 2%"),
        (&service, "failed <= faults"),
        (&campaign, "abs(silent_rate - 0.37) > 0.001"),
        (&campaign, "variant != 'fast' OR summary.hang = 0"),
        (&campaign, "instructions > '5'"),
        (&campaign, "NOT EXISTS (SELECT 1 FROM injections WHERE fault LIKE '1%' AND outcome = 'crash')"),
        (&service, "recovery_s >= 0"),
        (&service, "availability NOTNULL"),
        (&service, "recovery_status != 'never'"),
        (&service, "availability >= 99.9%"),
        (&service, "leader = 'db-1'"),
    ] {
        validator.validate_expectation(condition).unwrap_or_else(|error| panic!("{condition}: {error}"));
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn any_text_is_read_without_a_panic(
        sql in r#"(silent|hang_rate|BETWEEN|AND|IN|NOT|--|/\*|1%|[ '"`\[\]%<>=(),.e0-9é\n+-]){0,24}"#
    ) {
        let tokens = tokenize(&sql);
        prop_assert!(tokens.windows(2).all(|pair| pair[0].range.end <= pair[1].range.start));
        let ranges = [("silent".into(), super::columns::ColumnValueRange::Count)].into();
        let _ = super::comparisons::ensure_matching_scales(&tokens, &ranges);
        prop_assert!(expand_percentages(&sql).matches('%').count() <= sql.matches('%').count());
    }
}
