//! Reports in Markdown, JUnit XML and JSON.

use crate::looks::MARKUP;
use crate::services::write_service_results;
use crate::support::{TestEnvironment, assert_contains_all, skip_without};
use results::ResultsFile;
use results::service::ServiceRunMetadata;
use serde_json::{Value, json};

/// Reads a file's JUnit report with Python's XML parser. It returns the name and the messages of each test case, and
/// then the totals.
fn cases(env: &TestEnvironment, file: &str) -> Value {
    env.run(&format!("faultload report {file} --out cases.xml")).assert_success();
    let script = "import json, xml.etree.ElementTree as tree\nroot = tree.parse('cases.xml').getroot()\n\
        cases = [[it.get('name')] + [f'{why.tag}: {why.get(\"message\")}' for why in it] for it in root.iter('testcase')]\n\
        print(json.dumps(cases + [[root.get(it) for it in ('tests', 'failures', 'errors')]]))";
    env.write("cases.py", script);
    env.run("/usr/bin/python3 cases.py").assert_success().json()
}

#[test]
fn junit_fails_just_where_the_run_did() {
    if skip_without("/usr/bin/python3") {
        return;
    }
    let env = TestEnvironment::new();
    let head = "duration = '200ms'\nexpect = ['faults < 5', 'operations > 0']\n[vars]\nODD = \"\\u0001\\uffff<&\"";
    let never = "[[faults]]\nkind = 'kill'\ntarget = 'idle'\nwhen = 'SELECT 0'";
    env.write("idle.toml", format!("{head}\n[nodes.idle]\ncommand = 'exec sleep 99'\n{never}"));
    env.run("faultload run idle.toml --out idle.db").assert_exit_code(1);
    let found = cases(&env, "idle.db");
    assert_contains_all(&found[0].to_string(), &["its verdict is pass", "failure: ", "does not hold", "never fired"]);
    assert_eq!([&found[1], &found[3]], [&json!(["it runs to its end"]), &json!(["faults < 5"])]);
    assert_eq!(found[2], json!(["its faults are applied", "error: None of the required faults was applied."]));
    assert_eq!(found[4], json!(["operations > 0", "failure: operations > 0 does not hold; operations is 0"]));
    assert_eq!(found[5], json!(["5", "2", "1"]));
    let report = env.run("faultload report idle.db --json").assert_success().json();
    assert_eq!([&report["verdict"], &report["runs"][0]["expectations"][0]["held"]], [&json!("failed"), &json!(true)]);

    // This file has no provenance and no expectations, like those of early versions.
    write_service_results(&env, "old.db", &[(MARKUP, false)]);
    let has_case = |case: Value| cases(&env, "old.db").as_array().unwrap().contains(&case);
    assert!(has_case(json!(["its expectations hold", "skipped: This file does not record them."])));
    env.run(r#"/usr/bin/python3 -c "import sqlite3; sqlite3.connect('old.db').executescript('UPDATE service SET finished = 0')""#).assert_success();
    assert!(has_case(json!(["it runs to its end", "error: The run is unfinished."])));
}

#[test]
fn markdown_has_the_finding_and_the_tables_and_json_has_the_comparison() {
    let env = TestEnvironment::new();
    let names: Vec<_> = (1..=3).map(|number| format!("v{number}|x")).collect();
    write_service_results(&env, "many.db", &names.iter().map(|name| (&**name, name == &names[0])).collect::<Vec<_>>());
    let text = env.run("faultload report many.db --format md").assert_success().stdout;
    assert_contains_all(&text, &["**In 3 runs of store, “v1\\|x", "| read gave 798 |", "| during | 50.0% | 100 |"]);
    assert!(!text.contains("v1|x |"));
    let report = env.run("faultload report many.db --format json").assert_success().json();
    assert_eq!(report["comparison"], env.run("faultload compare many.db --json").assert_success().json());
    assert_eq!(report["runs"][2]["summary"]["ok"], 1800);
}

#[test]
fn many_runs_are_all_named_and_still_fit_a_comment() {
    let env = TestEnvironment::new();
    let mut file = ResultsFile::create_for_service(&env.path("many.db"), &[], &[], false).unwrap();
    let experiment = &"# a long file\n".repeat(1000);
    for variant in (1..=30).map(|number| format!("v{number}")) {
        let about = ServiceRunMetadata {
            variant: &variant,
            name: "many",
            seed: 1,
            experiment,
            vars: "{}".into(),
            duration_s: 1.0,
            check: None,
            nodes: Vec::new(),
        };
        file.add_service(&about).unwrap();
    }
    let text = env.run("faultload report many.db --format md").assert_success().stdout;
    assert!((40_000..65_536).contains(&text.chars().count()), "{}", text.len());
    assert_contains_all(&text, &["| v30 |", "too long for a comment"]);
    let page = env.run("faultload report many.db").assert_success().stdout;
    assert_eq!([page.matches("<details class=\"run\"").count(), page.matches("has no pictures").count()], [30, 6]);
}
