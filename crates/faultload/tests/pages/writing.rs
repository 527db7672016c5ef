//! Tests that a report is written in full or not at all, and that the exit status tells which.

use crate::services::write_service_results;
use crate::support::{TestEnvironment, assert_contains_all, skip_without};
use std::fs;

#[test]
fn no_failing_call_leaves_a_wrong_report_or_harms_the_old_one() {
    let env = TestEnvironment::new();
    env.write("idle.toml", "duration = '100ms'\n[nodes.idle]\ncommand = 'exec sleep 99'");
    env.run("faultload run idle.toml --out idle.db").assert_success();
    env.write("old.html", "the old report");
    // The first campaign samples all system calls, and the second fails each call that writes the report.
    for faults in ["-n 40", "--path '.faultload*' --path old.html"] {
        let sweep = env.inject(&format!("--model syscall {faults} -- faultload report idle.db --out old.html"));
        sweep.assert_some("outcome = 'detected'");
        sweep.assert_all("outcome IN ('correct', 'detected', 'not_injected') AND NOT damaged");
    }
}

#[test]
fn a_full_disk_a_closed_pipe_and_a_wrong_name_are_errors() {
    let env = TestEnvironment::new();
    write_service_results(&env, "store.db", &[("default", false)]);
    env.write("notes.txt", "no database");
    env.assert_rejected("faultload report store.db > /dev/full", &["cannot write to stdout", "No space"]);
    env.assert_rejected("faultload report store.db 1< notes.txt", &["cannot write to stdout"]);
    env.assert_rejected("faultload report store.db --out /dev/full", &["No space"]);
    env.assert_rejected("faultload report store.db --out store.db", &["is a database"]);
    env.assert_rejected("faultload report store.db --out no/r.html", &["directory does not exist"]);
    env.assert_rejected("faultload report store.db --out .", &["cannot write ."]);
    env.assert_rejected("faultload report notes.txt --out r.html", &["not a faultload results file"]);
    env.assert_rejected("faultload report store.db --format pdf", &["html, md, json, junit"]);
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    assert_eq!(env.command("faultload").args(["report", "store.db"]).stdout(writer).status().unwrap().code(), Some(2));
}

#[test]
fn a_report_goes_where_it_is_sent_and_keeps_links_and_modes() {
    let env = TestEnvironment::new();
    write_service_results(&env, "é a.db", &[("default", false)]);
    let page = env.run("faultload report 'é a.db'").assert_success().stdout;
    env.run("echo old > real.html && chmod 640 real.html && ln -s real.html link.html && echo first > log")
        .assert_success();
    env.run("faultload report 'é a.db' --out link.html && test -L link.html && test $(stat -c %a real.html) = 640")
        .assert_success();
    assert_eq!(fs::read_to_string(env.path("real.html")).unwrap(), page);
    env.run("faultload report 'é a.db' --out /dev/stdout >> log").assert_success();
    assert_eq!(fs::read_to_string(env.path("log")).unwrap(), format!("first\n{page}"));
    assert!(env.run("faultload report 'é a.db' --out r.md && cat r.md").assert_success().stdout.starts_with("## "));
    if skip_without("script") {
        return;
    }
    let at_a_terminal = || env.run(r#"script -qec "faultload report 'é a.db'" /dev/null"#);
    assert_contains_all(&at_a_terminal().assert_success().stdout, &["served 90.0%", "é a.html"]);
    at_a_terminal().assert_success();
    env.write("é a.html", "somebody's own page");
    assert_contains_all(&at_a_terminal().assert_exit_code(2).stdout, &["is no report"]);
}
