//! A reliably connected queue pair.
//!
//! All of its work is done under its lock, by whichever thread gets there: one that posts, one
//! that polls either of its completion queues, or the service thread. [`Engine`] is that thread's
//! hold on it.

mod direct;
mod engine;
mod link;
mod modify;
mod progress;
mod queues;
mod requester;
mod responder;
mod retire;
mod shortcut;
mod timer;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, AtomicU64};

use anyverbs_sys::*;
use engine::{Engine, State};
pub(crate) use progress::Awaiting;
pub(crate) use queues::{RecvQueue, SendQueue, SendWqe};
pub(crate) use shortcut::{Local, Poster};

use crate::device::{Context, Cq, Source};
use crate::error::Result;
use crate::limits::{self, CHECK, MAX_QP};
use crate::node::Node;
use crate::os::{Lock, Shared};
use crate::shm::Inbox;

pub(crate) struct Qp {
    pub(crate) qp_num: u32,
    pub(crate) context: Arc<Context>,
    node: Arc<Node>,
    pd: u32,
    send_cq: Arc<Cq>,
    recv_cq: Arc<Cq>,
    pub(crate) source: Arc<Source>,
    /// The sizes that were granted.
    pub(crate) cap: ibv_qp_cap,
    pub(crate) signal_all: bool,
    /// Whether every copy is left to the memory's owner.
    served: bool,
    /// Blank while the queue pair cannot receive.
    inbox: Shared<Inbox>,
    hints: Hints,
    state: Lock<State>,
}

/// What lets a poller see, without the lock, that there is nothing to do.
#[derive(Default)]
struct Hints {
    /// The position of the next request in the inbox.
    cursor: AtomicU32,
    /// Whether requests are being ignored, after one was refused.
    halted: AtomicBool,
    awaiting: AtomicU8,
    /// The last receipt that was acted on.
    receipt: AtomicU64,
    /// Whether each completion queue looks at this queue pair when it is polled.
    hot_for_send: AtomicBool,
    hot_for_recv: AtomicBool,
    /// Someone found the lock taken, and leaves their work to its holder.
    nudged: AtomicBool,
}

/// What a new queue pair is to be.
pub(crate) struct Blueprint {
    pub(crate) pd: u32,
    pub(crate) send_cq: Arc<Cq>,
    pub(crate) recv_cq: Arc<Cq>,
    pub(crate) cap: ibv_qp_cap,
    pub(crate) signal_all: bool,
}

impl Qp {
    pub(crate) fn new(context: &Arc<Context>, blueprint: Blueprint) -> Result<Arc<Self>> {
        let Blueprint { pd, send_cq, recv_cq, mut cap, signal_all } = blueprint;
        CHECK.qp_cap(&cap, &limits::QP)?;
        cap.max_send_sge = cap.max_send_sge.max(1);
        cap.max_recv_sge = cap.max_recv_sge.max(1);
        let (send_queue, recv_queue) = (SendQueue::new(&cap)?, RecvQueue::new(&cap)?);
        let (node, inbox) = (&context.node, Shared::blank()?);
        node.qps.insert(|index| {
            let qp_num = node.qp_num(index);
            Ok(Self {
                qp_num,
                context: Arc::clone(context),
                node: Arc::clone(node),
                pd,
                send_cq,
                recv_cq,
                source: Arc::default(),
                cap,
                signal_all,
                served: context.served.load(std::sync::atomic::Ordering::Relaxed),
                inbox,
                hints: Hints::default(),
                state: Lock::new(State::new(node, qp_num, pd, send_queue, recv_queue)),
            })
        })
    }

    /// Once this returns, the queue pair touches no memory and makes no completion.
    pub(crate) fn destroy(&self) {
        self.drive(|engine| {
            engine.reset();
            engine.state.regions.clear();
        });
        self.node.qps.remove(self.qp_num as usize % MAX_QP);
        self.context.events.purge(&self.source);
    }

    /// Runs `work` under the lock.
    #[inline(always)]
    fn drive<T>(&self, work: impl FnOnce(&mut Engine) -> T) -> T {
        Engine::run(self, &mut self.state.lock(), None, work)
    }

    /// Has `fill` add requests to the send queue, and starts them even if it then fails.
    #[inline(always)]
    pub(crate) fn post_send(&self, fill: impl FnOnce(&mut Poster) -> Result<()>) -> Result<()> {
        let mut state = self.state.lock();
        let mut engine = Engine::new(self, &mut state, None);
        let posted = engine.post_send(fill);
        engine.finish();
        posted
    }

    /// Has `fill` add requests to the receive queue.
    #[inline(always)]
    pub(crate) fn post_recv(&self, fill: impl FnOnce(&mut RecvQueue) -> Result<()>) -> Result<()> {
        self.drive(|engine| engine.post_recv(fill))
    }

    /// Stops using a region, after any copy in progress.
    pub(crate) fn forget_region(&self, key: u32) {
        self.drive(|engine| engine.state.regions.forget(key));
    }
}
