//! Write protection: data on pages of its own, which are read-only from its check until its use.

use crate::checks::call_opaque;
use crate::handling::{Detected, detected};
use crate::system::check_errno;
use libc::{PROT_READ, PROT_WRITE, c_void};
use std::io;
use std::ops::{Deref, DerefMut};
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

const PAGE_SIZE: usize = 4096;

/// The start and end of each write-protected range, so that a `SIGSEGV` there is credited to write protection. Ranges
/// beyond the first 64 are protected too, but not credited.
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

/// Maps new zeroed pages of at least `size` bytes.
pub fn map(size: usize) -> io::Result<NonNull<c_void>> {
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
    // SAFETY: a new mapping, at an address of the kernel's choice, disturbs no other.
    let pages = unsafe { libc::mmap(ptr::null_mut(), size.max(1), PROT_READ | PROT_WRITE, flags, -1, 0) };
    NonNull::new(pages).filter(|_| pages != libc::MAP_FAILED).ok_or_else(io::Error::last_os_error)
}

/// # Safety
///
/// The pages must come from [`map`] with this size, and must not be used again.
pub unsafe fn unmap(pages: *mut c_void, size: usize) {
    unregister_locked_range(pages);
    // SAFETY: the caller guarantees that the pages are from `map`, and that nothing uses them afterwards.
    unsafe { libc::munmap(pages, size.max(1)) };
}

/// Makes pages read-only, or writable again.
///
/// # Safety
///
/// The pages must come from [`map`] with this size.
pub unsafe fn set_locked(pages: *mut c_void, size: usize, locked: bool) -> io::Result<()> {
    // SAFETY: the pages hold nothing but the caller's data.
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

/// Flips a bit of the process's own memory. The access goes through the kernel, so a bad address is only an error.
///
/// If the page is read-only, `protection` gives its `mprotect` flags, and it is made writable for the flip.
pub fn flip(address: usize, bit: u8, protection: Option<libc::c_int>) -> io::Result<()> {
    let process = std::process::id() as libc::pid_t;
    let mut byte = 0u8;
    let page = ptr::with_exposed_provenance_mut(address & !(PAGE_SIZE - 1));
    let remote = libc::iovec { iov_base: ptr::with_exposed_provenance_mut(address), iov_len: 1 };
    let local = |byte: &mut u8| libc::iovec { iov_base: ptr::from_mut(byte).cast(), iov_len: 1 };
    let check_count = |count| if count == 1 { Ok(()) } else { Err(io::Error::last_os_error()) };
    let allow = |more| match protection {
        // SAFETY: the page keeps every permission that it had.
        Some(protection) => check_errno(unsafe { libc::mprotect(page, PAGE_SIZE, protection | more) }),
        None => Ok(()),
    };
    // SAFETY: the call writes only to `byte`.
    check_count(unsafe { libc::process_vm_readv(process, &local(&mut byte), 1, &remote, 1, 0) })?;
    byte ^= 1 << bit;
    allow(PROT_WRITE)?;
    // SAFETY: this is the fault that the experiment asks for, and like a real one it can break any invariant.
    let written = check_count(unsafe { libc::process_vm_writev(process, &local(&mut byte), 1, &remote, 1, 0) });
    // Whether the bit was flipped is already settled. A failure here only leaves the page writable.
    let _ = allow(0);
    written
}

/// A value on pages of its own, which can be write-protected. It must be `Copy`, so that it owns no other memory that
/// the protection would miss.
pub struct Protected<T: Copy>(NonNull<T>);

// SAFETY: a `Protected` owns its value, as a `Box` does.
unsafe impl<T: Copy + Send> Send for Protected<T> {}
// SAFETY: a shared reference to a `Protected` gives only a shared reference to its value.
unsafe impl<T: Copy + Sync> Sync for Protected<T> {}

/// A guard that keeps a [`Protected`] value read-only. While it exists, a stray write to the value raises `SIGSEGV`.
pub struct Locked<'a, T: Copy>(&'a mut Protected<T>);

impl<T: Copy> Protected<T> {
    pub fn new(value: T) -> io::Result<Self> {
        const { assert!(align_of::<T>() <= PAGE_SIZE) };
        let pointer = map(size_of::<T>())?.cast();
        // SAFETY: the pages are new, large enough and aligned.
        unsafe { pointer.write(value) };
        Ok(Self(pointer))
    }

    /// Write-protects the value until the returned guard is dropped.
    pub fn lock(&mut self) -> io::Result<Locked<'_, T>> {
        // SAFETY: the pages are this value's own, and the borrow keeps safe code from writing to them.
        unsafe { set_locked(self.0.as_ptr().cast(), size_of::<T>(), true) }.map(|()| Locked(self))
    }

    /// Computes a result twice, as [`twice`](crate::twice) does. The first result is write-protected before the second
    /// computation starts, so that nothing can change it between its check and its use.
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
        // SAFETY: `new` has written the value, and the borrow is unique. If a `Locked` was leaked, a write raises a
        // signal and corrupts nothing.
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
        // SAFETY: the pages are the value's own. If unlocking fails, the next write raises a signal, so the error
        // shows.
        let _ = unsafe { set_locked(self.0.0.as_ptr().cast(), size_of::<T>(), false) };
    }
}
