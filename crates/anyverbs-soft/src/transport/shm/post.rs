//! The fast path of posting: starting requests straight from the program's list.
//!
//! It stops at the first request that it cannot start, which is then queued with those after it.
//! The [requester](super::requester) starts those with the same functions, and reports their
//! errors.

use anyverbs_sys::*;

use super::Link;
use super::direct::MappedMr;
use crate::cq::Sink;
use crate::limits::CHUNK;
use crate::os::Span;
use crate::os::restartable::Restartable;
use crate::qp::QpCore;
use crate::shm::{Header, MAX_EAGER};
use crate::types::{Sge, remote_access};
use crate::wq::{SendList, SendRequest, SendWqe};

/// What a request counts as, at least, towards the bytes that one access may copy.
const LEAST_COST: u32 = CHUNK / 256;

/// The header and the bytes of a SEND, if those are at hand.
#[inline(always)]
pub(in crate::transport) fn eager_send<'a>(
    core: &'a QpCore,
    request: &'a impl SendRequest,
) -> Option<(Header, Span<'a>)> {
    let imm_data = match request.opcode() {
        IBV_WR_SEND => 0,
        IBV_WR_SEND_WITH_IMM => request.imm_data(),
        _ => return None,
    };
    let header = Header::new(request.opcode(), request.flags() & IBV_SEND_SOLICITED != 0, imm_data);
    Some((header, core.local_span(request.data()?, 0)?))
}

/// Puts the leading SENDs in the peer's ring, each with `ack`. Returns whether there was any.
#[inline(always)]
pub(super) fn post_eager(
    core: &mut QpCore,
    link: &mut Link,
    list: &mut impl SendList,
    ack: u32,
) -> bool {
    let mut has_sent = false;
    while matches!(list.front(), Some(request) if send(core, link, &request, ack)) {
        list.advance();
        has_sent = true;
    }
    has_sent
}

#[inline(always)]
fn send(core: &mut QpCore, link: &mut Link, request: &impl SendRequest, ack: u32) -> bool {
    let Some((header, bytes)) = eager_send(core, request) else { return false };
    let len = bytes.len() as u32;
    if len > MAX_EAGER || core.sq.room() == 0 {
        return false;
    }
    let is_sent = link.push_eager(header, bytes, ack);
    if is_sent {
        link.requests.write_ahead(&link.segment.requests);
        core.sq.push_sent(
            request.wr_id(),
            core.is_signaled(request.flags()),
            len,
            link.requests.produced(),
        );
        core.advance_psn(len);
    }
    is_sent
}

/// Carries out and completes the leading WRITEs, READs and atomics on library memory. The send
/// queue is empty, so they overtake nothing.
#[inline(never)]
pub(super) fn post_one_sided(core: &mut QpCore, link: &mut Link, list: &mut impl SendList) {
    if core.sq.room() == 0 || core.config.is_served() {
        return;
    }
    let may_fetch = core.attr.max_rd_atomic > 0;
    while let Some(opcode) = list.front().map(|request| request.opcode()) {
        let goes_on = match (opcode, Restartable::for_this_thread()) {
            (IBV_WR_RDMA_WRITE, Some(restartable)) => run(
                core,
                link,
                list,
                opcode,
                #[inline(always)]
                |mr, addr, _, local| mr.write(restartable, addr, local),
            ),
            (IBV_WR_RDMA_READ, _) if may_fetch => run(
                core,
                link,
                list,
                opcode,
                #[inline(always)]
                |mr, addr, _, local| mr.read(addr, local),
            ),
            (IBV_WR_ATOMIC_CMP_AND_SWP | IBV_WR_ATOMIC_FETCH_AND_ADD, Some(restartable))
                if may_fetch =>
            {
                run(
                    core,
                    link,
                    list,
                    opcode,
                    #[inline(always)]
                    |mr, addr, operands, local| {
                        let local = Some(local).filter(|local| local.len() == 8)?;
                        let before = mr.atomic(restartable, addr, opcode, operands)?;
                        local.copy_from(Span::of_bytes(&mut before.to_ne_bytes()));
                        Some(())
                    },
                )
            }
            _ => false,
        };
        if !goes_on {
            break;
        }
    }
}

/// Carries out the leading requests that have `opcode` and one key, with one check of that key.
/// That is sound because the peer's revocation ends the whole access. Returns whether any was done.
#[inline(always)]
fn run(
    core: &mut QpCore,
    link: &mut Link,
    list: &mut impl SendList,
    opcode: ibv_wr_opcode,
    operate: impl Fn(&MappedMr, u64, [u64; 2], Span) -> Option<()>,
) -> bool {
    let access = remote_access(opcode);
    let local_access = if opcode == IBV_WR_RDMA_WRITE { 0 } else { IBV_ACCESS_LOCAL_WRITE };
    let first = list.front().map(|request| request.remote()).filter(|_| link.allows(access));
    let Some((addr, key)) = first else { return false };
    let Ok(access) = link.access(Sge { addr, len: 0, key }, access) else { return false };
    let Some(mr) = access.mapped() else { return false };
    let mut budget = CHUNK;
    while list.front().is_some_and(
        #[inline(always)]
        |request| {
            let local = request.data().and_then(
                #[inline(always)]
                |data| core.local_span(data, local_access),
            );
            let Some(local) =
                local.filter(|_| request.opcode() == opcode && request.remote().1 == key)
            else {
                return false;
            };
            let len = local.len() as u32;
            let Some(left) = budget.checked_sub(len.max(LEAST_COST)).filter(|_| len > 0) else {
                return false;
            };
            if operate(&mr, request.remote().0, request.operands(), local).is_none() {
                return false;
            }
            budget = left;
            core.advance_psn(len);
            let cqe = SendWqe::completion_of(request.wr_id(), opcode, len);
            core.complete_started(request.flags(), cqe, &mut Sink::none());
            true
        },
    ) {
        list.advance();
    }
    budget != CHUNK
}
