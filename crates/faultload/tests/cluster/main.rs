//! Campaigns and experiments that span several machines, on real servers that each test starts in namespaces of its
//! own.

#[path = "../support/mod.rs"]
mod support;

mod hosts;
mod isolated_servers;
mod kubernetes;
mod processors;
mod shards;
mod slurm;
