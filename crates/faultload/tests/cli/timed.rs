//! Timed mode, which campaigns use on request, and for the programs that exact mode cannot run.

use crate::support::{TestEnvironment, TestResultsFile, assert_contains_all};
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

#[test]
fn the_date_random_bytes_and_a_handled_signal_cause_no_false_findings() {
    let env = env_with_concurrent_program();
    let campaign = env.inject("--timed -n 12 -j 1 --model mem --region spare --in add_up -- ./concurrent");
    assert_is_timed_because(&campaign, "--timed");
    campaign.assert_implies("outcome != 'not_injected'", "outcome = 'correct' AND function = 'add_up'");
    let campaign = env.inject("--timed -n 12 -j 1 --model mem --region printed --in add_up -- ./concurrent");
    campaign.assert_implies("outcome != 'not_injected'", "outcome = 'silent'");
    let faulted = &campaign.rows_where("outcome = 'silent'")[0];
    assert_contains_all(&campaign.replay(&faulted["id"]).to_string(), &["printed+"]);
    env.assert_rejected(&format!("faultload replay {} 1 --gdb", campaign.file), &["--gdb", "--timed"]);
}

#[test]
fn faults_are_injected_into_generated_code_too() {
    let env = env_with_concurrent_program();
    let campaign = env.inject("--timed -n 6 --timeout 2s -- ./concurrent generate");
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
    let env = env_with_concurrent_program();
    for mode in ["", "--timed"] {
        let campaign = env.inject(&format!("{mode} --model syscall --calls wait -- ./concurrent reap"));
        assert_eq!(campaign.count("kind = 'EINTR'"), 1, "{mode}");
    }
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
fn shared_memory_that_only_a_faulted_run_asks_for_is_denied_and_the_summary_says_so() {
    let env = TestEnvironment::new();
    let script = "echo a || { ipcmk -M 10 > /dev/null && echo a; }";
    let rest = format!("--model syscall --calls write --errors EIO --persistence transient -- sh -c '{script}'");
    let summary = env.run(&format!("faultload inject --out ../results/r.db {rest}")).assert_success().stdout;
    assert_contains_all(&summary, &["1 of the faults led to something that only timed mode offers", "--timed"]);
    env.results("../results/r.db").assert_all("denied LIKE 'System V IPC%'");
    env.inject(&format!("--timed {rest}")).assert_all("outcome = 'correct'");
}

#[test]
fn options_that_need_the_instruction_clock_are_refused_with_the_cause() {
    let env = TestEnvironment::new();
    for options in ["--model bus", "--model mutate", "--model call", "--per-run 2", "--persistence permanent"] {
        env.assert_rejected(
            &format!("faultload inject {options} -- ipcmk -M 10"),
            &["needs the instruction clock", "System V IPC"],
        );
    }
}

#[test]
fn output_that_varies_by_itself_is_never_put_down_to_a_fault() {
    let env = TestEnvironment::new();
    env.compile("threads.c", "-pthread -Wno-unused-result");
    let options = "-n 150 --model mem --region spare";
    env.inject(&format!("{options} -- ./threads vary")).assert_all("outcome = 'correct'");
    let timed = env.run(&format!("faultload inject --out ../results/r.db --timed {options} -- ./threads vary"));
    assert_contains_all(&timed.assert_exit_code(2).stderr, &["the golden run differs from itself", "--mask"]);
    if env.path("../results/r.db").exists() {
        assert_eq!(env.results("../results/r.db").count("outcome = 'silent'"), 0);
    }
}

#[test]
fn time_spent_in_the_kernel_does_not_concentrate_faults_on_the_next_instruction() {
    let env = TestEnvironment::new();
    let campaign = env.inject(
        "--timed -n 60 --check true -- bash -c 'for i in 1 2 3; do seq 5000 | sort | gzip | wc & done | sort; wait'",
    );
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
    for options in [check, "", &format!("--timed {check}"), "--timed"] {
        env.inject(&format!("-n 3 --model syscall --calls write --errors delay {options} -- bash script"))
            .assert_all("outcome = 'correct'");
    }
}

#[test]
fn a_script_can_stop_a_busy_child_and_limit_the_size_of_its_files() {
    let env = TestEnvironment::new();
    let stops =
        "while :; do test -e x; done & for i in $(seq 40); do kill -STOP $!; sleep 0; kill -CONT $!; done; kill $!";
    env.write("script", format!("{stops}; ulimit -f 1; seq 9999 > out; echo $?"));
    let options = "-n 2 --model syscall --calls write --path /dev/stdout --errors delay --check 'grep -q 153'";
    for mode in ["", "--timed"] {
        env.inject(&format!("{mode} {options} -- sh script")).assert_all("outcome = 'correct'");
    }
}
