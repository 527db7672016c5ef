//! The `congestion` fault.

use crate::effect::FaultApplier;
use crate::families::links::{self, LinkFaultApplier, TargetTrafficDirection};
use crate::families::packets::{self, PortList};
use crate::hit::{FiringWithChosenTargets, PlannedHostFault};
use crate::kind::{FaultKeyResult, FaultKindValidationContext, ServiceFaultBehavior, require};
use crate::requirements::FaultRequirements;
use anyhow::Result;
use network::{LinkConditions, TransportProtocol};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use spec::values::{Bandwidth, Fraction, StringList};

/// A fault that fills a host's links with random cross traffic, behind which its packets queue.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct CongestionFault {
    /// The fraction of the bandwidth that the cross traffic takes, such as "95%".
    traffic: Option<Fraction>,
    /// The bandwidth of the affected links. It is required unless `[network]` sets one.
    bandwidth: Option<Bandwidth>,
    /// The hosts at the far end of the affected links; by default all others, including the workload's.
    #[serde(default)]
    peers: StringList,
    /// Whether traffic to the target (`in`), from it (`out`) or both is affected.
    #[serde(default)]
    direction: TargetTrafficDirection,
    /// Keeps the fault to the packets from or to these ports.
    port: Option<PortList>,
    /// Keeps the fault to the packets of tcp, udp or icmp.
    protocol: Option<TransportProtocol>,
}

impl CongestionFault {
    fn conditions(&self) -> LinkConditions {
        LinkConditions {
            cross_traffic: self.traffic.map_or(0.0, |share| share.0),
            bandwidth: self.bandwidth.map(|bandwidth| bandwidth.0),
            ..LinkConditions::default()
        }
    }
}

impl ServiceFaultBehavior for CongestionFault {
    fn requirements(&self) -> FaultRequirements<'_> {
        links::requirements(&self.peers, self.conditions().is_per_packet())
    }

    fn validate(&self, validator: &FaultKindValidationContext) -> FaultKeyResult {
        validator.validate_peers(&self.peers)?;
        let network_has_bandwidth = validator.network.is_some_and(|network| {
            network.bandwidth.is_some() || network.links.iter().any(|link| link.bandwidth.is_some())
        });
        let message = "congestion needs a bandwidth to fill, here or in [network]";
        require(self.bandwidth.is_some() || network_has_bandwidth, "", message)?;
        let message = "congestion needs traffic, a share of the bandwidth such as \"95%\"";
        require(self.conditions().cross_traffic > 0.0, "traffic", message)
    }

    fn plan(&self, firing: FiringWithChosenTargets) -> Result<Vec<PlannedHostFault>> {
        links::plan_traffic(firing, &self.peers, self.direction)
    }

    fn effect(&self, hit: &PlannedHostFault) -> FaultKeyResult<Box<dyn FaultApplier>> {
        let filter = packets::filter(self.port.as_ref(), self.protocol)?;
        Ok(Box::new(LinkFaultApplier::new(hit, self.conditions(), filter)))
    }
}
