//! The library's C interface, and the generator of its header.

#![allow(clippy::unused_unit, reason = "the header needs each function's result")]

mod declare;

use crate::pages;
use crate::signals::{self, CAttemptCallback};
use crate::{Detected, Flipped, Flow, Handling, Matrix, Region};
use declare::CWorkCallback;
use std::borrow::Cow;
use std::ffi::{CStr, c_char, c_void};
use std::time::Duration;
use std::{ptr, slice};

/// Returns the text of `faultload_guard.h`.
pub fn header() -> String {
    let list = |name: &str, members: &[(&str, i32)]| {
        let member = |(name, value): &(&str, i32)| format!("FAULTLOAD_{} = {value}", name.to_uppercase());
        format!("enum {name}{{ {} }};\n", members.iter().map(member).collect::<Vec<_>>().join(", "))
    };
    let handlings = [("stop", Handling::Stop), ("flush_and_go_on", Handling::FlushAndGoOn), ("go_on", Handling::GoOn)];
    let constants = [
        list("faultload_handling ", &handlings.map(|(name, handling)| (name, handling as i32))),
        list("faultload_region ", &Region::ALL.map(|region| (region.name(), region as i32))),
        list("", &[("stopped", crate::STOPPED.into())]),
    ];
    include_str!("header.h.in").replace("@CONSTANTS@", &constants.concat()).replace("@PROTOTYPES@", &prototypes())
}

/// Converts a C string, where NULL stands for an empty one.
///
/// # Safety
/// `string` must be NULL or point to a NUL-terminated string.
unsafe fn str_from_c<'a>(string: *const c_char) -> Cow<'a, str> {
    // SAFETY: the caller guarantees that a pointer which is not NULL leads to a C string.
    if string.is_null() { "".into() } else { unsafe { CStr::from_ptr(string) }.to_string_lossy() }
}

/// # Safety
/// `first` must point to `count` values. If `count` is 0, it may be any pointer.
unsafe fn slice_from_c<'a, T>(first: *const T, count: usize) -> &'a [T] {
    // SAFETY: the caller guarantees that there are `count` values at `first`.
    if count == 0 { &[] } else { unsafe { slice::from_raw_parts(first, count) } }
}

/// Copies a matrix to the caller, and verifies it only afterwards, so that the caller's own bytes are what is checked.
///
/// # Safety
///
/// `result` must have room for all of the matrix's elements.
unsafe fn copy_out_and_verify(matrix: &Matrix<f64>, result: *mut f64) -> bool {
    let elements = || matrix.rows().flatten().enumerate();
    // SAFETY: the caller guarantees that `result` has room for every element.
    elements().for_each(|(index, &element)| unsafe { result.add(index).write(element) });
    // SAFETY: each of these elements has just been written.
    let is_copy =
        |(index, element): (usize, &f64)| unsafe { result.add(index).read_volatile() }.to_bits() == element.to_bits();
    matrix.verify().is_ok() && (elements().all(is_copy) || report_failure("abft", "the result differs from its copy"))
}

/// Reports a detected error, and returns false for the C caller.
fn report_failure(mechanism: &str, detail: &str) -> bool {
    let Detected = crate::detected(mechanism, detail);
    false
}

fn flipped_address(flipped: Option<Flipped>) -> *mut c_void {
    ptr::with_exposed_provenance_mut(flipped.map_or(0, |flipped| flipped.address))
}

declare::functions! {
    /// Returns whether the program is a node of an experiment. If not, marks and requests for faults do nothing.
    fn faultload_is_in_experiment() -> bool {
        crate::is_in_experiment()
    }

    /// Triggers the experiment's faults whose on_mark is this name, and returns without waiting for them.
    fn faultload_mark(name: *const c_char) -> () {
        if crate::is_in_experiment() {
            // SAFETY: the C caller passes a string or NULL.
            crate::mark(&unsafe { str_from_c(name) });
        }
    }

    /// Prepares for bit flips, so that the first is as quick as the later ones. Calling it is optional.
    fn faultload_init() -> () {
        crate::init();
    }

    /// Flips a random bit of a faultload_region. Returns the byte's address, or NULL if nothing was flipped.
    fn faultload_flip_in(region: i32) -> *mut c_void {
        match Region::ALL.get(region as usize) {
            Some(&region) => flipped_address(crate::flip_in(region)),
            None => flipped_address(crate::faults::reject_flip_request(format!("there is no region {region}"))),
        }
    }

    /// Flips a random bit of a buffer. Returns the byte's address, or NULL if nothing was flipped.
    fn faultload_flip(bytes: *mut c_void, size: usize) -> *mut c_void {
        flipped_address(crate::faults::flip_in_range(bytes.expose_provenance(), size))
    }

    /// Flips one bit, from 0 to 7, of a byte, which may be code. Returns its address, or NULL if nothing was flipped.
    fn faultload_flip_at(byte: *mut c_void, bit: i32) -> *mut c_void {
        flipped_address(crate::flip_at(byte.expose_provenance(), bit.try_into().unwrap_or(u8::MAX)))
    }

    /// Sets the faultload_handling for every failed check. The default is to exit with FAULTLOAD_STOPPED.
    fn faultload_set_handling(handling: i32) -> () {
        crate::set_handling(Handling::from_code(handling));
    }

    /// Reports an error that the program's own mechanism has found. Returns only if the handling is to continue.
    fn faultload_detected(mechanism: *const c_char, detail: *const c_char) -> () {
        // SAFETY: the C caller passes strings or NULL.
        unsafe { report_failure(&str_from_c(mechanism), &str_from_c(detail)) };
    }

    /// Writes the reports that FAULTLOAD_GO_ON has deferred. A normal exit does so too.
    fn faultload_flush() -> () {
        crate::flush();
    }

    /// Reports fatal signals as detected errors, with a separate faultload_handling. The program can continue only if
    /// the signal arose inside faultload_attempt, or another process sent it. Returns false and sets errno on failure.
    fn faultload_catch_fatal_signals(handling: i32) -> bool {
        crate::catch_fatal_signals(Handling::from_code(handling)).is_ok()
    }

    /// Calls body(context) and returns 0. If a fatal signal is caught in the body, leaves it as longjmp would and
    /// returns the signal's number.
    fn faultload_attempt(body: CAttemptCallback, context: *mut c_void) -> i32 {
        // SAFETY: the C caller passes a function that takes this context, and that may be left as by `longjmp`.
        unsafe { signals::attempt_in_c(body, context) }
    }

    /// Reports a detected error unless held is true, and returns held. Prefer FAULTLOAD_ASSERT, whose condition the
    /// optimiser cannot evaluate in advance.
    fn faultload_assert(held: bool, what: *const c_char) -> bool {
        // SAFETY: the C caller passes a string or NULL.
        held || report_failure("assertion", &unsafe { str_from_c(what) })
    }

    /// Runs the work twice: once into result, and once into a copy of what result held before. Returns true if the two
    /// results are byte for byte the same, and otherwise reports a detected error.
    fn faultload_twice(work: CWorkCallback, input: *const c_void, result: *mut c_void, size: usize) -> bool {
        #[derive(Clone, Copy)]
        #[repr(C, align(64))]
        struct CacheAlignedBlock([u8; 64]);
        let mut scratch = vec![CacheAlignedBlock([0; 64]); size / 64 + 1];
        let second = scratch.as_mut_ptr().cast::<u8>();
        // SAFETY: the C caller passes a result of `size` bytes, and work that fills one. The scratch buffer is at least
        // as large.
        unsafe {
            ptr::copy_nonoverlapping(result.cast(), second, size);
            [result, second.cast()].into_iter().for_each(|output| std::hint::black_box(work)(input, output));
            slice_from_c(result.cast::<u8>(), size) == slice_from_c(second, size) || report_failure("re-execution", "the results differ")
        }
    }

    /// Votes on three values of the same size. Returns one that is byte for byte the same as another, or NULL. An
    /// outvoted value is reported, but does not stop the program.
    fn faultload_vote(first: *const c_void, second: *const c_void, third: *const c_void, size: usize) -> *const c_void {
        let all = [first, second, third];
        // SAFETY: the C caller passes three values of `size` bytes.
        let winner = crate::vote("a value", all.map(|value| unsafe { slice_from_c(value.cast::<u8>(), size) }));
        winner.map_or(ptr::null(), |bytes| if size == 0 { first } else { bytes.as_ptr().cast() })
    }

    /// Multiplies a (rows by inner) by b (inner by columns), all in row-major order. Returns true if the checksums of
    /// the product are right.
    fn faultload_multiply(a: *const f64, b: *const f64, result: *mut f64, rows: usize, inner: usize, columns: usize) -> bool {
        // SAFETY: the C caller passes matrices of these shapes, and room for the product.
        unsafe {
            let left = Matrix::new(rows, inner, slice_from_c(a, rows * inner));
            copy_out_and_verify(&left.multiply(&Matrix::new(inner, columns, slice_from_c(b, inner * columns))), result)
        }
    }

    /// Adds two matrices (rows by columns) in row-major order. Returns true if the checksums of the sum are right.
    fn faultload_add(a: *const f64, b: *const f64, result: *mut f64, rows: usize, columns: usize) -> bool {
        // SAFETY: the C caller passes two matrices of this shape, and room for the sum.
        unsafe {
            let [left, right] = [a, b].map(|elements| Matrix::new(rows, columns, slice_from_c(elements, rows * columns)));
            copy_out_and_verify(&left.add(&right), result)
        }
    }

    /// Adds a step and its check's outcome to a control-flow signature, which must start as 0. Returns held.
    fn faultload_step(flow: *mut u64, step: u32, held: bool) -> bool {
        // SAFETY: the C caller passes a valid `uint64_t`, and `Flow` is a transparent wrapper of one.
        unsafe { &mut *flow.cast::<Flow>() }.step(step, held.then_some(()).ok_or(Detected)).is_ok()
    }

    /// Returns whether exactly these steps were taken, in this order, and every check held. Resets the signature to 0.
    fn faultload_verify(flow: *mut u64, steps: *const u32, count: usize) -> bool {
        // SAFETY: the C caller passes a valid `uint64_t`, which is all that a `Flow` is, and `count` steps.
        unsafe { (*flow.cast::<Flow>()).verify(slice_from_c(steps, count)) }.is_ok()
    }

    /// Allocates zeroed pages for data that is to be write-protected. Returns NULL on failure.
    fn faultload_map(size: usize) -> *mut c_void {
        pages::map(size).map_or(ptr::null_mut(), ptr::NonNull::as_ptr)
    }

    /// Write-protects pages from faultload_map, or makes them writable again. Returns false and sets errno on failure.
    fn faultload_set_locked(pages: *mut c_void, size: usize, locked: bool) -> bool {
        // SAFETY: the C caller passes pages from `faultload_map`, with their size.
        unsafe { pages::set_locked(pages, size, locked) }.is_ok()
    }

    /// Frees pages from faultload_map.
    fn faultload_unmap(pages: *mut c_void, size: usize) -> () {
        // SAFETY: the C caller passes pages from `faultload_map`, with their size, and does not use them again.
        unsafe { pages::unmap(pages, size) }
    }

    /// Starts or resets the watchdog timer, which uses SIGALRM. A timeout of 0 stops it. Returns false and sets errno
    /// on failure.
    fn faultload_watchdog(microseconds: u64) -> bool {
        crate::watchdog::arm(Duration::from_micros(microseconds)).is_ok()
    }
}
