//! The `clock` fault.

use crate::context::HostFaultContext;
use crate::effect::{FaultApplier, UndoPlan};
use crate::hit::PlannedHostFault;
use crate::kind::{FaultConfigError, FaultKeyResult, ServiceFaultBehavior, require};
use crate::requirements::FaultRequirements;
use anyhow::Result;
use async_trait::async_trait;
use node::ClockChange;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use spec::values::{ClockShift, ScalarValue, parse_ratio};

/// Which of a node's clocks a fault changes.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum AffectedClocks {
    #[default]
    Wall,
    Monotonic,
    Both,
}

/// A fault that makes a node's clock be off, jump or drift.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct ClockFault {
    /// The clock to change; the wall clock by default.
    #[serde(default)]
    clock: AffectedClocks,
    /// How far the clock is off while the fault lasts, such as "-1h".
    offset: Option<ClockShift>,
    /// How far the clock is set forward or back permanently, such as "+10s".
    jump: Option<ClockShift>,
    /// How much the clock runs fast, such as "5%". A negative value makes it run slow.
    drift: Option<ScalarValue>,
}

impl ServiceFaultBehavior for ClockFault {
    fn requirements(&self) -> FaultRequirements<'_> {
        FaultRequirements { skews_clock: true, ..FaultRequirements::default() }
    }

    fn effect(&self, hit: &PlannedHostFault) -> FaultKeyResult<Box<dyn FaultApplier>> {
        let offset = self.offset.map_or(0, |shift| shift.nanoseconds);
        let jump = self.jump.map_or(0, |shift| shift.nanoseconds);
        let drift =
            self.drift.as_ref().map_or(Ok(0.0), parse_ratio).map_err(|why| FaultConfigError::new("drift", why))?;
        let changes_wall = self.clock != AffectedClocks::Monotonic;
        let changes_monotonic = self.clock != AffectedClocks::Wall;
        let is_reversible = offset != 0 || drift != 0.0;
        require((-0.99..=1000.0).contains(&drift), "drift", "drift is from \"-99%\" to \"100000%\"")?;
        require(is_reversible || jump != 0, "", "a clock fault needs offset, jump or drift")?;
        let goes_back = changes_monotonic && offset.min(jump) < 0;
        require(!goes_back, "clock", "a monotonic clock never goes back; slow it with a drift below 0")?;
        let message = "a jump is for good; use offset for one that is taken back";
        require(is_reversible || hit.length.is_none(), "for", message)?;
        let change = ClockChange { clocks: [changes_wall, changes_monotonic], offset, jump, drift };
        Ok(Box::new(ClockFaultApplier { change, is_reversible }))
    }
}

/// The effect that changes what a node reads from its clocks.
struct ClockFaultApplier {
    change: ClockChange,
    /// Whether there is an offset or a drift to take back. A jump stays.
    is_reversible: bool,
}

#[async_trait(?Send)]
impl FaultApplier for ClockFaultApplier {
    async fn apply(&mut self, hit: &HostFaultContext) -> Result<String> {
        hit.agent().set_clock(hit.id.firing, Some(self.change)).await
    }

    fn undo_plan(&self) -> Option<UndoPlan> {
        self.is_reversible.then(|| UndoPlan::new("end the clock's offset and drift"))
    }

    async fn undo(&mut self, hit: &HostFaultContext) -> Result<String> {
        hit.agent().set_clock(hit.id.firing, None).await
    }
}
