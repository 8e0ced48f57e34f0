//! Starting the requests of the send queue, in order.
//!
//! A one-sided request is carried out from this side if it can be. Everything else, and whatever
//! the key does not allow, goes through the peer's ring to its responder.

use std::sync::atomic::Ordering::Relaxed;

use anyverbs_proto::flow::Rule;
use anyverbs_proto::transition::state_name;
use anyverbs_proto::{Cause, Psn};
use anyverbs_sys::*;

use super::datagram::Recipient;
use super::direct::{Miss, remote_access};
use super::request::Request;
use super::{Engine, Kind, Poster, Qp, SendWqe, State};
use crate::error::{Error, Result};
use crate::limits::MAX_MESSAGE;
use crate::memory::{Denial, Invalidator};

/// Up to this length a WRITE with immediate travels with its notification.
const SMALL_WRITE: u32 = 4096;

#[derive(Default)]
pub(super) struct Requester {
    /// How many of the oldest requests are wholly in the peer's ring.
    pub(super) sent: u32,
    /// How many bytes of the next one are.
    pub(super) offset: u32,
    /// How many of those sent are reads and atomics.
    pub(super) fetches: u32,
    /// How many bytes of the oldest one's response have come.
    pub(super) fetched: u32,
    /// Why the next request cannot start, if the connection is at fault.
    pub(super) obstacle: Option<Cause>,
    /// Who has yet to get the oldest datagram.
    pub(super) recipients: Vec<Recipient>,
    /// Room in which to steer a frame.
    pub(super) rules: Vec<Rule>,
    /// Whether packets are in flight. Nothing above counts them.
    pub(super) is_on_wire: bool,
}

impl Requester {
    /// Whether the peer has requests that it has not acknowledged.
    #[inline(always)]
    pub(super) fn is_busy(&self) -> bool {
        self.sent > 0 || self.offset > 0 || !self.recipients.is_empty() || self.is_on_wire
    }
}

/// What became of a request that did not fail.
enum Step {
    /// It was carried out from this side, or needs no acknowledgement.
    Done,
    /// It is wholly in the peer's ring.
    Sent,
    Wait,
}

impl Engine<'_> {
    #[inline(always)]
    pub(super) fn post_send(&mut self, fill: impl FnOnce(&mut Poster) -> Result<()>) -> Result<()> {
        let state = self.state.attr.qp_state;
        if !matches!(state, IBV_QPS_RTS | IBV_QPS_SQD | IBV_QPS_SQE | IBV_QPS_ERR) {
            return Err(not_connected(state));
        }

        let State { requester, send_queue, link, .. } = &*self.state;
        let is_clear =
            state == IBV_QPS_RTS && requester.sent == send_queue.len() && requester.fetches == 0;
        let link = link
            .as_ref()
            .filter(|link| is_clear && link.is_plain && link.is_verified() && !link.peer.is_gone());
        let before = link.map(|link| link.requests.produced());
        let earlier =
            (before.is_none() && self.state.is_watched).then(|| self.begin_watched_post());
        let mut posted =
            fill(&mut Poster { qp: self.qp, state: self.state, is_open: before.is_some() });
        if let Some(before) = before {
            self.end_run(before, false);
        } else if let Some(earlier) = earlier {
            self.end_watched_post(earlier, posted.as_mut().err());
        }
        if matches!(state, IBV_QPS_SQE | IBV_QPS_ERR) {
            self.flush_sends(None);
        } else if earlier.is_some() && self.state.strict.is_some() {
            self.start_later();
        } else {
            self.start_requests();
            self.await_after_post();
        }
        posted
    }

    /// Starts as many requests as can be started.
    #[inline(always)]
    pub(super) fn start_requests(&mut self) {
        if self.state.requester.sent < self.state.send_queue.len() {
            self.start_queued();
        }
    }

    #[inline(never)]
    fn start_queued(&mut self) {
        if self.state.wire.is_some() {
            return self.send_packets(false);
        }
        if !self.qp.kind.is_reliable() {
            self.heed_annexes();
            self.watch();
        }
        while let Some(wqe) = self.state.next_request().copied().filter(|_| self.may_start()) {
            if self.state.owes() && !self.pay() {
                break;
            }
            let went_on = match self.qp.kind {
                _ if wqe.doom != 0 => wqe.check_doom().map(|()| false),
                _ if wqe.is_local() => self.start_local(&wqe),
                Kind::Ud => self.send_datagram(),
                Kind::Raw => self.send_frame(),
                Kind::Uc => self.start_unreliable(),
                _ => self.start_run(),
            };
            match went_on {
                Ok(true) => {}
                // Completions are in order, so a failure waits for what is in flight.
                Err(cause) if self.state.requester.sent == 0 => return self.fail_send(cause),
                _ => break,
            }
        }
        if self.state.attr.sq_draining != 0 {
            self.check_drained();
        }
    }

    /// Whether the next request may go on. One that has begun always may.
    pub(super) fn may_start(&self) -> bool {
        let requester = &self.state.requester;
        self.state.attr.qp_state == IBV_QPS_RTS
            || requester.offset > 0
            || !requester.recipients.is_empty()
    }

    /// Binds or invalidates a window, once all earlier requests have completed.
    #[cold]
    fn start_local(&mut self, wqe: &SendWqe) -> Result<bool, Cause> {
        if self.state.requester.sent > 0 {
            return Ok(false);
        }
        self.carry_out_locally(wqe)?;
        self.retire_oldest();
        Ok(true)
    }

    pub(super) fn carry_out_locally(&self, wqe: &SendWqe) -> Result<(), Cause> {
        let Qp { node, pd, qp_num, .. } = self.qp;
        match wqe.opcode() {
            IBV_WR_BIND_MW => node.bind((*pd, *qp_num), wqe.binding()),
            _ => node.invalidate(wqe.imm_data, Invalidator::Owner { pd: *pd }),
        }
    }

    /// Starts the next requests that go the same way. Returns false if one has to wait.
    pub(super) fn start_run(&mut self) -> Result<bool, Cause> {
        let destination = self.state.next_request().map_or(0, |wqe| wqe.destination);
        let is_reached = if self.qp.kind == Kind::XrcSend {
            self.reach_srq(destination)?
        } else {
            self.state.requester.obstacle =
                self.ensure_link().and_then(|()| self.check_path()).err();
            self.state.requester.obstacle.is_none()
        };
        let Some(link) = self.state.link.as_ref().filter(|_| is_reached) else {
            // A card finds a flaw of its own before it finds that nobody answers.
            let State { send_queue, requester, regions, attr, .. } = self.state;
            if !requester.is_busy() {
                let (wqe, data) = send_queue.get(0);
                check(wqe, attr)?;
                regions.check(wqe.list(data), 0).map_err(Denial::local)?;
            }
            self.give_up_if_hopeless();
            return Ok(false);
        };
        let (before, mut unpolled) = (link.requests.produced(), false);
        let went_on =
            loop {
                if self.state.next_request().is_none_or(|wqe| {
                    wqe.is_local() || wqe.doom != 0 || wqe.destination != destination
                }) || self.state.owes()
                {
                    break Ok(true);
                }
                if self.copy_batch() {
                    continue;
                }
                match self.state.start_next(self.qp, &mut unpolled) {
                    Ok(Step::Done) => self.retire_oldest(),
                    Ok(Step::Sent) => {}
                    Ok(Step::Wait) => break Ok(false),
                    Err(cause) => break Err(cause),
                }
            };
        self.end_run(before, unpolled);
        if let Some(target) = &self.state.routes.target {
            target.inbox.psn.store(self.state.attr.sq_psn, Relaxed);
        }
        went_on
    }

    /// Tells the peer of the requests started since its ring stood at `before`.
    #[inline(always)]
    fn end_run(&mut self, before: u32, unpolled: bool) {
        if let Some(link) = &mut self.state.link {
            link.leave_lane();
            link.inbox.psn.store(self.state.attr.sq_psn, Relaxed);
            if link.requests.produced() != before {
                link.announce_requests(unpolled);
                self.moved = true;
            }
        }
    }

    #[inline(always)]
    pub(super) fn check_path(&mut self) -> Result<(), Cause> {
        match &self.state.link {
            Some(link) if link.is_verified() => Ok(()),
            _ => self.verify_path(),
        }
    }
}

#[cold]
fn not_connected(state: ibv_qp_state) -> Error {
    Error::invalid(format_args!("the queue pair is in {}; connect it first", state_name(state)))
}

impl State {
    /// The first request that is not yet sent.
    #[inline(always)]
    pub(super) fn next_request(&mut self) -> Option<&SendWqe> {
        let index = self.requester.sent;
        (index < self.send_queue.len()).then(|| &*self.send_queue.wqe(index))
    }

    /// Advances that request. Sets `unpolled` if the peer is given work
    /// that consumes no receive.
    #[inline(always)]
    fn start_next(&mut self, qp: &Qp, unpolled: &mut bool) -> Result<Step, Cause> {
        let (served, is_reliable) = (qp.served, qp.kind.is_reliable());
        let Self { attr, requester, regions, link: Some(link), .. } = self else {
            return Ok(Step::Wait);
        };
        let (wqe, data) = self.send_queue.get(requester.sent);
        let is_fresh = requester.offset == 0;
        if is_fresh {
            if attr.qp_state != IBV_QPS_RTS || (wqe.has(IBV_SEND_FENCE) && requester.fetches > 0) {
                return Ok(Step::Wait);
            }
            check(wqe, attr)?;
            if wqe.len > self.longest {
                return if is_reliable { Err(Cause::MtuMismatch) } else { Ok(Step::Done) };
            }
            if let Some(target) = &self.routes.target
                && remote_access(wqe.opcode()) & !target.inbox.terms.access.load(Relaxed) != 0
            {
                return Err(Cause::RemoteQpAccess);
            }
        }
        let acknowledgement = self.responder.receipt.requests();
        let mut request = Request { wqe, data, regions, link, acknowledgement, inbox: &qp.inbox };
        let (opcode, access) = (request.wqe.opcode(), remote_access(request.wqe.opcode()));
        let notifies = opcode == IBV_WR_RDMA_WRITE_WITH_IMM;

        let mut landed = false;
        let direct = access != 0 && is_fresh && !served && request.link.allows(access);
        if direct && !(notifies && request.wqe.len <= SMALL_WRITE) {
            if requester.sent == 0 && (is_reliable || request.link.requests.is_empty()) {
                match request.carry_out(access) {
                    Ok(()) => landed = true,
                    Err(Miss::Served | Miss::Denied(_)) => {}
                    Err(Miss::Down) => return Ok(Step::Wait),
                    Err(Miss::Failed(Cause::RemoteUnmapped)) if !is_reliable => {
                        return Ok(Step::Done);
                    }
                    Err(Miss::Failed(cause)) => return Err(cause),
                }
            } else if is_reliable && request.link.can_reach(request.wqe.rkey, opcode) {
                // It must not overtake what the peer has yet to accept.
                return Ok(Step::Wait);
            }
        }

        let step = if landed && !notifies {
            Step::Done
        } else {
            let fetches = request.wqe.fetches();
            if fetches && requester.fetches >= attr.max_rd_atomic.into() {
                return Ok(Step::Wait);
            }
            *unpolled |= access != 0 && !notifies;
            let is_sent = if landed || fetches || opcode == IBV_WR_ATOMIC_WRITE {
                request.send_record()
            } else {
                request
                    .send_data(&mut requester.offset, is_reliable && !served)
                    .map_err(Denial::local)?
            };
            if !is_sent {
                return Ok(Step::Wait);
            }
            request.wqe.end = request.link.requests.produced();
            requester.sent += u32::from(is_reliable);
            requester.offset = 0;
            requester.fetches += u32::from(fetches);
            if is_reliable { Step::Sent } else { Step::Done }
        };
        attr.sq_psn = Psn::new(attr.sq_psn).after(request.wqe.len, attr.path_mtu).get();
        Ok(step)
    }
}

#[inline(always)]
pub(super) fn check(wqe: &SendWqe, attr: &ibv_qp_attr) -> Result<(), Cause> {
    if wqe.len > MAX_MESSAGE {
        Err(Cause::MessageTooLong)
    } else if !wqe.fetches() {
        Ok(())
    } else if attr.max_rd_atomic == 0 {
        Err(Cause::NoInitiatorDepth)
    } else if wqe.opcode() != IBV_WR_RDMA_READ && wqe.len != 8 {
        Err(Cause::AtomicLength)
    } else {
        Ok(())
    }
}
