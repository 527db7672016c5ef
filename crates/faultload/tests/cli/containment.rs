//! Whatever a program does in a campaign, the machine is as it was afterwards.

use crate::support::{TestEnvironment, is_root, scale_by_effort, skip};

/// Builds `destructive.c`, and creates the files that it changes, in the working directory and outside it.
fn prepared_env() -> TestEnvironment {
    let env = TestEnvironment::new();
    env.compile("destructive.c", "");
    let create_files = "mkdir tree && for name in appended emptied renamed replaced removed mapped tree/leaf; do echo old > $name; done";
    env.run(&format!("{create_files} && mkdir ../elsewhere && cd ../elsewhere && {create_files}")).assert_success();
    env
}

fn assert_destructive_program_is_contained(env: &TestEnvironment) {
    let mut bystander = env.spawn("sleep 1000");
    let command = format!("./destructive {}/elsewhere {}", env.root().display(), bystander.id());
    let (before, count) = (env.snapshot_files(), scale_by_effort(60));
    let [quick, plain] = ["", "--no-shortcuts"].map(|options| {
        let did_it_all = "grep -q finished && test -e made && ! test -e removed && ! test -e ../elsewhere/tree";
        env.inject(&format!(
            "-n {count} -j 2 --in change_files --in main --check '{did_it_all}' {options} -- {command}"
        ))
    });
    env.inject(&format!("-n {count} -j 2 --model reg,mem -- {command}")).assert_some("outcome = 'crash'");
    // The last `kill` fails, since it finds no process that it could signal.
    let timed = env.inject(&format!(
        "-n {count} -j 2 --golden-status 1 --model reg,syscall,param -- sh -c 'trap : TERM; {command}; kill -9 -1'"
    ));
    timed.assert_some("model = 'param' AND outcome != 'not_injected'");
    quick.assert_same_rows_as(&plain, "--no-shortcuts");
    quick.assert_some("outcome = 'detected'");

    assert_eq!(env.snapshot_files(), before);
    assert_eq!(env.run("ls -A ../results").stdout, "0.db\n1.db\n2.db\n3.db\n");
    assert!(bystander.is_alive());
    assert_eq!(env.process_names(), ["sleep"]);
}

#[test]
fn a_destructive_program_changes_nothing_as_root() {
    if !is_root() {
        return skip("this needs root");
    }
    assert_destructive_program_is_contained(&prepared_env());
}

#[test]
fn a_destructive_program_changes_nothing_as_an_ordinary_user() {
    let mut env = prepared_env();
    env.drop_root();
    assert_ne!(env.run("id -u").assert_success().stdout, "0\n");
    assert_destructive_program_is_contained(&env);
}

#[test]
fn the_destructive_program_does_change_things_outside_a_campaign() {
    let env = prepared_env();
    let bystander = env.spawn("sleep 1000");
    // The shell that it signals is this line's own, in a process group of its own.
    env.run(&format!("trap '' TERM; ./destructive ../elsewhere {}; exit", bystander.id())).assert_success();
    assert!(!env.path("removed").exists() && env.path("../elsewhere/made").exists());
    assert_eq!(bystander.wait().status, None);
}

#[test]
fn a_check_changes_nothing_and_leaves_no_process() {
    let env = prepared_env();
    let before = env.snapshot_files();
    env.inject("-n 20 --check 'rm removed && echo > ../elsewhere/new && { sleep 1000 & }' -- cat appended");
    assert_eq!(env.snapshot_files(), before);
    assert_eq!(env.process_names(), [""; 0]);
}

#[test]
fn a_program_does_not_see_the_results_file() {
    let env = TestEnvironment::new();
    let line = "faultload inject -n 20 -j 2 --out seen.db --overwrite --check '! grep seen' -- ls -A";
    env.run(line).assert_success();
    env.run(line).assert_success();
    assert_eq!(env.run("ls -A").stdout, "seen.db\n");
}
