//! Campaigns where namespaces are forbidden: contained by Landlock and seccomp, or refused with the fix.

use crate::support::{Campaign, Lab, assert_mentions, lacks_docker, wait_until};
use std::net::TcpListener;

fn lab() -> Lab {
    let lab = Lab::new();
    lab.compile("forbid.c", "");
    lab.run("seq 3000 > numbers").succeeded();
    lab
}

#[track_caller]
fn fenced<'a>(lab: &'a Lab, arguments: &str) -> Campaign<'a> {
    let file = format!("../results/fenced-{}.db", lab.path("../results").read_dir().unwrap().count());
    let said = lab.run(&format!("./forbid namespaces faultload inject -j 2 --out {file} {arguments}")).succeeded();
    assert_mentions(&said.stdout, &["No fault could change a file"]);
    lab.results(&file)
}

#[test]
fn a_program_that_writes_no_files_gets_the_rows_that_it_gets_in_namespaces() {
    let mut lab = lab();
    lab.drop_root();
    for model in ["reg -n 100", "syscall"] {
        let arguments = format!("--model {model} -- gzip -c numbers");
        fenced(&lab, &arguments).assert_same_rows_as(&lab.inject(&arguments), model);
    }
    lab.run("./forbid mounts faultload inject -n 5 --out ../results/half.db -- cat numbers").succeeded();
}

fn assert_contains_a_sleeper(as_root: bool) {
    let mut lab = lab();
    lab.compile("sleeper.c", "");
    lab.run("echo old | tee calm old doomed").succeeded();
    if !as_root {
        lab.drop_root();
    }
    let (mut bystander, listener) = (lab.start("sleep 1000"), TcpListener::bind("127.0.0.1:0").unwrap());
    listener.set_nonblocking(true).unwrap();
    let (command, before) =
        (format!("./sleeper {} {}", bystander.id(), listener.local_addr().unwrap().port()), lab.snapshot());
    for mode in ["", "--no-shortcuts", "--timed"] {
        let campaign =
            fenced(&lab, &format!("{mode} --model syscall --calls open --path calm --errors EIO -- {command}"));
        campaign.assert_all("outcome = 'detected' AND stderr = 'tried' || char(10)");
    }
    assert_eq!(lab.snapshot(), before);
    assert!(bystander.is_alive() && listener.accept().is_err());
    assert_eq!(lab.processes(), ["sleep"]);

    // A check has no tracer.
    lab.run("rm calm").succeeded();
    let before = lab.snapshot();
    let check = format!("sleep 1000 & cmp - $GOLDEN_STDOUT && test \"$({command} 2>&1)\" = tried");
    let judged = fenced(&lab, &format!("-n 40 --in gzip --check '{check}' -- gzip -c numbers"));
    judged.assert_some("outcome = 'silent'");
    judged.assert_some("outcome = 'correct'");
    assert_eq!(lab.snapshot(), before);
    assert!(bystander.is_alive() && listener.accept().is_err());
    assert_eq!(lab.processes(), ["sleep"]);

    assert_eq!(lab.run(&command).exited(1).stderr.lines().count(), 19, "with no fence it all works");
    assert_eq!(bystander.wait().status, None);
}

#[test]
fn a_fault_that_leads_to_vandalism_changes_nothing() {
    assert_contains_a_sleeper(true);
}

#[test]
fn nor_does_it_as_an_ordinary_user() {
    assert_contains_a_sleeper(false);
}

#[test]
fn processes_signal_each_other_and_none_outlives_its_run() {
    let lab = lab();
    let script = "sleep 1000 & kill $!; wait $!; echo $?; setsid sleep 1000 & sort -r numbers";
    let options = "--model syscall --calls write --errors ENOSPC --check 'grep -qx 143'";
    fenced(&lab, &format!("-n 1 {options} -- sh -c '{script}'"));
    assert_eq!(lab.processes(), [""; 0]);

    for endless in ["-- sh -c 'setsid sleep 1000 & sleep 1000'", "--check 'sleep 1000 & sleep 1000' -- true"] {
        let running = lab.start(&format!("./forbid namespaces faultload inject --out ../results/cut.db {endless}"));
        wait_until("both sleep", || lab.processes().iter().filter(|name| *name == "sleep").count() == 2);
        running.end_with("KILL");
        wait_until("all have gone", || lab.processes().is_empty());
    }
}

#[test]
fn a_program_does_not_see_the_results_file() {
    let lab = lab();
    let line =
        "./forbid namespaces faultload inject -n 20 -j 2 --out seen.db --overwrite --check '! grep seen' -- ls -A";
    lab.run(line).succeeded();
    lab.run(line).succeeded();
}

#[test]
fn what_a_fence_cannot_hold_is_refused_with_the_fix() {
    let lab = lab();
    let doctor = lab.run("./forbid namespaces faultload doctor --json").succeeded().json();
    let (fix, inject) = (doctor[0]["fix"].as_str().unwrap(), "./forbid namespaces faultload inject --");
    assert_mentions(doctor[0]["detail"].as_str().unwrap(), &["only programs that write no files"]);
    lab.assert_refuses(&format!("{inject} gzip numbers"), &["writes to", fix]);
    lab.assert_refuses(&format!("{inject} sh -c 'cat numbers; chmod 600 numbers'"), &["writes to", "numbers", fix]);
    let server = "import socket; socket.socket().bind((\"127.0.0.1\", 0))";
    lab.assert_refuses(&format!("{inject} /usr/bin/python3 -Bc '{server}'"), &["binds a socket", fix]);
    lab.write("service.toml", "duration = '1s'\nnodes.a.command = 'true'");
    assert_mentions(&lab.run("./forbid mounts faultload run service.toml").exited(2).stderr, &["no sandbox", fix]);
    lab.assert_refuses("./forbid everything faultload inject -- cat numbers", &["nothing here can contain", fix]);
    assert!(lab.run("./forbid everything faultload doctor").exited(2).stdout.starts_with("FAILED   sandbox"));
}

#[test]
fn a_plain_docker_container_runs_a_campaign_or_gives_the_fix() {
    if lacks_docker() {
        return;
    }
    let lab = lab();
    let skeleton = "mkdir -p ../image/tmp && cp -P /bin /lib /lib64 numbers ../image && tar -C ../image -c .";
    let image = lab.run(&format!("{skeleton} | docker import -")).succeeded().stdout;
    let mounts = "-v /usr:/usr:ro -v $(readlink -f ../bin/faultload):/faultload:ro";
    let inside =
        |line: &str| lab.run(&format!("docker run --rm --network none {mounts} {} /faultload {line}", image.trim()));
    let swept = inside("inject --model syscall,reg -n 60 --expect 'detected > 0' --json -- gzip -c numbers");
    let refused = inside("inject -- gzip numbers");
    lab.run(&format!("docker rmi {image}")).succeeded();
    assert_eq!(swept.succeeded().json()["faults"], 60);
    assert_mentions(&refused.exited(2).stderr, &["writes to", "start the container with --privileged"]);
}
