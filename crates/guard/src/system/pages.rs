//! Data on pages of its own, which are write-protected from its check to its use.

use super::check_errno;
use crate::checks::call_opaque;
use crate::handling::{Detected, detected};
use libc::{PROT_READ, PROT_WRITE, c_void};
use std::io;
use std::ops::{Deref, DerefMut};
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

const PAGE_SIZE: usize = 4096;

/// The start and the end of what is locked, by which a signal is credited. More are locked just as well.
static LOCKED_RANGES: [[AtomicUsize; 2]; 64] = [const { [const { AtomicUsize::new(0) }; 2] }; 64];

pub fn is_locked(address: usize) -> bool {
    LOCKED_RANGES.iter().any(|[start, end]| (start.load(Relaxed)..end.load(Relaxed)).contains(&address))
}

fn unregister_locked_range(pages: *mut c_void) {
    for [start, end] in LOCKED_RANGES.iter().filter(|[start, _]| start.load(Relaxed) == pages.addr()) {
        end.store(0, Relaxed);
        start.store(0, Relaxed);
    }
}

/// Zeroed.
pub fn map(size: usize) -> io::Result<NonNull<c_void>> {
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
    // SAFETY: a new mapping, at an address of the kernel's choice, disturbs no other.
    let pages = unsafe { libc::mmap(ptr::null_mut(), size.max(1), PROT_READ | PROT_WRITE, flags, -1, 0) };
    NonNull::new(pages).filter(|_| pages != libc::MAP_FAILED).ok_or_else(io::Error::last_os_error)
}

/// # Safety
/// The pages are from [`map`], with this size, and are not used again.
pub unsafe fn unmap(pages: *mut c_void, size: usize) {
    unregister_locked_range(pages);
    // SAFETY: as the caller promises.
    unsafe { libc::munmap(pages, size.max(1)) };
}

/// # Safety
/// The pages are from [`map`], with this size.
pub unsafe fn set_locked(pages: *mut c_void, size: usize, locked: bool) -> io::Result<()> {
    // SAFETY: they hold nothing but the caller's data.
    check_errno(unsafe {
        libc::mprotect(pages, size.max(1), if locked { PROT_READ } else { PROT_READ | PROT_WRITE })
    })?;
    unregister_locked_range(pages);
    let claim = |[start, _]: &&[AtomicUsize; 2]| start.compare_exchange(0, pages.addr(), Relaxed, Relaxed).is_ok();
    if let Some([_, end]) = LOCKED_RANGES.iter().filter(|_| locked).find(claim) {
        end.store(pages.addr() + size.next_multiple_of(PAGE_SIZE), Relaxed);
    }
    Ok(())
}

/// Goes through the kernel, so that a bad address is just an error. `rights` are those of a page that is not writable.
pub fn flip(address: usize, bit: u8, protection: Option<libc::c_int>) -> io::Result<()> {
    let (process, mut byte) = (std::process::id() as libc::pid_t, 0u8);
    let page = ptr::with_exposed_provenance_mut(address & !(PAGE_SIZE - 1));
    let remote = libc::iovec { iov_base: ptr::with_exposed_provenance_mut(address), iov_len: 1 };
    let local = |byte: &mut u8| libc::iovec { iov_base: ptr::from_mut(byte).cast(), iov_len: 1 };
    let check_count = |count| if count == 1 { Ok(()) } else { Err(io::Error::last_os_error()) };
    // SAFETY: the page keeps every right that it had.
    let allow = |more| {
        protection
            .map_or(Ok(()), |protection| check_errno(unsafe { libc::mprotect(page, PAGE_SIZE, protection | more) }))
    };
    // SAFETY: it writes only to `byte`.
    check_count(unsafe { libc::process_vm_readv(process, &local(&mut byte), 1, &remote, 1, 0) })?;
    byte ^= 1 << bit;
    allow(PROT_WRITE)?;
    // SAFETY: this is the fault that the experiment asks for, and like a real one it can break any invariant.
    let written = check_count(unsafe { libc::process_vm_writev(process, &local(&mut byte), 1, &remote, 1, 0) });
    // The fault has landed or not, whatever comes of this.
    let _ = allow(0);
    written
}

/// A value that can be locked. It is `Copy`, so that it owns no memory which the lock would miss.
pub struct Protected<T: Copy>(NonNull<T>);

// SAFETY: it owns its value, as a `Box` does.
unsafe impl<T: Copy + Send> Send for Protected<T> {}
// SAFETY: a shared reference gives only a shared one to the value.
unsafe impl<T: Copy + Sync> Sync for Protected<T> {}

/// While it lasts, a stray write to the value is a `SIGSEGV`.
pub struct Locked<'a, T: Copy>(&'a mut Protected<T>);

impl<T: Copy> Protected<T> {
    pub fn new(value: T) -> io::Result<Self> {
        const { assert!(align_of::<T>() <= PAGE_SIZE) };
        let pointer = map(size_of::<T>())?.cast();
        // SAFETY: the pages are new, large enough and aligned.
        unsafe { pointer.write(value) };
        Ok(Self(pointer))
    }

    pub fn lock(&mut self) -> io::Result<Locked<'_, T>> {
        // SAFETY: the pages are this value's own, and the borrow keeps safe code from writing to them.
        unsafe { set_locked(self.0.as_ptr().cast(), size_of::<T>(), true) }.map(|()| Locked(self))
    }

    /// Like [`twice`](crate::twice), but the first result is locked before the second is begun, so that nothing can
    /// change it between its check and its use.
    pub fn twice<I: ?Sized>(&mut self, what: &str, input: &I, work: impl Fn(&I) -> T) -> Result<Locked<'_, T>, Detected>
    where
        T: PartialEq,
    {
        **self = call_opaque(input, &work);
        let first = self.lock().map_err(|error| detected("write-protection", error))?;
        if call_opaque(input, &work) == *first { Ok(first) } else { Err(detected("re-execution", what)) }
    }
}

impl<T: Copy> Deref for Protected<T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: `new` has written the value, and it stays readable until the drop.
        unsafe { self.0.as_ref() }
    }
}

impl<T: Copy> DerefMut for Protected<T> {
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: as above, and the borrow is unique. If a lock was leaked, a write is a signal and harms nothing.
        unsafe { self.0.as_mut() }
    }
}

impl<T: Copy> Drop for Protected<T> {
    fn drop(&mut self) {
        // SAFETY: the pages are from `new`, and this is their last use.
        unsafe { unmap(self.0.as_ptr().cast(), size_of::<T>()) }
    }
}

impl<T: Copy> Deref for Locked<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0
    }
}

impl<T: Copy> Drop for Locked<'_, T> {
    fn drop(&mut self) {
        // SAFETY: the pages are the value's own. If they stay locked, the next write tells.
        let _ = unsafe { set_locked(self.0.0.as_ptr().cast(), size_of::<T>(), false) };
    }
}
