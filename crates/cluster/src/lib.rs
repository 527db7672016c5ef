//! Work beyond one machine, on engines that the user already has. [`jobs`] runs the shards of a campaign on Slurm or
//! Kubernetes.

#![forbid(unsafe_code)]

pub mod jobs;
