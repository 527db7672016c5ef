//! Checks that the committed C header is the one that the library generates.

use std::{env, fs};

#[test]
fn the_header_is_the_one_that_the_library_generates() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/include/faultload_guard.h");
    if env::var_os("UPDATE_HEADER").is_some() {
        fs::write(path, faultload_guard::header()).unwrap();
    }
    let is_current = fs::read_to_string(path).unwrap() == faultload_guard::header();
    assert!(is_current, "run: UPDATE_HEADER=1 cargo test -p faultload-guard header");
}
