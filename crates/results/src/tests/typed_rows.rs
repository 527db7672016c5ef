//! Typed rows accept exactly the columns and types that they ask for.

use super::*;
use serde::Deserialize;

#[derive(Debug, PartialEq, Deserialize)]
struct SampleTypedRow {
    count: u32,
    share: f64,
    flag: bool,
    outcome: InjectionOutcome,
    address: Option<HexAddress>,
}

const GOOD: &str =
    "SELECT 'extra', 1 AS share, 3 AS count, 1 AS flag, 'hang' AS outcome, '0xffffffffffffffff' AS address";

#[test]
fn a_struct_takes_its_columns_by_name() {
    let TempResultsFile { file, .. } = &TempResultsFile::campaign(1, &[]);
    let address = Some(HexAddress(u64::MAX));
    let expected = SampleTypedRow { count: 3, share: 1.0, flag: true, outcome: InjectionOutcome::Hang, address };
    assert_eq!(file.row::<SampleTypedRow>(GOOD).unwrap(), expected);
    assert_eq!(file.row::<SampleTypedRow>(&GOOD.replace("'0xffffffffffffffff'", "NULL")).unwrap().address, None);
}

#[test]
fn a_missing_or_mistyped_column_is_an_error_that_names_it() {
    let TempResultsFile { file, .. } = &TempResultsFile::campaign(1, &[]);
    for (good, bad, message) in [
        ("AS count", "AS cuont", "no column count"),
        ("AS address", "AS adress", "no column address"),
        ("3 AS", "NULL AS", "column count"),
        ("3 AS", "'3' AS", "column count"),
        ("3 AS", "3.5 AS", "column count"),
        ("3 AS", "-3 AS", "column count"),
        ("1 AS flag", "2 AS flag", "column flag"),
        ("'hang'", "'hung'", "column outcome"),
        ("'hang'", "4", "column outcome"),
        ("'0xffffffffffffffff'", "'12'", "column address"),
    ] {
        let error = file.row::<SampleTypedRow>(&GOOD.replace(good, bad)).unwrap_err().to_string();
        assert!(error.contains(message), "{bad}: {error}");
    }
}

#[test]
fn tuples_and_single_values_need_the_right_number_of_columns_and_rows() {
    let TempResultsFile { file, .. } = &TempResultsFile::campaign(1, &[]);
    assert_eq!(file.rows::<(u8, Option<bool>)>("VALUES (1, NULL), (2, 0)").unwrap(), [(1, None), (2, Some(false))]);
    assert_eq!(file.optional_row::<u8>("SELECT 1 WHERE 0").unwrap(), None);
    assert!(file.row::<u8>("SELECT 1 WHERE 0").is_err());
    assert!(file.row::<u8>("SELECT 1, 2").is_err());
    assert!(file.row::<(u8, u8)>("SELECT 1, 2, 3").is_err());
}

#[test]
fn one_row_can_be_read_as_several_types_that_borrow_its_text() {
    #[derive(Deserialize)]
    struct SampleBorrowedRow<'a> {
        outcome: &'a str,
    }
    let TempResultsFile { file, .. } = &TempResultsFile::campaign(1, &[]);
    let mut seen = Vec::new();
    file.for_each_row(&format!("{GOOD} UNION ALL {GOOD}"), |row| {
        let (borrowed, whole) = (row.read::<SampleBorrowedRow>()?, row.read::<SampleTypedRow>()?);
        seen.push(format!("{} {} {}", borrowed.outcome, whole.count, row.to_json()?["flag"]));
        Ok(())
    })
    .unwrap();
    assert_eq!(seen, ["hang 3 1"; 2]);
}

#[test]
fn a_query_with_an_unknown_name_gets_a_typed_error_that_lists_the_views() {
    let TempResultsFile { file, .. } = &TempResultsFile::campaign(1, &[]);
    let error = file.query("SELECT cuont FROM summary").err().unwrap();
    let UnknownSqlNameError { message, views } = error.downcast_ref().unwrap();
    assert_eq!(error.to_string(), format!("no such column: cuont; the views are {views}"));
    assert!(message == "no such column: cuont" && views.contains("routes(route, faults, variant)"), "{error}");
    assert!(!file.query("SELECT FROM").err().unwrap().is::<UnknownSqlNameError>());
}

#[test]
fn every_field_of_an_injection_reaches_its_own_column() {
    let mut test = TempResultsFile::campaign(1, &[]);
    let record = InjectionRecord {
        id: 1,
        model: RecordedFaultModelKind::Mem,
        register: Some("rax".into()),
        bit: Some(2),
        memory_address: Some(0xffff_8000_0000_0003),
        variable: Some("table".into()),
        opcode: Some("mov".into()),
        thread: Some(4),
        signal: Some("SIGBUS".into()),
        exit_status: Some(5),
        region: Some(MemoryRegionKind::JavaHeap),
        variable_offset: Some(6),
        time_s: Some(0.5),
        cause: Some("a check".into()),
        denied: Some("threads".into()),
        level_text: Some("7 B".into()),
        site: Some("a.c".into()),
        ..InjectionRecord::default()
    };
    test.file.add_injections(&[record], Duration::ZERO).unwrap();
    let sql =
        "SELECT concat_ws(' ', model, register, bit, memory_address, variable, opcode, thread, signal, exit_status,
        region, variable_offset, time_s, cause, denied, level_text, site) FROM injections";
    assert_eq!(
        test.file.row::<String>(sql).unwrap(),
        "mem rax 2 0xffff800000000003 table mov 4 SIGBUS 5 java-heap 6 0.5 a check threads 7 B a.c"
    );
}

#[test]
fn an_injection_record_that_lacks_its_outcome_is_refused() {
    let mut json = serde_json::json!(InjectionRecord::default());
    json.as_object_mut().unwrap().remove("outcome");
    assert!(serde_json::from_value::<InjectionRecord>(json).is_err());
}
