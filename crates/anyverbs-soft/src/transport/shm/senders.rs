//! A receiver with many senders: a UD or raw-packet QP, or an XRC SRQ.
//!
//! Every ring has one producer, so that a stopped sender holds up nobody else. Each sender
//! therefore [makes a segment](super::Link::attach) in the receiver's arena, which the receiver
//! accepts as a sender channel. Only the channels that were busy lately are looked at. The others
//! set a bit.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::fence;

use super::{Rx, RxProbe};
use crate::cq::Sink;
use crate::error::Result;
use crate::limits::MAX_QP;
use crate::qp::{Failure, QpCore};
use crate::shm::{ALL_SENDERS, Extent, NotifyMode, RxSegment, SenderInfo};

/// A channel is parked once this many fruitless looks, at it and the other active ones, are spent.
const IDLE_LOOKS: usize = 8192;

/// The receiver's end of what one sender writes.
pub(in crate::transport) trait SenderChannel: Sized {
    /// `sender_bit` is for [`Rx::accept`].
    fn accept(
        core: &mut QpCore,
        extent: Extent,
        sender: &SenderInfo,
        sender_bit: u64,
    ) -> Result<Self>;

    fn rx(&mut self) -> &mut Rx;

    /// Carries out the sender's requests. `is_woken` says that it has woken the service thread.
    /// Returns whether there is more to do.
    fn receive(
        &mut self,
        core: &mut QpCore,
        sink: &mut Sink,
        is_woken: bool,
    ) -> Result<bool, Failure>;

    /// Whether requests that are left in it can still be carried out after the sender has gone.
    fn outlasts_sender(&mut self) -> bool;

    fn close(self, core: &mut QpCore);
}

struct Entry<C> {
    channel: C,
    /// The nonce of the sender's process.
    nonce: u64,
    bit: u64,
    idle_looks: usize,
    is_detached: bool,
}

pub(crate) struct Senders<C> {
    /// The receiver's own segment, which senders find it by. Nothing is sent to its rings.
    pub(in crate::transport) rx: Rx,
    /// The first `active` are looked at.
    entries: Vec<Entry<C>>,
    active: usize,
    /// The active channel at which the next look begins.
    next: usize,
    accepted: u32,
}

#[expect(private_bounds, reason = "only transports call these")]
impl<C: SenderChannel> Senders<C> {
    pub(in crate::transport) fn open(core: &mut QpCore, probe: &Arc<RxProbe>) -> Result<Self> {
        let rx = Rx::open(core, probe, core.attr.rq_psn)?;
        Ok(Self { rx, entries: Vec::new(), active: 0, next: 0, accepted: 0 })
    }

    pub(in crate::transport) fn channels(&mut self) -> impl Iterator<Item = &mut C> {
        self.entries.iter_mut().map(|entry| &mut entry.channel)
    }

    pub(in crate::transport) fn active_channels(&mut self) -> impl Iterator<Item = &mut C> {
        self.entries[..self.active].iter_mut().map(|entry| &mut entry.channel)
    }

    /// Carries out the requests of the active channels, which a poll also gives its notify `mode`.
    /// `is_woken` says that a sender has woken the service thread. Returns whether there is more to
    /// do.
    #[inline(always)]
    pub(in crate::transport) fn progress(
        &mut self,
        core: &mut QpCore,
        sink: &mut Sink,
        (mode, is_woken): (Option<NotifyMode>, bool),
        mut on_request: impl FnMut(),
    ) -> Result<bool, Failure> {
        let bits = core.config.nic.host.directory.active_senders(core.config.qp_num);
        let woken =
            if bits.load(SeqCst) == 0 { 0 } else { self.activate(bits.swap(0, SeqCst), core) };
        let (mut has_more, mut has_idle, active) = (false, false, self.active);
        for _ in 0..active {
            self.next = if self.next + 1 < active { self.next + 1 } else { 0 };
            let entry = &mut self.entries[self.next];
            let rx = entry.channel.rx();
            mode.map(|mode| rx.set_mode(mode));
            let is_woken = is_woken && woken & entry.bit != 0;
            if rx.probe.has_request() || is_woken {
                on_request();
                has_more |= entry.channel.receive(core, sink, is_woken)?;
                entry.idle_looks = 0;
            } else {
                entry.idle_looks += active;
            }
            has_idle |= entry.idle_looks >= IDLE_LOOKS || entry.is_detached;
            if sink.is_done_with(&core.config.recv_cq) {
                break;
            }
        }
        if has_idle {
            let is_idle =
                |entry: &mut Entry<C>| entry.idle_looks >= IDLE_LOOKS || entry.is_detached;
            self.deactivate(core, is_idle, NotifyMode::Parked);
        }
        Ok(has_more)
    }

    /// Makes the channels that have one of `bits` active, and returns those bits.
    #[cold]
    fn activate(&mut self, bits: u64, core: &mut QpCore) -> u64 {
        let known = self.entries.len();
        if bits & ALL_SENDERS != 0 {
            self.accept_pending(core);
            let alive = core.config.nic.host.inbound.nonces();
            for entry in &mut self.entries {
                let segment = entry.channel.rx().segment();
                entry.is_detached = segment.sender.is_detached.load(SeqCst) != 0
                    || !segment.is_open()
                    || !alive.contains(&entry.nonce);
            }
        }
        for index in self.active..self.entries.len() {
            let entry = &mut self.entries[index];
            if entry.bit & bits != 0 || entry.is_detached || index >= known {
                entry.idle_looks = 0;
                self.entries.swap(index, self.active);
                self.active += 1;
            }
        }
        bits
    }

    /// A segment that cannot be accepted is freed, and what it brought is lost.
    fn accept_pending(&mut self, core: &mut QpCore) {
        let (arena, pending) =
            (Arc::clone(&core.config.nic.host.arena), &self.rx.segment().pending_attach);
        let mut next = if pending.load(SeqCst) == 0 { 0 } else { pending.swap(0, SeqCst) };
        for _ in 0..MAX_QP {
            let Some(extent) = arena.adopt_segment(next) else { break };
            let Ok(segment) = arena.file.map::<RxSegment>(next) else { break };
            // Cutting the list keeps a corrupt one from going round.
            next = segment.sender.next.swap(0, Relaxed);
            let (nonce, bit) = (segment.sender.nonce.load(Relaxed), 1 << (self.accepted % 63));
            if self.rx.segment().is_open()
                && let Ok(channel) = C::accept(core, extent, &segment.sender, bit)
            {
                self.accepted = self.accepted.wrapping_add(1);
                self.entries.push(Entry { channel, nonce, bit, idle_looks: 0, is_detached: false });
            }
        }
    }

    /// Stops looking at the channels that `is_chosen` selects, unless they have requests. Returns
    /// whether any is still active.
    #[cold]
    fn deactivate(
        &mut self,
        core: &mut QpCore,
        is_chosen: impl Fn(&mut Entry<C>) -> bool,
        mode: NotifyMode,
    ) -> bool {
        for index in (0..self.active).rev() {
            let entry = &mut self.entries[index];
            if !is_chosen(entry) {
                continue;
            }
            let rx = entry.channel.rx();
            if rx.mode() != NotifyMode::Asleep {
                rx.set_mode(mode);
            }
            if rx.probe.has_request() && (!entry.is_detached || entry.channel.outlasts_sender()) {
                continue;
            }
            self.active -= 1;
            self.entries.swap(index, self.active);
            if self.entries[self.active].is_detached {
                self.entries.swap_remove(self.active).channel.close(core);
            }
        }
        self.active > 0
    }

    /// Has every sender ring or wake us from now on. Returns whether any has requests already.
    pub(in crate::transport) fn stop_polling(
        &mut self,
        core: &mut QpCore,
        mode: NotifyMode,
    ) -> bool {
        self.deactivate(core, |_| true, mode)
            || core.config.nic.host.directory.active_senders(core.config.qp_num).load(SeqCst) != 0
    }

    pub(in crate::transport) fn close(&mut self, core: &mut QpCore) {
        self.rx.refuse_peers(core);
        // A sender joins the list and then checks that we are open, so one of us sees the other.
        fence(SeqCst);
        self.accept_pending(core);
        self.active = 0;
        self.entries.drain(..).for_each(|entry| entry.channel.close(core));
        core.mrs.abandon();
        self.rx.close(core);
    }
}
