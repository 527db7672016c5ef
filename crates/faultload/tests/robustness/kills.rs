//! A campaign is killed at random moments and resumed, 20 times. `EFFORT=10` makes that 200 kills.

use crate::random::TestRng;
use crate::support::{TestEnvironment, print_uncaptured, scale_by_effort, wait_until};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use std::time::{Duration, Instant};
use std::{fs, thread};

const CAMPAIGN: &str = "-n 600 -j 2 --model reg,syscall -- gzip -k numbers";
const FILE: &str = "../results/killed.db";

/// What one SIGKILL is meant to hit.
#[derive(Clone, Copy, PartialEq)]
enum Aim {
    /// The campaign's main process, while it commits rows.
    Commit,
    /// Any process that the main process has started.
    Descendant,
    /// The campaign's main process, whatever it is doing.
    Coordinator,
}

fn descendants(process: u32) -> Vec<u32> {
    let children = fs::read_to_string(format!("/proc/{process}/task/{process}/children")).unwrap_or_default();
    let children = children.split_whitespace().map(|child| child.parse().unwrap());
    children.flat_map(|child| [vec![child], descendants(child)].concat()).collect()
}

#[test]
fn no_kill_loses_a_committed_row_or_causes_a_wrong_one() {
    let env = TestEnvironment::new();
    let mut rng = TestRng::new();
    env.run("seq 200 > numbers").assert_success();
    let start = Instant::now();
    let expected_rows = env.inject(CAMPAIGN).rows();
    let length = start.elapsed().min(Duration::from_secs(4));
    let (line, results) = (format!("faultload inject --out {FILE} {CAMPAIGN}"), env.results(FILE));
    let count =
        || if env.path(FILE).exists() { results.query_number("SELECT count(*) FROM injections") as usize } else { 0 };
    let journal = env.path(&format!("{FILE}-journal"));
    let mut committed = 0;
    let mut kills = 0;
    let mut kills_in_commits = 0;
    let mut finished = 0;
    while kills < scale_by_effort(20) {
        let mut running = env.spawn(&line);
        // This waits for no event: it picks the moment of the kill.
        thread::sleep(length.mul_f64(rng.below(500) as f64 / 1000.0));
        committed = count().max(committed);
        let aim = *rng.pick(&[Aim::Commit, Aim::Descendant, Aim::Coordinator]);
        // Chance alone would seldom hit a commit.
        while aim == Aim::Commit && !journal.exists() && running.is_alive() {
            thread::sleep(Duration::from_micros(200));
        }
        let helpers = if aim == Aim::Descendant { descendants(running.id()) } else { Vec::new() };
        let victim = if helpers.is_empty() { running.id() } else { *rng.pick(&helpers) };
        kills += usize::from(running.is_alive() && kill(Pid::from_raw(victim as i32), Signal::SIGKILL).is_ok());
        let ended = running.wait();
        assert!(matches!(ended.status, None | Some(0 | 2)), "{ended:#?}");
        assert!(ended.status != Some(2) || !helpers.is_empty(), "{ended:#?}");
        wait_until("all its processes have gone", || env.process_names().is_empty());
        kills_in_commits += usize::from(journal.exists());

        let rows = if env.path(FILE).exists() { results.rows() } else { Vec::new() };
        assert!(rows.len() >= committed, "{} rows are left of {committed}", rows.len());
        assert!(rows.is_empty() || results.query_column("SELECT * FROM pragma_integrity_check") == "ok");
        for row in &rows {
            assert_eq!(*row, expected_rows[row["id"].as_u64().unwrap() as usize - 1], "{ended:#?}");
        }
        assert!(ended.status != Some(0) || rows == expected_rows, "exit 0 with {} rows", rows.len());
        committed = rows.len();
        if rows == expected_rows {
            fs::remove_file(env.path(FILE)).unwrap();
            (committed, finished) = (0, finished + 1);
        }
    }
    env.run(&line).assert_success();
    assert!(results.rows() == expected_rows);
    if kills > 20 {
        print_uncaptured(&format!(
            "{kills} kills, {kills_in_commits} of them in a commit; {finished} campaigns were finished"
        ));
    }
}
