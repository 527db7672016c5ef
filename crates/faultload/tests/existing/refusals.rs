//! External nodes that must never be targets, and faults that could not be undone, are refused.

use crate::harness::{DockerEnvironment, SERVER, fault};
use crate::support::{TestEnvironment, skip_without_root};

#[track_caller]
fn assert_refused(env: &TestEnvironment, command: &str, text: &str, pieces: &[&str]) {
    env.write("experiment.toml", format!("duration = '1s'\n{text}"));
    env.assert_rejected(&format!("faultload {command}"), &[pieces, &["experiment.toml: line "]].concat());
}

#[test]
fn mistakes_in_the_file_are_found_without_looking_for_the_nodes() {
    let env = TestEnvironment::new();
    for (text, piece) in [
        ("[nodes.a]\npid = 1".into(), "process 1"),
        ("[nodes.a]\ncontainer = 'x'\nunit = 'y'".into(), "no use for unit"),
        ("[nodes.a]\ncontainer = []".into(), "names nothing"),
        ("[nodes.a]\ncontainer = 'x'\nrestart = 'always'".into(), "no use for restart"),
        ("[nodes.a]\ncount = 2".into(), "needs the key command"),
        (format!("[nodes.a]\nunit = 'x'{}", fault("power-loss", "a", "")), "it was there already"),
        (format!("[nodes.a]\ncontainer = 'x'{}", fault("clock", "a", "jump = '1s'")), "only for Compose services"),
        (format!("[nodes.a]\npid_file = 'x'{}", fault("kill", "a", "for = '0.5s'")), "nothing could start it again"),
    ] {
        assert_refused(&env, "validate experiment.toml", &text, &[piece]);
    }
}

/// These experiments have no faults, so they would harm no process even if they were accepted.
#[test]
fn the_tool_itself_and_a_stale_pid_file_are_refused() {
    if skip_without_root() {
        return;
    }
    let env = TestEnvironment::new();
    // `$$` is the tool's parent, or else the tool.
    assert_refused(&env, "run experiment.toml --set PID=$$", "[nodes.a]\npid = '$PID'", &["faultload itself"]);
    assert_refused(&env, "run experiment.toml", "[nodes.a]\npid = 4194305", &["no process 4194305"]);
    let sleeper = env.spawn("sleep 999");
    env.run(&format!("echo {} > old.pid; touch -d yesterday old.pid", sleeper.id())).assert_success();
    assert_refused(
        &env,
        "run experiment.toml",
        "[nodes.a]\npid_file = 'old.pid'",
        &["does not name a running process"],
    );
}

#[test]
fn the_network_that_the_tool_is_in_is_refused() {
    if skip_without_root() {
        return;
    }
    let env = TestEnvironment::new();
    let nodes = "duration = '1s'\n[nodes.a]\npid = '$PID'\n[nodes.b]\ncommand = 'sleep 9'";
    env.write("experiment.toml", format!("{nodes}{}", fault("partition", "a", "")));
    // Both are in a network of the test's own, which is the host's as far as the tool can tell.
    env.write("both", "sleep 999 & faultload run experiment.toml --set PID=$!; status=$?; kill $!; exit $status");
    env.assert_rejected("unshare --net sh both", &["cannot hit a-1", "the host's own"]);
}

#[test]
fn containers_that_are_missing_or_would_be_lost_are_refused() {
    let Some(docker) = DockerEnvironment::new() else { return };
    let auto_removed = docker.container("auto_removed", "--rm --network none", SERVER);
    let node = format!("[nodes.a]\ncontainer = '{auto_removed}'");
    assert_refused(&docker, "run experiment.toml", &(node.clone() + &fault("kill", "a", "")), &["--rm"]);
    assert_refused(&docker, "run experiment.toml", &node.replace("auto_removed", "absent"), &["No such container"]);
    assert_refused(
        &docker,
        "run experiment.toml",
        &format!("{node}\n{}", node.replace(".a]", ".b]")),
        &["same processes"],
    );
    assert_refused(&docker, "validate experiment.toml", "compose = 'absent.yml'", &["there is no file"]);
    // A container with no network at all can still be the workload's target.
    let results = docker.experiment(0.5, &format!("{node}\n[workload]\nkind = 'http'\ntarget = 'a'\nrate = 10"));
    results.assert_each("summary", "ok > 0");
}
