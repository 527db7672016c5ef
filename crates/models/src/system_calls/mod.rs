//! What the models and the actions know about system calls: their signatures, their files, and how they can fail.

mod documented_errors;
pub mod failures;
pub mod lost_write;
pub mod observable;
pub mod request;
pub mod signatures;
