//! Posting send requests: moving their memory into slots before the device gets them.
#![allow(unsafe_code)]

use std::mem::ManuallyDrop;

use super::marker::{Connected, Connects, Sends};
use super::request::Destination;
use super::rules::{
    Posted, Rules, SEALED, SEND, SHORT, SendLimits, collect_buffers, flawed, full, only, seal,
};
use super::{Inner, QpType, QueuePair, SendRequest};
use crate::datagram::Destinations;
use crate::error::Flaw;
use crate::memory::Held;
use crate::raw::{self, Mw, Via};
use crate::slots::{Filler, Producer, Slot};
use crate::sys::IBV_SEND_SIGNALED;
use crate::{BindRequest, Capacity, Error, Operation, Refused, RemoteMemory, Result};

const FOREIGN: &str = "the address handle is from another protection domain than the queue pair";

impl<T: Sends> QueuePair<T, Connected> {
    /// Posts one request. On failure the error holds its buffers.
    #[inline(always)]
    #[doc(alias = "ibv_post_send")]
    pub fn post_send(&mut self, request: SendRequest<'_, T>) -> Posted {
        self.post_sends(only(request))
    }

    /// Posts a batch, which is much cheaper than posting its requests singly.
    ///
    /// The device signals only the last, and the others complete along with it, unless they are
    /// [quiet](SendRequest::quiet).
    ///
    /// If one request is bad or there is no [room](Self::send_room), none is posted. A card may
    /// also refuse the rest of a batch after taking its start, which then completes along with the
    /// next batch. Either way the error holds the buffers of the requests that were not posted.
    ///
    /// If a driver fails without saying which requests it took, the queue pair moves to Error and
    /// takes no more until it is [drained](Self::drain), which returns the batch's buffers.
    #[inline(always)]
    #[doc(alias("ibv_wr_start", "ibv_wr_complete"))]
    pub fn post_sends<'a, I>(&mut self, requests: I) -> Posted
    where
        I: IntoIterator<Item = SendRequest<'a, T>, IntoIter: ExactSizeIterator>,
    {
        let requests = requests.into_iter();
        if self.inner.raw.is_extended() {
            self.inner.post_sends::<T, true>(requests)
        } else {
            self.inner.post_sends::<T, false>(requests)
        }
    }
}

impl Inner {
    // Without optimization, inlining this at every post only slows the build.
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn post_sends<'a, T: Sends, const EXTENDED: bool>(
        &mut self,
        mut requests: impl ExactSizeIterator<Item = SendRequest<'a, T>>,
    ) -> Posted {
        let Self { raw, poster, sends, rules, capacity, budget, destinations, .. } = self;
        let count @ 1.. = requests.len() else { return Ok(()) };
        let (error, mut unposted) = 'refused: {
            sends.slots.reclaim();
            let room = budget.room(sends.slots.in_use());
            let Some((staging, slots)) =
                (if count <= room { sends.slots.stage(count) } else { None })
            else {
                break 'refused (no_room(&sends.slots, SEND, count, capacity), Vec::new());
            };
            let (wrs, limits) = (poster.sends::<EXTENDED>(raw, count), rules.send_limits(capacity));
            let mut batch = Batch { wrs, slots, limits, rules, destinations };
            // The last request is added apart, so that the loop does not test for it.
            for _ in 1..count {
                // SAFETY: `count` slots and work requests were made ready.
                if let Err((flaw, held)) = unsafe { batch.add(requests.next(), false) } {
                    drop(batch.wrs);
                    break 'refused flawed(SEND, flaw, staging.abandon(), held);
                }
            }
            let last = requests.next();
            let is_signaled = !(last.as_ref().is_some_and(SendRequest::is_quiet)
                && batch.slots.is_all_quiet()
                && budget.can_skip_signal(count));
            // SAFETY: one slot and one work request are left.
            if let Err((flaw, held)) = unsafe { batch.add(last, is_signaled) } {
                drop(batch.wrs);
                break 'refused flawed(SEND, flaw, staging.abandon(), held);
            }

            let Batch { wrs, slots, .. } = { batch };
            staging.publish(slots);
            let Err((accepted, error)) = wrs.submit() else {
                budget.spend(room, count, is_signaled);
                return Ok(());
            };
            let Some(accepted) = accepted else {
                break 'refused (seal(raw, &mut sends.slots, error), Vec::new());
            };
            budget.spend(room, accepted, false);
            // SAFETY: the device says how many of the batch it accepted.
            (error, unsafe { sends.slots.retract(count - accepted) })
        };
        for request in requests {
            collect_buffers(request.held, &mut unposted);
        }
        Err(Refused::new(error, unposted))
    }
}

/// The slots and work requests of a batch that is being built.
struct Batch<'qp, 'a, const EXTENDED: bool> {
    wrs: raw::Sends<'qp, 'a, EXTENDED>,
    slots: Filler<'qp>,
    limits: SendLimits,
    rules: &'qp mut Rules,
    destinations: &'qp mut Destinations,
}

impl<'a, const EXTENDED: bool> Batch<'_, 'a, EXTENDED> {
    /// Checks a request and adds it. It is `None` if the iterator has ended early.
    ///
    /// # Safety
    /// Fewer requests have been added than the slots and the work requests have room for.
    #[cfg_attr(not(debug_assertions), inline(always))]
    unsafe fn add<T: Sends>(
        &mut self,
        request: Option<SendRequest<'a, T>>,
        is_signaled: bool,
    ) -> Result<(), (Flaw, Held)> {
        let Some(request) = request else { return Err((SHORT.into(), Held::Nothing)) };
        let is_quiet = request.is_quiet();
        let SendRequest { mut work, operation, remote_len, payload, held, user_data, .. } = request;
        // A destructor would keep it on the stack. Only a failed allocation can panic below.
        let held = ManuallyDrop::new(held);
        if is_signaled {
            work.flags |= IBV_SEND_SIGNALED;
        }
        let wr_id = self.slots.wr_id();
        // The type decides, so that a connection's requests pay nothing for the others.
        let route = match (T::TYPE, request.destination) {
            (QpType::Ud, Destination::Datagram(to)) => {
                self.destinations.keep(wr_id, to, self.rules.pd)
            }
            (QpType::XrcSend, Destination::Srq(number)) => Some(Via::Srq(number)),
            _ => Some(Via::Peer),
        };
        let Some(route) = route else {
            return Err((FOREIGN.into(), ManuallyDrop::into_inner(held)));
        };
        let (data, len) =
            match self.rules.check_send(work.opcode, remote_len, payload, &held, self.limits) {
                Ok(checked) => checked,
                Err(flaw) => return Err((flaw, ManuallyDrop::into_inner(held))),
            };
        // SAFETY: there is room, the request has passed the queue pair's checks, and its slot holds
        // its memory before the device can use that.
        unsafe {
            if is_quiet {
                self.slots.push_quiet(operation, user_data, is_signaled);
            } else {
                let mut slot = Slot::new(operation, user_data, ManuallyDrop::into_inner(held));
                slot.len = if operation == Operation::Invalidate { work.imm } else { len };
                self.slots.push(slot);
            }
            self.wrs.add(wr_id, work, route, data);
        }
        Ok(())
    }
}

impl<T: Sends + Connects> QueuePair<T, Connected> {
    /// Posts a window's bind, and returns what the peer needs in order to use the window. That
    /// works once the bind has succeeded, so it can be told in a SEND that is posted right after.
    ///
    /// The bind holds the window and its memory until its completion is dropped. If it fails, the
    /// window holds both its earlier memory and the new one, until a later bind succeeds or the
    /// window is dropped.
    #[doc(alias("ibv_bind_mw", "IBV_WR_BIND_MW", "ibv_wr_bind_mw"))]
    pub fn post_bind(&mut self, request: BindRequest<'_>) -> Result<RemoteMemory> {
        let Inner { raw, sends, rules, capacity, budget, .. } = &mut *self.inner;
        if rules.lacks_windows {
            return Err(Error::invalid(Mw::BIND, super::rules::NO_WINDOWS));
        }
        let room = budget.room(sends.slots.in_flight());
        let posted = match room {
            0 => None,
            // SAFETY: all three are this queue pair's.
            _ => unsafe { request.post(raw, &mut sends.slots, rules.pd)? },
        };
        let remote = posted.ok_or_else(|| no_room(&sends.slots, Mw::BIND, 1, capacity))?;
        budget.spend(room, 1, true);
        Ok(remote)
    }
}

#[cold]
pub(super) fn no_room(slots: &Producer, action: &str, count: usize, capacity: &Capacity) -> Error {
    match slots.is_sealed() {
        true => Error::invalid(action, SEALED),
        false => full(action, "max_send_wr", count, capacity.max_send_wr),
    }
}
