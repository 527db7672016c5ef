//! Files that lack part of the current schema. The `formats` suite has real files of format 1.

use super::*;
use rusqlite::Connection;

/// Makes a campaign with one of two rows, and changes it with SQL.
fn altered_campaign(sql: &str) -> TempResultsFile {
    let test = TempResultsFile::campaign(2, &[InjectionOutcome::Silent]);
    Connection::open(&test.path).unwrap().execute_batch(sql).unwrap();
    test
}

const WITHOUT_LATER_ADDITIONS: &str = "DROP VIEW injections; DROP VIEW routes; DROP VIEW facts; DROP TABLE fact;
    ALTER TABLE injection DROP COLUMN bit; UPDATE injection SET fault = 'rax bit 3';
    CREATE VIEW injections AS SELECT id, model, fault, instruction, outcome, ending, variant FROM injection;";

#[test]
fn a_current_file_reads_a_missing_column_as_null_and_a_missing_view_as_empty() {
    let test = altered_campaign(WITHOUT_LATER_ADDITIONS);
    let before = std::fs::read(&test.path).unwrap();
    let mut file = ResultsFile::open(&test.path).unwrap();
    let sql =
        "SELECT count(*), max(bit), (SELECT count(route) FROM routes) + (SELECT count(*) FROM facts) FROM injections";
    let read = |file: &ResultsFile| file.row::<(u32, Option<u32>, u32)>(sql).unwrap();
    assert_eq!(read(&file), (1, None, 0));
    file.select_variant("other").unwrap();
    assert_eq!(read(&file), (0, None, 0));
    file.select_all_variants().unwrap();
    assert_eq!(read(&file), (1, None, 0));
    assert!(std::fs::read(&test.path).unwrap() == before);
}

#[test]
fn adding_a_row_restores_what_the_file_lacks_and_keeps_a_view_of_the_user() {
    let test = altered_campaign(&format!("{WITHOUT_LATER_ADDITIONS} CREATE VIEW mine AS SELECT * FROM about"));
    let mut file = ResultsFile::open(&test.path).unwrap();
    file.add_injections(&[InjectionRecord { id: 2, bit: Some(7), ..Default::default() }], Duration::ZERO).unwrap();
    assert_eq!(file.rows::<Option<u32>>("SELECT bit FROM main.injections").unwrap(), [None, Some(7)]);
    assert_eq!(file.row::<(u32, u32)>("SELECT faults, planned FROM routes, mine").unwrap(), (2, 2));
}

#[test]
fn an_upgrade_that_fails_leaves_the_file_as_it_was() {
    let refusal = "CREATE TRIGGER refuse BEFORE UPDATE ON injection BEGIN SELECT raise(ABORT, 'no room'); END;";
    let test = altered_campaign(&format!("{WITHOUT_LATER_ADDITIONS} {refusal} PRAGMA user_version = 1"));
    let before = std::fs::read(&test.path).unwrap();
    let mut file = ResultsFile::open(&test.path).unwrap();
    let error = file.add_campaign(&campaign_metadata("more", 1)).unwrap_err();
    assert!(format!("{error:#}").contains("no room"), "{error:#}");
    assert!(std::fs::read(&test.path).unwrap() == before);
    assert_eq!(file.row::<u32>("SELECT bit FROM injections").unwrap(), 3);
}

#[test]
fn a_newer_format_is_refused() {
    let test = altered_campaign("PRAGMA user_version = 3");
    let error = ResultsFile::open(&test.path).err().unwrap().to_string();
    assert!(error.ends_with("results.db has format 3, which needs a newer faultload"), "{error}");
}
