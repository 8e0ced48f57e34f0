//! A completion queue: the side that completions enter by.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU8};

use anyverbs_proto::Cause;
use anyverbs_sys::*;
use rustix::io::Errno;
use rustix::time::ClockId;

use super::{Context, EventQueue, Poller, Source};
use crate::error::{Error, Result};
use crate::limits::{CHECK, MAX_CQE};
use crate::node::Node;
use crate::os::{self, Lock};
use crate::shm::Doorbell;

/// One completion.
///
/// The order differs from `ibv_wc`'s on purpose: otherwise the compiler copies four fields with one
/// load, which stalls behind the four stores that have just set them.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct Cqe {
    pub(crate) src_qp: u32,
    pub(crate) imm_data: u32,
    pub(crate) wr_id: u64,
    pub(crate) qp_num: u32,
    pub(crate) opcode: u8,
    pub(crate) wc_flags: u8,
    pub(crate) solicited: bool,
    pub(crate) failure: Option<Cause>,
    pub(crate) timestamp: u64,
    pub(crate) wallclock: u64,
    pub(crate) byte_len: u32,
}

impl Cqe {
    #[inline(always)]
    pub(crate) fn status(&self) -> ibv_wc_status {
        self.failure.map_or(IBV_WC_SUCCESS, Cause::status)
    }

    #[inline(always)]
    pub(crate) fn vendor_err(&self) -> u32 {
        self.failure.map_or(0, |cause| cause as u32)
    }
}

/// Which clocks are read for each completion.
#[derive(Clone, Copy, Default)]
pub(crate) struct Stamps {
    pub(crate) timestamp: bool,
    pub(crate) wallclock: bool,
}

const UNARMED: u8 = 0;
const ARMED_FOR_SOLICITED: u8 = 1;
const ARMED_FOR_ALL: u8 = 2;

pub(crate) struct Cq {
    pub(crate) context: Arc<Context>,
    pub(super) node: Arc<Node>,
    /// Which of the directory's doorbells is this queue's.
    pub(crate) index: u32,
    pub(crate) source: Arc<Source>,
    channel: Option<Arc<EventQueue<()>>>,
    stamps: Stamps,
    capacity: usize,
    /// Completions made outside a poll of this queue. Its lock also guards changes of `armed`.
    queue: Lock<Vec<Cqe>>,
    has_queued: AtomicBool,
    armed: AtomicU8,
    overrun: AtomicBool,
    pub(crate) poller: Lock<Poller>,
}

impl Cq {
    /// The clock behind completion timestamps.
    pub(crate) const CLOCK: ClockId = ClockId::Monotonic;

    pub(crate) fn new(
        context: &Arc<Context>,
        cqe: i64,
        channel: Option<Arc<EventQueue<()>>>,
        stamps: Stamps,
    ) -> Result<Arc<Self>> {
        CHECK.within("cqe", cqe, 1..=MAX_CQE.into())?;
        let capacity = cqe as usize;
        let (queue, ready) = (reserve(capacity)?, reserve(capacity)?);
        let mut index = 0;
        context.node.bells.insert(|free| {
            index = free as u32;
            Ok(())
        })?;
        Ok(Arc::new(Self {
            context: Arc::clone(context),
            node: Arc::clone(&context.node),
            index,
            source: Arc::default(),
            channel,
            stamps,
            capacity,
            queue: Lock::new(queue),
            has_queued: false.into(),
            armed: UNARMED.into(),
            overrun: false.into(),
            poller: Lock::new(Poller::new(ready)),
        }))
    }

    /// No queue pair uses the queue any more.
    pub(crate) fn destroy(&self) {
        self.context.events.purge(&self.source);
        if let Some(channel) = &self.channel {
            channel.purge(&self.source);
        }
        self.source.wait_for_acknowledgements();
        *self.poller.lock() = Poller::new(Vec::new());
        self.bell().disarm();
        self.node.bells.remove(self.index as usize);
    }

    #[inline(always)]
    pub(crate) fn bell(&self) -> &Doorbell {
        self.node.directory.bell(self.index)
    }

    /// Adds a completion, or returns false if the queue is overrun.
    ///
    /// A poll of this queue passes its own list as `ready`. While nothing older is queued, the
    /// completion goes straight there and no lock is taken.
    #[inline(always)]
    pub(crate) fn push(&self, mut cqe: Cqe, ready: Option<&mut Vec<Cqe>>) -> bool {
        if self.stamps.timestamp {
            cqe.timestamp = os::nanoseconds(Self::CLOCK);
        }
        if self.stamps.wallclock {
            cqe.wallclock = os::nanoseconds(ClockId::Realtime);
        }
        match ready {
            Some(ready) if self.room_in(ready) > 0 => {
                ready.push(cqe);
                true
            }
            _ => self.enqueue(cqe),
        }
    }

    /// How many completions may go straight to a poll's list.
    #[inline(always)]
    fn room_in(&self, ready: &[Cqe]) -> usize {
        if self.has_queued.load(Relaxed) || self.is_armed() || self.overrun.load(Relaxed) {
            0
        } else {
            self.capacity - ready.len()
        }
    }

    /// How many may go there without passing through [`Self::push`].
    #[inline(always)]
    pub(crate) fn plain_room(&self, ready: &[Cqe]) -> usize {
        if self.stamps.timestamp || self.stamps.wallclock { 0 } else { self.room_in(ready) }
    }

    #[inline(always)]
    fn enqueue(&self, cqe: Cqe) -> bool {
        let mut queue = self.queue.lock();
        if queue.len() == self.capacity || self.overrun.load(Relaxed) {
            self.note_overrun();
            return false;
        }
        queue.push(cqe);
        self.has_queued.store(true, Release);
        let urgent = cqe.solicited || cqe.failure.is_some();
        if self.armed.load(Relaxed) >= if urgent { ARMED_FOR_SOLICITED } else { ARMED_FOR_ALL } {
            self.armed.store(UNARMED, Relaxed);
            self.bell().disarm();
            // The thread that wakes will want the lock.
            drop(queue);
            if let Some(channel) = &self.channel {
                channel.push(&self.source, ());
            }
        }
        true
    }

    #[cold]
    fn note_overrun(&self) {
        if !self.overrun.swap(true, Relaxed) {
            self.context.events.push(&self.source, IBV_EVENT_CQ_ERR);
        }
    }

    #[inline(always)]
    pub(crate) fn has_queued(&self) -> bool {
        self.has_queued.load(Acquire)
    }

    /// Replaces the contents of `ready` with the queued completions.
    pub(super) fn collect(&self, ready: &mut Vec<Cqe>) {
        ready.clear();
        let mut queue = self.queue.lock();
        std::mem::swap(ready, &mut queue);
        self.has_queued.store(false, Relaxed);
    }

    /// Fails once completions have been lost.
    #[inline(always)]
    pub(super) fn check_overrun(&self) -> Result<()> {
        if self.overrun.load(Relaxed) { Err(self.overrun_error()) } else { Ok(()) }
    }

    #[cold]
    fn overrun_error(&self) -> Error {
        let cqe = self.capacity;
        let reason = format!("it overran its {cqe} entries; poll sooner, or raise cqe");
        Error::new(Errno::OVERFLOW, reason)
    }

    pub(crate) fn arm(&self, solicited_only: bool) {
        if self.channel.is_some() {
            let _queue = self.queue.lock();
            let level = if solicited_only { ARMED_FOR_SOLICITED } else { ARMED_FOR_ALL };
            self.armed.fetch_max(level, Relaxed);
            self.bell().arm();
        }
    }

    #[inline(always)]
    pub(crate) fn is_armed(&self) -> bool {
        self.armed.load(Relaxed) != UNARMED
    }
}

/// Room for `capacity` completions, which takes no memory until it is used.
fn reserve(capacity: usize) -> Result<Vec<Cqe>> {
    let mut entries = Vec::new();
    entries.try_reserve_exact(capacity).map_err(|_| Errno::NOMEM)?;
    Ok(entries)
}
