//! Queue pairs of every type.
//!
//! All of its work is done under its lock, by whichever thread gets there: one that posts, one
//! that polls either of its completion queues, or the service thread. [`Engine`] is that thread's
//! hold on it.

mod address;
mod annex;
mod backlog;
mod batch;
mod call;
mod counters;
mod datagram;
mod direct;
mod engine;
mod execute;
mod kind;
mod link;
mod modify;
mod pace;
mod path;
mod progress;
mod queues;
mod raw;
mod receive;
mod request;
mod requester;
mod responder;
mod retire;
mod shortcut;
mod stopwatch;
mod tagged;
mod timer;
mod together;
mod unreliable;
mod watch;
mod wire;
mod xrc;

use std::mem;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, AtomicU64};
use std::time::Duration;

pub(crate) use address::{Address, MULTICAST_QP_NUM};
use annex::Annex;
use anyverbs_sys::*;
use engine::{Engine, State};
pub(crate) use kind::Kind;
pub(crate) use progress::Awaiting;
pub(crate) use queues::{Change, RecvQueue, SendQueue, SendWqe, Srq, Tag, Tags};
pub(crate) use shortcut::{Local, OneSided, Poster};
pub(crate) use xrc::Reference;

use crate::debug::{self, Dice};
use crate::device::{Context, Cq, Cqe, Source};
use crate::error::Result;
use crate::limits::{self, CHECK};
use crate::memory::RegionCache;
use crate::node::Node;
use crate::os::{Allocator, Lock, Shared, unpoisoned};
use crate::shm::Inbox;

/// The clock of rate limits.
fn now() -> Duration {
    Duration::from_nanos(crate::os::nanoseconds(rustix::time::ClockId::Monotonic))
}

pub(crate) struct Qp {
    pub(crate) qp_num: u32,
    /// The number in its completions, which for an annex is another's.
    public_num: u32,
    pub(crate) kind: Kind,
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
    /// Where its receives come from, unless it has them to itself.
    srq: Option<Arc<Srq>>,
    /// Whether that is the program's. A UD queue pair has one anyway, to share with its annexes.
    uses_srq: bool,
    /// The XRC domain that it is in, or zero.
    domain: u64,
    hears_itself: bool,
    pub(crate) strips_vlan: bool,
    annex: Option<Annex>,
    /// Blank while the queue pair cannot receive.
    inbox: Shared<Inbox>,
    pub(crate) dice: Dice,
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
    /// A poll found the lock taken, so the service thread need not go on in its place.
    is_wanted: AtomicBool,
    /// For its annexes, which cannot take its lock: its end of the path, its Q_Key, and whether one
    /// of them has failed.
    path: AtomicU64,
    qkey: AtomicU32,
    has_failed: AtomicBool,
    /// In strict mode, how many of the requests ever posted have had their slots freed.
    freed: AtomicU32,
}

/// What a new queue pair is to be.
pub(crate) struct Blueprint {
    pub(crate) kind: Kind,
    pub(crate) pd: u32,
    pub(crate) send_cq: Arc<Cq>,
    pub(crate) recv_cq: Arc<Cq>,
    pub(crate) srq: Option<Arc<Srq>>,
    pub(crate) cap: ibv_qp_cap,
    pub(crate) signal_all: bool,
    pub(crate) domain: u64,
    /// Whether it receives what it sends to its own multicast groups.
    pub(crate) hears_itself: bool,
    pub(crate) strips_vlan: bool,
    pub(crate) allocator: Option<Allocator>,
}

impl Blueprint {
    /// A queue pair without work queues, whose completions go to `cq`.
    pub(crate) fn bare(kind: Kind, pd: u32, cq: &Arc<Cq>) -> Self {
        Self {
            kind,
            pd,
            send_cq: Arc::clone(cq),
            recv_cq: Arc::clone(cq),
            srq: None,
            cap: ibv_qp_cap::default(),
            signal_all: false,
            domain: 0,
            hears_itself: true,
            strips_vlan: false,
            allocator: None,
        }
    }

    /// The sizes to grant. Those of a work queue that it does not have are ignored.
    fn granted(&self, is_strict: bool) -> Result<ibv_qp_cap> {
        let mut cap = self.cap;
        (cap.max_send_sge, cap.max_recv_sge) = (cap.max_send_sge.max(1), cap.max_recv_sge.max(1));
        // Cards round this up, and programs have come to rely on it.
        if !is_strict {
            cap.max_inline_data = cap.max_inline_data.max(limits::LEAST_INLINE);
        }
        if self.srq.is_some() || self.kind == Kind::XrcSend {
            (cap.max_recv_wr, cap.max_recv_sge) = (0, 0);
        }
        CHECK.qp_cap(&cap, &limits::QP)?;
        Ok(if self.kind == Kind::XrcRecv { ibv_qp_cap::default() } else { cap })
    }
}

/// How many requests of its own the device may need: two for the rendezvous of each tag.
fn max_own(srq: Option<&Srq>) -> u32 {
    srq.and_then(|srq| srq.tags.as_ref()).map_or(0, |tags| 2 * tags.limit)
}

impl Qp {
    pub(crate) fn new(context: &Arc<Context>, blueprint: Blueprint) -> Result<Arc<Self>> {
        let qp = Self::create(context, blueprint, None)?;
        match (qp.kind, &qp.srq) {
            (Kind::Ud | Kind::Raw, Some(srq)) => {
                unpoisoned(srq.datagram_users.write()).push(qp.qp_num)
            }
            (Kind::XrcRecv, _) => qp.list_target(),
            (Kind::XrcSrq, _) => qp.take_calls().inspect_err(|_| qp.destroy())?,
            _ => {}
        }
        Ok(qp)
    }

    fn create(
        context: &Arc<Context>,
        blueprint: Blueprint,
        annex: Option<Annex>,
    ) -> Result<Arc<Self>> {
        let cap = blueprint.granted(context.settings.is_strict)?;
        let Blueprint { kind, pd, send_cq, recv_cq, mut srq, allocator, .. } = blueprint;
        let uses_srq = srq.is_some();
        if kind.is_unconnected() && !uses_srq {
            let sizes = (cap.max_recv_wr, cap.max_recv_sge);
            srq = Some(Srq::new(context, pd, sizes, allocator, None)?);
        }
        let send_queue = SendQueue::new(kind, &cap, max_own(srq.as_deref()), allocator.as_ref())?;
        let recv_queue = match &srq {
            // These pass one receive between them, whatever its queue.
            _ if matches!(kind, Kind::XrcRecv | Kind::XrcSrq) => {
                RecvQueue::new(1, limits::QP.max_sge, None)?
            }
            Some(srq) => RecvQueue::new(1, srq.max_sge.max(limits::MAX_TAG_SGE as u32), None)?,
            None => RecvQueue::new(cap.max_recv_wr, cap.max_recv_sge, allocator.as_ref())?,
        };
        let (node, inbox) = (&context.node, Shared::blank()?);
        node.qps.insert(|index| {
            let qp_num = node.qp_num(index);
            node.directory.summons(qp_num).store(0, std::sync::atomic::Ordering::Relaxed);
            let regions = RegionCache::new(
                Arc::clone(node),
                qp_num,
                pd,
                srq.as_ref().map_or(pd, |srq| srq.pd),
            );
            Ok(Self {
                qp_num,
                public_num: annex.as_ref().map_or(qp_num, |annex| annex.public_num),
                kind,
                context: Arc::clone(context),
                node: Arc::clone(node),
                pd,
                send_cq,
                recv_cq,
                source: Arc::default(),
                cap,
                signal_all: blueprint.signal_all,
                served: annex.as_ref().map_or(context.settings.served, |it| it.front.served),
                srq,
                uses_srq,
                domain: blueprint.domain,
                hears_itself: blueprint.hears_itself,
                strips_vlan: blueprint.strips_vlan,
                // Annexes send nothing, and come at times that would change the others' dice.
                dice: if annex.is_some() { Dice::new(0, 0) } else { context.next_dice() },
                annex,
                inbox,
                hints: Hints::default(),
                state: Lock::new(State::new(context, regions, send_queue, recv_queue)),
            })
        })
    }

    /// Once this returns, the queue pair touches no memory and makes no completion.
    pub(crate) fn destroy(&self) {
        self.drain_backlogs();
        let is_first = self.drive(|engine| engine.destroy());
        if is_first && self.context.settings.stats && !self.is_annex() {
            debug::remember(self);
        }
        if let (Kind::Ud | Kind::Raw, Some(srq)) = (self.kind, &self.srq) {
            unpoisoned(srq.datagram_users.write()).retain(|&user| user != self.qp_num);
        }
        while let Some(group) =
            (self.kind == Kind::Ud).then(|| self.node.any_group_of(self.qp_num)).flatten()
        {
            let _ = self.detach(group);
        }
        while let Some(flow) = self.any_flow() {
            self.node.remove_flow(flow);
        }
    }

    pub(crate) fn any_flow(&self) -> Option<usize> {
        (self.kind == Kind::Raw).then(|| self.node.any_flow_of(self.qp_num)).flatten()
    }

    /// An empty send queue like its own.
    pub(crate) fn new_send_queue(&self, allocator: Option<&Allocator>) -> Result<SendQueue> {
        SendQueue::new(self.kind, &self.cap, max_own(self.srq.as_deref()), allocator)
    }

    /// Takes its completions out of their queues, as cards do at Reset and at destruction. Those of
    /// a shared receive queue stay, since they give its buffers back.
    pub(crate) fn purge_completions(&self) {
        let is_stale =
            |cqe: &Cqe| cqe.qp_num == self.qp_num && !(self.uses_srq && cqe.is_receive());
        self.send_cq.purge(is_stale);
        if !Arc::ptr_eq(&self.send_cq, &self.recv_cq) {
            self.recv_cq.purge(is_stale);
        }
    }

    /// Frees a destroyed queue pair's work queues now, since a poller may hold the rest for long.
    pub(crate) fn release(&self) {
        let empty = (
            SendQueue::new(self.kind, &ibv_qp_cap::default(), 0, None),
            RecvQueue::new(0, 0, None),
        );
        if let (Ok(mut send), Ok(mut recv)) = empty {
            let mut state = self.state.lock();
            mem::swap(&mut state.send_queue, &mut send);
            mem::swap(&mut state.recv_queue, &mut recv);
        }
        if let Some(srq) = self.own_srq() {
            srq.release();
        }
    }

    pub(crate) fn is_annex(&self) -> bool {
        self.annex.is_some()
    }

    /// The queue pair that its peer takes it for.
    fn front(&self) -> &Self {
        self.annex.as_ref().map_or(self, |annex| &annex.front)
    }

    fn called_num(&self) -> u32 {
        self.front().qp_num
    }

    #[inline(always)]
    fn tags(&self) -> Option<&Tags> {
        self.srq.as_ref()?.tags.as_ref()
    }

    fn own_srq(&self) -> Option<&Srq> {
        self.srq.as_deref().filter(|_| !self.uses_srq)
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
        if !self.kind.is_reliable() {
            self.settle_packets();
        }
        self.drive(|engine| engine.post_recv(fill))
    }

    /// Lets go of the evicted mappings of peers' memory. Returns false if the lock is taken.
    pub(crate) fn prune_mappings(&self) -> bool {
        let Some(mut state) = self.state.try_lock() else { return false };
        state.links().for_each(|link| link.reach.prune());
        Engine::run(self, &mut state, None, |_| true)
    }

    /// Stops using a region, after any copy in progress.
    pub(crate) fn forget_region(&self, key: u32) {
        self.drive(|engine| engine.state.regions.forget(key));
    }
}
