//! Campaigns where namespaces are forbidden: contained by Landlock and seccomp, or refused with the fix.

use crate::support::{TestEnvironment, TestResultsFile, assert_contains_all, skip_without_docker, wait_until};
use std::net::TcpListener;

fn prepared_env() -> TestEnvironment {
    let env = TestEnvironment::new();
    env.compile("forbid.c", "");
    env.run("seq 3000 > numbers").assert_success();
    env
}

/// Runs a campaign that must succeed, as on a machine that forbids namespaces.
#[track_caller]
fn inject_without_namespaces<'a>(env: &'a TestEnvironment, arguments: &str) -> TestResultsFile<'a> {
    let file = format!("../results/restricted-{}.db", env.path("../results").read_dir().unwrap().count());
    let run = env.run(&format!("./forbid namespaces faultload inject -j 2 --out {file} {arguments}")).assert_success();
    assert_contains_all(&run.stdout, &["No fault could change a file"]);
    env.results(&file)
}

#[test]
fn a_program_that_writes_no_files_gets_the_rows_that_it_gets_in_namespaces() {
    let mut env = prepared_env();
    env.drop_root();
    for model in ["reg -n 100", "syscall"] {
        let arguments = format!("--model {model} -- gzip -c numbers");
        inject_without_namespaces(&env, &arguments).assert_same_rows_as(&env.inject(&arguments), model);
    }
    env.run("./forbid mounts faultload inject -n 5 --out ../results/half.db -- cat numbers").assert_success();
}

fn assert_no_escape_attempt_succeeds(as_root: bool) {
    let mut env = prepared_env();
    env.compile("escape_attempts.c", "");
    env.run("echo old | tee calm old doomed").assert_success();
    if !as_root {
        env.drop_root();
    }
    let (mut bystander, listener) = (env.spawn("sleep 1000"), TcpListener::bind("127.0.0.1:0").unwrap());
    listener.set_nonblocking(true).unwrap();
    let (command, before) = (
        format!("./escape_attempts {} {}", bystander.id(), listener.local_addr().unwrap().port()),
        env.snapshot_files(),
    );
    for mode in ["", "--no-shortcuts", "--timed"] {
        let campaign = inject_without_namespaces(
            &env,
            &format!("{mode} --model syscall --calls open --path calm --errors EIO -- {command}"),
        );
        campaign.assert_all("outcome = 'detected' AND stderr = 'tried' || char(10)");
    }
    assert_eq!(env.snapshot_files(), before);
    assert!(bystander.is_alive() && listener.accept().is_err());
    assert_eq!(env.process_names(), ["sleep"]);

    // A --check command is not traced, so it must be contained without the tracer's help.
    env.run("rm calm").assert_success();
    let before = env.snapshot_files();
    let check = format!("sleep 1000 & cmp - $GOLDEN_STDOUT && test \"$({command} 2>&1)\" = tried");
    let judged = inject_without_namespaces(&env, &format!("-n 40 --in gzip --check '{check}' -- gzip -c numbers"));
    judged.assert_some("outcome = 'silent'");
    judged.assert_some("outcome = 'correct'");
    assert_eq!(env.snapshot_files(), before);
    assert!(bystander.is_alive() && listener.accept().is_err());
    assert_eq!(env.process_names(), ["sleep"]);

    assert_eq!(
        env.run(&command).assert_exit_code(1).stderr.lines().count(),
        19,
        "outside the sandbox every attempt works"
    );
    assert_eq!(bystander.wait().status, None);
}

#[test]
fn a_fault_that_makes_the_program_destructive_changes_nothing_as_root() {
    assert_no_escape_attempt_succeeds(true);
}

#[test]
fn a_fault_that_makes_the_program_destructive_changes_nothing_as_an_ordinary_user() {
    assert_no_escape_attempt_succeeds(false);
}

#[test]
fn processes_signal_each_other_and_none_outlives_its_run() {
    let env = prepared_env();
    let script = "sleep 1000 & kill $!; wait $!; echo $?; setsid sleep 1000 & sort -r numbers";
    let options = "--model syscall --calls write --errors ENOSPC --check 'grep -qx 143'";
    inject_without_namespaces(&env, &format!("-n 1 {options} -- sh -c '{script}'"));
    assert_eq!(env.process_names(), [""; 0]);

    for endless in ["-- sh -c 'setsid sleep 1000 & sleep 1000'", "--check 'sleep 1000 & sleep 1000' -- true"] {
        let running = env.spawn(&format!("./forbid namespaces faultload inject --out ../results/cut.db {endless}"));
        wait_until("both sleep", || env.process_names().iter().filter(|name| *name == "sleep").count() == 2);
        running.signal_and_wait("KILL");
        wait_until("all have gone", || env.process_names().is_empty());
    }
}

#[test]
fn a_program_does_not_see_the_results_file() {
    let env = prepared_env();
    let line =
        "./forbid namespaces faultload inject -n 20 -j 2 --out seen.db --overwrite --check '! grep seen' -- ls -A";
    env.run(line).assert_success();
    env.run(line).assert_success();
}

#[test]
fn a_program_that_cannot_be_contained_without_namespaces_is_refused_with_the_fix() {
    let env = prepared_env();
    let doctor = env.run("./forbid namespaces faultload doctor --json").assert_success().json();
    let (fix, inject) = (doctor[0]["fix"].as_str().unwrap(), "./forbid namespaces faultload inject --");
    assert_contains_all(doctor[0]["detail"].as_str().unwrap(), &["only programs that write no files"]);
    env.assert_rejected(&format!("{inject} gzip numbers"), &["writes to", fix]);
    env.assert_rejected(&format!("{inject} sh -c 'cat numbers; chmod 600 numbers'"), &["writes to", "numbers", fix]);
    let server = "import socket; socket.socket().bind((\"127.0.0.1\", 0))";
    env.assert_rejected(&format!("{inject} /usr/bin/python3 -Bc '{server}'"), &["binds a socket", fix]);
    env.write("service.toml", "duration = '1s'\nnodes.a.command = 'true'");
    assert_contains_all(
        &env.run("./forbid mounts faultload run service.toml").assert_exit_code(2).stderr,
        &["no sandbox", fix],
    );
    env.assert_rejected("./forbid everything faultload inject -- cat numbers", &["nothing here can contain", fix]);
    assert!(env.run("./forbid everything faultload doctor").assert_exit_code(2).stdout.starts_with("FAILED   sandbox"));
}

#[test]
fn a_plain_docker_container_runs_a_campaign_or_gives_the_fix() {
    if skip_without_docker() {
        return;
    }
    let env = prepared_env();
    let skeleton = "mkdir -p ../image/tmp && cp -P /bin /lib /lib64 numbers ../image && tar -C ../image -c .";
    let image = env.run(&format!("{skeleton} | docker import -")).assert_success().stdout;
    let mounts = "-v /usr:/usr:ro -v $(readlink -f ../bin/faultload):/faultload:ro";
    let inside =
        |line: &str| env.run(&format!("docker run --rm --network none {mounts} {} /faultload {line}", image.trim()));
    let swept = inside("inject --model syscall,reg -n 60 --expect 'detected > 0' --json -- gzip -c numbers");
    let refused = inside("inject -- gzip numbers");
    env.run(&format!("docker rmi {image}")).assert_success();
    assert_eq!(swept.assert_success().json()["faults"], 60);
    assert_contains_all(&refused.assert_exit_code(2).stderr, &["writes to", "start the container with --privileged"]);
}
