//! What a process has once, however many contexts it opens.
//!
//! A node claims a range of queue pair numbers by binding an abstract socket, which the kernel
//! scopes to the network namespace and frees when the process dies.

mod guest;
mod handshake;
mod peer;
mod service;
mod table;

use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;

use guest::Guests;
pub(crate) use peer::Peer;
use peer::Peers;
use service::Service;
pub(crate) use table::Table;

use crate::error::Result;
use crate::limits::{MAX_CQ, MAX_QP};
use crate::memory::Memory;
use crate::os::{self, Shared, unpoisoned};
use crate::qp::Qp;
use crate::shm::{Arena, Directory, Extent};

pub(crate) struct Node {
    /// Which range of queue pair numbers is ours.
    range: u32,
    /// Tells this node from any other that has had its range or its process id.
    nonce: u64,
    pub(crate) arena: Arc<Arena>,
    pub(crate) directory: Shared<Directory>,
    _directory_extent: Extent,
    pub(crate) memory: Memory,
    pub(crate) qps: Table<Qp>,
    /// Which of the directory's doorbells are taken.
    pub(crate) bells: Table<()>,
    pub(crate) peers: Peers,
    pub(crate) guests: Guests,
    pub(crate) service: Service,
}

struct Running {
    node: Arc<Node>,
    contexts: usize,
    thread: JoinHandle<()>,
}

static RUNNING: Mutex<Option<Running>> = Mutex::new(None);

impl Node {
    /// The process's node, started if need be. Each call is matched by one of [`Self::release`].
    pub(crate) fn acquire() -> Result<Arc<Self>> {
        let mut running = unpoisoned(RUNNING.lock());
        // A forked child has the parent's node, but not its thread.
        std::mem::forget(running.take_if(|running| running.node.arena.is_inherited()));
        let running = match &mut *running {
            Some(running) => running,
            none => {
                let (range, listener) = handshake::claim_range()?;
                none.insert(Self::start(range, listener)?)
            }
        };
        running.contexts += 1;
        Ok(Arc::clone(&running.node))
    }

    fn start(range: u32, listener: OwnedFd) -> Result<Running> {
        let arena = Arena::new()?;
        let extent = arena.allocate(size_of::<Directory>())?;
        let node = Arc::new(Self {
            range,
            nonce: os::random(),
            directory: arena.file.map(extent.offset)?,
            _directory_extent: extent,
            arena,
            memory: Memory::new(),
            qps: Table::new("queue pairs", MAX_QP),
            bells: Table::new("completion queues", MAX_CQ),
            peers: Peers::default(),
            guests: Guests::default(),
            service: Service::new()?,
        });
        let thread = service::spawn(Arc::clone(&node), listener)?;
        Ok(Running { node, contexts: 0, thread })
    }

    /// Stops the node when its last context closes.
    pub(crate) fn release(&self) {
        if self.arena.is_inherited() {
            return;
        }
        let mut running = unpoisoned(RUNNING.lock());
        let last = running.take_if(|running| {
            running.contexts -= 1;
            running.contexts == 0
        });
        if let Some(last) = last {
            self.service.stop();
            let _ = last.thread.join();
        }
    }

    /// Has our own service thread look at one of our queue pairs.
    pub(crate) fn wake(&self, qp_num: u32) {
        service::wake(&self.directory.service, &self.service.waker, qp_num);
    }

    /// The number of our queue pair at `index`.
    pub(crate) fn qp_num(&self, index: usize) -> u32 {
        self.range * MAX_QP as u32 + index as u32
    }

    pub(crate) fn qp(&self, qp_num: u32) -> Option<Arc<Qp>> {
        self.qps.get(qp_num as usize % MAX_QP)
    }
}
