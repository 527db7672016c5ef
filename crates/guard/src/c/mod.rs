//! The library as C sees it.

#![allow(clippy::unused_unit, reason = "the header needs each function's result")]

mod declare;

use crate::system::pages;
use crate::system::signals::{self, CAttemptCallback};
use crate::{Detected, Flipped, Flow, Handling, Matrix, Region};
use declare::CWorkCallback;
use std::borrow::Cow;
use std::ffi::{CStr, c_char, c_void};
use std::time::Duration;
use std::{ptr, slice};

/// The text of `faultload_guard.h`.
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

/// # Safety
/// It is NULL or a C string.
unsafe fn str_from_c<'a>(string: *const c_char) -> Cow<'a, str> {
    // SAFETY: as the caller promises.
    if string.is_null() { "".into() } else { unsafe { CStr::from_ptr(string) }.to_string_lossy() }
}

/// # Safety
/// There are so many, and if that is none the pointer may be anything.
unsafe fn slice_from_c<'a, T>(first: *const T, count: usize) -> &'a [T] {
    // SAFETY: as the caller promises.
    if count == 0 { &[] } else { unsafe { slice::from_raw_parts(first, count) } }
}

/// Copies first and verifies afterwards, so that it is the caller's bytes which are checked.
///
/// # Safety
/// `result` has room for the matrix.
unsafe fn copy_out_and_verify(matrix: &Matrix<f64>, result: *mut f64) -> bool {
    let elements = || matrix.rows().flatten().enumerate();
    // SAFETY: as the caller promises.
    elements().for_each(|(index, &element)| unsafe { result.add(index).write(element) });
    // SAFETY: each has just been written.
    let is_copy =
        |(index, element): (usize, &f64)| unsafe { result.add(index).read_volatile() }.to_bits() == element.to_bits();
    matrix.verify().is_ok() && (elements().all(is_copy) || report_failure("abft", "the result differs from its copy"))
}

fn report_failure(mechanism: &str, detail: &str) -> bool {
    let Detected = crate::detected(mechanism, detail);
    false
}

fn flipped_address(flipped: Option<Flipped>) -> *mut c_void {
    ptr::with_exposed_provenance_mut(flipped.map_or(0, |flipped| flipped.address))
}

declare::functions! {
    /// Whether the program is a node of an experiment. If not, marks and requests for faults do nothing.
    fn faultload_is_in_experiment() -> bool {
        crate::is_in_experiment()
    }

    /// Fires the faults that have this name as their on_mark. It does not wait for them.
    fn faultload_mark(name: *const c_char) -> () {
        if crate::is_in_experiment() {
            // SAFETY: the caller passes a string.
            crate::mark(&unsafe { str_from_c(name) });
        }
    }

    /// Makes the first fault as quick as the later ones. Nothing else needs it.
    fn faultload_init() -> () {
        crate::init();
    }

    /// Flips a random bit of a faultload_region. Gives its byte, or NULL if nothing was flipped.
    fn faultload_flip_in(region: i32) -> *mut c_void {
        match Region::ALL.get(region as usize) {
            Some(&region) => flipped_address(crate::flip_in(region)),
            None => flipped_address(crate::faults::reject_flip_request(format!("there is no region {region}"))),
        }
    }

    /// The same for a random bit of so many bytes.
    fn faultload_flip(bytes: *mut c_void, size: usize) -> *mut c_void {
        flipped_address(crate::faults::flip_in_range(bytes.expose_provenance(), size))
    }

    /// The same for one bit, from 0 to 7, of a byte that may be code.
    fn faultload_flip_at(byte: *mut c_void, bit: i32) -> *mut c_void {
        flipped_address(crate::flip_at(byte.expose_provenance(), bit.try_into().unwrap_or(u8::MAX)))
    }

    /// Chooses the faultload_handling of every check. The default is to exit with FAULTLOAD_STOPPED.
    fn faultload_set_handling(handling: i32) -> () {
        crate::set_handling(Handling::from_code(handling));
    }

    /// Reports an error that the program's own mechanism has found. Returns only if the handling is to go on.
    fn faultload_detected(mechanism: *const c_char, detail: *const c_char) -> () {
        // SAFETY: the caller passes strings.
        unsafe { report_failure(&str_from_c(mechanism), &str_from_c(detail)) };
    }

    /// Writes out the reports that FAULTLOAD_GO_ON has kept back. A normal exit does so too.
    fn faultload_flush() -> () {
        crate::flush();
    }

    /// Reports fatal signals as detected errors, with a faultload_handling of their own. The program can go on only
    /// from inside faultload_attempt, or if another process sent the signal. False, with errno, if it fails.
    fn faultload_catch_fatal_signals(handling: i32) -> bool {
        crate::catch_fatal_signals(Handling::from_code(handling)).is_ok()
    }

    /// Calls the body. Gives 0, or the fatal signal at which it was left as by longjmp.
    fn faultload_attempt(body: CAttemptCallback, context: *mut c_void) -> i32 {
        // SAFETY: the caller passes a function for that context, and knows how it may be left.
        unsafe { signals::attempt_in_c(body, context) }
    }

    /// Use FAULTLOAD_ASSERT, whose condition the optimiser cannot work out in advance.
    fn faultload_assert(held: bool, what: *const c_char) -> bool {
        // SAFETY: the caller passes a string.
        held || report_failure("assertion", &unsafe { str_from_c(what) })
    }

    /// Has the work fill the result, and then a copy of what that held before. True if the two agree to the byte.
    fn faultload_twice(work: CWorkCallback, input: *const c_void, result: *mut c_void, size: usize) -> bool {
        #[derive(Clone, Copy)]
        #[repr(C, align(64))]
        struct CacheAlignedBlock([u8; 64]);
        let mut scratch = vec![CacheAlignedBlock([0; 64]); size / 64 + 1];
        let second = scratch.as_mut_ptr().cast::<u8>();
        // SAFETY: the caller passes a result of that size, and work that fills one; the room is no smaller.
        unsafe {
            ptr::copy_nonoverlapping(result.cast(), second, size);
            [result, second.cast()].into_iter().for_each(|output| std::hint::black_box(work)(input, output));
            slice_from_c(result.cast::<u8>(), size) == slice_from_c(second, size) || report_failure("re-execution", "the results differ")
        }
    }

    /// One of at least two that agree to the byte, or NULL. One that is outvoted is reported, and stops nothing.
    fn faultload_vote(first: *const c_void, second: *const c_void, third: *const c_void, size: usize) -> *const c_void {
        let all = [first, second, third];
        // SAFETY: the caller passes three values of that size.
        let winner = crate::vote("a value", all.map(|value| unsafe { slice_from_c(value.cast::<u8>(), size) }));
        winner.map_or(ptr::null(), |bytes| if size == 0 { first } else { bytes.as_ptr().cast() })
    }

    /// The product of a (rows by inner) and b (inner by columns), each row by row. True if its checksums hold.
    fn faultload_multiply(a: *const f64, b: *const f64, result: *mut f64, rows: usize, inner: usize, columns: usize) -> bool {
        // SAFETY: the caller passes matrices of those shapes.
        unsafe {
            let left = Matrix::new(rows, inner, slice_from_c(a, rows * inner));
            copy_out_and_verify(&left.multiply(&Matrix::new(inner, columns, slice_from_c(b, inner * columns))), result)
        }
    }

    /// The same for their sum.
    fn faultload_add(a: *const f64, b: *const f64, result: *mut f64, rows: usize, columns: usize) -> bool {
        // SAFETY: the caller passes matrices of that shape.
        unsafe {
            let [left, right] = [a, b].map(|elements| Matrix::new(rows, columns, slice_from_c(elements, rows * columns)));
            copy_out_and_verify(&left.add(&right), result)
        }
    }

    /// Signs a check's outcome as this step of a flow, which starts as 0, and passes it on.
    fn faultload_step(flow: *mut u64, step: u32, held: bool) -> bool {
        // SAFETY: the caller passes its signature, and a flow is nothing else.
        unsafe { &mut *flow.cast::<Flow>() }.step(step, held.then_some(()).ok_or(Detected)).is_ok()
    }

    /// Whether just these steps were taken, in this order, and each check held. The flow then starts afresh.
    fn faultload_verify(flow: *mut u64, steps: *const u32, count: usize) -> bool {
        // SAFETY: as above, and the caller passes so many steps.
        unsafe { (*flow.cast::<Flow>()).verify(slice_from_c(steps, count)) }.is_ok()
    }

    /// Zeroed pages for data that is to be locked, or NULL.
    fn faultload_map(size: usize) -> *mut c_void {
        pages::map(size).map_or(ptr::null_mut(), ptr::NonNull::as_ptr)
    }

    /// Write-protects what faultload_map gave, or lifts that. False, with errno, if it fails.
    fn faultload_set_locked(pages: *mut c_void, size: usize, locked: bool) -> bool {
        // SAFETY: the caller passes such pages.
        unsafe { pages::set_locked(pages, size, locked) }.is_ok()
    }

    /// Frees what faultload_map gave.
    fn faultload_unmap(pages: *mut c_void, size: usize) -> () {
        // SAFETY: the caller passes such pages, and is done with them.
        unsafe { pages::unmap(pages, size) }
    }

    /// Starts or resets the watchdog, which takes SIGALRM; 0 stops it. False, with errno, if it fails.
    fn faultload_watchdog(microseconds: u64) -> bool {
        crate::watchdog::arm(Duration::from_micros(microseconds)).is_ok()
    }
}
