use crate::support::{Lab, lacks};
use crate::{GUARD, mechanisms, on_node};

#[test]
fn a_java_program_reports_errors_asks_for_faults_and_fires_a_trigger() {
    if lacks("javac") {
        return;
    }
    let (lab, source) = (Lab::new(), Lab::source("Guarded.java"));
    lab.run(&format!("javac -Xlint:all -Werror -d . '{GUARD}/java/faultload/Guard.java' '{}'", source.display()))
        .succeeded();

    let stopped = lab.run("java Guarded STOP").exited(70);
    assert_eq!(stopped.stderr, "faultload-guard: detected assertion: the total is positive\n");
    for (handling, is_held) in [("FLUSH_AND_GO_ON", false), ("GO_ON", true)] {
        let run = lab.run(&format!("java Guarded {handling}")).succeeded();
        assert_eq!((&*run.stdout, &*mechanisms(&run)), ("false\n", "assertion, exception, exception"));
        assert_eq!(run.stderr.starts_with("after the check"), is_held);
    }
    let outside = lab.run("java Guarded requests").succeeded();
    assert_eq!((&*outside.stdout, &*outside.stderr), ("0 bits\n", ""));

    let kill = "[[faults]]\nkind = 'kill'\non_mark = 'commit'";
    let (run, results) = on_node(&lab, 4, "exec java -cp $EXPERIMENT_DIR Guarded requests", kill);
    run.succeeded();
    assert_eq!(results.column("SELECT line FROM logs WHERE line LIKE '% bits'"), "3 bits");
    assert_eq!(results.column("SELECT kind FROM faults WHERE applied ORDER BY id"), "command flip flip flip kill");
}
