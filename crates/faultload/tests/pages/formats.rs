//! Markdown, JUnit and JSON.

use crate::looks::MARKUP;
use crate::services::store;
use crate::support::{Lab, assert_mentions, lacks};
use results::ResultsFile;
use results::service::Description;
use serde_json::{Value, json};

/// Each case's name and what is in it, and then the totals, as a real XML parser reads them.
fn cases(lab: &Lab, file: &str) -> Value {
    lab.run(&format!("faultload report {file} --out cases.xml")).succeeded();
    let script = "import json, xml.etree.ElementTree as tree\nroot = tree.parse('cases.xml').getroot()\n\
        cases = [[it.get('name')] + [f'{why.tag}: {why.get(\"message\")}' for why in it] for it in root.iter('testcase')]\n\
        print(json.dumps(cases + [[root.get(it) for it in ('tests', 'failures', 'errors')]]))";
    lab.write("cases.py", script);
    lab.run("/usr/bin/python3 cases.py").succeeded().json()
}

#[test]
fn junit_fails_just_where_the_run_did() {
    if lacks("/usr/bin/python3") {
        return;
    }
    let lab = Lab::new();
    let head = "duration = '200ms'\nexpect = ['faults < 5', 'operations > 0']\n[vars]\nODD = \"\\u0001\\uffff<&\"";
    let never = "[[faults]]\nkind = 'kill'\ntarget = 'idle'\nwhen = 'SELECT 0'";
    lab.write("idle.toml", format!("{head}\n[nodes.idle]\ncommand = 'exec sleep 99'\n{never}"));
    lab.run("faultload run idle.toml --out idle.db").exited(1);
    let found = cases(&lab, "idle.db");
    assert_eq!([&found[0], &found[2]], [&json!(["it runs to its end"]), &json!(["faults < 5"])]);
    assert_mentions(&found[1].to_string(), &["failure: ", "never fired"]);
    assert_eq!(found[3], json!(["operations > 0", "failure: operations > 0 does not hold; operations is 0"]));
    assert_eq!(found[4], json!(["4", "2", "0"]));
    let report = lab.run("faultload report idle.db --json").succeeded().json();
    assert_eq!([&report["verdict"], &report["runs"][0]["expectations"][0]["held"]], [&json!("failed"), &json!(true)]);

    // As files were before they recorded what was expected.
    store(&lab, "old.db", &[(MARKUP, false)]);
    assert_eq!(cases(&lab, "old.db")[2][1], "skipped: This file does not record them.");
    lab.run(r#"/usr/bin/python3 -c "import sqlite3; sqlite3.connect('old.db').executescript('UPDATE service SET finished = 0')""#).succeeded();
    assert_eq!(cases(&lab, "old.db")[0][1], "error: The run is unfinished.");
}

#[test]
fn markdown_has_the_finding_and_the_tables_and_json_has_the_comparison() {
    let lab = Lab::new();
    let names: Vec<_> = (1..=3).map(|number| format!("v{number}|x")).collect();
    store(&lab, "many.db", &names.iter().map(|name| (&**name, name == &names[0])).collect::<Vec<_>>());
    let text = lab.run("faultload report many.db --format md").succeeded().stdout;
    assert_mentions(&text, &["**In 3 runs of store, “v1\\|x", "| read gave 798 |", "| during | 50.0% | 100 |"]);
    assert!(!text.contains("v1|x |"));
    let report = lab.run("faultload report many.db --format json").succeeded().json();
    assert_eq!(report["comparison"], lab.run("faultload compare many.db --json").succeeded().json());
    assert_eq!(report["runs"][2]["summary"]["ok"], 1800);
}

#[test]
fn many_runs_are_all_named_and_still_fit_a_comment() {
    let lab = Lab::new();
    let mut file = ResultsFile::create_for_service(&lab.path("many.db"), &[], &[], false).unwrap();
    let experiment = &"# a long file\n".repeat(1000);
    for variant in (1..=30).map(|number| format!("v{number}")) {
        let (variant, vars, nodes) = (&*variant, "{}".into(), Vec::new());
        let about =
            Description { variant, name: "many", seed: 1, experiment, vars, duration_s: 1.0, check: None, nodes };
        file.add_service(&about).unwrap();
    }
    let text = lab.run("faultload report many.db --format md").succeeded().stdout;
    assert!((40_000..65_536).contains(&text.chars().count()), "{}", text.len());
    assert_mentions(&text, &["| v30 |", "too long for a comment"]);
    let page = lab.run("faultload report many.db").succeeded().stdout;
    assert_eq!([page.matches("<details class=\"run\"").count(), page.matches("has no pictures").count()], [30, 6]);
}
