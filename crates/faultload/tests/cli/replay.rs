//! `faultload replay`, which runs one injection again and shows how the fault propagated, or hands the run to gdb.

use crate::support::{TestEnvironment, assert_contains_all, skip_without};

const CRASHES: &str = "-n 3 --model mem --region guard --in linger -- ./known_outcomes crash";

fn prepared_env(source: &str, flags: &str) -> TestEnvironment {
    let env = TestEnvironment::new();
    env.compile(source, flags);
    env
}

#[test]
fn shows_the_fault_its_source_line_and_how_the_results_differ() {
    let env = prepared_env("known_outcomes.c", "-Wno-unused-result");
    let campaign = env.inject(&CRASHES.replace("crash", "misreport"));
    let row = &campaign.rows_where("line = 13")[0];
    let shown = env.run(&format!("cd / && faultload replay {} {}", env.path(&campaign.file).display(), row["id"]));
    let fault = row["fault"].as_str().unwrap();
    assert_contains_all(
        &shown.assert_success().stdout,
        &[fault, "linger", "known_outcomes.c:13", "i < 10", "silent", "report differs"],
    );
}

#[test]
fn shows_the_first_store_branch_and_byte_that_differ_however_late_they_come() {
    let env = prepared_env("late_propagation.c", "");
    env.write("list.csv", "function,fault\nspin,source bit 4\nspin,spare bit 4\n");
    let campaign = env.inject("--faults list.csv -- ./late_propagation");
    let shown = env.run(&format!("faultload replay {} 1", campaign.file)).assert_success().stdout;
    assert_contains_all(
        &shown,
        &["first store", "writes 0x11 to", "not 0x1\n", "first branch", "stdout differs at byte 3"],
    );
    let spread = campaign.replay(&1.into())["spread"].clone();
    for (index, line) in ["late_propagation.c:12)", "late_propagation.c:14)"].into_iter().enumerate() {
        assert!(spread[index]["place"].as_str().unwrap().ends_with(line), "{spread}");
        assert!(spread[index]["instructions_after"].as_u64() > Some(1_000_000 * (index as u64 + 1)), "{spread}");
    }
    assert_eq!(campaign.replay(&2.into())["spread"], serde_json::json!([]));
}

#[test]
fn refuses_an_unknown_id_a_foreign_file_and_a_changed_program() {
    let env = prepared_env("tally.c", "");
    let file = env.inject("-n 3 -- ./tally").file;
    env.assert_rejected(&format!("faultload replay {file} 4"), &["1 to 3"]);
    env.assert_rejected("faultload replay tally 1", &["not a faultload results file"]);
    env.assert_rejected("faultload replay absent.db 1", &["absent.db"]);
    env.compile("tally.c", "-O2");
    env.assert_rejected(&format!("faultload replay {file} 1"), &["tally has changed"]);
}

/// Replays an injection under gdb, gives gdb these commands, and returns its output.
fn debug(env: &TestEnvironment, file: &str, id: &serde_json::Value, commands: &[&str]) -> String {
    env.write("../results/commands", commands.join("\n") + "\n");
    let transcript =
        env.run(&format!("faultload replay {file} {id} --gdb < ../results/commands 2>&1")).assert_success().stdout;
    assert_eq!(env.process_names(), [""; 0]);
    transcript
}

#[test]
fn gdb_starts_at_the_faulted_instruction_and_can_follow_the_run_to_its_crash() {
    if skip_without("gdb") {
        return;
    }
    let env = prepared_env("known_outcomes.c", "-Wno-unused-result -fno-PIE -no-pie");
    let campaign = env.inject(CRASHES);
    let row = &campaign.rows()[0];
    let commands = ["print/x $pc", "print guard != 0", "backtrace", "continue", "backtrace"];
    let transcript = debug(&env, &campaign.file, &row["id"], &commands);
    let address = format!("$1 = {}", row["address"].as_str().unwrap());
    assert_contains_all(&transcript, &[&address, "$2 = 1", "linger ()", "in main (", "SIGSEGV", "known_outcomes.c:27"]);
}

#[test]
fn gdb_sees_a_written_register_flip_and_stops_at_breakpoints_in_libraries() {
    if skip_without("gdb") {
        return;
    }
    let env = prepared_env("behaviours.c", "-Wno-unused-result");
    let campaign = env.inject("-n 30 --in same -- ./behaviours hang");
    let row = &campaign.rows_where("fault LIKE 'eax bit % after%' AND outcome = 'correct'")[0];
    let bit: u32 = row["fault"].as_str().unwrap().split(' ').nth(2).unwrap().parse().unwrap();
    let commands = ["stepi", "print/x $eax", "break puts", "continue", "x/s $rdi", "continue"];
    let transcript = debug(&env, &campaign.file, &row["id"], &commands);
    assert_contains_all(
        &transcript,
        &[&format!("$1 = {:#x}\n", 1u32 << bit), "Breakpoint 1, ", "\"done\"", "exited normally"],
    );
}

#[test]
fn a_program_that_holds_a_port_is_replayed() {
    let env = prepared_env("listener.c", "");
    let campaign = env.inject("-n 3 --model mem --region total --in count -- ./listener");
    assert_eq!(campaign.replay(&1.into())["outcome"], "silent");
}

#[test]
fn gdb_sees_the_threads_of_the_faulted_process_even_if_that_is_a_child() {
    if skip_without("gdb") {
        return;
    }
    let env = prepared_env("threads.c", "-pthread -Wno-unused-result");
    let campaign = env.inject("-n 8 --model mem --region spare --in add_up -- sh -c './threads sum; echo over'");
    let row = &campaign.rows()[0];
    let commands =
        ["backtrace 1", "thread apply all backtrace", "stepi", "break report", "continue", "next", "continue"];
    let transcript = debug(&env, &campaign.file, &row["id"], &commands);
    assert_contains_all(
        &transcript,
        &["add_up (", "Thread 3 ", "pthread_join", "Breakpoint 1, report", "exited normally"],
    );
}
