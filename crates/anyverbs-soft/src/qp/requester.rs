//! Starting the requests of the send queue, in order.
//!
//! A one-sided request is carried out from this side if it can be. Everything else, and whatever
//! the key does not allow, goes through the peer's ring to its responder.

use std::sync::atomic::Ordering::Relaxed;

use anyverbs_proto::transition::state_name;
use anyverbs_proto::{Cause, Psn};
use anyverbs_sys::*;
use zerocopy::IntoBytes;

use super::direct::{CHUNK, Miss, remote_access};
use super::link::Link;
use super::{Engine, Poster, SendWqe, State};
use crate::error::{Error, Result};
use crate::limits::MAX_MESSAGE;
use crate::memory::{Denial, RegionCache, Sge};
use crate::os::Span;
use crate::shm::{Carrier, FRAGMENT, Header, Record, SHORT};

/// From this length on, the receiver fetches a SEND from library memory: one copy instead of two.
const PULL_FROM: u32 = 2048;
/// The most that it fetches before it shows progress.
const PULL_FRAGMENT: u32 = 1 << 20;
/// Up to this length a WRITE with immediate travels with its notification.
const SMALL_WRITE: u32 = 4096;

#[derive(Default)]
pub(super) struct Requester {
    /// How many of the oldest requests are wholly in the peer's ring.
    pub(super) sent: u32,
    /// How many bytes of the next one are.
    offset: u32,
    /// How many of those sent are reads and atomics.
    pub(super) fetches: u32,
    /// How many bytes of the oldest one's response have come.
    pub(super) fetched: u32,
    /// Why the next request cannot start, if the connection is at fault.
    pub(super) obstacle: Option<Cause>,
}

impl Requester {
    /// Whether the peer has requests that it has not acknowledged.
    #[inline(always)]
    pub(super) fn is_busy(&self) -> bool {
        self.sent > 0 || self.offset > 0
    }
}

/// What became of a request that did not fail.
enum Step {
    /// It was carried out from this side.
    Done,
    /// It is wholly in the peer's ring.
    Sent,
    Wait,
}

impl Engine<'_> {
    #[inline(always)]
    pub(super) fn post_send(&mut self, fill: impl FnOnce(&mut Poster) -> Result<()>) -> Result<()> {
        let state = self.state.attr.qp_state;
        if !matches!(state, IBV_QPS_RTS | IBV_QPS_SQD | IBV_QPS_ERR) {
            return Err(not_connected(state));
        }

        let State { requester, send_queue, link, .. } = &*self.state;
        let is_clear =
            state == IBV_QPS_RTS && requester.sent == send_queue.len() && requester.fetches == 0;
        let link = link.as_ref().filter(|link| is_clear && link.in_sequence && link.is_up());
        let before = link.map(|link| link.requests.produced());
        let posted =
            fill(&mut Poster { qp: self.qp, state: self.state, is_open: before.is_some() });
        if let Some(before) = before {
            self.end_run(before, false);
        }
        if state == IBV_QPS_ERR {
            self.flush_sends(None);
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
        self.state.requester.obstacle =
            self.ensure_link().and_then(|()| self.check_sequence()).err();
        if self.state.requester.obstacle.is_some() {
            return self.give_up_if_hopeless();
        }
        let before = self.state.link.as_ref().map_or(0, |link| link.requests.produced());
        let (mut unpolled, mut failure) = (false, None);
        while self.state.requester.sent < self.state.send_queue.len() {
            match self.state.start_next(self.qp.served, &mut unpolled) {
                Ok(Step::Done) => self.retire_oldest(),
                Ok(Step::Sent) => {}
                Ok(Step::Wait) => break,
                Err(cause) => {
                    // Completions are in order, so the failure waits for what is in flight.
                    failure = Some(cause).filter(|_| self.state.requester.sent == 0);
                    break;
                }
            }
        }
        self.end_run(before, unpolled);
        if failure.is_some() {
            self.enter_error(failure, None);
        }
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
    fn check_sequence(&mut self) -> Result<(), Cause> {
        let link = self.state.link.as_mut().ok_or(Cause::PeerNotReady)?;
        link.in_sequence =
            link.in_sequence || link.inbox.psn.load(Relaxed) == self.state.attr.sq_psn;
        if link.in_sequence { Ok(()) } else { Err(Cause::PsnMismatch) }
    }
}

#[cold]
fn not_connected(state: ibv_qp_state) -> Error {
    Error::invalid(format_args!("the queue pair is in {}; connect it first", state_name(state)))
}

impl State {
    /// Advances the first request that is not yet sent. Sets `unpolled` if the peer is given work
    /// that consumes no receive.
    #[inline(always)]
    fn start_next(&mut self, served: bool, unpolled: &mut bool) -> Result<Step, Cause> {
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
        }
        let acknowledgement = self.responder.receipt.requests();
        let mut request = Request { wqe, data, regions, link, acknowledgement };
        let (opcode, access) = (request.wqe.opcode(), remote_access(request.wqe.opcode()));
        let notifies = opcode == IBV_WR_RDMA_WRITE_WITH_IMM;

        let mut landed = false;
        let direct = access != 0 && is_fresh && !served && request.link.allows(access);
        if direct && !(notifies && request.wqe.len <= SMALL_WRITE) {
            if requester.sent == 0 {
                match request.carry_out(access) {
                    Ok(()) => landed = true,
                    Err(Miss::Served | Miss::Denied(_)) => {}
                    Err(Miss::Down) => return Ok(Step::Wait),
                    Err(Miss::Failed(cause)) => return Err(cause),
                }
            } else if request.link.can_reach(request.wqe.rkey, access) {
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
            let is_sent = if landed || fetches {
                request.send_record()
            } else {
                request.send_data(&mut requester.offset, served).map_err(Denial::local)?
            };
            if !is_sent {
                return Ok(Step::Wait);
            }
            request.wqe.end = request.link.requests.produced();
            requester.sent += 1;
            requester.offset = 0;
            requester.fetches += u32::from(fetches);
            Step::Sent
        };
        attr.sq_psn = Psn::new(attr.sq_psn).after(request.wqe.len, attr.path_mtu).get();
        Ok(step)
    }
}

#[inline(always)]
fn check(wqe: &SendWqe, attr: &ibv_qp_attr) -> Result<(), Cause> {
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

/// One request, with all that moving it takes.
struct Request<'a> {
    wqe: &'a mut SendWqe,
    data: &'a mut [Sge],
    regions: &'a mut RegionCache,
    link: &'a mut Link,
    acknowledgement: u32,
}

impl Request<'_> {
    /// Does a WRITE, a READ or an atomic from this side.
    #[inline(always)]
    fn carry_out(&mut self, access: ibv_access_flags) -> Result<(), Miss> {
        let Self { wqe, regions, link, .. } = self;
        let mut range = Sge { addr: wqe.remote_addr, len: wqe.len, key: wqe.rkey };
        let local = |denial: Denial| Miss::Failed(denial.local());
        if wqe.has(IBV_SEND_INLINE) && wqe.len > 0 {
            let bytes = &mut self.data.as_mut_bytes()[..wqe.len as usize];
            return link.copy(range, access, Span::of_bytes(bytes));
        }
        let list = wqe.list(self.data);
        if access == IBV_ACCESS_REMOTE_ATOMIC {
            // A first, dry pass, so that a bad local key leaves the remote word alone.
            let result = &mut [0; 8];
            let (writable, span) = (IBV_ACCESS_LOCAL_WRITE, Span::of_bytes(result));
            regions.zip(list, 0, writable, span, |_, _| ()).map_err(local)?;
            *result = link.atomic(range, wqe.opcode(), wqe.operands)?.to_ne_bytes();
            return regions.scatter(list, 0, Span::of_bytes(result)).map_err(local);
        }
        let local_access = if wqe.fetches() { IBV_ACCESS_LOCAL_WRITE } else { 0 };
        while let Some(piece) = Sge::piece(list, wqe.len - range.len, CHUNK) {
            link.copy(range, access, regions.span(piece, local_access).map_err(local)?)?;
            range.addr = range.addr.wrapping_add(piece.len.into());
            range.len -= piece.len;
        }
        Ok(())
    }

    #[inline(always)]
    fn header(&self, carrier: Carrier) -> Header {
        Header {
            opcode: self.wqe.opcode().0 as u8,
            carrier,
            solicited: self.wqe.has(IBV_SEND_SOLICITED),
            short_len: self.wqe.len as u8,
            imm_data: self.wqe.imm_data,
        }
    }

    fn record(&self, offset: u32, len: u32, operands: [u64; 2]) -> Record {
        let SendWqe { remote_addr, rkey, len: total, .. } = *self.wqe;
        Record { remote_addr, rkey, total, offset, len, operands }
    }

    /// Sends a request that brings no data. Returns false if the ring is full.
    fn send_record(&mut self) -> bool {
        let ring = &self.link.inbox.requests;
        let Some(slot) = self.link.requests.vacant(ring) else { return false };
        slot.set_record(&self.record(0, self.wqe.len, self.wqe.operands));
        slot.set_header(self.header(Carrier::None));
        self.link.requests.publish(ring, 0, self.acknowledgement);
        true
    }

    /// Sends the data from `offset` on, as far as the ring has room. Returns whether that was all.
    #[inline(always)]
    fn send_data(&mut self, offset: &mut u32, served: bool) -> Result<bool, Denial> {
        if self.wqe.len > SHORT || remote_access(self.wqe.opcode()) != 0 {
            return self.send_fragments(offset, served);
        }
        let (header, ring) = (self.header(Carrier::Short), &self.link.inbox.requests);
        let Some(slot) = self.link.requests.vacant(ring) else { return Ok(false) };
        let target = slot.payload().get(0, self.wqe.len as usize).ok_or(Denial::Bounds)?;
        gather(self.wqe, self.data, self.regions, 0, target)?;
        slot.set_header(header);
        self.link.requests.publish(ring, 0, self.acknowledgement);
        Ok(true)
    }

    #[inline(never)]
    fn send_fragments(&mut self, offset: &mut u32, served: bool) -> Result<bool, Denial> {
        let may_pull = !served && self.link.inbox.terms.pulls.load(Relaxed) != 0;
        loop {
            let pulled = if may_pull { self.pullable(*offset)? } else { None };
            let ring = &self.link.inbox.requests;
            let Some(slot) = self.link.requests.vacant(ring) else { return Ok(false) };
            let (carrier, len, operands) = match pulled {
                Some(piece) => (Carrier::Pull, piece.len, [piece.addr, piece.key.into()]),
                None => {
                    let len = (self.wqe.len - *offset).min(FRAGMENT);
                    let Some(at) = self.link.requests.vacant_bulk(len) else { return Ok(false) };
                    let target = ring.bulk(at, len).ok_or(Denial::Bounds)?;
                    gather(self.wqe, self.data, self.regions, *offset, target)?;
                    (Carrier::Bulk, len, [at.into(), 0])
                }
            };
            slot.set_record(&self.record(*offset, len, operands));
            slot.set_header(self.header(carrier));
            let bulk = if carrier == Carrier::Bulk { len } else { 0 };
            self.link.requests.publish(ring, bulk, self.acknowledgement);
            *offset += len;
            if *offset == self.wqe.len {
                return Ok(true);
            }
        }
    }

    /// The piece at `offset`, if it is worth having the receiver fetch it.
    fn pullable(&mut self, offset: u32) -> Result<Option<Sge>, Denial> {
        let piece = Sge::piece(self.wqe.list(self.data), offset, PULL_FRAGMENT);
        let Some(piece) = piece.filter(|piece| piece.len >= PULL_FROM) else { return Ok(None) };
        self.regions.span(piece, 0)?;
        Ok(self.regions.region(piece.key)?.is_library().then_some(piece))
    }
}

/// Fills `target` with a request's data from `offset` on.
#[inline(always)]
fn gather(
    wqe: &SendWqe,
    data: &mut [Sge],
    regions: &mut RegionCache,
    offset: u32,
    target: Span,
) -> Result<(), Denial> {
    if wqe.has(IBV_SEND_INLINE) {
        target.copy_from(Span::of_bytes(&mut data.as_mut_bytes()[offset as usize..]));
        return Ok(());
    }
    regions.gather(wqe.list(data), offset, target)
}
