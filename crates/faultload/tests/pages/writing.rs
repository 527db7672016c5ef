//! A report is written whole or not at all, and the exit status tells which.

use crate::services::store;
use crate::support::{Lab, assert_mentions, lacks};
use std::fs;

#[test]
fn no_failing_call_leaves_a_wrong_report_or_harms_the_old_one() {
    let lab = Lab::new();
    lab.write("idle.toml", "duration = '100ms'\n[nodes.idle]\ncommand = 'exec sleep 99'");
    lab.run("faultload run idle.toml --out idle.db").succeeded();
    lab.write("old.html", "the old report");
    // The first is drawn from all calls, and the second is every one that the writing makes.
    for faults in ["-n 40", "--path '.faultload*' --path old.html"] {
        let sweep = lab.inject(&format!("--model syscall {faults} -- faultload report idle.db --out old.html"));
        sweep.assert_some("outcome = 'detected'");
        sweep.assert_all("outcome IN ('correct', 'detected', 'not_injected') AND NOT damaged");
    }
}

#[test]
fn a_full_disk_a_closed_pipe_and_a_wrong_name_are_errors() {
    let lab = Lab::new();
    store(&lab, "store.db", &[("default", false)]);
    lab.write("notes.txt", "no database");
    lab.assert_refuses("faultload report store.db > /dev/full", &["cannot write to stdout", "No space"]);
    lab.assert_refuses("faultload report store.db 1< notes.txt", &["cannot write to stdout"]);
    lab.assert_refuses("faultload report store.db --out /dev/full", &["No space"]);
    lab.assert_refuses("faultload report store.db --out store.db", &["is a database"]);
    lab.assert_refuses("faultload report store.db --out no/r.html", &["directory does not exist"]);
    lab.assert_refuses("faultload report store.db --out .", &["cannot write ."]);
    lab.assert_refuses("faultload report notes.txt --out r.html", &["not a faultload results file"]);
    lab.assert_refuses("faultload report store.db --format pdf", &["html, md, json, junit"]);
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    assert_eq!(lab.command("faultload").args(["report", "store.db"]).stdout(writer).status().unwrap().code(), Some(2));
}

#[test]
fn a_report_goes_where_it_is_sent_and_keeps_links_and_modes() {
    let lab = Lab::new();
    store(&lab, "é a.db", &[("default", false)]);
    let page = lab.run("faultload report 'é a.db'").succeeded().stdout;
    lab.run("echo old > real.html && chmod 640 real.html && ln -s real.html link.html && echo first > log").succeeded();
    lab.run("faultload report 'é a.db' --out link.html && test -L link.html && test $(stat -c %a real.html) = 640")
        .succeeded();
    assert_eq!(fs::read_to_string(lab.path("real.html")).unwrap(), page);
    lab.run("faultload report 'é a.db' --out /dev/stdout >> log").succeeded();
    assert_eq!(fs::read_to_string(lab.path("log")).unwrap(), format!("first\n{page}"));
    assert!(lab.run("faultload report 'é a.db' --out r.md && cat r.md").succeeded().stdout.starts_with("## "));
    if lacks("script") {
        return;
    }
    let at_a_terminal = || lab.run(r#"script -qec "faultload report 'é a.db'" /dev/null"#);
    assert_mentions(&at_a_terminal().succeeded().stdout, &["served 90.0%", "é a.html"]);
    at_a_terminal().succeeded();
    lab.write("é a.html", "somebody's own page");
    assert_mentions(&at_a_terminal().exited(2).stdout, &["is no report"]);
}
