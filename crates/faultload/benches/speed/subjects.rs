//! The programs into which the benchmarks inject faults, each sized on this machine to a given run time.

use anyhow::{Context, Result, ensure};
use std::fs::{self, File};
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

/// The names of the programs. The last five were not used in tuning the engine.
pub const NAMES: [&str; 13] = [
    "matmul",
    "quicksort",
    "sieve",
    "crc",
    "gzip",
    "bzip2",
    "xz",
    "sqlite3",
    "mawk",
    "bc",
    "lua5.4",
    "cjpeg",
    "brotli",
];

/// Programs of other kinds, which run for a shorter time. The engine was not tuned on any of them.
pub const FURTHER_NAMES: [&str; 6] = ["heat", "paths", "perl", "queens", "jq", "sed"];

/// A program into which a speed benchmark injects faults, with the command that runs it.
#[derive(Clone)]
pub struct SubjectProgram {
    pub name: &'static str,
    pub command: Vec<String>,
}

/// Generates lines of words and numbers that compress about as well as a log does.
pub fn text(lines: u64) -> String {
    const WORDS: [&str; 8] = ["open", "close", "read", "write", "failed", "retry", "request", "done"];
    let line = |number: u64| {
        let noise = (number * number).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32;
        format!("{number} {} {} id={}\n", WORDS[noise as usize % 8], WORDS[noise as usize / 8 % 8], noise % 100_000)
    };
    (0..lines).map(line).collect()
}

pub fn in_path(name: &str) -> Result<String> {
    Ok(which::which(name).with_context(|| format!("{name} is not installed"))?.display().to_string())
}

/// Compiles a program if its source is in `programs/`, and otherwise does nothing.
pub fn compile(name: &str, directory: &Path) -> Result<()> {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("benches/speed/programs/{name}.c"));
    if source.exists() {
        let built = Command::new("cc").args(["-O2", "-g", "-o"]).arg(directory.join(name)).arg(source).status()?;
        ensure!(built.success(), "cannot compile {name}");
    }
    Ok(())
}

impl SubjectProgram {
    /// Prepares a program's input and command. Its run time is roughly proportional to `work`.
    fn sized(name: &'static str, work: f64, directory: &Path) -> Result<Self> {
        let compiled = |size: f64| vec![directory.join(name).display().to_string(), format!("{:.0}", size.max(1.0))];
        let command = match name {
            "matmul" => compiled((work * 1e7).cbrt()),
            "quicksort" => compiled(work * 1e5),
            "sieve" | "crc" | "paths" | "queens" => compiled(work * 5.0),
            "heat" => compiled(work * 100.0),
            "perl" => {
                let script = format!(
                    r#"$seen{{$_ * $_ % 50021}} += $_ for 1..{:.0}; print "$_ $seen{{$_}}\n" for grep $seen{{$_}}, 0..2000"#,
                    work * 5e4
                );
                vec![in_path(name)?, "-e".into(), script]
            }
            "jq" => {
                let input = directory.join("records.json");
                let record = |line: &str| format!("{:?}\n", Vec::from_iter(line.split(' ')));
                fs::write(&input, String::from_iter(text((work * 2e3) as u64).lines().map(record)))?;
                let filter = r#"select(.[1] == "failed") | {line: .[0] | tonumber, what: .[2]}"#;
                vec![in_path(name)?, "-c".into(), filter.into(), input.display().to_string()]
            }
            "sqlite3" => {
                let sql = format!(
                    "CREATE TABLE t AS SELECT value AS a, hex(value * value % 9973) AS b FROM generate_series(1, {:.0});
                    CREATE INDEX i ON t (b); SELECT b, count(*), sum(a) FROM t GROUP BY b;",
                    work * 1e4
                );
                vec![in_path(name)?, ":memory:".into(), sql]
            }
            "bc" => {
                let input = directory.join("pi.bc");
                fs::write(
                    &input,
                    format!("for (i = 0; i < {:.0}; i++) {{ scale = 100 + i % 50; 4 * a(1) }}\nquit\n", work * 20.0),
                )?;
                vec![in_path(name)?, "-lq".into(), input.display().to_string()]
            }
            "lua5.4" => {
                let script = format!(
                    "local t = {{}} for i = 1, {:.0} do t[i] = tostring(i * i % 99991) end
                    table.sort(t) for i = 1, #t, 100 do print(t[i]) end",
                    work * 1e4
                );
                vec![in_path(name)?, "-e".into(), script]
            }
            "cjpeg" => {
                let (input, rows) = (directory.join("picture.ppm"), (work * 100.0) as u64 + 1);
                let pixels = (0..rows * 3 * 2048).map(|at| (at % 6144 / 9 + at / 6144 + at * at % 13) as u8);
                fs::write(&input, Vec::from_iter(format!("P6 2048 {rows} 255\n").bytes().chain(pixels)))?;
                vec![in_path(name)?, "-progressive".into(), input.display().to_string()]
            }
            _ => {
                let input = directory.join(format!("{name}.txt"));
                fs::write(&input, text((work * 5e3) as u64))?;
                let option = match name {
                    "sed" => r"s/^.*\(r[a-z]*\) \([a-z]*\).*/\2/",
                    "mawk" => "{ n[$2 $3]++; sum[$2 $3] += substr($4, 4) } END { for (k in n) print k, sum[k] / n[k] }",
                    _ => "-c",
                };
                vec![in_path(name)?, option.into(), input.display().to_string()]
            }
        };
        Ok(Self { name, command })
    }

    /// Prepares a program, and adjusts its input until it runs for about `run_time`.
    pub fn new(name: &'static str, run_time: Duration, directory: &Path) -> Result<Self> {
        compile(name, directory)?;
        let mut work = 1.0;
        // Beyond 100 ms, the run time is assumed to grow linearly.
        let probed = run_time.min(Duration::from_millis(100));
        for _ in 0..5 {
            work *= probed.div_duration_f64(Self::sized(name, work, directory)?.native_time(directory)?).min(10.0);
        }
        Self::sized(name, work * run_time.div_duration_f64(probed), directory)
    }

    /// Returns the median time of seven runs without faultload.
    pub fn native_time(&self, directory: &Path) -> Result<Duration> {
        let run = |_| {
            let output = File::create(directory.join("output"))?;
            let start = Instant::now();
            let status = Command::new(&self.command[0])
                .args(&self.command[1..])
                .current_dir(directory)
                .stdout(output)
                .status()?;
            ensure!(status.success(), "{} fails", self.name);
            Ok(start.elapsed())
        };
        let mut times = (0..7).map(run).collect::<Result<Vec<_>>>()?;
        times.sort();
        Ok(times[times.len() / 2])
    }
}
