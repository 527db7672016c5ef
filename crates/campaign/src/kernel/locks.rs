//! File locks. A run is alone with its files, so it gets every lock, and takes no real one from anybody else.

use super::{Call, refuse};
use anyhow::Result;
use libc::*;
use nix::errno::Errno;

impl Call<'_> {
    pub(super) fn lock(&mut self) -> Result<i64> {
        let [fd, command, lock, ..] = self.arguments;
        self.open_file(fd)?;
        match command as i32 {
            _ if self.number == SYS_flock => {}
            F_SETLK | F_SETLKW | F_OFD_SETLK | F_OFD_SETLKW => drop(self.words::<4>(lock)?),
            F_GETLK | F_OFD_GETLK => self.put(lock, &(F_UNLCK as i16).to_ne_bytes())?,
            _ => return refuse(Errno::EINVAL),
        }
        Ok(0)
    }
}
