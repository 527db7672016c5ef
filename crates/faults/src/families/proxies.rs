//! What the faults that act through the fault proxy in front of a node's port have in common.

use crate::context::HostFaultContext;
use crate::kind::{FaultConfigError, FaultKeyResult, FaultKindValidationContext, PROVISIONING_HINT, require};
use crate::requirements::{ProxiedPort, RequiredProxyEndpoint};
use anyhow::{Context, Result};
use proxy::ProxyProtocol;

/// Checks the keys that say where a fault's proxy goes. `validate_use` checks the rest against each target's proxy, and
/// is also given the words for that proxy's place.
pub fn validate(
    needs: RequiredProxyEndpoint,
    validator: &FaultKindValidationContext,
    validate_use: impl Fn(&ProxiedPort, &str) -> FaultKeyResult,
) -> FaultKeyResult {
    let kind = validator.kind_name;
    let message =
        format!("{kind} faults apply to TCP ports; for datagrams use loss, delay and the other faults of links");
    require(needs.protocol != Some(ProxyProtocol::Datagram), "protocol", message)?;
    let port = needs.port.or(validator.workload_port).unwrap_or(0);
    require(port != 0, "port", format!("a {kind} fault needs the port on which its target listens"))?;
    for host in validator.possible_targets {
        // The workload's host is refused later, with the rest of the target.
        let Some(node) = validator.keys.layout.nodes().get(*host) else { continue };
        let place = format!("port {port} of {}", node.name);
        let Some(proxied) = validator.proxied_ports.get(host).and_then(|ports| ports.get(&port)) else {
            return Err(FaultConfigError::new("port", format!("{place} has no proxy; {PROVISIONING_HINT}")));
        };
        let spoken = proxied.protocol.map_or("plain TCP", ProxyProtocol::name);
        let has_same_protocol = needs.protocol.is_none() || needs.protocol == proxied.protocol;
        require(has_same_protocol, "protocol", format!("{place} is taken to speak {spoken} already"))?;
        let message = format!("{place} has other settings of tls already; give them in only one fault of the file");
        require(needs.tls.is_none() || needs.tls == proxied.tls_key.as_ref(), "tls", message)?;
        if let Some(settings) = &proxied.tls {
            let message = "with [hosts], each machine would have its own authority; give tls.issuer or tls.certificate";
            require(!(validator.has_remote_hosts && settings.uses_own_authority()), "tls", message)?;
        }
        validate_use(proxied, &place)?;
    }
    Ok(())
}

/// The name of a fault's proxy, which is the port that it stands in front of.
pub fn proxy_name(port: Option<u16>, hit: &HostFaultContext) -> Result<String> {
    Ok(port.or(hit.run.workload_port()).context("it has no port")?.to_string())
}

/// The addresses from which the named hosts connect.
pub fn peer_addresses(peers: &[String], hit: &HostFaultContext) -> Vec<String> {
    let layout = hit.run.layout();
    // Among themselves, containers use the addresses of their own networks.
    let addresses =
        |peer: usize| hit.run.external_addresses(peer).into_iter().chain([layout.hosts[peer].address.into()]);
    layout.resolve(peers).into_iter().flat_map(addresses).map(|address| address.to_string()).collect()
}
