//! Socket addresses. The network is the sandbox's own, but a path can lead to a service outside.

use super::{Answer, Call, refuse};
use anyhow::Result;
use libc::{AF_UNIX, SYS_bind, SYS_sendmsg, SYS_sendto};
use nix::errno::Errno;

impl Call<'_> {
    #[expect(non_upper_case_globals, reason = "the names of system calls")]
    pub(super) fn use_address(&mut self) -> Result<Answer> {
        let address = match self.number {
            SYS_sendto => self.arguments[4],
            SYS_sendmsg => self.words::<1>(self.arguments[1])?[0],
            _ => self.arguments[1],
        };
        let mut start = [0; 3];
        // An abstract name begins with a zero byte, and belongs to the network namespace.
        if self.tracee.read(address, &mut start).is_ok()
            && matches!(start, [family, 0, 1..=255] if i32::from(family) == AF_UNIX)
        {
            return refuse(if self.number == SYS_bind { Errno::EACCES } else { Errno::ENOENT });
        }
        Ok(Answer::InPlace)
    }
}
