//! The columns that format 2 adds are filled from the sentences of a format-1 file, where those tell.

use crate::fixtures::{csv_rows, with_old_files};

const COLUMNS: &str = "register, bit, memory_address, region, variable, variable_offset, opcode, thread, time_s, \
    signal, exit_status, cause, denied";

#[test]
fn the_typed_columns_say_what_the_sentences_say() {
    let env = with_old_files();
    for (file, fault, expected) in [
        ("bits.db", "rip bit 31 before", "rip,31,,,,,movzx,1,,SIGSEGV,,SIGSEGV (unmapped address),"),
        ("bits.db", "heap 0x5555555685a4 bit 2", ",2,0x5555555685a4,heap,,,,1,,,0,,"),
        ("bits.db", "code bit 8 of _shl", ",8,,,,,shl,1,,,0,,"),
        ("bits.db", "fetch bit 38", ",38,,,,,movzx,1,,SIGBUS,,SIGBUS (stack segment),"),
        ("bits.db", "lost-write for 2 accesses from _and", ",,,,,,and,1,,,0,,"),
        ("calls.db", "openat(in) fails with EACCES", ",,,,,,,1,,,1,,"),
        ("calls.db", "rt_sigaction action bit 44", ",44,,,,,,1,,,0,,"),
        ("timed.db", "static 0x5555555ca0ff", ",2,0x5555555ca0ff,static,data,467135,,,0.0166,,0,,"),
        ("timed.db", "code bit 0 of _mov", ",0,,,,,mov,,0.0015,,0,,"),
        ("machine.db", "bit 21 of lr", "lr,21,,,,,,,,,,,"),
        ("machine.db", "bit 5 of 0x20000001", ",5,0x20000001,physical,,,,,,,,,"),
        ("machine.db", "bit 3 of guard+0x2", ",3,,,guard,2,,,,,,,"),
        ("machine.db", "wrong branch condition: _bne", ",,,,,,bne,,,,,,"),
    ] {
        let sql = format!("SELECT {COLUMNS} FROM injections WHERE fault LIKE '{fault}%' ORDER BY id LIMIT 1");
        assert_eq!(csv_rows(&env, file, &sql.replace("time_s", "round(time_s, 6)")), [expected], "{file}: {fault}");
    }
}

#[test]
fn the_columns_of_format_1_keep_their_order_and_the_new_ones_follow() {
    let env = with_old_files();
    let names =
        |schema| csv_rows(&env, "bits.db", &format!("SELECT name FROM pragma_table_info('injections'{schema})"));
    let (stored, presented) = (names(", 'main'"), names(""));
    assert_eq!(presented[..stored.len()], stored);
    assert_eq!(
        presented[stored.len()..].join(" "),
        "register bit memory_address variable opcode thread signal exit_status region variable_offset time_s cause denied \
         level_text site severity absolute_error relative_error wrong_numbers file_systems calls process program"
    );
}
