//! The state that the load generator shares with its operations in flight, with the connection pools.

use super::expected_data::ExpectedFinalData;
use super::planner::OperationPlanner;
use crate::driver::{WorkloadDriverContext, WorkloadProtocolDriver};
use results::service::ServiceEventRecord;
use spec::layout::ExperimentHost;
use spec::values::duration_or_millis;
use std::cell::{Cell, RefCell};
use std::collections::HashSet;
use std::io;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::Semaphore;

/// The workload's connections to one node.
pub struct WorkloadConnectionPool<C> {
    /// What the results call the node: its name, or the floating address.
    pub name: Arc<str>,
    pub idle: RefCell<Vec<C>>,
    /// One permit for each connection that may be in use at a time.
    pub permits: Semaphore,
    /// How many operations have had a connection and have ended within their timeout, in whatever way.
    pub timely_ends: Cell<u64>,
    /// How many operations have had a connection and have timed out.
    pub timeouts: Cell<u64>,
}

/// The counters of a connection pool at the moment when an operation began to wait for one of its connections.
#[derive(Clone, Copy)]
pub struct ConnectionPoolProgress {
    timely_ends: u64,
    timeouts: u64,
}

impl<C> WorkloadConnectionPool<C> {
    pub fn progress(&self) -> ConnectionPoolProgress {
        ConnectionPoolProgress { timely_ends: self.timely_ends.get(), timeouts: self.timeouts.get() }
    }

    /// Whether the node has dealt in time with all that it was sent since `earlier`. A queue for the connections is
    /// then the workload's own doing, and otherwise the node's.
    pub fn has_kept_answering(&self, earlier: ConnectionPoolProgress) -> bool {
        self.timely_ends.get() > earlier.timely_ends && self.timeouts.get() == earlier.timeouts
    }
}

/// An open-loop load generator: a protocol driver, its connection pools, and counts of the operations under way.
pub struct LoadGenerator<D: WorkloadProtocolDriver> {
    pub driver: D,
    pub context: WorkloadDriverContext,
    /// The indices of the nodes that receive operations.
    pub targets: Vec<usize>,
    /// How long an operation may wait for a free connection, and how long it may take without that wait.
    pub timeout: Duration,
    /// The members that the set had before the run, as the service gave them.
    pub initial_members: RefCell<HashSet<String>>,
    pub planner: RefCell<OperationPlanner>,
    pub expected: RefCell<ExpectedFinalData>,
    /// The connection pool of each host, by the host's index.
    pub pools: Vec<WorkloadConnectionPool<D::Connection>>,
    /// How many operations have been started and have not ended.
    pub in_flight: Cell<usize>,
    /// How many operations are waiting for a free connection.
    pub backlog: Cell<u64>,
    /// How many operations got a connection only after a long wait.
    pub long_waits: Cell<u64>,
    /// How many operations were dropped because the connections were all busy with a service that was answering.
    pub dropped_from_queue: Cell<u64>,
    /// How many operations the service has answered so far.
    pub responses: Cell<u64>,
    /// The finished operations that have not been passed to the recorder yet.
    pub records: RefCell<Vec<ServiceEventRecord>>,
}

impl<D: WorkloadProtocolDriver> LoadGenerator<D> {
    pub fn new(driver: D, context: WorkloadDriverContext) -> Self {
        let WorkloadDriverContext { keys, layout, .. } = &context;
        let new_pool = |host: &ExperimentHost| WorkloadConnectionPool {
            name: keys.address.map_or(host.name.clone(), |address| address.to_string()).into(),
            idle: RefCell::default(),
            permits: Semaphore::new(keys.connections.unwrap_or(D::DEFAULT_CONNECTIONS)),
            timely_ends: Cell::new(0),
            timeouts: Cell::new(0),
        };
        Self {
            targets: layout.resolve(&keys.target),
            timeout: duration_or_millis(keys.timeout, 1000 * u64::from(driver.requests_per_operation())),
            driver,
            initial_members: RefCell::default(),
            planner: OperationPlanner::new(context.mix, context.seed).into(),
            expected: RefCell::default(),
            pools: layout.hosts.iter().map(new_pool).collect(),
            in_flight: Cell::new(0),
            backlog: Cell::new(0),
            long_waits: Cell::new(0),
            dropped_from_queue: Cell::new(0),
            responses: Cell::new(0),
            records: RefCell::default(),
            context,
        }
    }

    /// Takes an idle connection to the node that is still usable, or else opens a new one.
    pub async fn take_connection(&self, node: usize) -> io::Result<D::Connection> {
        loop {
            let idle = self.pools[node].idle.borrow_mut().pop();
            let Some(mut connection) = idle else { return self.driver.connect(node).await };
            if D::is_usable(&mut connection).await {
                return Ok(connection);
            }
        }
    }

    /// Puts a connection back into the node's pool after an operation that ended cleanly.
    pub fn return_connection(&self, node: usize, connection: D::Connection) {
        self.pools[node].idle.borrow_mut().push(connection);
    }
}
