//! What a process has once, however many contexts it opens.
//!
//! A node claims a range of queue pair numbers by binding an abstract socket, which the kernel
//! scopes to the network namespace and frees when the process dies.

mod connection;
mod contact;
mod door;
mod flows;
mod guest;
pub(crate) mod handshake;
mod listeners;
mod message;
mod multicast;
pub(crate) mod names;
mod peer;
mod peer_memory;
mod peers;
mod quiesce;
mod quota;
mod reserve;
mod roll;
mod service;
mod table;
#[cfg(test)]
mod tests;

use std::sync::{Arc, Mutex, Weak};
use std::thread::JoinHandle;

pub(crate) use contact::Contact;
use flows::Flows;
use guest::Guests;
pub(crate) use listeners::Listening;
use multicast::Multicast;
pub(crate) use multicast::is_group;
pub(crate) use peer::Peer;
pub(crate) use peer_memory::PeerMapping;
use peer_memory::Unmapping;
use peers::Peers;
use quota::Quota;
pub(crate) use quota::Share;
pub(crate) use reserve::Reserve;
pub(crate) use roll::Roll;
use rustix::process::{Uid, geteuid};
use service::Service;
pub(crate) use table::Table;

use crate::cm::{self, Cm};
use crate::error::Result;
use crate::limits::{MAX_CQ, MAX_DM, MAX_PD, MAX_QP, MAX_SRQ};
use crate::memory::{Memory, monitor};
use crate::net::Net;
use crate::os::fork::PerProcess;
use crate::os::{self, Heirless, Shared, unpoisoned};
use crate::qp::Qp;
use crate::shm::{Arena, Directory};

pub(crate) struct Node {
    pub(crate) this: Weak<Self>,
    /// Which range of queue pair numbers is ours.
    pub(crate) range: u32,
    /// Tells this node from any other that has had its range or its process id.
    pub(crate) nonce: u64,
    pub(crate) arena: Arc<Arena>,
    pub(crate) directory: Shared<Directory>,

    pub(crate) memory: Memory,
    pub(crate) qps: Table<Qp>,
    /// Which of the directory's doorbells are taken.
    pub(crate) bells: Table<()>,
    pub(crate) pds: Quota,
    pub(crate) srqs: Quota,
    pub(crate) device_memory: Quota,
    multicast: Multicast,
    flows: Flows,
    pub(crate) peers: Peers,
    pub(crate) guests: Guests,
    unmapping: Unmapping,
    pub(crate) net: Net,
    pub(crate) cm: Cm,
    pub(crate) service: Service,
    pub(crate) reserve: Arc<Reserve>,
    /// Whose processes can find this one.
    user: Mutex<Uid>,
}

struct Running {
    node: Arc<Node>,
    contexts: usize,
    thread: JoinHandle<()>,
}

impl Running {
    fn stop(self) {
        self.node.cm.stop();
        self.node.service.stop();
        let _ = self.thread.join();
        self.node.peers.stop(&self.node);
    }
}

static RUNNING: PerProcess<Mutex<Option<Running>>> = PerProcess::new();

impl Node {
    /// The process's node, started if need be. Each call is matched by one of [`Self::release`].
    pub(crate) fn acquire() -> Result<Arc<Self>> {
        let mut running = unpoisoned(RUNNING.get().lock());
        let running = match &mut *running {
            Some(running) => running,
            none => {
                let (range, listener) = handshake::claim_range()?;
                let running = Self::start(range, listener)?;
                if let Err(error) = monitor::start(&running.node) {
                    running.stop();
                    return Err(error);
                }
                none.insert(running)
            }
        };
        running.contexts += 1;
        running.node.follow_user();
        Ok(Arc::clone(&running.node))
    }

    /// The process's node, if it is running and nobody is starting or stopping it.
    pub(crate) fn current() -> Option<Arc<Self>> {
        RUNNING.get().try_lock().ok()?.as_ref().map(|running| Arc::clone(&running.node))
    }

    /// Whether a process of this user on this host has `qp_num` in its range.
    pub(crate) fn is_neighbour(&self, qp_num: u32) -> bool {
        let range = handshake::range_of(qp_num);
        let call = || handshake::call(range).map(drop);
        self.owns(qp_num) || self.peers.include(range) || self.reserve.attempt(call).is_ok()
    }

    /// After `setuid`, lets the new user's processes find this one. Its peers so far stay.
    pub(crate) fn follow_user(&self) {
        let (mut user, now) = (unpoisoned(self.user.lock()), geteuid());
        if std::mem::replace(&mut *user, now) != now {
            // Listening again cannot fail, as the socket listens already.
            let _ = self.peers.with_listener(handshake::listen);
            self.cm.follow_user();
            self.sign_roll_again();
        }
    }

    fn start(range: u32, listener: Heirless) -> Result<Running> {
        let arena = Arena::new(size_of::<Directory>())?;
        let (directory, service) = (arena.file.map(0)?, Service::new()?);
        let reserve = Reserve::new(&service.waker)?;
        let node = Arc::new_cyclic(|this| Self {
            this: this.clone(),
            range,
            nonce: os::random(),
            directory,
            arena,
            memory: Memory::new(),
            qps: Table::new("queue pairs", MAX_QP),
            bells: Table::new("completion queues", MAX_CQ),
            pds: Quota::new("protection domains", MAX_PD),
            srqs: Quota::new("shared receive queues", MAX_SRQ),
            device_memory: Quota::new("bytes of device memory", MAX_DM),
            multicast: Multicast::default(),
            flows: Flows::default(),
            peers: Peers::new(&service, listener),
            guests: Guests::default(),
            unmapping: Unmapping::default(),
            net: Net::default(),
            cm: Cm::default(),
            service,
            reserve: Arc::clone(&reserve),
            user: geteuid().into(),
        });
        node.net.set_mad_handler(move |port, remote, mad| {
            cm::relay(range, &reserve, port, remote, mad)
        });
        let thread = service::spawn(Arc::clone(&node))?;
        Ok(Running { node, contexts: 0, thread })
    }

    /// Stops the node when its last context closes.
    pub(crate) fn release(&self) {
        let mut running = unpoisoned(RUNNING.get().lock());
        let last = running.take_if(|running| {
            running.contexts -= 1;
            running.contexts == 0
        });
        if let Some(last) = last {
            monitor::stop();
            last.stop();
        }
    }

    /// Has our own service thread look at one of our queue pairs.
    pub(crate) fn wake(&self, qp_num: u32) {
        service::wake(&self.directory, qp_num, || service::signal(&self.service.waker));
    }

    /// The number of our queue pair at `index`.
    pub(crate) fn qp_num(&self, index: usize) -> u32 {
        self.range * MAX_QP as u32 + index as u32
    }

    /// Whether `qp_num` is in our range.
    pub(crate) fn owns(&self, qp_num: u32) -> bool {
        handshake::range_of(qp_num) == self.range
    }

    pub(crate) fn qp(&self, qp_num: u32) -> Option<Arc<Qp>> {
        self.qps.get(qp_num as usize % MAX_QP)
    }
}
