//! Reports on campaigns, whose figures are checked against SQL on the same file.

use crate::browser::{END, ENTER, HOME};
use crate::looks::{MARKUP, browser};
use crate::support::{TestEnvironment, assert_contains_all};
use serde_json::{Value, json};

/// Compiles the program `tally` with its source beside it, and writes its input to the file `numbers`.
fn build_tally(env: &TestEnvironment) {
    std::fs::copy(TestEnvironment::program_source("tally.c"), env.path("tally.c")).unwrap();
    env.run("cc -g -O1 -o tally tally.c && seq 300 > numbers").assert_success();
}

fn total(rows: &Value, column: &str) -> f64 {
    rows.as_array().unwrap().iter().map(|row| row[column].as_f64().unwrap()).sum()
}

#[test]
fn a_campaign_has_its_outcomes_maps_source_lines_and_findings() {
    let Some(browser) = browser() else { return };
    let env = TestEnvironment::new();
    build_tally(&env);
    let results = env.inject("--model reg,mem --in weigh -n 300 --stdin numbers --seed 77 -- ./tally");
    let count = |condition: &str| results.count(&format!("outcome != 'not_injected' AND {condition}")) as f64;
    let run =
        env.run(&format!("faultload report {} --format json", results.file)).assert_success().json()["runs"][0].take();
    for outcome in ["silent", "crash", "correct"] {
        let has_outcome = format!("outcome = '{outcome}'");
        assert_eq!(total(&run["over_time"], outcome), count(&has_outcome));
        assert_eq!(total(&run["memory"], outcome), count(&format!("{has_outcome} AND model = 'mem'")));
        assert_eq!(run["by_model"][1][outcome], count(&format!("{has_outcome} AND model = 'reg'")));
    }
    let hardware = &run["mechanisms"][0];
    assert_eq!(hardware["within"][0]["faults"], count("outcome = 'crash' AND latency <= 10"));
    assert_eq!(total(&run["findings"], "faults"), count("(outcome = 'silent' OR leaked OR damaged)"));

    browser.open_report(&env, &results.file);
    let silent = count("outcome = 'silent'");
    assert_contains_all(
        &browser.text("h1"),
        &[&format!("{silent} of {} faults", count("1")), "most often in the function weigh"],
    );
    assert_contains_all(
        &browser.text("h2"),
        &["Outcomes", "Over the run", "Over memory", "Coverage and latency", "Findings"],
    );
    let dots = "$$('.field .silent').map((it) => it.getAttribute('d').split('M').length - 1).reduce((a, b) => a + b)";
    assert_eq!(browser.value(dots), silent);
    let row = "$$('.source tr').find((it) => it.textContent.includes('sum = sum * 31'))";
    let shade = browser.value(&format!("Number({row}.style.getPropertyValue('--rate'))")).as_f64().unwrap();
    assert!((shade - count("line = 10 AND outcome = 'silent'") / count("line = 10")).abs() < 1e-3, "{shade}");
    assert_contains_all(
        &browser.text("section:last-child"),
        &["--seed 77", "Linux ", " cores", env!("CARGO_PKG_VERSION")],
    );

    let replayed = env.run(browser.text(".card .copyable code").lines().next().unwrap()).assert_success();
    let difference = browser.text(".card .difference");
    assert_contains_all(&replayed.stdout, &["silent", difference.lines().next().unwrap()]);

    browser.tab_to(".chart[data-steps]");
    browser.press(HOME);
    let first = browser.text("output");
    browser.press(END);
    assert!(first.contains(" faults, silent ") && browser.text("output") != first, "{first}");
    browser.tab_to("[data-copy]");
    browser.press(ENTER);
    browser.assert_looks_right("campaign");

    let report = |options| env.run(&format!("faultload report {} {options}", results.file)).assert_success().stdout;
    assert!(report("").contains("sum * 31") && !report("--no-source").contains("sum * 31"));
    env.run("touch -d tomorrow tally.c").assert_success();
    assert!(report("").contains("has changed since") && !report("").contains("sum * 31"));
}

#[test]
fn variants_are_side_by_side_and_markup_in_symbols_source_and_output_stays_text() {
    let Some(browser) = browser() else { return };
    let env = TestEnvironment::new();
    let source = format!(
        "#include <stdio.h>\n#include <unistd.h>\nint main(int count, char **words) {{\n\
         if (write(1, \"done\", 4) < 0) return fputs(words[1], stderr), *words[2] == 'y'; // {MARKUP}\n}}\n"
    );
    env.write("say.c", source);
    env.run("cc -g -o say say.c").assert_success();
    // No compiler would produce a symbol with this name.
    let mut rename = env.command("objcopy");
    assert!(rename.arg("--redefine-sym").arg(format!("main={MARKUP}")).arg("say").status().unwrap().success());
    let quoted = json!(MARKUP);
    let variants = "careful.vars.CHECKS = 'y'";
    env.write(
        "say.toml",
        format!(
            "expect = 'silent = 0'\n[variants]\n{variants}\n{quoted}.vars.CHECKS = 'n'\n\
             [program]\ncommand = ['./say', {quoted}, '$CHECKS']\nmodel = 'syscall'\ncalls = 'write'\nerrors = 'ENOSPC'"
        ),
    );
    env.run("faultload run say.toml --out say.db").assert_exit_code(1);
    browser.open_report(&env, "say.db");
    browser.assert_stays_text(&["h1", ".band .name", ".run h2", ".source", ".card dd", ".stderr", "tbody th"]);
    assert_contains_all(&browser.text("h1"), &["In 2 runs of say", "from 0.0% in “careful”"]);
    assert_eq!(browser.text(".run .badge"), "as expected\nfailed");
    assert_contains_all(&browser.text("details details"), &[variants]);
    browser.assert_looks_right("variants");

    let markdown = env.run("faultload report say.db --format md").assert_success().stdout;
    let mut prose = markdown.split("```").step_by(2);
    assert!(markdown.contains("&lt;img id=planted") && !prose.any(|text| text.contains("<img")), "{markdown}");
}
