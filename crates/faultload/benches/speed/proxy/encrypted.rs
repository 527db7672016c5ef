//! A client and a server that move bulk data over TLS, as iperf3 does over plain TCP.

use super::output_of;
use super::peers::RunningProxy;
use anyhow::{Context, Result};
use rustls::{ServerConnection, StreamOwned};
use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fs, thread};
use tls::{CertificateAuthority, TlsTerminationContext, TlsTerminationSettings, TlsTerminator};

/// The file with the certificate and the key that the server and the proxies share.
pub const IDENTITY_FILE: &str = "identity.pem";
pub const SERVER_NAME: &str = "localhost";
const DURATION: Duration = Duration::from_secs(2);
const WRITE_BYTES: usize = 128 << 10;

/// A TLS server that discards what it receives, and the settings with which to connect to it.
pub struct TlsSink {
    pub address: SocketAddr,
    terminator: TlsTerminator,
}

impl TlsSink {
    /// Writes [`IDENTITY_FILE`] into `directory`, and starts the server on a thread.
    pub fn start(directory: &Path) -> Result<Self> {
        let options = "-x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout /dev/stdout";
        let names = format!("-subj /CN={SERVER_NAME} -addext subjectAltName=DNS:{SERVER_NAME}");
        fs::write(directory.join(IDENTITY_FILE), output_of("openssl", format!("req {options} {names}"))?)?;
        let file = Some(IDENTITY_FILE.into());
        let settings = TlsTerminationSettings { certificate: file.clone(), key: file, ..Default::default() };
        let own_authority = CertificateAuthority::generate("unused")?.into();
        let context = TlsTerminationContext { directory, own_authority, names: Vec::new(), is_transparent: false };
        let terminator = TlsTerminator::load(settings, context)?;
        let config = Arc::new(terminator.server_config(SERVER_NAME.into(), None, None)?);
        let listener = TcpListener::bind("127.0.0.1:0")?;
        let address = listener.local_addr()?;
        let discard = move |socket: TcpStream| -> Result<()> {
            let mut connection = ServerConnection::new(config.clone())?;
            // rustls reads 4 KiB at a time, which would make this end the bottleneck.
            let (mut reader, mut writer) = (io::BufReader::with_capacity(WRITE_BYTES, &socket), &socket);
            while connection.read_tls(&mut reader)? > 0 {
                let state = connection.process_new_packets()?;
                io::copy(&mut connection.reader().take(state.plaintext_bytes_to_read() as u64), &mut io::sink())?;
                while connection.wants_write() {
                    connection.write_tls(&mut writer)?;
                }
            }
            Ok(())
        };
        // A connection's error shows at its client.
        thread::spawn(move || listener.incoming().flatten().for_each(|socket| drop(discard(socket))));
        Ok(Self { address, terminator })
    }

    /// Measures the throughput of one stream in Gbit/s, and the proxy's CPU time for a gigabyte in seconds.
    pub fn measure(&self, running: &RunningProxy) -> Result<[f64; 2]> {
        let mut connection = self.terminator.connect(SERVER_NAME, None, None, Vec::new())?.context("no TLS")?;
        connection.set_buffer_limit(Some(WRITE_BYTES));
        let mut stream = StreamOwned::new(connection, TcpStream::connect(running.address)?);
        let (data, mut bytes) = (vec![0; WRITE_BYTES], 0.0);
        let (before, start) = (running.cpu_seconds()?, Instant::now());
        while start.elapsed() < DURATION {
            stream.write_all(&data)?;
            bytes += data.len() as f64;
        }
        Ok([8.0 * bytes / start.elapsed().as_secs_f64() / 1e9, (running.cpu_seconds()? - before) / (bytes / 1e9)])
    }
}
