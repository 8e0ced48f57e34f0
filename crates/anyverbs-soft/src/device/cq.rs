//! A completion queue: the side that completions enter by.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicUsize};
use std::sync::{Arc, Weak};
use std::time::Duration;

use anyverbs_proto::limits::Checker;
use anyverbs_sys::*;
use rustix::io::Errno;
use rustix::time::ClockId;

use super::moderation::{Moderation, Verdict};
use super::{Channel, Context, Cqe, Poller, Source};
use crate::error::{Error, Result, announce};
use crate::limits::{CHECK, MAX_CQE};
use crate::node::Node;
use crate::os::{self, Guard, Lock};
use crate::shm::Doorbell;

#[derive(Clone, Copy, Default)]
pub(crate) struct CqOptions {
    /// Which clocks are read for each completion.
    pub(crate) timestamp: bool,
    pub(crate) wallclock: bool,
    /// Whether a completion that finds the queue full takes the oldest one's place.
    pub(crate) overwrites: bool,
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
    channel: Option<Arc<Channel>>,
    options: CqOptions,
    this: Weak<Self>,
    /// It changes only under both locks.
    capacity: AtomicUsize,
    /// In strict mode, how many completions the poller has taken and not handed out.
    lent: AtomicUsize,
    pub(super) is_strict: bool,
    /// Its lock also guards changes of `armed`.
    queue: Lock<Queue>,
    has_queued: AtomicBool,
    armed: AtomicU8,
    overrun: AtomicBool,
    /// Whether any of its queue pairs has used UDP, so that polling reads the sockets.
    pub(crate) is_networked: AtomicBool,
    pub(crate) poller: Lock<Poller>,
}

struct Queue {
    /// Completions made outside a poll of this queue.
    entries: Vec<Cqe>,
    /// Where they begin, once some have been overwritten.
    oldest: usize,
    moderation: Moderation,
}

impl Queue {
    #[inline(always)]
    fn in_order(&mut self) -> &mut Vec<Cqe> {
        if self.oldest != 0 {
            self.entries.rotate_left(std::mem::take(&mut self.oldest));
        }
        &mut self.entries
    }
}

impl Cq {
    /// The clock behind completion timestamps.
    pub(crate) const CLOCK: ClockId = ClockId::Monotonic;

    pub(crate) fn new(
        context: &Arc<Context>,
        cqe: i64,
        channel: Option<Arc<Channel>>,
        options: CqOptions,
    ) -> Result<Arc<Self>> {
        CHECK.within("cqe", cqe, 1..=MAX_CQE.into())?;
        let capacity = cqe as usize;
        let room = [reserve(capacity)?, reserve(capacity)?];
        let mut index = 0;
        context.node.bells.insert(|free| {
            index = free as u32;
            Ok(())
        })?;
        Ok(Self::assemble(context, index, (capacity, room), channel, options))
    }

    /// The queue of a queue pair that completes nothing. It needs no destruction.
    pub(crate) fn unused(context: &Arc<Context>) -> Arc<Self> {
        Self::assemble(context, 0, Default::default(), None, CqOptions::default())
    }

    fn assemble(
        context: &Arc<Context>,
        index: u32,
        (capacity, [entries, ready]): (usize, [Vec<Cqe>; 2]),
        channel: Option<Arc<Channel>>,
        options: CqOptions,
    ) -> Arc<Self> {
        Arc::new_cyclic(|this| Self {
            context: Arc::clone(context),
            node: Arc::clone(&context.node),
            index,
            source: Arc::default(),
            channel,
            options,
            this: Weak::clone(this),
            capacity: capacity.into(),
            lent: 0.into(),
            is_strict: context.settings.is_strict,
            queue: Lock::new(Queue { entries, oldest: 0, moderation: Moderation::default() }),
            has_queued: false.into(),
            armed: UNARMED.into(),
            overrun: false.into(),
            is_networked: false.into(),
            poller: Lock::new(Poller::new(ready)),
        })
    }

    /// Keeps the completions that have not been polled.
    pub(crate) fn resize(&self, cqe: i64) -> Result<()> {
        CHECK.within("cqe", cqe, 1..=MAX_CQE.into())?;
        let (mut entries, ready) = (reserve(cqe as usize)?, reserve(cqe as usize)?);
        let (mut poller, mut queue) = (self.poller.lock(), self.queue.lock());
        let unpolled = (poller.len() + queue.entries.len()) as u64;
        Checker("what is yet to be polled").within("cqe", cqe, unpolled..=u64::MAX)?;
        entries.append(queue.in_order());
        queue.entries = entries;
        poller.move_to(ready);
        self.capacity.store(cqe as usize, Relaxed);
        Ok(())
    }

    /// Drops the completions that `is_stale` selects.
    pub(crate) fn purge(&self, is_stale: impl Fn(&Cqe) -> bool) {
        // The caller may itself be between `ibv_start_poll` and `ibv_end_poll`.
        let mut poller = os::lock_within(&self.poller, Duration::from_millis(100));
        poller.iter_mut().for_each(|poller| poller.purge(&is_stale));
        if let Some(poller) = poller.filter(|_| self.is_strict) {
            self.note_polled(&[], poller.len());
        }
        self.queue.lock().in_order().retain(|cqe| !is_stale(cqe));
    }

    pub(crate) fn moderate(&self, count: u16, period: Duration) {
        let mut queue = self.queue.lock();
        if queue.moderation.set(count, period) {
            self.notify(queue);
        }
    }

    /// No queue pair uses the queue any more.
    pub(crate) fn destroy(&self) {
        self.purge_events();
        self.source.wait_for_acknowledgements();
        self.free(Some(self.poller.lock()));
    }

    /// The same as its context is closed, which waits neither for events to be acknowledged nor for
    /// `ibv_end_poll`.
    pub(crate) fn abandon(&self) {
        self.purge_events();
        self.free(os::lock_within(&self.poller, Duration::from_millis(100)));
    }

    fn purge_events(&self) {
        self.context.events.purge(&self.source);
        if let Some(channel) = &self.channel {
            channel.events.purge(&self.source);
        }
    }

    fn free(&self, poller: Option<Guard<Poller>>) {
        if let Some(mut poller) = poller {
            *poller = Poller::new(Vec::new());
        }
        // No alarm may disarm the bell once it is another queue's.
        self.queue.lock().moderation = Moderation::default();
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
        if self.options.timestamp {
            cqe.timestamp = os::nanoseconds(Self::CLOCK);
        }
        if self.options.wallclock {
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
        if self.has_queued.load(Relaxed)
            || self.is_armed()
            || self.overrun.load(Relaxed)
            || self.is_strict
        {
            0
        } else {
            self.capacity.load(Relaxed).saturating_sub(ready.len())
        }
    }

    /// How many may go there without passing through [`Self::push`].
    #[inline(always)]
    pub(crate) fn plain_room(&self, ready: &[Cqe]) -> usize {
        if self.options.timestamp || self.options.wallclock { 0 } else { self.room_in(ready) }
    }

    #[inline(always)]
    fn enqueue(&self, cqe: Cqe) -> bool {
        let mut queue = self.queue.lock();
        if queue.entries.len() + self.lent.load(Relaxed) < self.capacity.load(Relaxed)
            && !self.overrun.load(Relaxed)
        {
            queue.entries.push(cqe);
        } else if self.options.overwrites {
            let oldest = queue.oldest;
            (queue.entries[oldest], queue.oldest) = (cqe, (oldest + 1) % queue.entries.len());
        } else {
            self.note_overrun();
            return false;
        }
        self.has_queued.store(true, Release);
        let urgent = cqe.solicited || cqe.failure.is_some();
        if self.armed.load(Relaxed) >= if urgent { ARMED_FOR_SOLICITED } else { ARMED_FOR_ALL } {
            match queue.moderation.admit() {
                Verdict::Notify => self.notify(queue),
                Verdict::Hold => {}
                Verdict::HoldFor(round, period) => self.notify_after(round, period),
            }
        }
        true
    }

    #[inline(never)]
    fn notify(&self, queue: Guard<Queue>) {
        self.armed.store(UNARMED, Relaxed);
        self.bell().disarm();
        // The thread that wakes will want the lock.
        drop(queue);
        if let Some(channel) = &self.channel {
            channel.push(&self.source);
        }
    }

    #[cold]
    fn notify_after(&self, round: u32, period: Duration) {
        let this = Weak::clone(&self.this);
        self.node.service.set_alarm(period, move || {
            if let Some(cq) = this.upgrade()
                && let mut queue = cq.queue.lock()
                && queue.moderation.expire(round)
            {
                cq.notify(queue);
            }
        });
    }

    #[cold]
    fn note_overrun(&self) {
        if !self.overrun.swap(true, Relaxed) {
            announce(format_args!(
                "cannot add to the completion queue: {}",
                self.overrun_error().0.reason
            ));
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
        std::mem::swap(ready, queue.in_order());
        self.has_queued.store(false, Relaxed);
    }

    /// In strict mode: frees the send slots up to each of `polled`, and lets the `left` that the
    /// poller still has take up room.
    #[cold]
    pub(super) fn note_polled(&self, polled: &[Cqe], left: usize) {
        self.lent.store(if self.options.overwrites { 0 } else { left }, Relaxed);
        for cqe in polled.iter().filter(|cqe| !cqe.is_receive()) {
            self.node.qp(cqe.qp_num).inspect(|qp| qp.free_slots(cqe.tags as u32));
        }
    }

    /// Fails once completions have been lost.
    #[inline(always)]
    pub(super) fn check_overrun(&self) -> Result<()> {
        if self.overrun.load(Relaxed) { Err(self.overrun_error()) } else { Ok(()) }
    }

    #[cold]
    fn overrun_error(&self) -> Error {
        let cqe = self.capacity.load(Relaxed);
        let reason = format!("it overran its {cqe} entries; poll sooner, or raise cqe");
        Error::new(Errno::OVERFLOW, reason)
    }

    pub(crate) fn arm(&self, solicited_only: bool) {
        if self.channel.is_some() {
            if self.is_networked.load(Relaxed) {
                self.node.expect_sleep();
            }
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
