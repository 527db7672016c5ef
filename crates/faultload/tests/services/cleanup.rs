//! Nothing is left of a run, however it ends, and runs do not meet.

use crate::experiments::{HTTP, NGINX, idle, web};
use crate::support::{Lab, Running, assert_mentions, lacks, wait_until};
use std::fs;
use std::time::Duration;

/// The live processes that have the lab in their environment, as all of a run's do.
pub fn survivors(lab: &Lab) -> usize {
    let mark = lab.root().as_os_str().as_encoded_bytes();
    let environments = fs::read_dir("/proc").unwrap().flatten().flat_map(|it| fs::read(it.path().join("environ")));
    environments.filter(|all| all.windows(mark.len()).any(|part| part == mark)).count()
}

pub fn interfaces_and_mounts() -> (Vec<String>, String) {
    let names = fs::read_to_string("/proc/net/dev").unwrap();
    let names = names.lines().flat_map(|line| Some(line.split_once(':')?.0.into()));
    (names.collect(), fs::read_to_string("/proc/mounts").unwrap())
}

fn start(lab: &Lab, out: &str) -> Running {
    lab.start(&format!("faultload run experiment.toml --out {out}"))
}

fn has_operations(lab: &Lab, out: &str) -> bool {
    lab.run(&format!("faultload query {out} 'SELECT operations > 50 FROM summary' --format csv")).stdout.contains("\n1")
}

#[test]
fn sigkill_at_any_moment_leaves_nothing_but_results_that_open() {
    if lacks(NGINX) {
        return;
    }
    for is_ordinary in [false, true] {
        let (mut lab, before) = (Lab::new(), interfaces_and_mounts());
        let faults = "[[faults]]\nkind = 'pause'\ntarget = 'n'\n[[faults]]\nkind = 'partition'\ntarget = 'web-1'";
        lab.write("experiment.toml", format!("duration = '1m'{}{}{HTTP}{faults}", web(2), idle("n", 10)));
        if is_ordinary {
            lab.drop_root();
        }
        for (index, delay) in [2, 5, 10, 20, 30, 45, 60, 100, 200, 0].into_iter().enumerate() {
            let (out, run) = (format!("{index}.db"), start(&lab, &format!("{index}.db")));
            std::thread::sleep(Duration::from_millis(delay));
            wait_until("operations are on record", || delay > 0 || has_operations(&lab, &out));
            assert!(delay > 0 || survivors(&lab) > 12);
            run.end_with("KILL");
            wait_until("all processes are gone", || survivors(&lab) == 0);
            assert_eq!(interfaces_and_mounts(), before);
            if lab.path(&out).exists() {
                assert!(lab.results(&out).query("SELECT * FROM summary").len() <= 1);
            }
        }
        lab.results("9.db").assert_each("summary", "operations > 50 AND availability = 1");
        lab.results("9.db").assert_each("about", "NOT finished");
    }
}

#[test]
fn an_interrupted_run_is_measured_as_far_as_it_got_and_does_not_pass() {
    if lacks(NGINX) {
        return;
    }
    let lab = Lab::new();
    lab.write("experiment.toml", format!("duration = '1m'{}{HTTP}", web(1)));
    let run = start(&lab, "run.db");
    wait_until("operations are on record", || has_operations(&lab, "run.db"));
    lab.run("faultload run experiment.toml --out run.db --overwrite").exited(2);
    let ended = run.end_with("INT");
    assert!(ended.status != Some(0) && survivors(&lab) == 0);
    assert_mentions(&ended.stdout, &["unfinished", "p99"]);
    assert_mentions(
        &lab.run("cp run.db same.db; faultload compare run.db same.db --gate").exited(1).stderr,
        &["unfinished"],
    );
}

#[test]
fn two_runs_at_once_have_the_same_addresses_and_do_not_meet() {
    if lacks(NGINX) {
        return;
    }
    let mut lab = Lab::new();
    let kill = "[[faults]]\nkind = 'kill'\ntarget = 'web'";
    lab.write("calm.toml", format!("duration = '2s'\nexpect = 'availability = 1'{}{HTTP}", web(2)));
    lab.write("wild.toml", format!("duration = '2s'\nexpect = 'availability < 0.1'{}{HTTP}{kill}", web(2)));
    lab.drop_root();
    for run in ["calm", "wild", "calm"].map(|name| lab.start(&format!("faultload run {name}.toml"))) {
        run.wait().succeeded();
    }
    assert_eq!(lab.run("cd faultload-results; echo *.db").stdout, "calm-1.db calm-2.db wild-1.db\n");
}
