//! Bugs that were planted in the error paths of programs in seven languages. A default sweep must report each as one
//! finding at its marked line, and nothing serious in its mended twin.
//!
//! Sweeps of Go and of interpreters are slow, so only the first bug of those languages is tried unless `EFFORT` is set.

use crate::support::{TestEnvironment, env_number, skip_without};
use std::collections::BTreeMap;
use std::fs;

/// A program in `tests/programs` that runs the bug which its first argument names, and mends it if it has a second.
struct PlantedProgram {
    env: TestEnvironment,
    source: &'static str,
    /// The numbers of the lines that end in the comment `bug: NAME`, by name.
    bugs: BTreeMap<String, Vec<usize>>,
}

impl PlantedProgram {
    fn new(source: &'static str, bug_count: usize) -> Self {
        let env = TestEnvironment::new();
        env.run("seq 12 > in; echo precious > kept; mkdir -p tree/branch/leaf").assert_success();
        let text = fs::read_to_string(TestEnvironment::program_source(source)).unwrap();
        env.write(source, &text);
        let mut bugs = BTreeMap::<_, Vec<_>>::new();
        for (index, line) in text.lines().enumerate() {
            if let Some((_, name)) = line.split_once(" bug: ") {
                bugs.entry(name.into()).or_default().push(index + 1);
            }
        }
        assert_eq!(bugs.len(), bug_count);
        Self { env, source, bugs }
    }

    /// Keeps only one bug, unless `EFFORT` asks for more than the usual.
    fn usually_only(mut self, kept: &str) -> Self {
        assert!(self.bugs.contains_key(kept));
        self.bugs.retain(|name, _| name == kept || env_number("EFFORT") > 1);
        self
    }

    /// Sweeps each bug and its mended twin. `arguments` are those of `inject` up to the name of the bug.
    fn check(&self, arguments: &str) {
        let mut problems = Vec::new();
        for (name, lines) in &self.bugs {
            let sweep = |twin| {
                let campaign = self.env.inject(&format!("--model syscall {arguments} {name} {twin}"));
                campaign.query("SELECT severity, file, line, site, fault FROM findings WHERE severity != 'low'")
            };
            let findings = sweep("");
            let is_at_mark = |finding: &serde_json::Value| {
                finding["file"].as_str().is_some_and(|file| file.ends_with(self.source))
                    && lines.iter().any(|&line| finding["line"] == line)
            };
            if !matches!(&findings[..], [only] if is_at_mark(only)) {
                problems.push(format!("{name} is not one finding at line {lines:?}: {findings:#?}"));
            }
            let findings = sweep("mended");
            if findings.iter().any(|finding| finding["severity"] == "high") {
                problems.push(format!("the mended {name} has a high finding: {findings:#?}"));
            }
        }
        assert!(problems.is_empty(), "{}", problems.join("\n"));
    }
}

#[test]
fn six_bugs_in_c() {
    let program = PlantedProgram::new("planted_c.c", 6);
    program.env.compile(program.source, "-O2");
    program.check("-- ./planted_c");
}

#[test]
fn six_bugs_in_cpp() {
    let program = PlantedProgram::new("planted_cpp.cc", 6);
    program.env.compile(program.source, "-std=c++17");
    program.check("-- ./planted_cpp");
}

#[test]
fn six_bugs_in_rust() {
    let program = PlantedProgram::new("planted_rust.rs", 6);
    program.env.compile(program.source, "-g");
    program.check("-- ./planted_rust");
}

#[test]
fn bugs_in_go_even_if_it_is_stripped() {
    if !skip_without("go") {
        let program = PlantedProgram::new("planted_go.go", 6).usually_only("uncheckedFlush");
        program.env.run("GOCACHE=$PWD/../results/cache go build -ldflags='-s -w' planted_go.go").assert_success();
        program.check("-- ./planted_go");
    }
}

#[test]
fn bugs_in_python() {
    if !skip_without("/usr/bin/python3") {
        let program = PlantedProgram::new("planted_python.py", 6).usually_only("swallowed");
        // The usual run leaves out the interpreter's start-up, which is most of the sweep.
        let limit = if env_number("EFFORT") > 1 { "" } else { "-n 20" };
        program.check(&format!("{limit} -- /usr/bin/python3 planted_python.py"));
    }
}

#[test]
fn bugs_in_java_whether_interpreted_or_compiled() {
    if !skip_without("javac") {
        let program = PlantedProgram::new("Planted.java", 3).usually_only("hotLoop");
        program.env.run("javac -J-XX:TieredStopAtLevel=1 Planted.java").assert_success();
        let options = "--calls write,rename --path out --path draft --errors EIO --persistence transient";
        program.check(&format!("{options} -- java -Xbatch -XX:TieredStopAtLevel=1 -XX:-UsePerfData Planted"));
    }
}

#[test]
fn bugs_in_javascript() {
    if !skip_without("node") {
        let program = PlantedProgram::new("planted_node.js", 2).usually_only("swallowed");
        let options = "--calls write,access,stat --path out --path kept --errors EIO --persistence transient";
        program.check(&format!("{options} -- node planted_node.js"));
    }
}
