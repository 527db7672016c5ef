//! The fault proxies in front of the nodes' ports, and the authority that clients have to trust if those decrypt TLS.

use crate::file::ExperimentVariant;
use anyhow::{Context, Result, anyhow};
use faults::ProxiedPort;
use linux::process;
use linux::redirect::PortRedirect;
use node::SpawnedNodeAgent;
use node::protocol::TRUST_BUNDLE_PATH;
use proxy::{ProxyEngineHandle, ProxyProtocol, ProxyRegistry, ProxySpec};
use spec::layout::{ExperimentHost, ExperimentHostList};
use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;
use std::thread;
use tls::{CertificateAuthority, TlsTerminationContext, TlsTerminator};

/// The first port that proxies listen on. It is above the kernel's ephemeral ports, and no well-known server takes it.
/// Each proxy needs two ports.
const FIRST_PROXY_PORT: u16 = 64_900;
/// The variables by which OpenSSL, Go, curl, Python's requests, Node.js and gRPC find the authorities to trust.
const TRUST_VARIABLES: [&str; 6] = [
    "FAULTLOAD_CA_FILE",
    "SSL_CERT_FILE",
    "CURL_CA_BUNDLE",
    "REQUESTS_CA_BUNDLE",
    "NODE_EXTRA_CA_CERTS",
    "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
];

/// The proxy engine of each host that has a proxied port. Each proxy is named after the port that it stands in front
/// of. It is there before its node starts, and so sees every connection from the beginning.
#[derive(Default)]
pub struct NodeProxies {
    engines: BTreeMap<usize, ProxyEngineHandle>,
    /// The host and the port of each proxy that decrypts TLS, with its configuration.
    terminators: Vec<(usize, u16, Arc<TlsTerminator>)>,
    /// The run's own authority, if any proxy signs with it.
    pub authority: Option<Arc<CertificateAuthority>>,
    /// That authority and all others that the hosts are to trust, in PEM format.
    pub trust_bundle: Option<String>,
    /// Whether clients of PostgreSQL are shown a certificate from that authority.
    replaces_postgres_certificate: bool,
}

impl NodeProxies {
    /// Starts the proxies of the hosts on this machine. `directory` is the experiment's.
    pub fn start(variant: &ExperimentVariant, hosts: &[SpawnedNodeAgent], seed: u64, directory: &Path) -> Result<Self> {
        let layout = &variant.layout;
        let workload = layout.workload_host().map(|host| layout.hosts[host].address);
        let mut proxies = Self::default();
        let authority = Arc::new(CertificateAuthority::generate("faultload")?);
        for (host, ports) in
            variant.experiment.proxied_ports(layout).into_iter().filter(|(host, _)| layout.is_local(*host))
        {
            let (info, namespace) = (&layout.hosts[host], &hosts[host].network);
            let failure = || format!("cannot put a proxy in front of {}", info.name);
            let mut specs = Vec::new();
            for ((port, proxied), proxy_port) in ports.into_iter().zip((FIRST_PROXY_PORT..).step_by(2)) {
                let spec = proxy_spec(info, workload, port, proxy_port, proxied, &authority, directory)
                    .with_context(failure)?;
                if let Some(terminator) = &spec.tls {
                    proxies.terminators.push((host, port, terminator.clone()));
                    if terminator.settings.uses_own_authority() {
                        proxies.authority = Some(authority.clone());
                        proxies.replaces_postgres_certificate |= spec.protocol == Some(ProxyProtocol::Postgres);
                    }
                }
                specs.push((port, spec));
            }
            let started = thread::scope(|scope| scope.spawn(|| start_engine(namespace, info, specs, seed)).join());
            let engine = started.unwrap_or_else(|_| Err(anyhow!("its thread has failed")));
            proxies.engines.insert(host, engine.with_context(failure)?);
        }
        let trusted = proxies.terminators.iter().flat_map(|(.., terminator)| terminator.upstream_authorities());
        proxies.trust_bundle = proxies.authority.as_ref().map(|authority| authority.bundle_with(trusted));
        Ok(proxies)
    }

    pub fn engine(&self, host: usize) -> Result<&ProxyEngineHandle> {
        self.engines.get(&host).context("it has no proxy")
    }

    /// The environment variables that make a host's programs accept the proxies' certificates.
    pub fn trust_variables(&self) -> Vec<(String, String)> {
        let files =
            TRUST_VARIABLES.map(|name| (name, TRUST_BUNDLE_PATH)).into_iter().filter(|_| self.authority.is_some());
        // SCRAM's channel binding fails with any certificate but the server's own.
        let binding = self.replaces_postgres_certificate.then_some(("PGCHANNELBINDING", "disable"));
        files.chain(binding).map(|(name, value)| (name.into(), value.into())).collect()
    }

    /// Describes each proxy at which TLS has failed although no fault asked for it.
    pub async fn tls_failures(&self, layout: &ExperimentHostList) -> Result<Vec<String>> {
        let mut failures = Vec::new();
        for &(host, port, _) in &self.terminators {
            let read = move |proxies: &mut ProxyRegistry| {
                Ok((proxies.traffic(&port.to_string())?.tls_failures, proxies.tls_error(&port.to_string())?))
            };
            if let (count, Some(error)) = self.engine(host)?.call(read).await? {
                let node = &layout.hosts[host].name;
                failures.push(format!(
                    "The proxy at port {port} of {node} lost {count} connections that no fault hit: {error}"
                ));
            }
        }
        Ok(failures)
    }
}

/// Describes the proxy that listens on `proxy_port`, in front of a host's `port`. `workload` is the workload's address.
fn proxy_spec(
    host: &ExperimentHost,
    workload: Option<Ipv4Addr>,
    port: u16,
    proxy_port: u16,
    proxied: ProxiedPort,
    authority: &Arc<CertificateAuthority>,
    directory: &Path,
) -> Result<ProxySpec> {
    let names = vec![host.name.clone(), host.group.clone(), host.address.to_string()];
    let context = TlsTerminationContext { directory, own_authority: authority.clone(), names, is_transparent: true };
    let mut terminator = proxied.tls.map(|settings| TlsTerminator::load(settings, context)).transpose()?;
    if let (Some(terminator), Some(workload), Some(settings)) = (&mut terminator, workload, &proxied.workload_upstream)
    {
        terminator.set_upstream_for(workload.into(), settings, directory)?;
    }
    Ok(ProxySpec {
        name: port.to_string(),
        listen: (Ipv4Addr::UNSPECIFIED, proxy_port).into(),
        upstream: format!("{}:{port}", host.address),
        protocol: proxied.protocol,
        is_transparent: host.external.is_none(),
        tls: terminator.map(Arc::new),
        prints_tls_errors: false,
    })
}

/// Starts one host's proxies, and redirects the port that each is given with to it. This leaves the calling thread in
/// the host's network namespace.
fn start_engine(
    namespace: &OwnedFd,
    host: &ExperimentHost,
    specs: Vec<(u16, ProxySpec)>,
    seed: u64,
) -> Result<ProxyEngineHandle> {
    process::enter_network_namespace(namespace)?;
    let engine = ProxyEngineHandle::start(seed)?;
    let runtime = tokio::runtime::Builder::new_current_thread().build()?;
    for (port, spec) in specs {
        let proxy_port = spec.listen.port();
        runtime.block_on(engine.call(|proxies| proxies.create(spec, true)))?;
        let redirect = PortRedirect { interface: node::ETH0_INDEX, port, proxy_port, closed_port: proxy_port + 1 };
        if host.external.is_some() { redirect.install_on_gateway() } else { redirect.install() }?;
    }
    Ok(engine)
}
