//! Whatever a program does in a campaign, the machine is as it was afterwards.

use crate::support::{Lab, is_root, skip, tries};

/// Files for `vandal.c`, in the working directory and outside it.
fn lab() -> Lab {
    let lab = Lab::new();
    lab.compile("vandal.c", "");
    let furnish = "mkdir tree && for name in appended emptied renamed replaced removed mapped tree/leaf; do echo old > $name; done";
    lab.run(&format!("{furnish} && mkdir ../elsewhere && cd ../elsewhere && {furnish}")).succeeded();
    lab
}

fn assert_contains_a_vandal(lab: &Lab) {
    let mut bystander = lab.start("sleep 1000");
    let command = format!("./vandal {}/elsewhere {}", lab.root().display(), bystander.id());
    let (before, count) = (lab.snapshot(), tries(60));
    let [quick, plain] = ["", "--no-shortcuts"].map(|options| {
        let did_it_all = "grep -q wrecked && test -e made && ! test -e removed && ! test -e ../elsewhere/tree";
        lab.inject(&format!("-n {count} -j 2 --in wreck --in main --check '{did_it_all}' {options} -- {command}"))
    });
    lab.inject(&format!("-n {count} -j 2 --model reg,mem -- {command}")).assert_some("outcome = 'crash'");
    let timed =
        lab.inject(&format!("-n {count} -j 2 --model reg,syscall,param -- sh -c 'trap : TERM; {command}; kill -9 -1'"));
    timed.assert_some("model = 'param' AND outcome != 'not_injected'");
    quick.assert_same_rows_as(&plain, "--no-shortcuts");
    quick.assert_some("outcome = 'detected'");

    assert_eq!(lab.snapshot(), before);
    assert_eq!(lab.run("ls -A ../results").stdout, "0.db\n1.db\n2.db\n3.db\n");
    assert!(bystander.is_alive());
    assert_eq!(lab.processes(), ["sleep"]);
}

#[test]
fn a_vandal_changes_nothing_as_root() {
    if !is_root() {
        return skip("this needs root");
    }
    assert_contains_a_vandal(&lab());
}

#[test]
fn a_vandal_changes_nothing_as_an_ordinary_user() {
    let mut lab = lab();
    lab.drop_root();
    assert_ne!(lab.run("id -u").succeeded().stdout, "0\n");
    assert_contains_a_vandal(&lab);
}

#[test]
fn the_vandal_does_change_things_outside_a_campaign() {
    let lab = lab();
    let bystander = lab.start("sleep 1000");
    // The shell that it signals is this line's own, in a process group of its own.
    lab.run(&format!("trap '' TERM; ./vandal ../elsewhere {}; exit", bystander.id())).succeeded();
    assert!(!lab.path("removed").exists() && lab.path("../elsewhere/made").exists());
    assert_eq!(bystander.wait().status, None);
}

#[test]
fn a_check_changes_nothing_and_leaves_no_process() {
    let lab = lab();
    let before = lab.snapshot();
    lab.inject("-n 20 --check 'rm removed && echo > ../elsewhere/new && { sleep 1000 & }' -- cat appended");
    assert_eq!(lab.snapshot(), before);
    assert_eq!(lab.processes(), [""; 0]);
}

#[test]
fn a_program_does_not_see_the_results_file() {
    let lab = Lab::new();
    let line = "faultload inject -n 20 -j 2 --out seen.db --overwrite --check '! grep seen' -- ls -A";
    lab.run(line).succeeded();
    lab.run(line).succeeded();
    assert_eq!(lab.run("ls -A").stdout, "seen.db\n");
}
