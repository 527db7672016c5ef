//! Tests that no secret from the environment reaches a results file, a report or the terminal.

use crate::support::{TestEnvironment, assert_contains_all};

const TOKEN: &str = "q7Zk2Vx9Lm4Rt8Wb3Ny6Hc5J";

/// Asserts that neither the results file, nor any report of it, nor `printed` has six characters of the token in a row.
#[track_caller]
fn assert_no_piece_of_token(env: &TestEnvironment, file: &str, printed: &str) {
    let mut texts = vec![String::from_utf8_lossy(&std::fs::read(env.path(file)).unwrap()).into_owned(), printed.into()];
    for format in ["md", "html", "json", "junit"] {
        env.run(&format!("faultload report {file} --format {format} --out ../results/report.{format}"))
            .assert_success();
        texts.push(env.run(&format!("cat ../results/report.{format}; rm ../results/report.{format}")).stdout);
    }
    for text in texts {
        let piece = (0..=TOKEN.len() - 6).map(|start| &TOKEN[start..start + 6]).find(|piece| text.contains(piece));
        assert_eq!(piece, None, "in {:?}", text.lines().find(|line| piece.is_some_and(|piece| line.contains(piece))));
    }
}

#[test]
fn a_fault_that_makes_the_program_print_its_environment_gives_nothing_away() {
    let env = TestEnvironment::new();
    env.write("f", "text");
    let variables = format!("API_TOKEN={TOKEN} PLAIN_NAME=open-sesame");
    let line =
        format!("{variables} faultload inject --model param --calls write --out ../results/r.db -- gzip -v -c f");
    let printed = env.run(&line).assert_success().stdout;
    let campaign = env.results("../results/r.db");
    campaign.assert_some("stderr LIKE '%API_TOKEN=[redacted]%'");
    assert_eq!(campaign.count("stderr LIKE '%sesame%'"), 0);
    assert_no_piece_of_token(&env, "../results/r.db", &printed);
    let leaking = &campaign.rows_where("stderr LIKE '%API_TOKEN%'")[0];
    assert_eq!(campaign.replay(&leaking["id"])["outcome"], leaking["outcome"]);
}

#[test]
fn a_secret_in_the_command_and_the_output_is_left_out_and_the_campaign_still_replays() {
    let env = TestEnvironment::new();
    let inject = "faultload inject --model param --calls write --out ../results/r.db -- echo Bearer-free $API_TOKEN";
    let with_token = |line: &str| env.run(&format!("export API_TOKEN={TOKEN}; {line}")).assert_success();
    let printed = with_token(inject).stdout;
    let campaign = env.results("../results/r.db");
    campaign.assert_each("about", "command LIKE 'echo %[redacted]%'");
    let wrong = &campaign.rows_where("difference LIKE '%differs at byte%'")[0];
    let replayed = with_token(&format!("faultload replay ../results/r.db {}", wrong["id"])).stdout;
    assert_contains_all(&replayed, &["silent"]);
    assert_no_piece_of_token(&env, "../results/r.db", &(printed + &replayed));
    assert_contains_all(&with_token(inject).stderr, &["resuming"]);
    env.assert_rejected("faultload replay ../results/r.db 1", &["API_TOKEN"]);
}

#[test]
fn a_secret_variable_of_a_campaign_file_is_left_out() {
    let env = TestEnvironment::new();
    env.write("c.toml", "vars.PASSWORD = 'unset'\n[program]\ncommand = ['echo', '$PASSWORD']\nn = 5\n");
    let run = format!("faultload run c.toml --set PASSWORD={TOKEN} --out ../results/r.db");
    let printed = env.run(&run).assert_success().stdout;
    assert_no_piece_of_token(&env, "../results/r.db", &printed);
    assert_contains_all(&env.run(&run).assert_success().stderr, &["has 5 of 5"]);
    env.run(&format!("PASSWORD={TOKEN} faultload replay ../results/r.db 1")).assert_success();
}

#[test]
fn the_refusal_of_a_golden_run_gives_nothing_away() {
    let line = format!("API_TOKEN={TOKEN} faultload inject -- sh -c 'echo bad key $API_TOKEN >&2; exit 3'");
    TestEnvironment::new().assert_rejected(&line, &["bad key [redacted]"]);
}
