//! faultload under its own `--model syscall`: whichever call fails, it exits 0 only with the right results.

use crate::support::Lab;

fn lab() -> Lab {
    let lab = Lab::new();
    // Each run would map and each campaign read a hundred megabytes of debugging information.
    lab.run("seq 200 > numbers && strip -o tool ../bin/faultload").succeeded();
    lab.run("faultload inject -n 30 --out whole.db -- cat numbers").succeeded();
    lab
}

#[track_caller]
fn assert_no_failure_goes_unnoticed(lab: &Lab, options: &str, command: &str) {
    let sweep = lab.inject(&format!("--model syscall --calls io {options} -- ./tool {command}"));
    sweep.assert_some("outcome = 'detected'");
    sweep.assert_all("outcome IN ('correct', 'detected') AND NOT damaged");
    sweep.assert_implies("outcome = 'detected'", "ending = 'exit 2' AND stderr LIKE 'faultload: %'");
}

#[test]
fn query() {
    assert_no_failure_goes_unnoticed(&lab(), "", "query whole.db 'SELECT * FROM injections, summary' --format csv");
}
