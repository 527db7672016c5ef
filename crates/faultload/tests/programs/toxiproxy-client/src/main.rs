//! Drives the API at the first argument with the `toxiproxy_rust` crate. The second is an echo server.

use std::io::{Read, Write};
use std::net::TcpStream;
use toxiproxy_rust::client::Client;
use toxiproxy_rust::proxy::ProxyPack;

fn echo(address: &str) -> Option<String> {
    let (mut stream, mut text) = (TcpStream::connect(address).ok()?, String::new());
    stream.write_all(b"hello").ok()?;
    stream.take(5).read_to_string(&mut text).ok().map(|_| text)
}

fn main() -> Result<(), String> {
    let arguments: Vec<_> = std::env::args().collect();
    let client = Client::new(&arguments[1]);
    assert!(client.is_running() && client.version()?.contains("2."));
    client.populate(vec![ProxyPack::new("echo".into(), "localhost:0".into(), arguments[2].clone())])?;
    let proxy = client.find_and_reset_proxy("echo")?;
    let address = &proxy.proxy_pack.listen;
    println!("plain {:?}", echo(address));
    proxy.with_down(|| println!("down {:?}", echo(address)))?;
    proxy.with_limit_data("downstream".into(), 2, 1.0).apply(|| println!("limited {:?}", echo(address)))?;
    proxy.with_timeout("upstream".into(), 50, 1.0).apply(|| println!("timeout {:?}", echo(address)))?;
    proxy
        .with_latency("upstream".into(), 5, 2, 1.0)
        .with_bandwidth("downstream".into(), 100, 1.0)
        .with_slicer("downstream".into(), 2, 1, 10, 1.0)
        .with_slow_close("downstream".into(), 5, 0.5);
    println!("{} toxics {:?}", proxy.toxics()?.len(), echo(address));
    client.reset()?;
    println!("{} toxics", client.all()?["echo"].toxics()?.len());
    proxy.delete()?;
    println!("{} proxies", client.all()?.len());
    Ok(())
}
