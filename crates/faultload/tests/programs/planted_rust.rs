//! Bugs in error paths, each with a mended twin: planted_rust NAME [mended]. A comment marks the line of each finding.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, BufWriter, Result, Write};
use std::path::Path;

const TEXT: &[u8] = b"one line of the report\n";

/// Dropping a file ignores the error of `close`, so a careful program syncs it first.
fn save(path: &str, content: &[u8]) -> Result<()> {
    let mut file = File::create(path)?;
    file.write_all(content)?;
    file.sync_all()
}

fn flush_on_drop(mended: bool) -> Result<()> {
    let mut out = BufWriter::new(File::create("out")?);
    out.write_all(TEXT)?;
    if mended {
        out.into_inner()?.sync_all()?;
    }
    Ok(())
} // bug: flush_on_drop

fn short_write(mended: bool) -> Result<()> {
    let mut out = File::create("out")?;
    if mended {
        out.write_all(TEXT)?;
    } else {
        let _count = out.write(TEXT)?; // bug: short_write
    }
    out.sync_all()
}

fn default_on_error(mended: bool) -> Result<()> {
    let old = match mended {
        true => fs::read("kept")?,
        false => fs::read("kept").unwrap_or_default(), // bug: default_on_error
    };
    save("draft", &[&old, TEXT].concat())?;
    fs::rename("draft", "kept")
}

fn lines_until_error(mended: bool) -> Result<()> {
    let lines = BufReader::new(File::open("in")?).lines();
    let count = match mended {
        true => lines.collect::<Result<Vec<_>>>()?.len(),
        false => lines.map_while(Result::ok).count(), // bug: lines_until_error
    };
    save("out", count.to_string().as_bytes())
}

fn publish(content: &[u8]) -> Result<()> {
    let mut draft = File::create("draft")?; // bug: discarded_result
    draft.write_all(content)?;
    draft.sync_all()?;
    fs::rename("draft", "kept")
}

fn discarded_result(mended: bool) -> Result<()> {
    if !mended {
        let _ = publish(TEXT);
        return Ok(());
    }
    // The message keeps the optimiser from merging the two calls into one that has no line.
    println!("publishing");
    publish(TEXT)
}

fn error_as_absent(mended: bool) -> Result<()> {
    let is_present = match mended {
        true => Path::new("kept").try_exists()?,
        false => Path::new("kept").exists(), // bug: error_as_absent
    };
    if is_present { Ok(()) } else { save("kept", b"defaults\n") }
}

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().collect();
    let subject = match arguments[1].as_str() {
        "flush_on_drop" => flush_on_drop,
        "short_write" => short_write,
        "default_on_error" => default_on_error,
        "lines_until_error" => lines_until_error,
        "discarded_result" => discarded_result,
        "error_as_absent" => error_as_absent,
        other => panic!("no subject {other}"),
    };
    subject(arguments.len() > 2)
}
