//! Work beyond one machine, on engines that the user already has. [`jobs`] runs the shards of a campaign on Slurm or
//! Kubernetes, and [`hosts`] puts the nodes of an experiment on other machines.

#![forbid(unsafe_code)]

pub mod hosts;
pub mod jobs;
