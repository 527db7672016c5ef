//! Resuming a format-1 campaign upgrades its file, and a file of a newer format is refused.

use crate::fixtures::{csv_rows, stored_format, with_old_files};
use crate::support::{TestEnvironment, assert_contains_all, skip_without};
use std::fs;

/// Fills the format-1 file `unfinished.db` with the campaign in `new.db`, as far as its row `last_id`. A kept file
/// cannot itself be resumed, since that needs the very program and libraries that it was made with.
fn store_as_format_1(env: &TestEnvironment, last_id: u32) {
    let mut script = String::from("ATTACH 'new.db' AS new;");
    for table in ["campaign", "recipe", "injection"] {
        let columns =
            csv_rows(env, "unfinished.db", &format!("SELECT name FROM pragma_table_info('{table}')")).join(", ");
        script += &format!("DELETE FROM main.{table}; INSERT INTO main.{table} SELECT {columns} FROM new.{table};");
    }
    // The manifest of format 1 has none of these keys, and no hashes of variables.
    script += "UPDATE main.recipe SET recipe = json_set(
        json_remove(recipe, '$.circumstances', '$.golden.exit_status', '$.spec.cores', '$.spec.server',
            '$.spec.server_ready', '$.spec.is_stdin_piped'),
        '$.environment', (SELECT json_group_array(json_remove(value, '$.hash')) FROM json_each(recipe, '$.environment')));";
    env.write("age.sql", format!("{script} DELETE FROM main.injection WHERE id > {last_id};"));
    env.run("sqlite3 -bail unfinished.db < age.sql && mv unfinished.db old.db").assert_success();
}

/// Clears, in the rows of `new.db` up to `last_id`, the columns that cannot be derived from a row of format 1.
fn clear_underivable_columns(env: &TestEnvironment, last_id: u32) {
    let columns = csv_rows(env, "new.db", "SELECT name FROM pragma_table_info('injection')");
    let underivable = columns.iter().skip_while(|name| *name != "level_text").skip(1);
    let assignments: Vec<_> = underivable.map(|name| format!("{name} = NULL")).collect();
    env.run(&format!("sqlite3 new.db 'UPDATE injection SET {} WHERE id <= {last_id}'", assignments.join(", ")))
        .assert_success();
}

/// The first rows get their typed columns from the migration and the others from the fault models, so this also
/// shows that both agree.
#[test]
fn resuming_upgrades_the_file_and_gives_the_rows_of_an_unbroken_campaign() {
    if skip_without("sqlite3") {
        return;
    }
    for models in ["reg,mem,code,bus -n 120", "syscall,param -n 120", "mutate --in main -n 120"] {
        let env = with_old_files();
        env.compile("tally.c", "");
        let inject = format!("faultload inject --out old.db --model {models} -- ./tally");
        // A campaign of format 1 has bit faults in the loader too, and keeps them when it resumes.
        let loader = if models.starts_with("reg") { "--loader" } else { "" };
        env.run(&format!("faultload inject --out old.db --model {models} {loader} -- ./tally && mv old.db new.db"))
            .assert_success();
        let last_id = env.results("new.db").count("1") as u32 - 2;
        store_as_format_1(&env, last_id);
        clear_underivable_columns(&env, last_id);
        assert_eq!(stored_format(&env, "old.db"), 1);
        let derived_rows = env.results("old.db").rows();
        assert_eq!(derived_rows.len(), last_id as usize);
        for (derived, recorded) in derived_rows.into_iter().zip(env.results("new.db").rows()) {
            assert_eq!(derived.to_string(), recorded.to_string());
        }

        assert_contains_all(
            &env.run(&format!("FROM_ANOTHER_SHELL=1 {inject}")).assert_success().stderr,
            &["resuming old.db"],
        );
        assert_eq!(stored_format(&env, "old.db"), 2);
        env.results("old.db").assert_same_rows_as(&env.results("new.db"), "in format 2 from the start");
        let as_another_client = |file| env.run(&format!("sqlite3 -header {file} 'SELECT * FROM injections'")).stdout;
        assert_eq!(as_another_client("old.db"), as_another_client("new.db"));
    }
}

#[test]
fn replaying_a_fault_does_not_upgrade_its_file() {
    if skip_without("sqlite3") {
        return;
    }
    let env = with_old_files();
    env.compile("tally.c", "");
    env.run("faultload inject --out new.db -n 3 -- ./tally").assert_success();
    store_as_format_1(&env, 3);
    let before = fs::read(env.path("old.db")).unwrap();
    let row = &env.results("new.db").rows()[1];
    let replayed = env.results("old.db").replay(&row["id"]);
    assert_eq!([&replayed["fault"], &replayed["outcome"]], [&row["fault"], &row["outcome"]]);
    assert!(fs::read(env.path("old.db")).unwrap() == before);
}

#[test]
fn a_newer_format_is_refused_by_every_command_and_left_alone() {
    const LOW_BYTE_OF_USER_VERSION: usize = 63;
    let env = with_old_files();
    let mut bytes = fs::read(env.path("shard-1.db")).unwrap();
    bytes[LOW_BYTE_OF_USER_VERSION] = 99;
    env.write("future.db", &bytes);
    for command in [
        "query future.db 'SELECT 1'",
        "report future.db --format md",
        "compare bits.db future.db",
        "merge --out merged.db future.db shard-2.db",
        "replay future.db 1",
        "inject --out future.db -n 1 -- true",
    ] {
        env.assert_rejected(
            &format!("faultload {command}"),
            &["future.db has format 99, which needs a newer faultload"],
        );
    }
    assert!(fs::read(env.path("future.db")).unwrap() == bytes);
}
