//! Posting send requests: moving their memory into slots before the device gets them.
#![allow(unsafe_code)]

use super::marker::{Connected, Connects, Sends};
use super::request::Destination;
use super::rules::{Posted, SEALED, SEND, SHORT, flawed, full, only, salvage, seal};
use super::{Inner, QpType, QueuePair, SendRequest};
use crate::memory::Held;
use crate::raw::{Mw, Via};
use crate::slots::{Producer, Slot};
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
    pub fn post_sends<'a, I>(&mut self, requests: I) -> Posted
    where
        I: IntoIterator<Item = SendRequest<'a, T>, IntoIter: ExactSizeIterator>,
    {
        let Inner { raw, poster, sends, rules, capacity, budget, destinations, .. } =
            &mut *self.inner;
        let mut requests = requests.into_iter();
        let count @ 1.. = requests.len() else { return Ok(()) };
        let (error, mut unposted) = 'refused: {
            let room = budget.room(sends.slots.in_flight());
            let Some(mut staging) = (if count <= room { sends.slots.stage(count) } else { None })
            else {
                break 'refused (no_room(&sends.slots, SEND, count, capacity), Vec::new());
            };
            let mut is_signaled = false;
            let (mut batch, mut quiet_run) = (poster.sends(raw, count), 0);
            for left in (0..count).rev() {
                let Some(SendRequest {
                    mut work,
                    operation,
                    remote_len,
                    payload,
                    held,
                    user_data,
                    is_quiet,
                    destination,
                    ..
                }) = requests.next()
                else {
                    break 'refused flawed(SEND, SHORT.into(), staging.abandon(), Held::Nothing);
                };
                let is_quiet = is_quiet && matches!(held, Held::Nothing);
                quiet_run = if is_quiet { quiet_run + 1 } else { 0 };
                if left == 0 && (quiet_run < count || !budget.can_skip_signal(count)) {
                    work.flags |= IBV_SEND_SIGNALED;
                    is_signaled = true;
                }
                let wr_id = staging.wr_id();
                // The type decides, so that a connection's requests pay nothing for the others.
                let route = match (T::TYPE, destination) {
                    (QpType::Ud, Destination::Datagram(to)) => {
                        destinations.keep(wr_id, to, rules.pd)
                    }
                    (QpType::XrcSend, Destination::Srq(number)) => Some(Via::Srq(number)),
                    _ => Some(Via::Peer),
                };
                let Some(route) = route else {
                    break 'refused flawed(SEND, FOREIGN.into(), staging.abandon(), held);
                };
                let (data, len) =
                    match rules.check_send(work.opcode, remote_len, payload, &held, capacity) {
                        Ok(checked) => checked,
                        Err(flaw) => break 'refused flawed(SEND, flaw, staging.abandon(), held),
                    };
                // SAFETY: the request fits the queue pair and the batch, and its slot has its
                // memory before the device can.
                unsafe {
                    staging.push(Slot {
                        user_data,
                        len: if operation == Operation::Invalidate { work.imm } else { len },
                        operation,
                        held,
                        quiet_run: quiet_run.min(u16::MAX.into()) as u16,
                    });
                    batch.add(wr_id, work, route, data);
                }
            }

            staging.publish();
            let Err((accepted, error)) = batch.submit() else {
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
            salvage(request.held, &mut unposted);
        }
        Err(Refused::new(error, unposted))
    }
}

impl<T: Sends + Connects> QueuePair<T, Connected> {
    /// Posts a window's bind, and returns what the peer needs in order to use the window. That
    /// works once the bind has succeeded, so it can be told in a SEND that is posted right after.
    ///
    /// The bind holds the window and its memory until its completion is dropped.
    #[doc(alias("ibv_bind_mw", "IBV_WR_BIND_MW", "ibv_wr_bind_mw"))]
    pub fn post_bind(&mut self, request: BindRequest<'_>) -> Result<RemoteMemory> {
        let Inner { raw, sends, rules, capacity, budget, .. } = &mut *self.inner;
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
fn no_room(slots: &Producer, action: &str, count: usize, capacity: &Capacity) -> Error {
    match slots.is_sealed() {
        true => Error::invalid(action, SEALED),
        false => full(action, "max_send_wr", count, capacity.max_send_wr),
    }
}
