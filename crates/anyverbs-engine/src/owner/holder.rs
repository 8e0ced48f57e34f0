//! A connected holder, and the queue pairs through which it reaches our memory.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use anyverbs::{CompletionQueue, Endpoint, QueuePair};

use crate::control::Wire;
use crate::control::message::RailId;
use crate::ports::Port;
use crate::{HolderReport, Result};

/// How often a device is asked to move a queue pair to Error.
const FENCE_TRIES: usize = 3;

pub(super) struct Holder {
    pub(super) wire: Arc<Wire>,
    /// Those that it has opened and not released.
    pub(super) leases: HashSet<u64>,
    /// The number of the last notice that arrived, which comes again if its answer was lost.
    pub(super) last_notice: Option<u64>,
    pub(super) counters: HolderReport,
    rails: HashMap<RailId, QueuePair>,
}

impl Holder {
    pub(super) fn new(
        wire: Arc<Wire>,
        address: std::net::SocketAddr,
        last_notice: Option<u64>,
    ) -> Self {
        let counters =
            HolderReport { address, leases: 0, rails: 0, bytes_written: 0, bytes_read: 0 };
        Self { wire, leases: HashSet::new(), last_notice, counters, rails: HashMap::new() }
    }

    pub(super) fn link(
        &mut self,
        rail: RailId,
        (port, cq): (&Port, &CompletionQueue),
        theirs: &Endpoint,
    ) -> Result<Endpoint> {
        self.unlink(rail)?;
        let qp = port.pd.qp_builder(cq).max_send_wr(1).max_recv_wr(1).build()?;
        let ours = qp.endpoint();
        self.rails.insert(rail, qp.connect(theirs)?);
        Ok(ours)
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
