//! The guard library's Java class.

use crate::support::{TestEnvironment, skip_without};
use crate::{GUARD, mechanisms, on_node};

#[test]
fn a_java_program_reports_errors_asks_for_faults_and_fires_a_trigger() {
    if skip_without("javac") {
        return;
    }
    let (env, source) = (TestEnvironment::new(), TestEnvironment::program_source("Guarded.java"));
    env.run(&format!("javac -Xlint:all -Werror -d . '{GUARD}/java/faultload/Guard.java' '{}'", source.display()))
        .assert_success();

    let stopped = env.run("java Guarded STOP").assert_exit_code(70);
    assert_eq!(stopped.stderr, "faultload-guard: detected assertion: the total is positive\n");
    for (handling, is_held) in [("FLUSH_AND_GO_ON", false), ("GO_ON", true)] {
        let run = env.run(&format!("java Guarded {handling}")).assert_success();
        assert_eq!((&*run.stdout, &*mechanisms(&run)), ("false\n", "assertion, exception, exception"));
        assert_eq!(run.stderr.starts_with("after the check"), is_held);
    }
    let outside = env.run("java Guarded requests").assert_success();
    assert_eq!((&*outside.stdout, &*outside.stderr), ("0 bits\n", ""));

    let kill = "[[faults]]\nkind = 'kill'\non_mark = 'commit'";
    let (run, results) = on_node(&env, 8, "exec java -cp $EXPERIMENT_DIR Guarded requests", kill);
    run.assert_success();
    assert_eq!(results.query_column("SELECT line FROM logs WHERE line LIKE '% bits'"), "3 bits");
    assert_eq!(
        results.query_column("SELECT kind FROM faults WHERE applied ORDER BY id"),
        "command flip flip flip kill"
    );
}
