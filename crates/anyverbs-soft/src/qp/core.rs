//! A QP's attributes and queues, and how its send requests start and end.

use std::sync::Arc;

use anyverbs_proto::{Cause, Pacer, Psn};
use anyverbs_sys::*;

use super::port_counters::{self, AddedCounters};
use super::strict::Strict;
use super::tagged::TaggedMessage;
use super::{Failure, QpConfig};
use crate::cq::{Cq, Cqe, Sink};
use crate::error::{Result, announce};
use crate::extensions::Counters;
use crate::limits::{MAX_MESSAGE, MAX_TAG_SGE};
use crate::mr::{Invalidator, MrCache};
use crate::nic::GidTable;
use crate::os::{Allocator, Span};
use crate::shm::PathEnd;
use crate::types::AccessError;
use crate::udp::{Rng, TxFaults};
use crate::wq::{Data, RecvQueue, SendQueue, SendWqe};

pub(crate) struct QpCore {
    pub(crate) config: QpConfig,
    /// The number in its completions, which for an XRC SRQ is that of a receive QP.
    pub(super) public_num: u32,
    pub(crate) attr: ibv_qp_attr,
    pub(crate) sq: SendQueue,
    /// With an SRQ, it holds only the receive of the message in progress.
    pub(crate) rq: RecvQueue,
    pub(crate) mrs: MrCache,
    pub(crate) counters: Counters,
    pub(crate) added_counters: AddedCounters,
    /// Changes whenever a request advances.
    pub(crate) progress: u32,
    /// Whether a completion has found its CQ full.
    pub(crate) has_lost_completion: bool,
    /// Whether the service thread runs its timer.
    pub(crate) is_ticking: bool,
    /// Whether it is on its SRQ's list of QPs that wait for a receive.
    pub(crate) awaits_srq: bool,
    /// Whether any request has come on this connection.
    pub(crate) is_established: bool,
    /// How many bytes of the incoming message are in place.
    pub(crate) placed: u32,
    pub(super) tagged: Option<TaggedMessage>,
    pub(crate) matches_tags: bool,
    /// Its end of the path, as last published.
    pub(super) path: PathEnd,
    /// As in [`PathEnd`].
    pub(super) migrations: u8,
    pub(crate) pacer: Option<Pacer>,
    pub(super) strict: Option<Box<Strict>>,
    pub(crate) rng: Arc<Rng>,
    /// For datagrams, which read it without a lock. Each one's route refreshes it.
    pub(crate) gids: Arc<GidTable>,
}

impl QpCore {
    pub(crate) fn new(config: QpConfig, rng: Rng, allocator: Option<&Allocator>) -> Result<Self> {
        let QpConfig { qp_num, pd, cap, ref nic, ref srq, .. } = config;
        let rq = match srq {
            Some(srq) => RecvQueue::new(1, srq.max_sge.max(MAX_TAG_SGE as u32), None)?,
            None => RecvQueue::new(cap.max_recv_wr, cap.max_recv_sge, allocator)?,
        };
        let recv_pd = srq.as_ref().map_or(pd, |srq| srq.pd);
        Ok(Self {
            public_num: qp_num,
            attr: ibv_qp_attr::default(),
            sq: config.new_send_queue(allocator)?,
            rq,
            mrs: MrCache::new(Arc::clone(&nic.memory), qp_num, pd, recv_pd),
            counters: Counters::default(),
            added_counters: AddedCounters::default(),
            progress: 0,
            has_lost_completion: false,
            is_ticking: false,
            awaits_srq: false,
            is_established: false,
            placed: 0,
            tagged: None,
            matches_tags: config.tags().is_some(),
            path: PathEnd::from_bits(0),
            migrations: 0,
            pacer: None,
            strict: nic.settings.is_strict.then(Box::default),
            rng: Arc::new(rng),
            gids: nic.gids.current(),
            config,
        })
    }

    /// Responds for the XRC SRQ of `srq`, on behalf of the receive QP `target`. `qp_num` is the QP
    /// whose lock guards the result.
    pub(crate) fn for_xrc_srq(
        srq: &QpConfig,
        qp_num: u32,
        target: u32,
        attr: ibv_qp_attr,
    ) -> Result<Self> {
        let config = QpConfig { qp_num, source: Arc::default(), ..srq.clone() };
        let mut core = Self::new(config, Rng::new(0, 0), None)?;
        (core.public_num, core.attr) = (target, ibv_qp_attr { qp_state: IBV_QPS_RTS, ..attr });
        Ok(core)
    }

    /// Gives a new QP its number.
    pub(crate) fn set_number(&mut self, qp_num: u32) {
        (self.config.qp_num, self.public_num, self.mrs.qp_num) = (qp_num, qp_num, qp_num);
    }

    #[inline(always)]
    pub(crate) fn note_progress(&mut self) {
        self.progress = self.progress.wrapping_add(1);
    }

    /// Has the service thread run the QP's timer, until there is no more to wait for.
    #[inline(always)]
    pub(crate) fn request_ticks(&mut self) {
        if !self.is_ticking {
            self.is_ticking = true;
            self.config.nic.host.service.request_ticks(self.config.qp_num);
        }
    }

    pub(crate) fn raise(&self, event: ibv_event_type) {
        self.config.nic.events.push(&self.config.source, event);
    }

    /// Whether requests may start without passing through the send queue.
    pub(crate) fn allows_fast_path(&self) -> bool {
        self.attr.qp_state == IBV_QPS_RTS && self.pacer.is_none() && !self.inspects_requests()
    }

    /// The faults that its packets meet when they leave by `port`.
    #[inline]
    pub(crate) fn tx_faults(&self, port: u8) -> Option<TxFaults> {
        let (nic, qp_num) = (&self.config.nic, self.config.qp_num);
        if nic.faults.is_down(port) {
            return Some(TxFaults::PortDown);
        }
        let (injector, rng) = (&nic.injector, &self.rng);
        let tx_faults =
            || TxFaults::Injector { injector: Arc::clone(injector), qp_num, rng: Arc::clone(rng) };
        injector.is_active().then(tx_faults)
    }

    /// The bytes of a posted request, if they are at hand and allow `access`.
    #[inline(always)]
    pub(crate) fn local_span<'a>(
        &'a self,
        data: Data<'a>,
        access: ibv_access_flags,
    ) -> Option<Span<'a>> {
        match data {
            Data::Inline(span) => {
                let fits = span.len() <= self.config.cap.max_inline_data as usize;
                (fits && access == 0).then_some(span)
            }
            Data::Registered(sge) => self.mrs.send_span(sge, access),
        }
    }

    /// Checks the limits of a request that is about to start.
    pub(crate) fn check_limits(&self, wqe: &SendWqe) -> Result<(), Cause> {
        if wqe.len > MAX_MESSAGE {
            Err(Cause::MessageTooLong)
        } else if !wqe.fetches() {
            Ok(())
        } else if self.attr.max_rd_atomic == 0 {
            Err(Cause::NoInitiatorDepth)
        } else if wqe.opcode() != IBV_WR_RDMA_READ && wqe.len != 8 {
            Err(Cause::AtomicLength)
        } else {
            Ok(())
        }
    }

    /// Checks the local keys and bounds of the request at `index`.
    pub(crate) fn check_keys(&mut self, index: u32, access: ibv_access_flags) -> Result<(), Cause> {
        let (wqe, data) = self.sq.get(index);
        self.mrs.check(wqe.list(data), access).map_err(AccessError::local)
    }

    /// Fills `target` with the data of the request at `index`, from `offset` on.
    #[inline(always)]
    pub(crate) fn gather(&mut self, index: u32, offset: u32, target: Span) -> Result<(), Cause> {
        match self.sq.get(index) {
            (wqe, data) if wqe.has(IBV_SEND_INLINE) => {
                target.copy_from(SendWqe::inline_bytes(data, offset));
                Ok(())
            }
            (wqe, data) => {
                self.mrs.gather(wqe.list(data), offset, target).map_err(AccessError::local)
            }
        }
    }

    /// Counts the PSNs of a message that was sent as no packets.
    #[inline(always)]
    pub(crate) fn advance_psn(&mut self, len: u32) {
        self.attr.sq_psn = Psn::new(self.attr.sq_psn).after(len, self.attr.path_mtu).get();
    }

    /// Starts queued requests, in order, for a transport in shared memory. `start` advances one or
    /// more, and returns false if the next has to wait.
    pub(crate) fn start_sends(
        &mut self,
        mut start: impl FnMut(&mut Self) -> Result<bool, Cause>,
    ) -> Result<(), Failure> {
        while let Some(&wqe) = self.sq.next_unsent() {
            let goes_on = match wqe.check_injected_error() {
                _ if !self.admit_by_rate() => break,
                Err(cause) => Err(cause),
                // A window changes only once all earlier requests have completed.
                Ok(()) if wqe.is_local() && self.sq.sent() > 0 => break,
                Ok(()) if wqe.is_local() => self.change_window(&wqe).map(|()| {
                    self.complete_send(&mut Sink::none());
                    true
                }),
                Ok(()) => start(self),
            };
            match goes_on {
                Ok(true) => {}
                // Completions are in order, so a failure waits for what is in flight.
                Err(cause) if self.sq.sent() == 0 => return Err(Failure::Send(cause)),
                _ => break,
            }
        }
        Ok(())
    }

    /// Binds or invalidates a window.
    pub(crate) fn change_window(&self, wqe: &SendWqe) -> Result<(), Cause> {
        let QpConfig { pd, qp_num, ref nic, .. } = self.config;
        match wqe.opcode() {
            IBV_WR_BIND_MW => nic.memory.bind((pd, qp_num), wqe.binding()),
            _ => nic.memory.invalidate(wqe.imm_data, Invalidator::Owner { pd }),
        }
    }

    #[inline(always)]
    pub(crate) fn is_signaled(&self, flags: ibv_send_flags) -> bool {
        flags & IBV_SEND_SIGNALED != 0 || self.config.signal_all
    }

    /// Ends the oldest send request, which has succeeded.
    #[inline(always)]
    pub(crate) fn complete_send(&mut self, sink: &mut Sink) {
        let Some(wqe) = self.sq.front() else { return };
        if wqe.has(SendWqe::INTERNAL | SendWqe::STRICT) {
            return self.complete_special_send();
        }
        let (flags, cqe) = (wqe.flags.into(), wqe.completion());
        self.sq.drop_front();
        self.complete_started(flags, cqe, sink);
        self.note_progress();
    }

    /// Completes the oldest requests, as far as they are plain SENDs that lie before the position
    /// `consumed` in the peer's ring. Returns false if the next that was sent is of another kind.
    #[inline(always)]
    pub(crate) fn complete_plain_sends(&mut self, consumed: u32, sink: &mut Sink) -> bool {
        while self.sq.sent() > 0 {
            let &mut SendWqe { wr_id, len, end, flags, is_plain_send, .. } = self.sq.wqe(0);
            if !is_plain_send {
                return false;
            } else if consumed.wrapping_sub(end).cast_signed() < 0 {
                break;
            }
            self.sq.drop_front();
            self.counters.sent_messages += 1;
            self.counters.sent_bytes += u64::from(len);
            if flags != 0 {
                let cqe = SendWqe::completion_of(wr_id, IBV_WR_SEND, len);
                self.has_lost_completion |=
                    !report(&self.config.send_cq, cqe, self.public_num, sink);
            }
        }
        true
    }

    #[cold]
    fn complete_special_send(&mut self) {
        match self.sq.pop() {
            Some(wqe) if wqe.has(SendWqe::INTERNAL) => self.end_internal(&wqe, None),
            Some(wqe) => {
                let cqe = self.end_strict(&wqe, true);
                self.complete_started(wqe.flags.into(), cqe, &mut Sink::none());
            }
            None => {}
        }
        self.note_progress();
    }

    /// Counts a send request that has succeeded and is not in the send queue, and reports it if it
    /// is signaled.
    #[inline(always)]
    pub(crate) fn complete_started(&mut self, flags: ibv_send_flags, cqe: Cqe, sink: &mut Sink) {
        self.counters.sent_messages += 1;
        self.counters.sent_bytes += u64::from(cqe.byte_len);
        if self.is_signaled(flags) {
            self.has_lost_completion |= !report(&self.config.send_cq, cqe, self.public_num, sink);
        }
    }

    /// Reports a receive, which has left its queue.
    #[inline(always)]
    pub(crate) fn complete_receive(&mut self, cqe: Cqe, sink: &mut Sink) {
        self.has_lost_completion |= !report(&self.config.recv_cq, cqe, self.public_num, sink);
    }

    /// Makes a completion fail with `cause`, or as flushed.
    fn failed(&mut self, cqe: Cqe, cause: Option<Cause>) -> Cqe {
        let cause = cause.map(|cause| self.blame_link(cause));
        if let Some(cause) = cause {
            self.counters.last_error = cause as u32;
            if !cqe.is_receive() {
                self.config.nic.count(self.attr.port_num, port_counters::of_failed_send(cause), 1);
            }
            // Programs flush, and test whether a peer still lives, with a WRITE of a byte or none.
            let opcode = ibv_wc_opcode(cqe.opcode.into());
            let is_probe = opcode == IBV_WC_RDMA_WRITE && cqe.byte_len <= 1;
            if !(is_probe && cause.status() == IBV_WC_RETRY_EXC_ERR) {
                announce(cause.explain(opcode, self.public_num, self.remote_peer()));
            }
        }
        Cqe { failure: cause.or(Some(Cause::Flushed)), ..cqe }
    }

    /// Fails the oldest send request with `first`, and flushes the rest.
    pub(crate) fn flush_sends(&mut self, mut first: Option<Cause>) {
        while let Some(wqe) = self.sq.pop() {
            let cause = first.take();
            if wqe.has(SendWqe::INTERNAL) {
                self.end_internal(&wqe, cause.or(Some(Cause::Flushed)));
            } else {
                let cqe = self.end_strict(&wqe, false);
                let cqe = Cqe { qp_num: self.public_num, ..self.failed(cqe, cause) };
                self.has_lost_completion |= !self.config.send_cq.push(cqe);
            }
        }
        self.sq.clear();
        self.note_progress();
    }

    /// The same for receives.
    pub(crate) fn flush_receives(&mut self, mut first: Option<Cause>) {
        while let Some(wqe) = self.rq.pop() {
            let cqe = Cqe { wr_id: wqe.wr_id, opcode: IBV_WC_RECV.0 as u8, ..Cqe::default() };
            let cqe = self.failed(cqe, first.take());
            self.complete_receive(cqe, &mut Sink::none());
        }
    }

    /// Moves to Error. The oldest send and the oldest receive fail with the causes given, and the
    /// rest are flushed. The transport is closed already, since a completion gives a buffer back.
    pub(crate) fn enter_error(&mut self, send: Option<Cause>, recv: Option<Cause>) {
        self.abandon_message();
        let from = std::mem::replace(&mut self.attr.qp_state, IBV_QPS_ERR);
        self.attr.sq_draining = 0;
        // The failure comes before the flushes that it causes.
        if recv.is_some() {
            self.flush_receives(recv);
        }
        self.flush_sends(send);
        self.flush_receives(None);
        if self.config.srq.is_some() && from != IBV_QPS_ERR {
            self.raise(IBV_EVENT_QP_LAST_WQE_REACHED);
        }
    }

    /// Moves to Reset, which forgets every request without a completion. The transport is closed.
    pub(crate) fn reset(&mut self) {
        self.return_tagged_buffers();
        self.reset_strict();
        self.attr = ibv_qp_attr::default();
        (self.migrations, self.pacer) = (0, None);
        if let Some(srq) = &self.config.srq {
            srq.restore(&mut self.rq);
        }
        self.sq.clear();
        self.rq.clear();
    }

    /// Ends the draining of SQD once every request that was posted in RTS has completed.
    pub(crate) fn check_drained(&mut self) {
        if self.attr.sq_draining != 0 && self.sq.startable() == 0 {
            self.attr.sq_draining = 0;
            if self.attr.en_sqd_async_notify != 0 {
                self.raise(IBV_EVENT_SQ_DRAINED);
            }
        }
    }
}

/// Returns false if the CQ is overrun.
#[inline(always)]
fn report(cq: &Cq, cqe: Cqe, qp_num: u32, sink: &mut Sink) -> bool {
    if sink.takes(cq) {
        sink.write(Cqe { qp_num, ..cqe });
        true
    } else {
        cq.push(Cqe { qp_num, ..cqe })
    }
}
