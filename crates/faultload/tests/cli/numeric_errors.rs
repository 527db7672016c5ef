//! The size of numeric errors, and `--tolerance` for text, `.npy` files and raw arrays.

use crate::support::{TestEnvironment, assert_contains_all};

/// Builds a program with the numbers 1 and 4, and lists faults that add 2⁻³⁰ to the first, add 2 to the second, make the
/// first infinite, and change nothing.
fn env_with_numbers() -> TestEnvironment {
    let env = TestEnvironment::new();
    env.compile("float_writer.c", "");
    env.write(
        "f.csv",
        "function,fault\nmain,values bit 22\nmain,values+8 bit 51\nmain,values bit 62\nmain,r11 bit 0\n",
    );
    env
}

#[test]
fn each_format_gives_the_same_sizes_and_outcomes() {
    let env = env_with_numbers();
    for (options, format) in [("", ""), ("", "npy"), ("--output-type out=f64", "raw"), ("--output-type double", "raw")]
    {
        for (tolerance, outcomes) in
            [("", "silent silent silent correct"), ("--tolerance 1e-6", "correct silent silent correct")]
        {
            let campaign = env.inject(&format!("--faults f.csv {options} {tolerance} -- ./float_writer {format}"));
            assert_eq!(campaign.query_column("SELECT outcome FROM injections"), outcomes, "{options} {format}");
            campaign.assert_all(
                "CASE id WHEN 1 THEN round(relative_error * (1 << 30), 6) = 1 AND wrong_numbers = 1
                    WHEN 2 THEN absolute_error = 2 AND relative_error = 0.5
                    WHEN 3 THEN relative_error > 1e308
                    ELSE relative_error IS NULL AND wrong_numbers IS NULL END",
            );
        }
    }
}

#[test]
fn a_tolerance_or_a_type_that_cannot_apply_is_never_ignored_silently() {
    let env = env_with_numbers();
    let inject = "faultload inject --faults f.csv --tolerance 1e-6";
    for (options, pieces) in [
        ("", ["--tolerance cannot apply", "--output-type"]),
        ("--output-type result=f64", ["result=f64 applies to no output", ": out"]),
        ("--output-type out=f64+3", ["does not fit out", "16 bytes"]),
        ("--output-type out=real", ["no type real", "f64"]),
    ] {
        env.assert_rejected(&format!("{inject} {options} -- ./float_writer raw"), &pieces);
    }
    let summary = env.run(&format!("{inject} -- ./float_writer raw verbose")).assert_success().stdout;
    assert_contains_all(&summary, &["--tolerance cannot apply", "--output-type"]);
}

#[test]
fn the_new_options_are_keys_of_a_program_file_and_hold_in_shards_and_replays() {
    let env = env_with_numbers();
    let keys = "model = 'skip,reg'\nn = 6\nloader = true\ntolerance = 1e-6\noutput_type = ['out=f64']";
    env.write("p.toml", format!("[program]\ncommand = ['./float_writer', 'raw']\n{keys}\n"));
    env.run("mkdir r && for i in 1 2; do faultload run p.toml --shard $i/2 --out r/$i.db || exit; done")
        .assert_success();
    env.run("faultload merge --out r/all.db r/1.db r/2.db").assert_success();
    let merged = env.results("r/all.db");
    assert_eq!(merged.count("1"), 6);
    let row = &merged.rows_where("model = 'skip'")[0];
    let replayed = merged.replay(&row["id"]);
    assert_eq!([&replayed["fault"], &replayed["outcome"]], [&row["fault"], &row["outcome"]]);
}
