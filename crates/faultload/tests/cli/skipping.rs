//! The `skip` model.

use crate::support::{TestEnvironment, assert_contains_all};

fn env_with_skippable() -> TestEnvironment {
    let env = TestEnvironment::new();
    env.compile("skippable.c", "");
    env
}

#[test]
fn each_skipped_instruction_has_its_known_effect() {
    let env = env_with_skippable();
    let campaign = env.inject_with_and_without_shortcuts("--model skip --in step -n 16 -- ./skippable");
    campaign.assert_all("model = 'skip' AND fault LIKE 'skip `' || opcode || '%'");
    campaign.assert_implies("opcode = 'nop'", "outcome = 'correct'");
    campaign.assert_implies("opcode = 'inc'", "outcome = 'silent' AND absolute_error = 1");
    campaign.assert_implies("opcode = 'mov'", "outcome = 'silent' AND absolute_error = 42");
    campaign.assert_implies("opcode = 'ret'", "signal = 'SIGILL' AND latency = 1");

    let spread = |opcode: &str| {
        campaign.replay(&campaign.rows_where(&format!("opcode = '{opcode}'"))[0]["id"])["spread"].clone()
    };
    assert_eq!(spread("nop"), serde_json::json!([]));
    assert_contains_all(&spread("mov")[0].to_string(), &["does not write 0x2a"]);
    assert_contains_all(&spread("ret")[0].to_string(), &["`ret` goes to"]);

    env.run(&format!(
        "faultload query {} --format csv 'SELECT instruction, fault FROM injections' > list.csv",
        campaign.file
    ))
    .assert_success();
    let outcomes = "SELECT model || outcome FROM injections";
    assert_eq!(env.inject("--faults list.csv -- ./skippable").query_column(outcomes), campaign.query_column(outcomes));
    env.assert_rejected("faultload inject --faults list.csv --stuck-at 1 -- ./skippable", &["line 2", "no bits"]);
}

#[test]
fn skips_anywhere_give_the_same_rows_without_shortcuts() {
    let env = TestEnvironment::new();
    env.compile("sorter.c", "");
    for options in ["-n 30", "-n 8 --per-run 3", "-n 4 --persistence intermittent"] {
        env.inject_with_and_without_shortcuts(&format!("--model skip {options} -- ./sorter"))
            .assert_all("outcome != 'not_injected'");
    }
}
