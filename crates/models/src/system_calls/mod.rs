//! What the models and the actions know about system calls: their signatures, their files, and how they can fail.

pub mod failures;
pub mod request;
pub mod signatures;
