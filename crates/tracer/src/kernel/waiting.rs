//! System calls that wait for any of several descriptors, in exact mode. The real call is made with a timeout of zero.

use super::blocking::SyscallWait;
use super::{SyscallDisposition, SyscallHandlerContext};
use crate::clock_calls::{MICROSECOND, SECOND, split_seconds};
use anyhow::Result;
use libc::*;
use linux::tracee::SCRATCH;

/// The events that the three sets of `select` stand for.
const SELECT_EVENTS: [i16; 3] = [POLLIN, POLLOUT, POLLPRI];
/// The most descriptors that are read from the sets of `select`, which is more than a run may have open.
const MAX_SELECT_DESCRIPTORS: usize = 1 << 16;
const EPOLL_EVENT_BYTES: usize = size_of::<epoll_event>();

#[expect(non_upper_case_globals, reason = "the names of system calls")]
impl SyscallHandlerContext<'_> {
    pub(super) fn handle_poll(&mut self) -> Result<SyscallDisposition> {
        // A timeout is a number of milliseconds, or else a pointer to seconds and a fraction in this unit.
        let (index, unit) = match self.number {
            SYS_poll => (2, None),
            SYS_epoll_wait | SYS_epoll_pwait => (3, None),
            SYS_ppoll => (2, Some(1)),
            SYS_epoll_pwait2 => (3, Some(1)),
            SYS_pselect6 => (4, Some(1)),
            _ => (4, Some(MICROSECOND)),
        };
        let given = self.arguments[index];
        let deadline = self.deadline(|call| match unit {
            Some(unit) => call.read_timeout(given, unit),
            None => Ok(u64::try_from(given as i32).ok().map(|milliseconds| milliseconds * (SECOND / 1000))),
        })?;
        // These calls tell how much of their timeout is left, and a caller may rely on that to wait for the rest.
        if let (SYS_select | SYS_pselect6 | SYS_ppoll, Some(deadline), Some(unit)) = (self.number, deadline, unit) {
            // Like the kernel, this ignores a timeout in read-only memory.
            let _ = self.write_words(given, &split_seconds(deadline.saturating_sub(self.kernel.time.now), unit));
        }
        let temporary_mask = self.take_mask_argument(index + 1)?;
        let sets = self.read_select_sets()?;
        self.show_pending_signals()?;
        self.write_words(SCRATCH, &[0, 0])?;
        self.arguments[index] = unit.map_or(0, |_| SCRATCH);
        let result = self.execute()?;
        if result > 0 && matches!(self.number, SYS_epoll_wait | SYS_epoll_pwait | SYS_epoll_pwait2) {
            self.sort_epoll_events(result as usize)?;
        }
        if result != 0 || deadline.is_some_and(|deadline| deadline <= self.kernel.time.now) {
            return Ok(SyscallDisposition::Returns(result));
        }
        // `select` has cleared its sets, which the next attempt needs.
        for (address, bytes, _) in &sets {
            self.write_bytes(*address, bytes)?;
        }
        let until = self.descriptors_ready(self.awaited_descriptors(&sets)?);
        Ok(self.wait(SyscallWait { temporary_mask, ..SyscallWait::new(until, deadline) })?.disposition(0))
    }

    /// Returns the signal mask that the call installs, and removes it from the real call, which a signal must not
    /// interrupt.
    fn take_mask_argument(&mut self, index: usize) -> Result<Option<u64>> {
        if !matches!(self.number, SYS_ppoll | SYS_pselect6 | SYS_epoll_pwait | SYS_epoll_pwait2) {
            return Ok(None);
        }
        let mut address = std::mem::take(&mut self.arguments[index]);
        if self.number == SYS_pselect6 && address != 0 {
            [address] = self.read_words(address)?;
        }
        (address != 0).then(|| Ok(self.read_words::<1>(address)?[0])).transpose()
    }

    /// Returns the address, the content and the event of each set of descriptors, if the call is a `select`.
    fn read_select_sets(&self) -> Result<Vec<(u64, Vec<u8>, i16)>> {
        if !matches!(self.number, SYS_select | SYS_pselect6) {
            return Ok(Vec::new());
        }
        let count = (self.arguments[0] as i32).clamp(0, MAX_SELECT_DESCRIPTORS as i32) as usize;
        let given = self.arguments[1..].iter().zip(SELECT_EVENTS).filter(|(address, _)| **address != 0);
        given.map(|(&address, event)| Ok((address, self.read_bytes(address, count.div_ceil(8))?, event))).collect()
    }

    fn awaited_descriptors(&self, select_sets: &[(u64, Vec<u8>, i16)]) -> Result<Vec<(i32, i16)>> {
        let [first, second, ..] = self.arguments;
        Ok(match self.number {
            SYS_poll | SYS_ppoll => {
                let entries = self.read_bytes(first, second as u32 as usize * size_of::<pollfd>())?;
                let decode = |&[a, b, c, d, e, f, _, _]: &[u8; 8]| {
                    (i32::from_ne_bytes([a, b, c, d]), i16::from_ne_bytes([e, f]))
                };
                entries.as_chunks().0.iter().map(decode).filter(|&(descriptor, _)| descriptor >= 0).collect()
            }
            SYS_select | SYS_pselect6 => {
                let mut descriptors = Vec::new();
                for (_, bytes, event) in select_sets {
                    let count = (first as usize).min(8 * bytes.len());
                    let members = (0..count).filter(|descriptor| bytes[descriptor / 8] >> (descriptor % 8) & 1 == 1);
                    descriptors.extend(members.map(|descriptor| (descriptor as i32, *event)));
                }
                descriptors
            }
            _ => vec![(first as i32, POLLIN)],
        })
    }

    /// Sorts the events that an epoll set has returned. Their order depends on the set's history, which a copy lacks.
    fn sort_epoll_events(&mut self, count: usize) -> Result<()> {
        let mut events = self.read_bytes(self.arguments[1], count * EPOLL_EVENT_BYTES)?;
        events.as_chunks_mut::<EPOLL_EVENT_BYTES>().0.sort_unstable();
        self.write_bytes(self.arguments[1], &events)
    }
}
