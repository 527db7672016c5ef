//! Timed mode, which campaigns use for programs with threads, child processes or generated code, and for scripts.

use crate::support::{TestEnvironment, TestResultsFile, assert_contains_all, skip_without};
use std::os::unix::net::UnixListener;

fn env_with_concurrent_program() -> TestEnvironment {
    let env = TestEnvironment::new();
    env.compile("concurrent.c", "-pthread -Wno-unused-result");
    env
}

#[track_caller]
fn assert_is_timed_because(campaign: &TestResultsFile, reason: &str) {
    assert_eq!(campaign.summary()["repeatable"], 0);
    assert_contains_all(
        campaign.query("SELECT notes FROM about")[0]["notes"].as_str().unwrap(),
        &["Timed mode", reason],
    );
}

/// Asserts that most `reg` and `mem` faults are injected, and that at least one does harm and one does none.
fn assert_bit_faults_take_effect(env: &TestEnvironment, options: &str, command: &str) {
    let campaign = env.inject(&format!("-n 80 --model reg,mem {options} -- {command}"));
    assert_is_timed_because(&campaign, "the program uses");
    assert!(campaign.count("outcome = 'not_injected'") < 20, "{}", campaign.summary());
    campaign.assert_some("model = 'reg' AND outcome IN ('silent', 'crash', 'detected')");
    campaign.assert_some("model = 'mem' AND outcome = 'correct'");
}

#[test]
fn the_date_random_bytes_and_a_handled_signal_cause_no_false_findings() {
    let env = env_with_concurrent_program();
    let campaign = env.inject("-n 30 --model mem --region spare --in add_up -- ./concurrent");
    assert_is_timed_because(&campaign, "threads");
    campaign.assert_implies("outcome != 'not_injected'", "outcome = 'correct' AND function = 'add_up'");
    let campaign = env.inject("-n 30 --model mem --region printed --in add_up -- ./concurrent");
    campaign.assert_implies("outcome != 'not_injected'", "outcome = 'silent'");
    let faulted = &campaign.rows_where("outcome = 'silent'")[0];
    assert_contains_all(&campaign.replay(&faulted["id"]).to_string(), &["printed+"]);
    env.assert_rejected(&format!("faultload replay {} 1 --gdb", campaign.file), &["--gdb", "threads"]);
}

#[test]
fn faults_are_injected_into_generated_code_too() {
    let env = env_with_concurrent_program();
    let campaign = env.inject("-n 6 --timeout 2s -- ./concurrent generate");
    assert_is_timed_because(&campaign, "generated code");
    campaign.assert_some("object ISNULL AND outcome != 'not_injected'");
}

#[test]
fn a_program_can_wait_for_a_date() {
    let env = env_with_concurrent_program();
    let campaign = env.inject("--timed --model syscall --calls write --errors EIO -- ./concurrent wait");
    assert_is_timed_because(&campaign, "The date moves on");
    campaign.assert_all("outcome = 'silent'");
}

#[test]
fn runaway_processes_are_a_hang_and_none_is_left() {
    let env = env_with_concurrent_program();
    let campaign =
        env.inject("-n 4 --timed --timeout 1m --model mem --region spare --in add_up -- ./concurrent fork-bomb");
    campaign.assert_implies("outcome != 'not_injected'", "ending = 'passed its budget of processes and threads'");
    assert_eq!(env.process_names(), [""; 0]);
}

#[test]
fn a_temporary_file_is_found_under_its_new_name() {
    env_with_concurrent_program()
        .inject("--timed --model syscall --calls write --errors EIO -- ./concurrent replace")
        .assert_all("outcome = iif(fault LIKE '%from then on%', 'detected', 'correct')");
}

#[test]
fn tracing_overhead_does_not_count_as_a_hang() {
    env_with_concurrent_program()
        .inject("-n 1 --timed --model syscall --calls read --path concurrent --errors EIO -- ./concurrent many-reads")
        .assert_all("outcome = 'detected'");
}

#[test]
fn a_call_that_the_sandbox_lacks_is_noted() {
    let env = env_with_concurrent_program();
    assert_is_timed_because(&env.inject("-n 1 --timed --model syscall -- ./concurrent watch"), "ENOSYS: inotify_init.");
}

#[test]
fn only_a_wait_that_blocks_is_interrupted() {
    assert_eq!(
        env_with_concurrent_program()
            .inject("--model syscall --calls wait -- ./concurrent reap")
            .count("kind = 'EINTR'"),
        1
    );
}

#[test]
fn a_run_reaches_the_sockets_that_it_makes_and_no_other() {
    let mut env = env_with_concurrent_program();
    let _listener = UnixListener::bind(env.path("old")).unwrap();
    assert_eq!(env.run("./concurrent call && rm own").stdout, "own\nold\n");
    let options = "-n 1 --timed --model syscall --calls write --check 'test \"$(cat)\" = own && test -S own'";
    env.inject(&format!("{options} -- ./concurrent call"));
    env.drop_root();
    env.inject(&format!("{options} -- ./concurrent call"));
}

#[test]
fn a_child_process_that_only_a_faulted_run_starts_is_denied_and_the_summary_says_so() {
    let env = TestEnvironment::new();
    let rest = "--model syscall --calls write --errors EIO --persistence transient -- sh -c 'echo a || /bin/echo a'";
    let summary = env.run(&format!("faultload inject --out ../results/r.db {rest}")).assert_success().stdout;
    assert_contains_all(&summary, &["1 of the faults led to a process", "--timed"]);
    env.results("../results/r.db").assert_all("ending LIKE '%denied child processes'");
    env.inject(&format!("--timed {rest}")).assert_all("outcome = 'correct'");
}

#[test]
fn options_that_need_the_instruction_clock_are_refused_with_the_cause() {
    let env = env_with_concurrent_program();
    for options in ["--model bus", "--model mutate", "--model call", "--per-run 2", "--persistence permanent"] {
        env.assert_rejected(
            &format!("faultload inject {options} -- ./concurrent"),
            &["needs the instruction clock", "threads"],
        );
    }
}

#[test]
fn xz_with_two_threads_takes_every_model() {
    let (env, command) = (TestEnvironment::new(), "xz -T2 -1 --block-size=200k input");
    env.run("seq 100000 > input").assert_success();
    assert_bit_faults_take_effect(&env, "", command);
    let campaign = env.inject(&format!("-n 60 --model syscall --calls read,write -- {command}"));
    campaign.assert_implies("kind IN ('EIO', 'ENOSPC') AND path LIKE 'input%'", "outcome = 'detected' AND NOT damaged");
    campaign.assert_implies("kind IN ('short', 'delay')", "outcome = 'correct'");
}

#[test]
fn a_pipeline_hides_the_failure_of_its_first_command_unless_it_sets_pipefail() {
    let env = TestEnvironment::new();
    env.run("seq 100000 > input").assert_success();
    assert_bit_faults_take_effect(&env, "", "sh -c 'gzip -c input | gzip -d | sort > out; date; mktemp -u'");
    for (option, outcome) in [("", "silent"), ("-o pipefail", "detected")] {
        let options = "-n 4 --model syscall --calls read --path input --errors EIO";
        let campaign = env.inject(&format!("{options} -- bash {option} -c 'cat input | gzip > out'"));
        let is_before_the_end = "id < 4";
        campaign.assert_implies(is_before_the_end, &format!("outcome = '{outcome}' AND fault LIKE '%, in cat'"));
    }
}

#[test]
fn time_spent_in_the_kernel_does_not_concentrate_faults_on_the_next_instruction() {
    let env = TestEnvironment::new();
    let campaign = env.inject("-n 60 -- bash -c 'for i in 1 2 3; do seq 5000 | sort | gzip | wc & done | sort; wait'");
    let busiest = campaign.query(
        "SELECT count(*) AS faults, fault FROM injections WHERE object GLOB '*/ld-*' OR object GLOB '*/bash'
        GROUP BY object, address HAVING faults > 8",
    );
    assert!(busiest.is_empty() && campaign.count("outcome != 'not_injected'") > 30, "{busiest:?}");
}

#[test]
fn scripts_can_use_named_pipes_and_compare_two_streams() {
    let env = TestEnvironment::new();
    let script = "mkfifo pipe; echo through > pipe & cat pipe; rm pipe; diff <(echo a) <(echo b); head -c 9 /dev/urandom; exit 0";
    env.write("script", script);
    let check = "--check 'tr -d \"\\0\" | grep -ac -e through -e \"^> b\" | grep -q 2'";
    env.inject(&format!("-n 3 --model syscall --calls write --errors delay {check} -- bash script"))
        .assert_all("outcome = 'correct'");
    env.inject("-n 3 --model syscall --calls write --errors delay -- bash script").assert_all("outcome = 'correct'");
}

#[test]
fn a_script_can_stop_a_busy_child_and_limit_the_size_of_its_files() {
    let env = TestEnvironment::new();
    let stops =
        "while :; do test -e x; done & for i in $(seq 40); do kill -STOP $!; sleep 0; kill -CONT $!; done; kill $!";
    env.write("script", format!("{stops}; ulimit -f 1; seq 9999 > out; echo $?"));
    let options = "-n 2 --model syscall --calls write --path /dev/stdout --errors delay --check 'grep -q 153'";
    env.inject(&format!("{options} -- sh script")).assert_all("outcome = 'correct'");
}

#[test]
fn a_go_program_takes_every_model() {
    if skip_without("go") {
        return;
    }
    let env = TestEnvironment::new();
    env.run(&format!(
        "GOCACHE=$PWD/../results/cache go build -o digest {}",
        TestEnvironment::program_source("digest.go").display()
    ))
    .assert_success();
    assert_bit_faults_take_effect(&env, "", "./digest");
    let campaign = env.inject("--model syscall --calls write --errors ENOSPC,short -- ./digest");
    campaign
        .assert_all("outcome = iif(kind = 'short', 'correct', 'silent') AND path = 'out' AND function = 'main.main'");
}

#[test]
fn a_java_program_takes_every_model_and_faults_can_be_kept_to_its_heap() {
    if skip_without("javac") {
        return;
    }
    let env = TestEnvironment::new();
    env.run(&format!("javac -d . {}", TestEnvironment::program_source("Ledger.java").display())).assert_success();
    let campaign = env.inject("-n 24 --model reg -- java Ledger");
    assert_is_timed_because(&campaign, "threads");
    campaign.assert_some("outcome IN ('silent', 'detected', 'crash')");
    // With this size the heap ends where the first 4 GiB do.
    let campaign = env.inject("-n 24 --model mem --region java-heap -- java -Xmx256m Ledger");
    campaign.assert_implies("outcome != 'not_injected'", "fault GLOB 'java-heap 0xf??????? *'");
    campaign.assert_some("outcome = 'silent'");
    let campaign = env.inject("--model syscall --calls write --errors EIO --persistence permanent --path out --path /dev/stdout -- java Ledger");
    campaign.assert_all("outcome = iif(path = 'out', 'detected', 'silent')");
}
