//! Faults spare the dynamic loader unless `--loader` asks for them.

use crate::support::{TestEnvironment, assert_contains_all, skip_without};

const IN_LOADER: &str = "object LIKE '%ld-linux%'";

fn env_with_short_program() -> TestEnvironment {
    let env = TestEnvironment::new();
    env.compile("skippable.c", "");
    env
}

#[test]
fn only_the_option_or_its_name_puts_faults_into_the_loader() {
    let env = env_with_short_program();
    let campaign = |options: &str| env.inject(&format!("--model reg,mem,code,bus,skip {options} -- ./skippable"));
    assert_eq!(campaign("-n 40").count(&format!("{IN_LOADER} OR variable LIKE '_rtld%'")), 0);
    campaign("-n 10 --loader").assert_some(IN_LOADER);
    campaign("-n 3 --in ld-linux-x86-64").assert_all(IN_LOADER);
}

#[test]
fn the_start_of_a_statically_linked_program_counts_as_the_loader() {
    let env = TestEnvironment::new();
    env.write(
        "big.c",
        "#include <stdlib.h>\nint main(void) { for (int i = 0; i < 4; i++) *(char *)malloc(99999) = 1; }",
    );
    env.run("cc -g -static big.c -o big").assert_success();
    let campaign = |options: &str| env.inject(&format!("--model syscall --calls brk {options} -- ./big"));
    let by_default = campaign("");
    by_default.assert_all("function = 'main'");
    by_default.assert_some("severity = 'high'");
    campaign("--loader").assert_some("function IS NOT 'main'");
}

#[test]
fn a_campaign_of_format_1_keeps_its_faults_in_the_loader_when_it_is_resumed() {
    if skip_without("sqlite3") {
        return;
    }
    let env = env_with_short_program();
    let inject = "faultload inject --out old.db -n 12";
    env.run(&format!("{inject} --loader -- ./skippable && cp old.db whole.db")).assert_success();
    env.run("sqlite3 old.db 'DELETE FROM injection WHERE id > 4'").assert_success();
    env.assert_rejected(&format!("{inject} -- ./skippable"), &["holds another campaign"]);

    env.write("age.sql", "UPDATE recipe SET recipe = json_remove(recipe, '$.circumstances', '$.spec.cores');");
    env.run("sqlite3 -bail old.db < age.sql").assert_success();
    assert_contains_all(&env.run(&format!("{inject} -- ./skippable")).assert_success().stderr, &["resuming old.db"]);
    env.results("old.db").assert_same_rows_as(&env.results("whole.db"), "resumed");
}
