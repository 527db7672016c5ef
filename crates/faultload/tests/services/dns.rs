//! `dns` faults, as the resolvers of glibc, musl, Go and Java see them.

use crate::experiments::idle;
use crate::support::{TestEnvironment, assert_contains_all, skip_without};

/// The keys of each fault. The fault with index 0 hits the name `n-1`, and so on, and none hits `n-6`.
const FAULTS: [&str; 5] = [
    "problem = 'no-such-name'",
    "problem = 'server-failure'",
    "problem = 'no-answer'",
    "delay = '500ms'",
    "address = 'n-6'",
];

#[test]
fn each_resolver_sees_every_fault_as_its_own_error_and_resolves_again_afterwards() {
    if ["musl-gcc", "go", "java"].into_iter().any(skip_without) {
        return;
    }
    let env = TestEnvironment::new();
    ["lookup.c", "lookup.go", "Lookup.java"].into_iter().for_each(|name| env.copy_program(name));
    env.run("cc -o glibc lookup.c && musl-gcc -static -o musl lookup.c && CGO_ENABLED=0 go build -o go lookup.go")
        .assert_success();
    let each_name = |program| format!("for n in 1 2 3 4 5 6; do $EXPERIMENT_DIR/{program} n-$n & done; wait");
    let clients = [
        ("glibc", each_name("glibc"), ["EAI_NONAME", "EAI_AGAIN", "EAI_AGAIN late"]),
        ("musl", each_name("musl"), ["EAI_NONAME", "EAI_AGAIN", "EAI_AGAIN late"]),
        ("go", each_name("go"), ["IsNotFound", "IsTemporary", "IsTimeout late"]),
        (
            "java",
            "java $EXPERIMENT_DIR/Lookup.java n-1 n-2 n-3 n-4 n-5 n-6".into(),
            ["UnknownHost", "Temporary", "Temporary late"],
        ),
    ];
    let mut text = format!("vars.RES_OPTIONS = 'timeout:2 attempts:1'{}", idle("n", 6));
    let mut events = Vec::new();
    for (group, command, errors) in &clients {
        text +=
            &format!("[nodes.{group}]\ncommand = '{command}'\nready = {{ log = 'n-6 10.77.0.6', timeout = '2m' }}\n");
        for (number, result) in (1..).zip(errors.iter().chain(&["10.77.0.4 late", "10.77.0.6"])) {
            let line = format!("logs WHERE node = '{group}-1' AND line LIKE 'n-{number}");
            events.push(format!("{line} {result}%'"));
            events.push(format!("{line} 10.77.0.{number} %' AND time_s > (SELECT max(end_s) FROM faults)"));
        }
    }
    for (number, keys) in (1..).zip(FAULTS) {
        // musl goes on trying for five seconds.
        text += &format!(
            "[[faults]]\nkind = 'dns'\ntarget = ['glibc', 'musl', 'go', 'java']\nnames = 'n-{number}'\nfor = '10s'\n{keys}\n"
        );
    }
    events.push("faults HAVING count(end_s) = 20".into());
    let results = env.experiment_until(0.0, &text, &Vec::from_iter(events.iter().map(String::as_str)));
    results.assert_each("faults", "applied AND evidence GLOB 'it hit [1-9]*'");
    // On a busy machine, a lookup that no fault hits can still time out.
    results.assert_each("logs WHERE line LIKE 'n-6 %'", "line LIKE 'n-6 10.77.0.6 %' OR line LIKE '% late%'");
}

#[test]
fn a_fault_that_hits_no_query_fails_the_run_and_bad_keys_are_refused() {
    let mut env = TestEnvironment::new();
    env.drop_root();
    let nodes =
        idle("b", 1) + "[nodes.a]\ncommand = 'while getent hosts b; do sleep 0.05; done'\nready.log = '10.77.0.1'\n";
    let fault = "[[faults]]\nkind = 'dns'\ntarget = 'a'\n";
    let (run, _) = env.attempt(1.0, &format!("{nodes}{fault}problem = 'nxdomain'\nnames = 'c'"));
    assert!(run.status != Some(0));
    assert_contains_all(&run.stdout, &["it hit 0 of"]);
    for (keys, reason) in [
        ("", "needs the key problem"),
        ("problem = 'delay'", "goes with the problem delay"),
        ("address = 'nobody'", "nobody"),
        ("problem = 'no-answer'\nnames = 'db:5432'", "no name of a host"),
    ] {
        env.write("bad.toml", format!("duration = '1s'{nodes}{fault}{keys}"));
        env.assert_rejected("faultload validate bad.toml", &[reason]);
    }
}
