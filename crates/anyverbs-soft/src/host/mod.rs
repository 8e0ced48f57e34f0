//! This process among the others on its host: its arena, its peers and its service thread.
//!
//! A process claims a range of queue pair numbers by binding an abstract socket, which the kernel
//! scopes to the network namespace and frees when the process dies.

mod acceptor;
mod connection;
mod contact;
mod flows;
pub(crate) mod handshake;
mod inbound;
mod listeners;
mod membership;
mod message;
mod multicast;
pub(crate) mod names;
mod peer;
mod peer_memory;
mod peers;
mod quiesce;
mod quota;
mod reserve;
mod service;
mod table;
#[cfg(test)]
mod tests;

use std::sync::{Arc, Mutex, Weak};

pub(crate) use connection::ServiceEvents;
pub(crate) use contact::Contact;
use flows::Flows;
use inbound::InboundPeers;
pub(crate) use listeners::Listening;
pub(crate) use membership::Membership;
use multicast::Multicast;
pub(crate) use multicast::is_group;
pub(crate) use peer::Peer;
pub(crate) use peer_memory::PeerMapping;
use peer_memory::Unmapping;
use peers::Peers;
pub(crate) use quota::{Quota, Share};
pub(crate) use reserve::Reserve;
use rustix::process::{Uid, geteuid};
pub(crate) use service::{Service, ServiceThread, Worker};
pub(crate) use table::Table;

use crate::error::Result;
use crate::limits::{MAX_CQ, MAX_QP};
use crate::os::{self, CloseOnFork, Shared, unpoisoned};
use crate::shm::{Arena, Directory};

pub(crate) struct Host {
    pub(crate) this: Weak<Self>,
    /// Which range of QP numbers is ours.
    pub(crate) range: u32,
    /// Tells this process from any other that has had its range or its process id.
    pub(crate) nonce: u64,
    pub(crate) arena: Arc<Arena>,
    pub(crate) directory: Arc<Shared<Directory>>,
    /// Which of the directory's doorbells are taken.
    pub(crate) bells: Table<()>,
    multicast: Multicast,
    flows: Flows,
    pub(crate) peers: Peers,
    pub(crate) inbound: InboundPeers,
    pub(crate) unmapping: Unmapping,
    pub(crate) service: Service,
    pub(crate) reserve: Arc<Reserve>,
    /// The user whose processes can find this one.
    user: Mutex<Uid>,
}

impl Host {
    /// Claims a range of QP numbers. Peers get no answer until a [`ServiceThread`] runs.
    pub(crate) fn new() -> Result<Arc<Self>> {
        crate::os::enable_biased_locks();
        let (range, listener) = handshake::claim_range()?;
        Self::with_range(range, listener)
    }

    fn with_range(range: u32, listener: CloseOnFork) -> Result<Arc<Self>> {
        let arena = Arena::new(size_of::<Directory>())?;
        let (directory, service) = (Arc::new(arena.file.map(0)?), Service::new()?);
        let reserve = Reserve::new(&service.waker)?;
        Ok(Arc::new_cyclic(|this| Self {
            this: this.clone(),
            range,
            nonce: os::random(),
            directory,
            arena,
            bells: Table::new("completion queues", MAX_CQ),
            multicast: Multicast::default(),
            flows: Flows::default(),
            peers: Peers::new(&service, listener),
            inbound: InboundPeers::default(),
            unmapping: Unmapping::default(),
            service,
            reserve,
            user: geteuid().into(),
        }))
    }

    /// Whether a process of this user on this host has `qp_num` in its range.
    pub(crate) fn is_local_qp(&self, qp_num: u32) -> bool {
        let range = handshake::range_of(qp_num);
        let connect = || handshake::connect(range).map(drop);
        self.owns(qp_num) || self.peers.include(range) || self.reserve.attempt(connect).is_ok()
    }

    /// After `setuid`, lets the new user's processes find this one. Its peers so far stay. Returns
    /// whether the user has changed.
    pub(crate) fn follow_user(&self) -> bool {
        let (mut user, now) = (unpoisoned(self.user.lock()), geteuid());
        let has_changed = std::mem::replace(&mut *user, now) != now;
        if has_changed {
            // Listening again cannot fail, as the socket listens already.
            let _ = self.peers.with_listener(handshake::listen);
            self.rejoin_topic();
        }
        has_changed
    }

    /// Has our own service thread look at one of our queue pairs.
    pub(crate) fn wake(&self, qp_num: u32) {
        if self.directory.request_service(qp_num) {
            os::fd::signal(&self.service.waker);
        }
    }

    /// The number of our queue pair at `index`.
    pub(crate) fn qp_num(&self, index: usize) -> u32 {
        self.range * MAX_QP as u32 + index as u32
    }

    /// Whether `qp_num` is in our range.
    pub(crate) fn owns(&self, qp_num: u32) -> bool {
        handshake::range_of(qp_num) == self.range
    }
}
