//! The `tls` fault.

use crate::context::HostFaultContext;
use crate::effect::{FaultApplier, UndoPlan};
use crate::families::proxies;
use crate::hit::PlannedHostFault;
use crate::kind::{FaultConfigError, FaultKeyResult, FaultKindValidationContext, ServiceFaultBehavior, require};
use crate::requirements::{FaultRequirements, RequiredProxyEndpoint};
use anyhow::{Context, Result, bail};
use async_trait::async_trait;
use proxy::{PeerFilter, ProxyProtocol, ProxyRegistry, ToxicConfig, ToxicKind};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use spec::values::{ConfigDuration, Fraction, StringList};
use tls::TlsTerminationKey;

/// What goes wrong in a TLS handshake.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
enum TlsHandshakeProblem {
    /// The server's certificate has expired.
    Expired,
    /// The server's certificate is for another name.
    WrongName,
    /// The server's certificate comes from an authority that nobody trusts.
    UnknownAuthority,
    /// The client's hello gets no answer.
    Stall,
}

impl TlsHandshakeProblem {
    fn toxic_kind(self) -> ToxicKind {
        match self {
            Self::Expired => ToxicKind::TlsExpired,
            Self::WrongName => ToxicKind::TlsWrongName,
            Self::UnknownAuthority => ToxicKind::TlsUnknownAuthority,
            Self::Stall => ToxicKind::TlsStall,
        }
    }
}

/// A fault that spoils the TLS handshakes with a node, through the fault proxy in front of its port.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct TlsFault {
    /// What goes wrong.
    problem: Option<TlsHandshakeProblem>,
    /// The TCP port on which the target listens; the workload's by default.
    port: Option<u16>,
    /// The protocol on the port. Only postgres and mysql need it, which negotiate TLS in their own ways.
    #[schemars(with = "Option<String>", example = &"postgres")]
    protocol: Option<ProxyProtocol>,
    /// The settings with which the proxy decrypts TLS.
    tls: Option<TlsTerminationKey>,
    /// The hosts whose connections are affected; all by default.
    #[serde(default)]
    peers: StringList,
    /// The fraction of the new connections that are hit; all by default.
    share: Option<Fraction>,
    /// How long a handshake stalls; by default until the fault ends.
    delay: Option<ConfigDuration>,
    /// If true, the connections that are open are closed, so that their clients have to make new handshakes.
    #[serde(default)]
    close: bool,
}

impl TlsFault {
    fn endpoint(&self) -> RequiredProxyEndpoint<'_> {
        RequiredProxyEndpoint { port: self.port, protocol: self.protocol, tls: self.tls.as_ref(), needs_tls: true }
    }
}

impl ServiceFaultBehavior for TlsFault {
    fn requirements(&self) -> FaultRequirements<'_> {
        FaultRequirements { proxy: Some(self.endpoint()), ..FaultRequirements::default() }
    }

    fn validate(&self, validator: &FaultKindValidationContext) -> FaultKeyResult {
        validator.validate_peers(&self.peers)?;
        let message = "a tls fault needs the key problem: expired, wrong-name, unknown-authority or stall";
        let problem = self.problem.ok_or(FaultConfigError::new("", message))?;
        require(
            self.delay.is_none() || problem == TlsHandshakeProblem::Stall,
            "delay",
            "delay is for the problem stall",
        )?;
        require(self.delay.is_none_or(|delay| delay.0.as_millis() > 0), "delay", "a stall lasts for at least 1ms")?;
        proxies::validate(self.endpoint(), validator, |proxied, place| {
            require(proxied.tls.is_some(), "tls", format!("the proxy at {place} does not decrypt TLS"))?;
            let checked = problem.toxic_kind().validate_for_tls(proxied.tls.as_ref());
            checked.map_err(|error| FaultConfigError::new("problem", error.to_string()))
        })
    }

    fn effect(&self, hit: &PlannedHostFault) -> FaultKeyResult<Box<dyn FaultApplier>> {
        Ok(Box::new(TlsFaultApplier { keys: self.clone(), toxic_name: hit.seed.to_string() }))
    }
}

/// The effect that adds a toxic of TLS to a node's fault proxy. Its undo fails if the toxic hit no handshake.
struct TlsFaultApplier {
    keys: TlsFault,
    toxic_name: String,
}

#[async_trait(?Send)]
impl FaultApplier for TlsFaultApplier {
    async fn apply(&mut self, hit: &HostFaultContext) -> Result<String> {
        let keys = &self.keys;
        let peers = PeerFilter::parse(&proxies::peer_addresses(&keys.peers, hit))?;
        let toxic = ToxicConfig {
            peers: peers.clone(),
            toxicity: keys.share.map_or(1.0, |share| share.0),
            attribute_values: [keys.delay.map_or(0, |delay| delay.0.as_millis() as i64), 0, 0],
            ..ToxicConfig::new(self.toxic_name.clone(), keys.problem.context("it has no problem")?.toxic_kind())
        };
        let (proxy, closes) = (proxies::proxy_name(keys.port, hit)?, keys.close);
        let add = move |proxies: &mut ProxyRegistry| {
            proxies.add_toxic(&proxy, toxic)?;
            if closes { proxies.disconnect(&proxy, &peers) } else { Ok(()) }
        };
        hit.run.proxies(hit.host)?.call(add).await?;
        Ok(String::new())
    }

    fn undo_plan(&self) -> Option<UndoPlan> {
        Some(UndoPlan::with_evidence("remove the proxy's toxic"))
    }

    async fn undo(&mut self, hit: &HostFaultContext) -> Result<String> {
        let port = proxies::proxy_name(self.keys.port, hit)?;
        let (proxy, toxic) = (port.clone(), self.toxic_name.clone());
        let remove = move |proxies: &mut ProxyRegistry| {
            Ok((
                proxies.remove_toxic(&proxy, &toxic)?.hit_count(),
                proxies.traffic(&proxy)?,
                proxies.tls_error(&proxy)?,
            ))
        };
        let (hits, traffic, tls_error) = hit.run.proxies(hit.host)?.call(remove).await?;
        let evidence = format!("it hit {hits} handshakes on port {port}");
        match tls_error {
            _ if hits > 0 => Ok(evidence),
            Some(error) => bail!("{evidence}; {error}"),
            None if traffic.connections == 0 => bail!("{evidence}; no other host has connected to that port"),
            None if traffic.tls_connections == 0 => {
                bail!("{evidence}; no client has used TLS, or the port needs its protocol")
            }
            None if self.keys.close => bail!(evidence),
            None => bail!("{evidence}; if the clients keep their connections, add close = true"),
        }
    }
}
