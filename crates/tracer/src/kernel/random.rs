//! `getrandom` and the random devices, which give the same bytes in every run and under every seed.

use super::{SyscallDisposition, SyscallHandlerContext, filter, paths};
use anyhow::Result;
use libc::{SYS_read, SYS_readv};
use std::path::Path;

pub(super) fn is_random_device(name: &Path) -> bool {
    name == "/dev/urandom" || name == "/dev/random"
}

impl SyscallHandlerContext<'_> {
    fn fill_random(&mut self, address: u64, length: u64) -> Result<i64> {
        let bytes = self.kernel.random.next_bytes(length);
        self.write_bytes(address, &bytes).map(|()| bytes.len() as i64)
    }

    pub(super) fn handle_getrandom(&mut self) -> Result<i64> {
        self.fill_random(self.arguments[0], self.arguments[1])
    }

    /// Makes reads stop for the tracer from now on, once the process has opened a random device.
    pub(super) fn trace_reads(&mut self) -> Result<()> {
        if !std::mem::replace(&mut self.kernel.random.tracing_reads, true) {
            // `pread` stays untraced: it is useless on a device, and databases make many such calls.
            let calls = [SYS_read, SYS_readv];
            match self.is_timed() {
                true => self.tracee.add_filter(&filter::tracing(&calls))?,
                false => self.kernel.trace_calls(calls.into()),
            }
        }
        Ok(())
    }

    pub(super) fn handle_read(&mut self) -> Result<SyscallDisposition> {
        let [fd, buffer, length, ..] = self.arguments;
        let is_random = || paths::fd_path(self.tracee.pid(), fd as i32).is_ok_and(|name| is_random_device(&name));
        if !(self.kernel.random.tracing_reads && is_random()) {
            return self.handle_transfer();
        }
        let [address, length] = if self.number == SYS_readv { self.read_words(buffer)? } else { [buffer, length] };
        self.fill_random(address, length).map(SyscallDisposition::Returns)
    }
}
