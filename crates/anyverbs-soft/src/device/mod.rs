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

use crate::error::{Error, Result};
use crate::node::Node;
use crate::os;

/// Reads an environment variable that turns something on.
fn switch(name: &str) -> Result<bool> {
    let value = std::env::var_os(name).unwrap_or_default();
    match value.to_string_lossy().trim().to_ascii_lowercase().as_str() {
        "" | "0" | "false" | "no" | "off" => Ok(false),
        "1" | "true" | "yes" | "on" => Ok(true),
        _ => Err(Error::invalid(format_args!("{name} is {value:?}, but must be 1 or 0"))),
    }
}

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
        let served = switch("ANYVERBS_SERVED")?;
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
