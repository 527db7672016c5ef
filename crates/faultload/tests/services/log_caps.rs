//! A node that floods its log leaves a bounded file, and no verdict that the missing lines could have changed.

use crate::support::{TestEnvironment, assert_contains_all};

/// A node that logs 20 MB in lines of 1,000 bytes, with one special line in the part that cannot be kept.
const FLOOD: &str = r#"
    [nodes.a]
    command = """
        lines() { yes "$(printf %01000d 0)" | head -n $1; }
        lines 17000; echo FATAL; echo 'faultload-guard: detected sum: bad'; lines 3000; echo last; exec sleep 999"""
    ready = { log = "^last", timeout = "5m" }
    [sensors]
    fatal.log = "FATAL"
    zeros.log = "^0"
"#;

#[test]
fn a_capped_log_makes_only_its_readers_inconclusive() {
    let env = TestEnvironment::new();
    let variants = r#"
        variants.logs.expect = "(SELECT count(*) FROM logs WHERE line = 'FATAL') = 0"
        variants.others.expect = "(SELECT fatal = 1 AND zeros = 20000 FROM nodes) AND (SELECT count(*) FROM events) = 1"
    "#;
    let (run, results) = env.attempt(0.1, &format!("{variants}{FLOOD}"));
    assert_contains_all(&run.assert_exit_code(3).stdout, &["too large to be kept whole", "left out in the middle"]);
    results.assert_each("summary", "verdict = iif(variant = 'logs', 'inconclusive', 'pass')");
    let per_variant = "(SELECT sum(length(line)) AS bytes, sum(line = 'last') AS ends FROM logs GROUP BY variant)";
    results.assert_each(per_variant, "bytes < 18e6 AND ends = 1");
    assert!(
        results.query_number("SELECT count(*) FROM samples WHERE sensor = 'zeros' AND variant = 'logs'") < 19_000.0
    );
}

#[test]
fn a_long_line_is_matched_whole_and_kept_in_part() {
    let env = TestEnvironment::new();
    let node = "[nodes.a]\ncommand = 'printf \"start%0300000dend\\n\" 0; exec sleep 999'\nready.log = '^start0+end$'";
    let (run, results) =
        env.attempt(0.1, &format!("measures.ends = \"SELECT count(*) FROM logs WHERE line LIKE '%end'\"\n{node}"));
    assert_contains_all(&run.assert_exit_code(3).stdout, &["the measure ends reads it"]);
    results.assert_each("logs", "length(line) < 70000 AND line LIKE 'start%…'");
}
