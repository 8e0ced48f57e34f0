//! Contexts, completion queues and events.

pub(crate) mod attributes;
mod cq;
mod events;
mod gids;
mod poller;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use anyverbs_sys::ibv_event_type;
pub(crate) use cq::{Cq, Cqe, Stamps};
pub(crate) use events::{EventQueue, Source};
pub(crate) use gids::GidTable;
pub(crate) use poller::Poller;

use crate::error::Result;
use crate::node::Node;
use crate::os;

/// One opening of the device.
pub(crate) struct Context {
    pub(crate) node: Arc<Node>,
    pub(crate) id: u64,
    pub(crate) gids: GidTable,
    pub(crate) events: EventQueue<ibv_event_type>,
    /// Whether new queue pairs leave every copy to the memory's owner.
    pub(crate) served: AtomicBool,
}

impl Context {
    pub(crate) fn open() -> Result<Arc<Self>> {
        let served =
            std::env::var_os("ANYVERBS_SERVED").is_some_and(|it| !it.is_empty() && it != "0");
        Ok(Arc::new(Self {
            id: os::random(),
            gids: GidTable::read(),
            events: EventQueue::new()?,
            served: served.into(),
            node: Node::acquire()?,
        }))
    }

    /// Ends all access to what the program left registered, as closing a card does.
    pub(crate) fn close(&self) {
        if self.node.arena.is_inherited() {
            return;
        }
        for qp in self.node.qps.matching(|qp| qp.context.id == self.id) {
            qp.destroy();
        }
        for region in self.node.memory.regions.matching(|region| region.context == self.id) {
            let _ = self.node.deregister(&region);
        }
        self.node.release();
    }

    /// A number for a protection domain that no other in this process has.
    pub(crate) fn new_pd_id() -> u32 {
        static NEXT: AtomicU32 = AtomicU32::new(1);
        NEXT.fetch_add(1, Ordering::Relaxed)
    }
}
