//! The docs are run and checked against the product.

use crate::support::{TestEnvironment, assert_contains_all, skip_without};
use std::fs;
use std::path::{Path, PathBuf};

fn page(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../docs").join(name)
}

/// Saves each block that begins with its name in a comment, and runs each line after a `$`. Gives what they print.
fn follow(name: &str) -> String {
    let (env, text, mut said) = (TestEnvironment::new(), fs::read_to_string(page(name)).unwrap(), String::new());
    for (language, block) in text.split("```").skip(1).step_by(2).filter_map(|block| block.split_once('\n')) {
        if language != "console" {
            env.write(block.split_whitespace().nth(1).unwrap(), block);
        }
        let mut commands = block.strip_prefix("$ ").into_iter().flat_map(|block| block.split("\n$ ")).peekable();
        while let Some(command) = commands.next() {
            let shown = commands.next_if(|next| next.starts_with("echo $?"));
            let status = shown.map_or(0, |shown| shown["echo $?".len()..].trim().parse().unwrap());
            said += &env.run(command.lines().next().unwrap()).assert_exit_code(status).stdout;
        }
    }
    said
}

#[test]
fn the_tutorial_for_a_program_finds_what_it_says() {
    let findings = ["silent: read(prices)", "silent: write(sum)", "3 high, 0 medium", "damaged: openat(prices)"];
    assert_contains_all(
        &follow("tutorial-program.md"),
        &[&findings[..], &["hasty.c:9", "hasty.c:11", "careful.c:8", "at careful.c:10 can reach the disk before"]]
            .concat(),
    );
}

#[test]
fn the_tutorial_for_a_service_runs() {
    if !skip_without("redis-server") {
        assert_contains_all(&follow("tutorial-service.md"), &["kill of db-1", "lost writes    0 that", "logged"]);
    }
}

#[test]
fn the_catalogue_has_every_model_and_every_kind() {
    let catalogue = fs::read_to_string(page("catalogue.md")).unwrap();
    let kinds = experiment::fault_kind_names();
    for name in models::FaultModelName::SELECTABLE.map(|model| model.name()).into_iter().chain(kinds) {
        assert!(catalogue.contains(&format!("`{name}`")), "{name} is missing");
    }
}
