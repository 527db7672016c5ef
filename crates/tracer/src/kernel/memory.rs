//! System calls that change memory mappings. They must leave faultload's own pages alone, and the translator must be
//! told of them.

use super::syscall::fail_with;
use super::{SyscallDisposition, SyscallHandlerContext, paths};
use anyhow::Result;
use libc::*;
use linux::tracee::TOOL_AREA;
use nix::errno::Errno;
use std::ops::Range;

fn span(start: u64, length: u64) -> Range<u64> {
    start..start.saturating_add(length)
}

impl SyscallHandlerContext<'_> {
    #[expect(non_upper_case_globals, reason = "the names of system calls")]
    pub(super) fn handle_mapping_change(&mut self) -> Result<SyscallDisposition> {
        let [address, length, third, flags, fifth, _] = self.arguments;
        let touched = match self.number {
            SYS_mmap if flags as i32 & MAP_FIXED == 0 => [0..0, 0..0],
            SYS_mremap if flags as i32 & MREMAP_FIXED != 0 => [span(address, length), span(fifth, third)],
            _ => [span(address, length), 0..0],
        };
        if touched.iter().any(|range| range.start < TOOL_AREA.end && TOOL_AREA.start < range.end) {
            return fail_with(Errno::EINVAL);
        }
        // A program that relies on this to notice a fork has another way if the kernel is too old for it.
        if self.number == SYS_madvise && third as i32 == MADV_WIPEONFORK {
            return fail_with(Errno::EINVAL);
        }
        // Other advice has no visible effect, or depends on the machine's load, or changes what a fork inherits.
        if self.number == SYS_madvise && third as i32 != MADV_DONTNEED {
            return Ok(SyscallDisposition::Returns(0));
        }
        let value = self.execute()?;
        let executable = matches!(self.number, SYS_mmap | SYS_mprotect) && third as i32 & PROT_EXEC != 0;
        let range = match self.number {
            SYS_mmap if value < 0 => 0..0,
            SYS_mmap => span(value as u64, length),
            _ => span(address, length),
        };
        if let Some(access_log) = self.access_log.as_mut().filter(|_| self.number == SYS_mmap && executable) {
            access_log.objects.extend(paths::fd_path(self.tracee.pid(), fifth as i32));
        }
        Ok(SyscallDisposition::Remapped { value, range, executable })
    }

    /// Answers `mincore` as if every page were resident, since the truth depends on the machine's load.
    pub(super) fn handle_mincore(&mut self) -> Result<i64> {
        let [_, length, pages, ..] = self.arguments;
        self.remote_syscall(SYS_mincore, &{ self.arguments })?;
        self.write_bytes(pages, &vec![1; length.div_ceil(linux::PAGE_SIZE) as usize]).map(|()| 0)
    }
}
