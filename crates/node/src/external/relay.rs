//! A TCP relay through which the workload reaches an external node that shares its network namespace.
//!
//! A shared namespace must not be changed, so the relay connects over loopback, as any local client does.

use anyhow::Result;
use futures_util::future::try_join_all;
use linux::process;
use std::collections::BTreeSet;
use std::fs::File;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use tokio::net::{TcpListener, TcpStream};

async fn forward(mut client: TcpStream, port: u16) -> std::io::Result<()> {
    let local: [SocketAddr; 2] = [(Ipv4Addr::LOCALHOST, port).into(), (Ipv6Addr::LOCALHOST, port).into()];
    let mut server = TcpStream::connect(&local[..]).await?;
    client.set_nodelay(true).and_then(|()| server.set_nodelay(true))?;
    tokio::io::copy_bidirectional(&mut client, &mut server).await.map(drop)
}

/// Listens on the node's ports in the caller's network namespace, which is the node agent's.
pub fn listen(ports: &BTreeSet<u16>) -> Result<Vec<std::net::TcpListener>> {
    Ok(ports
        .iter()
        .map(|&port| std::net::TcpListener::bind((Ipv4Addr::UNSPECIFIED, port)))
        .collect::<Result<_, _>>()?)
}

/// Forwards each connection to the same port on the loopback of the `network` namespace. Returns only if it fails.
pub fn serve(listeners: Vec<std::net::TcpListener>, network: &File) -> Result<()> {
    process::enter_network_namespace(network)?;
    linux::privileges::set_soft_limit(process::Pid::from_raw(0), libc::RLIMIT_NOFILE, 1 << 16)?;
    let accept = async |listener: std::net::TcpListener| -> Result<()> {
        listener.set_nonblocking(true)?;
        let (port, listener) = (listener.local_addr()?.port(), TcpListener::from_std(listener)?);
        loop {
            // A connection that cannot be accepted or forwarded is closed, which its client sees.
            if let Ok((client, _)) = listener.accept().await {
                tokio::spawn(forward(client, port));
            }
        }
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
    runtime.block_on(try_join_all(listeners.into_iter().map(&accept))).map(drop)
}
