//! File locks in exact mode. A run is alone with its files, so it is granted every lock, and never takes a real one
//! from another process.

use super::SyscallHandlerContext;
use super::syscall::fail_with;
use anyhow::Result;
use libc::*;
use nix::errno::Errno;

impl SyscallHandlerContext<'_> {
    pub(super) fn handle_lock(&mut self) -> Result<i64> {
        let [fd, command, lock, ..] = self.arguments;
        self.resolve_fd(fd)?;
        match command as i32 {
            _ if self.number == SYS_flock => {}
            F_SETLK | F_SETLKW | F_OFD_SETLK | F_OFD_SETLKW => drop(self.read_words::<4>(lock)?),
            F_GETLK | F_OFD_GETLK => self.write_bytes(lock, &(F_UNLCK as i16).to_ne_bytes())?,
            _ => return fail_with(Errno::EINVAL),
        }
        Ok(0)
    }
}
