//! A QP's own RX segment: opening it, publishing attributes in it, and closing it.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};

use anyverbs_sys::*;

use crate::error::Result;
use crate::os::Shared;
use crate::qp::QpCore;
use crate::shm::{AckWord, Extent, NotifyMode, RxSegment};

/// Lets a poller see, without the QP's lock, whether its peer has written anything new.
pub(crate) struct RxProbe {
    /// Each new segment is mapped at the same address. While there is none, it shows zeroes.
    segment: Shared<RxSegment>,
    /// The position of the next request.
    cursor: AtomicU32,
    /// The bits of the last ACK word that was acted on.
    ack: AtomicU64,
}

impl RxProbe {
    pub(crate) fn new() -> Result<Arc<Self>> {
        Ok(Arc::new(Self { segment: Shared::blank()?, cursor: 0.into(), ack: 0.into() }))
    }

    #[inline(always)]
    pub(crate) fn has_request(&self) -> bool {
        self.segment.requests.is_ready(self.cursor.load(Relaxed))
    }

    #[inline(always)]
    pub(crate) fn has_new_ack(&self) -> bool {
        self.segment.ack() != self.ack.load(Relaxed)
    }

    #[inline(always)]
    pub(in crate::transport) fn segment(&self) -> &RxSegment {
        &self.segment
    }

    #[inline(always)]
    pub(in crate::transport) fn set_cursor(&self, position: u32) {
        self.cursor.store(position, Relaxed);
    }

    /// Hides the request at `position`, which was refused, and all that follow it.
    pub(super) fn ignore_requests(&self, position: u32) {
        // This is the same slot, but millions of laps away.
        self.set_cursor(position ^ 1 << 30);
    }

    #[inline(always)]
    pub(super) fn take_ack(&self) -> AckWord {
        let bits = self.segment.ack();
        self.ack.store(bits, Relaxed);
        AckWord::from_bits(bits)
    }

    pub(super) fn last_ack(&self) -> u64 {
        self.ack.load(Relaxed)
    }
}

/// How far the owner has read a segment.
#[derive(Clone, Copy, Default)]
pub(in crate::transport) struct Consumed {
    /// As the peer is to learn it.
    pub(in crate::transport) ack: AckWord,
    /// The position of the next response.
    pub(in crate::transport) responses: u32,
}

pub(in crate::transport) struct Rx {
    pub(in crate::transport) probe: Arc<RxProbe>,
    pub(in crate::transport) consumed: Consumed,
    /// What backs the segment, until it is closed.
    extent: Option<Extent>,
    mode: NotifyMode,
    /// Whether peers can find it in the directory.
    is_listed: bool,
}

impl Rx {
    /// Takes a new segment that expects `psn`, and lists it.
    pub(in crate::transport) fn open(
        core: &mut QpCore,
        probe: &Arc<RxProbe>,
        psn: u32,
    ) -> Result<Self> {
        let mut rx = Self::closed(Arc::clone(probe), true);
        rx.install(core, core.config.nic.host.arena.allocate_segment()?, psn)?;
        Ok(rx)
    }

    /// Takes over the segment that a sender has made. `sender_bit` is its channel's.
    pub(in crate::transport) fn accept(
        core: &mut QpCore,
        extent: Extent,
        sender_bit: u64,
    ) -> Result<Self> {
        let mut rx = Self::closed(RxProbe::new()?, false);
        rx.install(core, extent, 0)?;
        rx.segment().attrs.sender_bit.store(sender_bit, Relaxed);
        // Either the sender now sees that bit, or the caller finds its message.
        rx.segment().set_notify_mode(rx.mode);
        Ok(rx)
    }

    fn closed(probe: Arc<RxProbe>, is_listed: bool) -> Self {
        let (consumed, mode) = (Consumed::default(), NotifyMode::Parked);
        Self { probe, consumed, extent: None, mode, is_listed }
    }

    #[inline(always)]
    pub(in crate::transport) fn segment(&self) -> &RxSegment {
        &self.probe.segment
    }

    /// The segment's name in the arena, while it is open.
    pub(in crate::transport) fn name(&self) -> Option<u64> {
        self.extent.as_ref().map(|extent| extent.name)
    }

    /// Shows a segment that was in use before, and returns the present one as it is.
    pub(in crate::transport) fn swap(
        &mut self,
        extent: Extent,
        consumed: Consumed,
    ) -> Result<Option<(Extent, Consumed)>> {
        extent.file().remap(&self.probe.segment, extent.name)?;
        self.segment().set_notify_mode(self.mode);
        self.probe.set_cursor(consumed.ack.requests);
        self.probe.ack.store(0, Relaxed);
        let earlier = std::mem::replace(&mut self.consumed, consumed);
        Ok(self.extent.replace(extent).map(|extent| (extent, earlier)))
    }

    /// The same for a new segment.
    pub(in crate::transport) fn install(
        &mut self,
        core: &mut QpCore,
        extent: Extent,
        psn: u32,
    ) -> Result<Option<(Extent, Consumed)>> {
        let name = extent.name;
        let earlier = self.swap(extent, Consumed::default())?;
        let (config, segment) = (&core.config, self.segment());
        let attrs = &segment.attrs;
        attrs.peer_qp_num.store(core.attr.dest_qp_num, Relaxed);
        attrs.pd.store(config.pd, Relaxed);
        // A message's tag must be read before it is known where the message goes.
        attrs.allows_rendezvous.store((!config.is_served() && !core.matches_tags).into(), Relaxed);
        attrs.send_cq.store(config.send_cq.index, Relaxed);
        attrs.recv_cq.store(config.recv_cq.index, Relaxed);
        attrs.qp_type.store(config.qp_type as u32, Relaxed);
        attrs.domain.store(config.domain, Relaxed);
        attrs.qp_num.store(config.qp_num, Relaxed);
        segment.psn.store(psn, Relaxed);
        core.placed = 0;
        self.publish(core);
        attrs.epoch.store(1, Release);
        if self.is_listed {
            core.config.nic.host.directory.segment(core.config.qp_num).store(name, Release);
        }
        Ok(earlier)
    }

    /// Replaces a segment whose producer was reset. On failure nothing has changed.
    pub(super) fn renew(&mut self, core: &mut QpCore) -> Result<()> {
        let extent = core.config.nic.host.arena.allocate_segment()?;
        let (epoch, psn) = (self.segment().attrs.epoch.swap(0, Release), self.psn());
        let installed = self.install(core, extent, psn).map(drop);
        installed.inspect_err(|_| self.segment().attrs.epoch.store(epoch, Release))
    }

    /// Publishes the attributes that can change during a connection. Returns whether the path has
    /// changed, which both ends must then check again.
    pub(in crate::transport) fn publish(&self, core: &mut QpCore) -> bool {
        let (attrs, attr) = (&self.segment().attrs, &core.attr);
        // The first request to reach a QP in RTR raises an event, so the owner must see it.
        let is_served =
            core.config.is_served() || (attr.qp_state == IBV_QPS_RTR && !core.is_established);
        let access = match attr.max_dest_rd_atomic {
            0 => attr.qp_access_flags & IBV_ACCESS_REMOTE_WRITE,
            _ => attr.qp_access_flags,
        };
        attrs.access.store(access, Relaxed);
        attrs.direct_access.store(if is_served { 0 } else { access }, Relaxed);
        attrs.min_rnr_timer.store(attr.min_rnr_timer.into(), Relaxed);
        let (before, path) = (core.path(), core.update_path());
        attrs.path.store(path.to_bits(), Relaxed);
        if path != before {
            let next = |epoch: u32| (epoch != 0).then(|| epoch.wrapping_add(1).max(1));
            let _ = attrs.epoch.fetch_update(Release, Relaxed, next);
        }
        path != before
    }

    /// The PSN that the peer's next request takes.
    pub(in crate::transport) fn psn(&self) -> u32 {
        self.segment().psn.load(Relaxed)
    }

    /// How many of our messages have found no receive.
    pub(in crate::transport) fn rnrs(&self) -> u64 {
        self.segment().producer.rnrs.load(Relaxed).into()
    }

    pub(in crate::transport) fn mode(&self) -> NotifyMode {
        self.mode
    }

    /// Returns whether that is a change.
    #[inline(always)]
    pub(in crate::transport) fn set_mode(&mut self, mode: NotifyMode) -> bool {
        let is_change = self.mode != mode;
        if is_change {
            self.mode = mode;
            self.segment().set_notify_mode(mode);
        }
        is_change
    }

    pub(in crate::transport) fn take_rnr(&self) -> bool {
        self.extent.is_some() && self.segment().producer.is_waiting.swap(0, Relaxed) != 0
    }

    /// Refuses peers from now on.
    pub(in crate::transport) fn refuse_peers(&self, core: &QpCore) {
        if self.is_listed {
            core.config.nic.host.directory.segment(core.config.qp_num).store(0, Relaxed);
        }
        self.segment().attrs.epoch.store(0, Release);
    }

    /// Frees the segment, and waits until no peer touches memory on this QP's behalf.
    pub(in crate::transport) fn close(&mut self, core: &mut QpCore) {
        let Some(_extent) = self.extent.take() else { return };
        core.attr.rq_psn = self.psn();
        let rnrs = self.rnrs();
        core.counters.rnrs += rnrs;
        core.counters.rnrs_received += rnrs;
        self.refuse_peers(core);
        core.config.nic.memory.quiesce(|target| target.qp_num == core.config.qp_num);
        let _ = self.probe.segment.remap_blank();
        self.probe.set_cursor(0);
        self.probe.ack.store(0, Relaxed);
    }
}
