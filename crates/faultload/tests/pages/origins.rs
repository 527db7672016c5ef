//! Reports on results of other origins: whole machines, shards, older versions, and runs that could not start.

use crate::services::store;
use crate::support::{Lab, assert_mentions, lacks};
use serde_json::Value;

impl Lab {
    fn first_run(&self, file: &str) -> Value {
        self.run(&format!("faultload report {file} --json")).succeeded().json()["runs"][0].take()
    }
}

#[test]
fn merged_shards_are_repeated_by_one_command() {
    let lab = Lab::new();
    lab.write("input", "some text");
    lab.run("for i in 1 2; do faultload inject -n 6 --shard $i/2 --out ../results/$i.db -- cksum input; done")
        .succeeded();
    lab.run("faultload merge ../results/[12].db --out all.db").succeeded();
    let text = lab.run("faultload report all.db --format md").succeeded().stdout;
    assert_mentions(&text, &["\nfaultload inject -n 6 -- cksum input\n", "shards: 2, merged"]);
}

#[test]
fn a_run_that_could_not_start_says_why() {
    let lab = Lab::new();
    lab.write(
        "broken.toml",
        "duration = '1s'\n[nodes.db]\nsetup = 'echo no licence; exit 3'\ncommand = 'exec sleep 99'",
    );
    lab.run("faultload run broken.toml --out broken.db").exited(2);
    let run = lab.first_run("broken.db");
    assert_eq!(run["verdict"], "unfinished");
    assert_mentions(&run["finding"].to_string(), &["never began"]);
    let cases = lab.run("faultload report broken.db --format junit").succeeded().stdout;
    assert_mentions(&cases, &[r#"failures="0" errors="1""#, "no licence"]);
}

#[test]
fn a_file_without_the_later_views_and_columns_has_a_report() {
    if lacks("/usr/bin/python3") {
        return;
    }
    let lab = Lab::new();
    store(&lab, "service.db", &[("cached", true)]);
    assert_mentions(
        &lab.run("faultload report service.db --format md").stdout,
        &["store (cached) was not linearizable"],
    );
    lab.run("faultload inject -n 5 --out program.db -- cksum /etc/passwd").succeeded();
    let before = ["service.db", "program.db"].map(|file| lab.first_run(file)["finding"].take());
    lab.write(
        "age.py",
        "import sqlite3\n\
         sqlite3.connect('service.db').executescript('DROP VIEW hosts; DROP VIEW events; DROP VIEW spread; DROP VIEW measures')\n\
         sqlite3.connect('program.db').executescript('''DROP VIEW borderlines; DROP VIEW facts; DROP TABLE fact;\n\
         DROP VIEW injections; CREATE VIEW injections AS SELECT id, model, fault, instruction, function, file, line,\n\
         outcome, leaked, damaged, latency, object, variant FROM injection''')",
    );
    lab.run("/usr/bin/python3 age.py").succeeded();
    assert_eq!(["service.db", "program.db"].map(|file| lab.first_run(file)["finding"].take()), before);
}

#[test]
fn a_machine_goes_by_its_experiment_and_has_its_memory_mapped() {
    if lacks("qemu-system-arm") || lacks("arm-none-eabi-as") {
        return;
    }
    let (lab, source) = (Lab::new(), Lab::source("firmware.S"));
    let link = "arm-none-eabi-ld -e 0 -Ttext 0 -Tbss 0x20000000 it.o -o it";
    lab.run(&format!("arm-none-eabi-as -mcpu=cortex-m3 '{}' -o it.o && {link}", source.display())).succeeded();
    lab.write(
        "meter.toml",
        "[machine]\nqemu = ['qemu-system-arm', '-M', 'mps2-an385', '-kernel', 'it']\nsymbols = 'it'\nstart_at = 'main'\n\
         end = '^done'\nmodel = 'mem'\nn = 3\nat = '0s'\nregion = '0x20000000..0x20000004'",
    );
    lab.run("faultload run meter.toml --out meter.db").succeeded();
    let run = lab.first_run("meter.db");
    assert_mentions(&run["finding"].to_string(), &["3 of 3 faults (100.0%) made meter give"]);
    assert_eq!(run["memory"][0]["silent"], 3);
    assert_mentions(&run["facts"]["experiment"].to_string(), &["[machine]"]);
}
