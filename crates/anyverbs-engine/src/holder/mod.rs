//! The half of an engine that uses tickets: it connects, links rails and moves the bytes.
//!
//! ```text
//! peer        the lock, and who does the work: a caller that waits, or else a task
//! session     the protocol with one owner
//! connection  the leases that are open on one control connection
//! jobs        transfers and notices, and what is left of each
//! rails       the pairs of ports, and which takes the next slice
//! rail, link  one pair's states, and its queue pair while it is up
//! gpu_copies  the way around the rails, between GPUs on one host
//! ```

mod connection;
mod dial;
mod gpu_copies;
mod job;
mod jobs;
mod link;
mod peer;
mod queues;
mod rail;
mod rails;
mod session;
mod window;

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

pub(crate) use job::{Outcome, Work};
use parking_lot::Mutex;
pub(crate) use peer::Peer;
use queues::Channel;
use tokio::runtime;

use crate::control::message::JobId;
use crate::ports::Port;
use crate::ticket::OwnerId;
use crate::{Error, PeerReport, Result, Ticket};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Timeouts {
    /// How long a cancelled transfer's slices have to complete.
    pub(crate) grace: Duration,
    pub(crate) rail: Duration,
    pub(crate) peer: Duration,
}

/// What all peers share.
struct Context {
    ports: Arc<[Port]>,
    /// One for each port.
    channels: Vec<Arc<Channel>>,
    runtime: runtime::Handle,
    timeouts: Timeouts,
    /// Numbers never repeat, so that an owner can tell a new notice from a repeated one.
    next_job: AtomicU64,
}

pub(crate) struct Holder {
    context: Arc<Context>,
    /// Absent once the engine is closed.
    peers: Mutex<Option<BTreeMap<OwnerId, Arc<Peer>>>>,
    names: RandomState,
}

impl Holder {
    pub(crate) fn start(
        ports: &Arc<[Port]>,
        runtime: &runtime::Handle,
        timeouts: Timeouts,
    ) -> Result<Arc<Self>> {
        let channels =
            ports.iter().map(|port| Channel::start(port, runtime)).collect::<Result<_>>()?;
        let (ports, runtime) = (ports.clone(), runtime.clone());
        let context = Arc::new(Context { ports, channels, runtime, timeouts, next_job: 0.into() });
        Ok(Arc::new(Self {
            context,
            peers: Mutex::new(Some(BTreeMap::new())),
            names: RandomState::new(),
        }))
    }

    /// Gives the work back if the engine is closed.
    pub(crate) fn submit(
        self: &Arc<Self>,
        ticket: &Ticket,
        mut work: Work,
        outcome: &Arc<Outcome>,
    ) -> Result<(Arc<Peer>, JobId), (Error, Work)> {
        loop {
            let Some((peer, is_new)) = self.peer(ticket.owner()) else {
                return Err((Error::closed(), work));
            };
            let submitted = peer.submit(ticket, work, outcome);
            // Only now, since the task retires a peer that has no job.
            if is_new {
                self.context
                    .runtime
                    .spawn(self.clone().serve(ticket.owner().clone(), peer.clone()));
            }
            match submitted {
                Ok(job) => return Ok((peer, job)),
                Err(too_late) => work = too_late,
            }
        }
    }

    /// With whether it is new.
    fn peer(&self, owner: &OwnerId) -> Option<(Arc<Peer>, bool)> {
        let mut peers = self.peers.lock();
        let peers = peers.as_mut()?;
        if let Some(peer) = peers.get(owner) {
            return Some((peer.clone(), false));
        }
        // The same for each connection to one owner, and not to be guessed by others.
        let name = self.names.hash_one(owner);
        let peer = Arc::new(Peer::new(&self.context, name, owner.addresses[0]));
        peers.insert(owner.clone(), peer.clone());
        Some((peer, true))
    }

    async fn serve(self: Arc<Self>, owner: OwnerId, peer: Arc<Peer>) {
        let mut dialer = dial::Dialer::new(&owner);
        while !self.retire(&owner, &peer) {
            peer.connect_and_work(&mut dialer).await;
        }
    }

    /// Forgets a disconnected peer, unless it has jobs.
    fn retire(&self, owner: &OwnerId, peer: &Peer) -> bool {
        let mut peers = self.peers.lock();
        let is_retired = peer.retire();
        peers.as_mut().filter(|_| is_retired).map(|peers| peers.remove(owner));
        is_retired
    }

    pub(crate) fn close(&self) {
        let peers = self.peers.lock().take();
        peers.iter().flat_map(BTreeMap::values).for_each(|peer| peer.close());
    }

    pub(crate) fn explain(&self) -> Vec<PeerReport> {
        let peers = Vec::from_iter(self.peers.lock().iter().flat_map(BTreeMap::values).cloned());
        let mut reports = Vec::from_iter(peers.iter().filter_map(|peer| peer.explain()));
        reports.sort_by_key(|report| report.address);
        reports
    }
}
