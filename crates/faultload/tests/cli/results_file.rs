//! Where results go, what is never overwritten, and how a campaign that was cut short goes on.

use crate::support::{Lab, Running, assert_mentions, wait_until};
use std::fs;

/// Each fault spins to its budget, so the campaign lasts long enough to be interrupted.
const SLOW: &str = "-n 150 -j 1 --model mem --region guard --in linger -- ./sentinel spin";

fn lab() -> Lab {
    let lab = Lab::new();
    lab.compile("sentinel.c", "-static -Wno-unused-result");
    lab
}

fn start_until_first_rows(lab: &Lab, line: &str, file: &str) -> Running {
    let running = lab.start(line);
    wait_until("rows are committed", || lab.path(file).exists() && lab.results(file).count("1") > 0);
    running
}

fn assert_resumes_after(signal: &str, status: Option<i32>, out: &str, file: &str) {
    let (lab, line) = (lab(), format!("faultload inject {out} {SLOW}"));
    let running = start_until_first_rows(&lab, &line, file);
    assert!(lab.processes().len() > 1);
    assert_eq!(running.end_with(signal).status, status);
    wait_until("the workers have gone", || lab.processes().is_empty());
    let done = lab.results(file).count("1");
    assert!((1..150).contains(&done), "{done} rows");

    let resumed = lab.run(&line).succeeded();
    assert_mentions(&resumed.stderr, &[&format!("resuming {file}, which has {done} of 150")]);
    lab.results(file).assert_same_rows_as(&lab.inject(SLOW), "without a break");
}

#[test]
fn the_same_command_resumes_after_ctrl_c() {
    assert_resumes_after("INT", Some(130), "", "faultload-results/sentinel-1.db");
}

#[test]
fn the_same_command_resumes_after_sigkill() {
    assert_resumes_after("KILL", None, "--out here.db", "here.db");
}

#[test]
fn a_file_that_a_campaign_is_writing_is_refused_to_another() {
    let (lab, line) = (lab(), format!("faultload inject --out ../results/busy.db {}", SLOW.replace("150", "9000")));
    let _running = start_until_first_rows(&lab, &line, "../results/busy.db");
    lab.assert_refuses(&line, &["another campaign is writing"]);
    lab.assert_refuses(&line.replace("--out", "--overwrite --out"), &["another campaign is writing"]);
}

#[test]
fn a_campaign_stops_when_its_input_changes() {
    let lab = lab();
    lab.write("input", "one");
    let line = format!("faultload inject --out here.db --stdin input {}", SLOW.replace("20", "2000"));
    let running = start_until_first_rows(&lab, &line, "here.db");
    lab.write("input", "another");
    assert_mentions(&running.wait().exited(2).stderr, &["input changed during the campaign"]);
}

#[test]
fn each_finished_campaign_gets_a_new_default_file() {
    let lab = lab();
    for number in 1..=2 {
        let summary = lab.run("faultload inject -n 5 --json -- ./sentinel").succeeded().json();
        assert_eq!(summary["file"], format!("faultload-results/sentinel-{number}.db"));
    }
    assert_eq!(lab.run("ls -A faultload-results").stdout, "sentinel-1.db\nsentinel-2.db\n");
    lab.run("faultload replay faultload-results/sentinel-2.db 1").succeeded();
}

#[test]
fn a_finished_campaign_is_found_finished_even_from_another_shell() {
    let (lab, line) = (lab(), "faultload inject -n 5 --out here.db -- ./sentinel");
    lab.run(line).succeeded();
    let before = fs::read(lab.path("here.db")).unwrap();
    assert_mentions(&lab.run(&format!("EXTRA=variable {line}")).succeeded().stderr, &["has 5 of 5"]);
    assert!(fs::read(lab.path("here.db")).unwrap() == before);
}

#[test]
fn a_file_with_another_campaign_is_replaced_only_on_request() {
    let lab = Lab::new();
    lab.write("input", "one");
    lab.run("faultload inject -n 5 --out here.db -- cat input").succeeded();
    lab.assert_refuses("faultload inject -n 5 --seed 2 --out here.db -- cat input", &["options differ", "--overwrite"]);
    lab.write("input", "two");
    lab.assert_refuses("faultload inject -n 5 --out here.db -- cat input", &["input has changed", "--overwrite"]);
    lab.run("faultload inject -n 7 --out here.db --overwrite -- cat input").succeeded();
    assert_eq!(lab.results("here.db").count("1"), 7);
}

#[test]
fn any_other_file_is_replaced_only_on_request_and_never_the_programs_input() {
    let lab = Lab::new();
    lab.write("notes", "precious");
    lab.assert_refuses("faultload inject -n 5 --out notes -- echo", &["not a faultload results file", "--overwrite"]);
    lab.assert_refuses("faultload inject -n 5 --out notes --overwrite -- cat notes", &["the program uses notes"]);
    lab.assert_refuses("faultload inject --out notes --overwrite --in nothing -- echo", &["--in"]);
    lab.run("faultload inject -n 5 --out notes --overwrite -- echo").succeeded();
    assert_eq!(lab.results("notes").count("1"), 5);
}

#[test]
fn the_file_keeps_no_value_of_a_variable_that_could_be_secret() {
    let lab = Lab::new();
    lab.run("API_TOKEN=not-for-sharing faultload inject -n 5 --out here.db -- echo").succeeded();
    lab.run("grep -c API_TOKEN here.db").succeeded();
    lab.run("grep -c not-for-sharing here.db").exited(1);
    assert_eq!(lab.results("here.db").replay(&1.into())["fault"], lab.results("here.db").rows()[0]["fault"]);
}
