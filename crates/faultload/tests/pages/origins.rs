//! Reports on results of other origins: whole machines, shards, older versions, and runs that could not start.

use crate::services::write_service_results;
use crate::support::{TestEnvironment, assert_contains_all, skip_without};
use serde_json::Value;

impl TestEnvironment {
    /// Returns the first run in the JSON report on a results file.
    fn first_run(&self, file: &str) -> Value {
        self.run(&format!("faultload report {file} --json")).assert_success().json()["runs"][0].take()
    }
}

#[test]
fn merged_shards_are_repeated_by_one_command() {
    let env = TestEnvironment::new();
    env.write("input", "some text");
    env.run("for i in 1 2; do faultload inject -n 6 --shard $i/2 --out ../results/$i.db -- cksum input; done")
        .assert_success();
    env.run("faultload merge ../results/[12].db --out all.db").assert_success();
    let text = env.run("faultload report all.db --format md").assert_success().stdout;
    assert_contains_all(&text, &["\nfaultload inject -n 6 -- cksum input\n", "shards: 2, merged"]);
}

#[test]
fn a_run_that_could_not_start_says_why() {
    let env = TestEnvironment::new();
    env.write(
        "broken.toml",
        "duration = '1s'\n[nodes.db]\nsetup = 'echo no licence; exit 3'\ncommand = 'exec sleep 99'",
    );
    env.run("faultload run broken.toml --out broken.db").assert_exit_code(2);
    let run = env.first_run("broken.db");
    assert_eq!(run["verdict"], "unfinished");
    assert_contains_all(&run["finding"].to_string(), &["never began"]);
    let cases = env.run("faultload report broken.db --format junit").assert_success().stdout;
    assert_contains_all(&cases, &[r#"failures="0" errors="2""#, "The run could not start", "no licence"]);
}

#[test]
fn a_file_without_the_later_views_and_columns_has_a_report() {
    if skip_without("/usr/bin/python3") {
        return;
    }
    let env = TestEnvironment::new();
    write_service_results(&env, "service.db", &[("cached", true)]);
    assert_contains_all(
        &env.run("faultload report service.db --format md").stdout,
        &["store (cached) was not linearizable"],
    );
    env.run("faultload inject -n 5 --out program.db -- cksum /etc/passwd").assert_success();
    let before = ["service.db", "program.db"].map(|file| env.first_run(file)["finding"].take());
    env.write(
        "age.py",
        "import sqlite3\n\
         sqlite3.connect('service.db').executescript('DROP VIEW hosts; DROP VIEW events; DROP VIEW spread; DROP VIEW measures')\n\
         sqlite3.connect('program.db').executescript('''DROP VIEW borderlines; DROP VIEW facts; DROP TABLE fact;\n\
         DROP VIEW injections; CREATE VIEW injections AS SELECT id, model, fault, instruction, function, file, line,\n\
         outcome, leaked, damaged, latency, object, variant FROM injection''')",
    );
    env.run("/usr/bin/python3 age.py").assert_success();
    assert_eq!(["service.db", "program.db"].map(|file| env.first_run(file)["finding"].take()), before);
}

#[test]
fn a_machine_goes_by_its_experiment_and_has_its_memory_mapped() {
    if skip_without("qemu-system-arm") || skip_without("arm-none-eabi-as") {
        return;
    }
    let env = TestEnvironment::new();
    let source = TestEnvironment::program_source("firmware.S");
    let link = "arm-none-eabi-ld -e 0 -Ttext 0 -Tbss 0x20000000 it.o -o it";
    env.run(&format!("arm-none-eabi-as -mcpu=cortex-m3 '{}' -o it.o && {link}", source.display())).assert_success();
    env.write(
        "meter.toml",
        "[machine]\nqemu = ['qemu-system-arm', '-M', 'mps2-an385', '-kernel', 'it']\nsymbols = 'it'\nstart_at = 'main'\n\
         end = '^done'\nmodel = 'mem'\nn = 3\nat = '0s'\nregion = '0x20000000..0x20000004'",
    );
    env.run("faultload run meter.toml --out meter.db").assert_success();
    let run = env.first_run("meter.db");
    assert_contains_all(&run["finding"].to_string(), &["3 of 3 faults (100.0%) made meter give"]);
    assert_eq!(run["memory"][0]["silent"], 3);
    assert_contains_all(&run["facts"]["experiment"].to_string(), &["[machine]"]);
}
