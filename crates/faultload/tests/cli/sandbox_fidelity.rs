//! Tests that a program finds hard links, IPC and other users in the sandbox as it does on the real system.

use crate::support::{TestEnvironment, assert_contains_all, skip_without_root};

/// Asserts that a script succeeds in the sandbox, and returns the campaign's notes.
#[track_caller]
fn notes_of_passing_script(env: &TestEnvironment, script: &str) -> String {
    env.write("script", format!("set -ex\n{script}\necho done\n"));
    env.inject("--model syscall --calls write -n 1 -- sh script").query_column("SELECT notes FROM about")
}

#[test]
fn a_change_shows_under_every_name_of_a_file() {
    let mut env = TestEnvironment::new();
    env.run("mkdir -p ../far/away moved; echo old > a; ln a b; ln a ../far/away/c; ln a moved/d").assert_success();
    let script = r#"
        echo new > a; mv moved here
        test "$(cat b ../far/away/c here/d | uniq)" = new; test a -ef b; test $(stat -c %h b) = 4
        rm a; echo other > a; test $(cat b) = new; test ! a -ef b; test $(stat -c %h b) = 3"#;
    assert!(!notes_of_passing_script(&env, script).contains("hard link"));
    env.drop_root();
    assert!(!notes_of_passing_script(&env, script).contains("hard link"));
    assert_eq!(env.run("cat a b").stdout, "old\nold\n");
}

#[test]
fn forks_of_an_exact_run_keep_hard_links() {
    let env = TestEnvironment::new();
    env.run("echo old > a; ln a b").assert_success();
    let campaign = env.inject_with_and_without_shortcuts(
        "--model syscall --calls write --errors ENOSPC -- sh -c 'echo new > a; read line < b; test $line = new'",
    );
    campaign.assert_some("damaged AND difference LIKE '%b ends after 0%'");
}

#[test]
fn a_hard_link_that_cannot_be_found_is_reported() {
    let env = TestEnvironment::new();
    // The directory of default results files is one that the program cannot see.
    env.run("mkdir faultload-results; echo old > a; ln a faultload-results/b").assert_success();
    assert_contains_all(
        &notes_of_passing_script(&env, "echo new > a"),
        &["could not find every hard link to", "/work/a"],
    );
}

#[test]
fn each_run_has_system_v_ipc_of_its_own() {
    let env = TestEnvironment::new();
    env.compile("system_v.c", "");
    let campaign = env.inject("--model syscall --calls write -- ./system_v");
    campaign.assert_each("about", "notes LIKE '%System V%' AND notes NOT LIKE '%ENOSYS%'");
    assert!(!env.run("cat /proc/sysvipc/shm").stdout.contains("1179407436"));
    let refusal = env.run("faultload inject -- ./system_v existing").assert_exit_code(2);
    assert_contains_all(&refusal.stderr, &["shmget: No such file", "The sandbox has none of the machine's"]);
}

#[test]
fn root_can_become_another_user() {
    if skip_without_root() {
        return;
    }
    let env = TestEnvironment::new();
    env.run("chmod 755 ..; echo private > mine; chmod 600 mine").assert_success();
    let setpriv = "setpriv --reuid 65534 --regid 65534 --clear-groups";
    let script = format!(
        "test $(/usr/sbin/runuser -u nobody -- id -u) = 65534; test $(su -s /bin/sh nobody -c 'id -u') = 65534
        if {setpriv} cat mine; then exit 1; fi"
    );
    notes_of_passing_script(&env, &script);
    env.inject_with_and_without_shortcuts(&format!("-n 10 --check 'grep -x 65534' -- {setpriv} id -u"));
}

#[test]
fn a_change_of_user_that_cannot_work_is_reported() {
    let mut env = TestEnvironment::new();
    env.drop_root();
    assert_contains_all(&notes_of_passing_script(&env, "su --version"), &["bin/su cannot change the user"]);
}
