//! Drives `faultload proxy` as a user would, between real clients and servers.

#[path = "../support/mod.rs"]
mod support;

mod harness;

mod api;
mod clients;
mod corba;
mod drop_in;
mod grpc;
mod http;
mod mysql;
mod postgres;
mod redis;
mod streams;
mod tls;
mod udp;
