//! The verdict fails what is broken and passes what is correct, for campaigns and for services.

use super::*;
use InjectionOutcome::{Correct, NotInjected, Silent};
use VerdictStatus::{Failed, Measured, Passed, Unfinished};

fn judge(test: &TempResultsFile, conditions: &[&str]) -> Verdict {
    let verdict = test.file.judge(&Vec::from_iter(conditions.iter().map(|&condition| condition.into()))).unwrap();
    let reopened = ResultsFile::open(&test.path).unwrap();
    assert_eq!(reopened.verdict(test.file.variant()).unwrap(), verdict, "a later reader gets the same verdict");
    verdict
}

fn note(text: &str, fails: bool) -> ServiceEventRecord {
    ServiceEventRecord::Note { text: text.into(), effect: if fails { NoteEffect::Fails } else { NoteEffect::None } }
}

#[test]
fn a_finished_campaign_is_judged_by_its_expectations() {
    let test = TempResultsFile::campaign(3, &[Correct, Silent, NotInjected]);
    assert_eq!(judge(&test, &[]).status, Measured);
    assert_eq!(judge(&test, &["silent = 1", "silent_rate = 0.5"]).status, Passed);
    let verdict = judge(&test, &["crash = 0", "silent = 0"]);
    assert_eq!(verdict.status, Failed);
    assert_eq!(verdict.reasons, [RunFailureReason::ExpectationFailed("silent = 0".into())]);
    assert_eq!(Vec::from_iter(verdict.expectations.iter().map(|expectation| expectation.held)), [true, false]);
    assert!(verdict.failure_messages().is_empty());
}

#[test]
fn an_unfinished_campaign_is_not_judged() {
    for outcomes in [&[][..], &[NotInjected], &[Correct, Correct]] {
        let verdict = judge(&TempResultsFile::campaign(3, outcomes), &["silent = 0"]);
        assert_eq!(
            verdict,
            Verdict { status: Unfinished, reasons: Vec::new(), expectations: Vec::new(), service: Default::default() }
        );
    }
}

/// Makes a finished campaign with this manifest that has injected nothing.
fn idle_campaign(manifest: &str) -> TempResultsFile {
    let metadata = CampaignMetadata { manifest: manifest.into(), ..campaign_metadata(DEFAULT_VARIANT, 2) };
    let mut test = TempResultsFile::new(|path| ResultsFile::create(path, &metadata, false));
    test.add_outcomes(&[NotInjected, NotInjected]);
    test
}

#[test]
fn a_whole_campaign_that_injected_nothing_fails() {
    for manifest in ["{}", r#"{"shard":null,"spec":{"shard":1}}"#, "damaged"] {
        let verdict = judge(&idle_campaign(manifest), &["silent = 0"]);
        assert_eq!((verdict.status, verdict.nothing_injected(), verdict.expectations.len()), (Failed, true, 0));
        assert_eq!(verdict.failure_messages(), ["No fault was injected."]);
    }
}

#[test]
fn a_shard_of_either_format_that_injected_nothing_is_judged_by_its_expectations() {
    for (format, manifest) in [(1, r#"{"shard":{"number":1,"of":2}}"#), (2, r#"{"shard":{"number":2,"of":2}}"#)] {
        let test = idle_campaign(manifest);
        test.file.connection.pragma_update(None, "user_version", format).unwrap();
        assert_eq!(judge(&test, &[]).status, Measured);
        assert_eq!(judge(&test, &["silent = 0"]).status, Passed);
        assert_eq!(judge(&test, &["silent = 1"]).reasons, [RunFailureReason::ExpectationFailed("silent = 1".into())]);
    }
}

#[test]
fn each_variant_has_its_own_verdict() {
    let mut test = TempResultsFile::campaign(2, &[Correct, Silent]);
    judge(&test, &["silent = 0"]);
    for (variant, outcomes) in [("idle", &[NotInjected; 2][..]), ("short", &[Correct]), ("fixed", &[Correct; 2])] {
        test.file.add_campaign(&campaign_metadata(variant, 2)).unwrap();
        test.add_outcomes(outcomes);
        judge(&test, &["silent = 0"]);
    }
    let statuses = test.file.variants().unwrap().into_iter().map(|name| test.file.verdict(&name).unwrap().status);
    assert_eq!(Vec::from_iter(statuses), [Failed, Failed, Unfinished, Passed]);
    assert!(test.file.verdict("absent").is_err());
}

#[test]
fn a_shard_is_finished_although_its_ids_exceed_its_plan() {
    let mut test = TempResultsFile::campaign(2, &[]);
    let rows = [5, 9].map(|id| InjectionRecord { id, outcome: Correct, ..InjectionRecord::default() });
    test.file.add_injections(&rows, Duration::ZERO).unwrap();
    assert_eq!(judge(&test, &[]).status, Measured);
}

#[test]
fn only_a_failing_note_fails_a_service() {
    let test = TempResultsFile::service(None, [note("a caveat", false), ServiceEventRecord::Finished]);
    assert_eq!(judge(&test, &[]).status, Passed);
    assert_eq!(judge(&test, &["operations = 0"]).status, Passed);

    let notes = [note("b missed", true), note("a missed", true), note("b missed", true), ServiceEventRecord::Finished];
    let verdict = judge(&TempResultsFile::service(None, notes), &["operations = 0"]);
    assert_eq!(verdict.status, Failed);
    assert_eq!(Vec::from_iter(verdict.failing_notes()), ["b missed", "a missed", "b missed"]);
    assert_eq!(verdict.failure_messages(), ["b missed (2 times)", "a missed"]);
}

#[test]
fn a_service_that_was_cut_short_or_had_an_error_is_unfinished() {
    assert_eq!(judge(&TempResultsFile::service(None, []), &["operations = 0"]).status, Unfinished);
    for (notes, message) in [(None, "db died"), (Some(note("db died at 2 s", true)), "db died at 2 s")] {
        let test = TempResultsFile::service(None, notes.into_iter().chain([ServiceEventRecord::Finished]));
        test.file.record_facts(DEFAULT_VARIANT, &[("error".into(), "db died".into())]).unwrap();
        let verdict = judge(&test, &["operations = 0"]);
        assert_eq!((verdict.status, &verdict.reasons[0]), (Unfinished, &RunFailureReason::Error("db died".into())));
        assert_eq!(verdict.failure_messages(), [message]);
    }
}

#[test]
fn the_worst_status_sorts_first() {
    assert!([Failed, Unfinished, VerdictStatus::Inconclusive, Passed, Measured].is_sorted());
}
