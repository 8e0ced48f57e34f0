//! A connected holder, and the queue pairs through which it reaches our memory.

use std::collections::{HashMap, HashSet};
use std::net::SocketAddr;
use std::sync::Arc;

use anyverbs::QueuePair;

use crate::control::Wire;
use crate::control::message::RailId;
use crate::{HolderReport, Result};

/// How often a device is asked to move a queue pair to Error.
const FENCE_TRIES: usize = 3;

pub(super) struct Holder {
    pub(super) wire: Arc<Wire>,
    /// Those that it has opened and not released.
    pub(super) leases: HashSet<u64>,
    pub(super) counters: HolderReport,
    rails: HashMap<RailId, QueuePair>,
}

impl Holder {
    pub(super) fn new(wire: Arc<Wire>, address: SocketAddr) -> Self {
        let counters =
            HolderReport { address, leases: 0, rails: 0, bytes_written: 0, bytes_read: 0 };
        Self { wire, leases: HashSet::new(), counters, rails: HashMap::new() }
    }

    /// The holder learns the queue pair's number only after this, so it has had no byte yet.
    pub(super) fn link(&mut self, rail: RailId, qp: QueuePair) -> Result<()> {
        self.unlink(rail).map(|()| drop(self.rails.insert(rail, qp)))
    }

    /// Once this succeeds, no byte lands through the rail.
    pub(super) fn unlink(&mut self, rail: RailId) -> Result<()> {
        self.rails.get_mut(&rail).map_or(Ok(()), fence)?;
        self.rails.remove(&rail);
        Ok(())
    }

    /// Likewise through any rail. The holder finds its connection closed, and makes another.
    pub(super) fn fence(&mut self) -> Result<()> {
        self.wire.close();
        let results = Vec::from_iter(self.rails.values_mut().map(fence));
        results.into_iter().collect()
    }

    pub(super) fn report(&self) -> HolderReport {
        HolderReport { leases: self.leases.len(), rails: self.rails.len(), ..self.counters }
    }
}

fn fence(qp: &mut QueuePair) -> Result<()> {
    Ok((1..FENCE_TRIES).fold(qp.set_error(), |result, _| result.or_else(|_| qp.set_error()))?)
}
