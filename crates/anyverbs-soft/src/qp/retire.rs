//! Completing sent requests, as the peer's acknowledgements and responses arrive.

use std::sync::atomic::Ordering::Relaxed;

use anyverbs_proto::Cause;
use anyverbs_sys::*;

use super::{Engine, SendWqe, State};
use crate::memory::Denial;
use crate::shm::Receipt;

impl Engine<'_> {
    /// Completes the oldest request, which has succeeded.
    #[inline(always)]
    pub(super) fn retire_oldest(&mut self) {
        match self.state.send_queue.pop() {
            Some(wqe) if wqe.has(SendWqe::OWN) => self.end_own(&wqe, None),
            Some(wqe) => {
                self.state.count_sent(1, wqe.len.into());
                let cqe = if wqe.has(SendWqe::STRICT) {
                    self.end_strict(&wqe, true)
                } else {
                    wqe.completion()
                };
                if wqe.has(IBV_SEND_SIGNALED) || self.qp.signal_all {
                    self.complete(&self.qp.send_cq, cqe);
                }
            }
            None => {}
        }
        self.moved = true;
    }

    /// Acts on the peer's latest receipt.
    pub(super) fn read_receipt(&mut self) {
        let word = self.qp.inbox.receipt();
        self.qp.hints.receipt.store(word, Relaxed);
        let (receipt, Some(link)) = (Receipt(word), &mut self.state.link) else {
            return;
        };
        link.responses.acknowledge_low(receipt.responses());
        self.moved |= link.requests.acknowledge(receipt.requests());
        self.retire();
        if receipt.refusal() != 0 && self.state.requester.is_busy() {
            let cause = Cause::from_code(receipt.refusal().into()).unwrap_or(Cause::BadResponse);
            let cause = if cause == Cause::LocalKey { self.why_key_is_gone() } else { cause };
            self.enter_error(Some(cause), None);
        }
    }

    /// A receiver that fetches the oldest request sees only that its key is no longer listed.
    #[cold]
    fn why_key_is_gone(&mut self) -> Cause {
        let (wqe, data) = self.state.send_queue.get(0);
        self.state.regions.check(wqe.list(data), 0).err().map_or(Cause::LocalKey, Denial::local)
    }

    /// Acts on an acknowledgement that came with a request.
    #[inline(always)]
    pub(super) fn acknowledge(&mut self, consumed: u32) {
        if self.state.link.as_mut().is_some_and(|link| link.requests.acknowledge(consumed)) {
            self.retire();
        }
    }

    /// Completes the requests that are acknowledged, and starts those that waited for them.
    #[inline(never)]
    pub(super) fn catch_up(&mut self) {
        self.retire();
        self.start_requests();
        self.update_awaiting();
    }

    /// Drops the oldest requests that are acknowledged and make no completion, all at once.
    #[inline(always)]
    fn retire_unsignaled(&mut self) {
        let State { send_queue, requester, link: Some(link), .. } = self.state else { return };
        let is_silent = |wqe: &&SendWqe| {
            !(wqe.fetches() || wqe.has(IBV_SEND_SIGNALED | SendWqe::STRICT) || self.qp.signal_all)
        };
        let sent = send_queue.oldest(requester.sent as usize).iter();
        let (count, bytes) = sent
            .take_while(|wqe| is_silent(wqe) && link.requests.is_consumed(wqe.end))
            .fold((0, 0), |(count, bytes), wqe| (count + 1, bytes + u64::from(wqe.len)));
        send_queue.skip(count);
        requester.sent -= count;
        self.state.count_sent(count, bytes);
        self.moved |= count > 0;
    }

    fn retire(&mut self) {
        loop {
            self.retire_unsignaled();
            if self.state.requester.sent == 0 {
                break;
            }
            let wqe = *self.state.send_queue.wqe(0);
            if wqe.fetches() {
                match self.take_response(wqe.len) {
                    Ok(true) => self.state.requester.fetches -= 1,
                    Ok(false) => break,
                    Err(cause) => return self.enter_error(Some(cause), None),
                }
            } else if !self
                .state
                .link
                .as_ref()
                .is_some_and(|link| link.requests.is_consumed(wqe.end))
            {
                break;
            }
            self.state.requester.sent -= 1;
            self.retire_oldest();
        }
        if self.state.attr.sq_draining != 0 {
            self.check_drained();
        }
    }

    /// Places what has come of the oldest request's response. Returns whether that was all `len`.
    #[inline(never)]
    fn take_response(&mut self, len: u32) -> Result<bool, Cause> {
        let (state, ring) = (&mut *self.state, &self.qp.inbox.responses);
        let (wqe, data) = state.send_queue.get(0);
        let Some(link) = &state.link else { return Ok(false) };
        let (start, mut is_whole) = (state.responder.responses_taken, false);
        while !is_whole && let Some((slot, _)) = ring.peek(state.responder.responses_taken) {
            let expected = (len, state.requester.fetched);
            let record = slot.record().filter(|record| (record.total, record.offset) == expected);
            let record =
                record.filter(|record| record.len > 0 || len == 0).ok_or(Cause::BadResponse)?;
            let source =
                ring.bulk(record.operands[0] as u32, record.len).ok_or(Cause::BadResponse)?;
            let placed = state.regions.scatter(wqe.list(data), record.offset, source);
            placed.map_err(|denial| denial.local())?;
            is_whole = record.offset + record.len == len;
            state.requester.fetched = if is_whole { 0 } else { record.offset + record.len };
            state.responder.responses_taken = state.responder.responses_taken.wrapping_add(1);
            state.responder.receipt.set_responses(state.responder.responses_taken as u16);
            link.inbox.publish_receipt(state.responder.receipt);
        }
        if start != state.responder.responses_taken {
            self.moved = true;
            // The responder may have stopped for lack of room.
            if !is_whole || state.requester.fetches > 1 {
                link.wake();
            }
        }
        Ok(is_whole)
    }

    /// Ends the draining of the send queue once nothing is in flight.
    pub(super) fn check_drained(&mut self) {
        if !self.state.requester.is_busy() {
            self.state.attr.sq_draining = 0;
            if self.state.attr.en_sqd_async_notify != 0 {
                self.raise(IBV_EVENT_SQ_DRAINED);
            }
        }
    }
}
