//! Which faults are one finding, the line with which a finding leads, and the calls that a sweep samples.

use crate::support::{TestEnvironment, TestResultsFile, assert_contains_all, skip_without};
use std::fs;

const SWEEP: &str = "--model syscall --errors ENOSPC --persistence transient";

/// Builds `unchecked_saves.c` in the working directory, after some more lines at its top.
fn build_saves(env: &TestEnvironment, first_lines: &str, flags: &str) {
    let source = fs::read_to_string(TestEnvironment::program_source("unchecked_saves.c")).unwrap();
    env.write("saves.c", first_lines.to_owned() + &source);
    env.run(&format!("cc {flags} saves.c -o saves")).assert_success();
}

fn sites(campaign: &TestResultsFile) -> Vec<String> {
    let findings = campaign.query("SELECT site FROM findings ORDER BY site");
    findings.iter().map(|finding| finding["site"].as_str().unwrap().into()).collect()
}

#[test]
fn each_unchecked_place_is_one_finding_whose_site_survives_moves_rebuilds_and_modes() {
    let env = TestEnvironment::new();
    let opened_by_helper = |line| format!("saves.c: {line} > saves.c: create: FILE *out = fopen(path, \"w\");");
    let expected = [
        "saves.c: main: FILE *summary = fopen(\"summary\", \"w\");".into(),
        "saves.c: main: make_link(\"current\");".into(),
        "saves.c: main: make_link(\"previous\");".into(),
        opened_by_helper("save_index_and_log: FILE *index = create(\"index\");"),
        opened_by_helper("save_index_and_log: FILE *log = create(\"log\");"),
        opened_by_helper("save_table: FILE *table = create(path);"),
    ];
    build_saves(&env, "", "-g");
    let campaign = env.inject(&format!("{SWEEP} -- ./saves"));
    assert_eq!(sites(&campaign), expected);
    campaign.assert_implies("path = 'summary'", "function = 'main' AND file LIKE '%/saves.c' AND line = 45");
    campaign.assert_some("function = 'write_rows' AND backtrace LIKE '%write_rows (%save_table (%main (%'");

    build_saves(&env, "int unrelated(int number) {\n    return number + 1;\n}\n", "-g -O2");
    assert_eq!(sites(&env.inject(&format!("{SWEEP} -- sh -c './saves && true'"))), expected);
}

#[test]
fn an_input_and_an_output_that_one_line_opens_are_two_findings() {
    let env = TestEnvironment::new();
    env.write(
        "copy.c",
        r#"#include <stdio.h>
        int main(void) {
            FILE *in = fopen("copy.c", "r"), *out = fopen("out", "w");
            for (int byte; (byte = getc(in)) != EOF;) putc(byte, out);
            fclose(out);
        }"#,
    );
    env.run("cc -g copy.c -o copy").assert_success();
    let campaign =
        env.inject("--model syscall --calls read,write,close --errors EIO --persistence transient -- ./copy");
    assert_eq!(campaign.query_column("SELECT call || ':' || line FROM findings ORDER BY line"), "read:4 write:5");
}

#[test]
fn a_stripped_program_leads_with_its_own_frame_and_keeps_its_bugs_apart() {
    let env = TestEnvironment::new();
    build_saves(&env, "", "-s");
    let campaign = env.inject(&format!("{SWEEP} --calls write,close -- ./saves"));
    campaign.assert_implies("path != 'summary'", "object LIKE '%/saves' AND file ISNULL");
    let before = sites(&campaign);
    assert_eq!(before, ["saves: write(a)", "saves: write(index)", "saves: write(log)", "saves: write(summary)"]);
    build_saves(&env, "int unrelated(int number) {\n    return number + 1;\n}\n", "-s");
    assert_eq!(sites(&env.inject(&format!("{SWEEP} --calls write,close -- ./saves"))), before);
}

#[test]
fn a_stripped_program_that_drops_all_errors_in_one_place_has_one_finding() {
    let env = TestEnvironment::new();
    env.write(
        "quiet.c",
        r#"#include <fcntl.h>
        #include <stdio.h>
        #include <sys/stat.h>
        #include <unistd.h>
        static int save(void) {
            int fd = access("in", R_OK) ? -1 : creat("new", 0600);
            return fd < 0 || write(fd, "x", 1) != 1 || close(fd) || chmod("new", 0644) || rename("new", "out");
        }
        int main(void) {
            if (save()) remove("new");
            if (symlink("out", "link")) return 0;
        }"#,
    );
    env.run("touch in && cc -s quiet.c -o quiet").assert_success();
    let campaign = env.inject("--model syscall --errors EIO --persistence transient -- ./quiet");
    assert_eq!(campaign.query_number("SELECT count(DISTINCT site) FROM injections WHERE severity = 'high'"), 5.0);
    assert_eq!(sites(&campaign), ["quiet: access(in)", "quiet: symlink(link)"]);
}

#[test]
fn each_unchecked_call_of_a_library_is_one_finding_whichever_of_its_files_fails() {
    let env = TestEnvironment::new();
    env.write(
        "store.c",
        r#"#include <fcntl.h>
        #include <unistd.h>
        static int data;
        int store_open(void) { return (data = creat("data", 0644)) < 0; }
        int store_put(const char *key) {
            int journal = creat("journal", 0644);
            return journal < 0 || write(journal, key, 1) != 1 || write(data, key, 1) != 1;
        }"#,
    );
    env.write(
        "app.c",
        r#"int store_open(void), store_put(const char *);
        static void fill(void) {
            store_put("a");
            store_put("b");
        }
        int main(void) {
            if (store_open()) return 1;
            fill();
        }"#,
    );
    env.run("mkdir vendor && cc -shared -fPIC store.c -o vendor/libstore.so").assert_success();
    for flags in ["-g", "-s"] {
        env.run(&format!("cc {flags} app.c $PWD/vendor/libstore.so -o app")).assert_success();
        let campaign = env.inject(&format!("{SWEEP} -- ./app"));
        assert_eq!(campaign.query_column("SELECT faults FROM findings"), "3 3", "{flags}");
    }
}

#[test]
fn a_sampled_sweep_reaches_every_file_of_a_call_site_and_says_what_it_left_out() {
    let env = TestEnvironment::new();
    env.write(
        "many.c",
        r#"#include <fcntl.h>
        #include <stdio.h>
        #include <unistd.h>
        int main(void) {
            for (int file = 0; file < 40; file++) {
                char name[16];
                sprintf(name, "o%d", file);
                int fd = creat(name, 0644);
                for (int byte = 0; byte < 30; byte++)
                    if (write(fd, "x", 1) != 1 && file != 20) return 1;
            }
        }"#,
    );
    env.run("cc -g many.c -o many").assert_success();
    let summary = env.run(&format!("faultload inject --out ../results/r.db {SWEEP} --calls write -- ./many"));
    assert_contains_all(&summary.assert_success().stdout, &["sampled 45 of 1200 calls (3.7%)", "40 of 40 call sites"]);
    let campaign = env.results("../results/r.db");
    assert_eq!(campaign.query_number("SELECT count(DISTINCT path) FROM injections"), 40.0);
    campaign.assert_each("findings", "path = 'o20' AND line = 10");
}

#[test]
fn python_functions_are_told_apart_and_their_files_come_before_the_interpreters_start_up() {
    if skip_without("/usr/bin/python3") {
        return;
    }
    let env = TestEnvironment::new();
    let saver = |name| {
        format!("def save_{name}():\n  try:\n    with open('{name}', 'w') as f: f.write('x')\n  except OSError: pass\n")
    };
    env.write("two.py", format!("import json\n{}{}save_a()\nsave_b()\n", saver("a"), saver("b")));
    let options = "--model syscall --calls open,write --errors EIO --persistence transient";
    let campaign = env.inject(&format!("{options} -n 4 -- /usr/bin/python3 two.py"));
    campaign.assert_all("path IN ('a', 'b')");
    assert_eq!(
        campaign.query_column("SELECT function || ':' || line FROM findings ORDER BY line"),
        "save_a:4 save_b:8"
    );
    campaign.assert_each("about", "notes LIKE '%sweep sampled 4 of % calls%'");
    env.inject(&format!("{options} --in save_b -- /usr/bin/python3 two.py")).assert_all("path = 'b'");
}

#[test]
fn a_standard_module_that_python_runs_has_its_own_lines_and_one_finding_for_all_files() {
    if !skip_without("/usr/bin/python3") {
        let env = TestEnvironment::new();
        env.run("mkdir d && touch d/a d/b").assert_success();
        let sweep = "--model syscall --calls stat --path 'd/?' --errors EIO --persistence permanent";
        let campaign = env.inject(&format!("{sweep} -- /usr/bin/python3 -IS -m zipfile -c o.zip d"));
        assert_eq!(campaign.query_number("SELECT count(DISTINCT path) FROM injections WHERE severity = 'high'"), 2.0);
        assert_eq!(campaign.summary()["high"], 1);
        campaign.assert_each("findings", "function LIKE '%addToZip' AND file LIKE '%/zipfile%'");
    }
}

#[test]
fn pythons_reading_of_its_own_script_is_faulted_only_on_request() {
    if !skip_without("/usr/bin/python3") {
        let env = TestEnvironment::new();
        env.write("hello.py", "print('hello')\n");
        let sweep = "--model syscall --calls read,open --path hello.py --errors EIO --persistence permanent";
        env.inject(&format!("{sweep} -- /usr/bin/python3 -IS hello.py"))
            .assert_all("call = 'openat' AND severity ISNULL");
        let with_loader = env.inject(&format!("{sweep} --loader -- /usr/bin/python3 -IS hello.py"));
        with_loader.assert_each("findings", "severity = 'high' AND site LIKE 'python3%: hello.py'");
    }
}

#[test]
fn the_in_option_takes_inlined_functions_templates_and_the_typed_name_of_a_program() {
    let env = TestEnvironment::new();
    env.write(
        "p.cc",
        r#"#include <cstdio>
        namespace ns {
        template <class T> [[gnu::noinline]] T twice(T x) { return x + x; }
        static long mix(long x) {
            for (int round = 0; round < 100; round++) x = x * 31 + (x >> 7);
            return x;
        }
        }
        int main(int count, char **) { std::printf("%ld\n", ns::mix(ns::twice(count))); }"#,
    );
    env.run("c++ -g -O3 -fwrapv p.cc -o p-1.0 && ln -s p-1.0 typed && ! nm p-1.0 | grep mix").assert_success();
    for name in ["mix", "ns::mix"] {
        env.inject(&format!("-n 10 --in {name} -- ./typed")).assert_all("function = 'mix' AND line BETWEEN 4 AND 7");
    }
    for name in ["ns::twice", "'ns::twice<int>'"] {
        env.inject(&format!("-n 3 --in {name} -- ./typed")).assert_all("function LIKE '%twice<int>%'");
    }
    env.inject("-n 10 --in typed -- ./typed").assert_all("object LIKE '%/p-1.0'");
    env.assert_rejected("faultload inject --model call --calls mix -- ./typed", &["mix has been inlined"]);
}
