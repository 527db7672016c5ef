//! The guard's log, which goes to stderr. Signal handlers write to it too, so nothing here allocates or waits for a
//! lock.

use crate::system;
use std::fmt::{self, Write};
use std::sync::Mutex;

const MAX_LINE_BYTES: usize = 256;
const MAX_NAME_BYTES: usize = 64;

/// A text buffer of fixed capacity that needs no allocation.
struct FixedTextBuffer<const SIZE: usize> {
    bytes: [u8; SIZE],
    length: usize,
}

impl<const SIZE: usize> FixedTextBuffer<SIZE> {
    const EMPTY: Self = Self { bytes: [0; SIZE], length: 0 };

    fn push(&mut self, bytes: &[u8]) {
        self.bytes[self.length..][..bytes.len()].copy_from_slice(bytes);
        self.length += bytes.len();
    }

    fn bytes(&self) -> &[u8] {
        &self.bytes[..self.length]
    }
}

/// One line of the log that faultload reads from the program's stderr. Text that does not fit is cut off.
pub struct GuardLogLine(FixedTextBuffer<MAX_LINE_BYTES>);

impl Write for GuardLogLine {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        for letter in text.chars().map(|letter| if letter.is_control() { ' ' } else { letter }) {
            if self.0.length + letter.len_utf8() >= MAX_LINE_BYTES {
                return Err(fmt::Error);
            }
            self.0.push(letter.encode_utf8(&mut [0; 4]).as_bytes());
        }
        Ok(())
    }
}

/// The name of a mark or mechanism as it is logged: never empty, limited in length, and without the colon that would
/// end it.
pub struct SanitizedMarkName<'a>(pub &'a str);

impl fmt::Display for SanitizedMarkName<'_> {
    fn fmt(&self, output: &mut fmt::Formatter) -> fmt::Result {
        let name = if self.0.is_empty() { "unnamed" } else { &self.0[..self.0.floor_char_boundary(MAX_NAME_BYTES)] };
        name.chars().try_for_each(|letter| output.write_char(if letter == ':' { '.' } else { letter }))
    }
}

/// Log lines that are held back until the next flush.
struct DeferredLogBuffer {
    text: FixedTextBuffer<{ 64 * MAX_LINE_BYTES }>,
    /// The process that logged the lines. A forked child discards those that it inherited, since its parent writes
    /// them.
    pid: u32,
}

static DEFERRED_LOG: Mutex<DeferredLogBuffer> = Mutex::new(DeferredLogBuffer { text: FixedTextBuffer::EMPTY, pid: 0 });

impl DeferredLogBuffer {
    fn flush(&mut self) {
        if self.text.length > 0 && self.pid == std::process::id() {
            system::write_stderr(self.text.bytes());
        }
        self.text.length = 0;
    }
}

impl GuardLogLine {
    pub fn new(event: &str, name: &str, detail: fmt::Arguments) -> Self {
        let mut line = Self(FixedTextBuffer::EMPTY);
        // The only possible error is that the end of the text was cut off.
        let _ = write!(line, "faultload-guard: {event} {}: {detail}", SanitizedMarkName(name));
        line.0.push(b"\n");
        line
    }

    /// Writes the line in one system call, so that the lines of several threads do not mix.
    pub fn emit(&self) {
        system::write_stderr(self.0.bytes());
    }

    /// Keeps the line for the next flush, or writes it at once if another thread is using the buffer.
    pub fn defer(&self) {
        let Ok(mut deferred) = DEFERRED_LOG.try_lock() else { return self.emit() };
        if deferred.pid != std::process::id() || deferred.text.length + self.0.length > deferred.text.bytes.len() {
            deferred.flush();
            deferred.pid = std::process::id();
        }
        deferred.text.push(self.0.bytes());
    }
}

/// Writes the reports that [`Handling::GoOn`](crate::Handling::GoOn) has deferred. A normal exit does so too.
pub fn flush() {
    if let Ok(mut deferred) = DEFERRED_LOG.try_lock() {
        deferred.flush();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn any_name_and_detail_make_one_line_whose_name_can_be_read(name in "[a:\né€ ]{0,90}", detail in "[a:\n€]{0,300}") {
            let line = GuardLogLine::new("mark", &name, format_args!("{detail}"));
            let text = std::str::from_utf8(line.0.bytes()).unwrap();
            prop_assert_eq!(text.find('\n'), Some(text.len() - 1));
            let (read, _) = text.strip_prefix("faultload-guard: mark ").unwrap().split_once(':').unwrap();
            prop_assert!((1..=64).contains(&read.len()));
            prop_assert!(name.is_empty() || name.replace(':', ".").replace('\n', " ").starts_with(read));
        }
    }
}
