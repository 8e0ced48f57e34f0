//! Completion queues: their storage, arming and events. Polling, which does the QPs' work, is the
//! engine's.

mod channel;
mod cqe;
mod moderation;
mod sink;

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicUsize};
use std::sync::{Arc, Weak};
use std::time::Duration;

use anyverbs_proto::limits::Checker;
use anyverbs_sys::*;
pub(crate) use channel::Channel;
pub(crate) use cqe::Cqe;
use moderation::{Moderation, Verdict};
use rustix::io::Errno;
use rustix::time::ClockId;
pub(crate) use sink::Sink;

use crate::error::{Error, Result, announce};
use crate::limits::{CHECK, MAX_CQE};
use crate::nic::{Nic, Source};
use crate::os::{self, Guard, Lock, SharedPart};
use crate::shm::Doorbell;

#[derive(Clone, Copy, Default)]
pub(crate) struct CqOptions {
    /// Which clocks are read for each completion.
    pub(crate) timestamp: bool,
    pub(crate) wallclock: bool,
    /// Whether a completion that finds the queue full takes the oldest one's place.
    pub(crate) overwrites: bool,
}

/// The bits of [`Cq::flags`]. While any is set, every completion passes through the queue.
const HAS_QUEUED: u8 = 1;
const ARMED_FOR_SOLICITED: u8 = 2;
const ARMED_FOR_ALL: u8 = 4;
const ARMED: u8 = ARMED_FOR_SOLICITED | ARMED_FOR_ALL;
const OVERRUN: u8 = 8;
/// It has timestamps, or strict mode counts its entries.
const ALWAYS_QUEUES: u8 = 16;

pub(crate) struct Cq {
    pub(crate) nic: Arc<Nic>,
    /// Which of the directory's doorbells is this CQ's.
    pub(crate) index: u32,
    bell: SharedPart<Doorbell>,
    pub(crate) source: Arc<Source>,
    channel: Option<Arc<Channel>>,
    options: CqOptions,
    this: Weak<Self>,
    /// These two change only under the queue's lock.
    flags: AtomicU8,
    capacity: AtomicUsize,
    /// In strict mode, how many completions the poller has taken and not handed out.
    unreported: AtomicUsize,
    queue: Lock<Queue>,
    /// Whether any of its QPs has used UDP, so that polling reads the sockets.
    pub(crate) is_networked: AtomicBool,
}

struct Queue {
    /// The completions that no poll could take at once.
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
        nic: &Arc<Nic>,
        cqe: i64,
        channel: Option<Arc<Channel>>,
        options: CqOptions,
    ) -> Result<Arc<Self>> {
        let entries = Self::reserve(cqe)?;
        let mut index = 0;
        nic.host.bells.insert(|free| {
            index = free as u32;
            Ok(())
        })?;
        Ok(Self::assemble(nic, index, (cqe as usize, entries), channel, options))
    }

    /// The CQ of a QP that completes nothing. It needs no destruction.
    pub(crate) fn unused(nic: &Arc<Nic>) -> Arc<Self> {
        Self::assemble(nic, 0, Default::default(), None, CqOptions::default())
    }

    /// Room for `cqe` completions, which takes no memory until it is used.
    pub(crate) fn reserve(cqe: i64) -> Result<Vec<Cqe>> {
        CHECK.within("cqe", cqe, 1..=MAX_CQE.into())?;
        let mut entries = Vec::new();
        entries.try_reserve_exact(cqe as usize).map_err(|_| Errno::NOMEM)?;
        Ok(entries)
    }

    fn assemble(
        nic: &Arc<Nic>,
        index: u32,
        (capacity, entries): (usize, Vec<Cqe>),
        channel: Option<Arc<Channel>>,
        options: CqOptions,
    ) -> Arc<Self> {
        let always_queues = options.timestamp || options.wallclock || nic.settings.is_strict;
        Arc::new_cyclic(|this| Self {
            nic: Arc::clone(nic),
            index,
            bell: SharedPart::new(&nic.host.directory, |it| it.bell(index)),
            source: Arc::default(),
            channel,
            options,
            this: Weak::clone(this),
            flags: if always_queues { ALWAYS_QUEUES } else { 0 }.into(),
            capacity: capacity.into(),
            unreported: 0.into(),
            queue: Lock::new(Queue { entries, oldest: 0, moderation: Moderation::default() }),
            is_networked: false.into(),
        })
    }

    /// The caller holds the queue's lock.
    #[inline(always)]
    fn change_flags(&self, clear: u8, set: u8) {
        self.flags.store(self.flags.load(Relaxed) & !clear | set, Release);
    }

    /// Keeps the completions that have not been polled, of which the poller has `taken`.
    pub(crate) fn resize(&self, cqe: i64, taken: usize) -> Result<()> {
        let (mut entries, mut queue) = (Self::reserve(cqe)?, self.queue.lock());
        let unpolled = (taken + queue.entries.len()) as u64;
        Checker("what is yet to be polled").within("cqe", cqe, unpolled..=u64::MAX)?;
        entries.append(queue.in_order());
        queue.entries = entries;
        self.capacity.store(cqe as usize, Relaxed);
        Ok(())
    }

    /// Drops the queued completions that `is_stale` selects.
    pub(crate) fn purge(&self, is_stale: impl Fn(&Cqe) -> bool) {
        self.queue.lock().in_order().retain(|cqe| !is_stale(cqe));
    }

    pub(crate) fn moderate(&self, count: u16, period: Duration) {
        let mut queue = self.queue.lock();
        if queue.moderation.set(count, period) {
            self.notify(queue);
        }
    }

    /// Drops its unread events, and any that are yet to come.
    pub(crate) fn purge_events(&self) {
        self.nic.events.purge(&self.source);
        if let Some(channel) = &self.channel {
            channel.events.purge(&self.source);
        }
    }

    /// Gives up its doorbell. No QP uses it any more.
    pub(crate) fn free(&self) {
        // No alarm may disarm the bell once it is another CQ's.
        self.queue.lock().moderation = Moderation::default();
        self.bell().disarm();
        self.nic.host.bells.remove(self.index as usize);
    }

    #[inline(always)]
    pub(crate) fn bell(&self) -> &Doorbell {
        &self.bell
    }

    /// Whether a poll may hand a new completion straight to its caller.
    #[inline(always)]
    pub(crate) fn is_bypassable(&self) -> bool {
        self.flags.load(Acquire) == 0
    }

    /// Queues a completion, or returns false if the CQ is overrun.
    #[inline(never)]
    pub(crate) fn push(&self, cqe: Cqe) -> bool {
        let mut queue = self.queue.lock();
        let flags = self.flags.load(Relaxed);
        if flags & !HAS_QUEUED != 0 || queue.entries.len() >= self.capacity.load(Relaxed) {
            return self.push_with_care(queue, cqe);
        }
        queue.entries.push(cqe);
        self.flags.store(HAS_QUEUED, Release);
        true
    }

    /// The same when the CQ is full or armed, or has timestamps.
    #[inline(never)]
    fn push_with_care(&self, mut queue: Guard<Queue>, mut cqe: Cqe) -> bool {
        let flags = self.flags.load(Relaxed);
        if self.options.timestamp {
            cqe.timestamp = os::nanoseconds(Self::CLOCK);
        }
        if self.options.wallclock {
            cqe.wallclock = os::nanoseconds(ClockId::Realtime);
        }
        let len = queue.entries.len() + self.unreported.load(Relaxed);
        if len < self.capacity.load(Relaxed) && flags & OVERRUN == 0 {
            queue.entries.push(cqe);
        } else if self.options.overwrites {
            let oldest = queue.oldest;
            (queue.entries[oldest], queue.oldest) = (cqe, (oldest + 1) % queue.entries.len());
        } else {
            if flags & OVERRUN == 0 {
                self.report_overrun();
            }
            return false;
        }
        self.change_flags(0, HAS_QUEUED);
        let is_urgent = cqe.solicited || cqe.failure.is_some();
        if flags & if is_urgent { ARMED } else { ARMED_FOR_ALL } != 0 {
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
        self.change_flags(ARMED, 0);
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
        self.nic.host.service.set_alarm(period, move || {
            if let Some(cq) = this.upgrade()
                && let mut queue = cq.queue.lock()
                && queue.moderation.expire(round)
            {
                cq.notify(queue);
            }
        });
    }

    #[cold]
    fn report_overrun(&self) {
        self.change_flags(0, OVERRUN);
        let reason = self.overrun_error().0.reason;
        announce(format_args!("cannot add to the completion queue: {reason}"));
        self.nic.events.push(&self.source, IBV_EVENT_CQ_ERR);
    }

    #[inline(always)]
    pub(crate) fn has_queued(&self) -> bool {
        self.flags.load(Acquire) & HAS_QUEUED != 0
    }

    /// Replaces the contents of `batch` with the queued completions.
    #[inline(always)]
    pub(crate) fn take_queued(&self, batch: &mut Vec<Cqe>) {
        batch.clear();
        let mut queue = self.queue.lock();
        std::mem::swap(batch, queue.in_order());
        self.change_flags(HAS_QUEUED, 0);
    }

    /// In strict mode, lets the completions that the poller still has take up room.
    pub(crate) fn set_unreported(&self, count: usize) {
        self.unreported.store(if self.options.overwrites { 0 } else { count }, Relaxed);
    }

    /// Fails once completions have been lost.
    #[inline(always)]
    pub(crate) fn check_overrun(&self) -> Result<()> {
        if self.flags.load(Relaxed) & OVERRUN == 0 { Ok(()) } else { Err(self.overrun_error()) }
    }

    #[cold]
    fn overrun_error(&self) -> Error {
        let cqe = self.capacity.load(Relaxed);
        let reason = format!("it overran its {cqe} entries; poll sooner, or raise cqe");
        Error::new(Errno::OVERFLOW, reason)
    }

    pub(crate) fn has_channel(&self) -> bool {
        self.channel.is_some()
    }

    pub(crate) fn arm(&self, solicited_only: bool) {
        let _queue = self.queue.lock();
        self.change_flags(0, if solicited_only { ARMED_FOR_SOLICITED } else { ARMED_FOR_ALL });
        self.bell().arm();
    }

    #[inline(always)]
    pub(crate) fn is_armed(&self) -> bool {
        self.flags.load(Relaxed) & ARMED != 0
    }
}
