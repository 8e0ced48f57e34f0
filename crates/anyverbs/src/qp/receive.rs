//! Requests for the receive queue, and posting them.
#![allow(unsafe_code)]

use super::marker::Receives;
use super::payload::Part;
use super::rules::{LIMIT, Posted, RECEIVE, SEALED, SHORT, flawed, full, only, salvage, seal};
use super::{Inner, Intake, QpType, QueuePair, Target};
use crate::memory::Held;
use crate::slots::{Producer, Slot};
use crate::{Buffer, Error, Operation, Refused};

/// A request for the receive queue. A bare [`Buffer`] converts into one.
#[derive(Debug)]
#[must_use = "a request does nothing until it is posted"]
#[doc(alias = "ibv_recv_wr")]
pub struct RecvRequest {
    pub(crate) part: Part,
    pub(crate) held: Held,
    pub(crate) user_data: u64,
}

impl RecvRequest {
    /// Receives a message into `target`, whose buffers offer their whole capacities.
    #[inline(always)]
    pub fn new(target: impl Into<Target>) -> Self {
        let Target { part, held } = target.into();
        Self { part, held, user_data: 0 }
    }

    /// Receives only an immediate: that of a WRITE, or of an empty SEND.
    #[inline]
    pub fn empty() -> Self {
        Self { part: (0, 0), held: Held::Nothing, user_data: 0 }
    }

    /// Sets a number for the completion to carry.
    #[inline(always)]
    pub fn user_data(self, user_data: u64) -> Self {
        Self { user_data, ..self }
    }
}

impl<T: Into<Target>> From<T> for RecvRequest {
    #[inline(always)]
    fn from(target: T) -> Self {
        Self::new(target)
    }
}

impl<T: Receives, S> QueuePair<T, S> {
    /// How many more receives can be posted before completions are polled.
    #[inline]
    pub fn recv_room(&self) -> usize {
        match (T::TYPE, &self.inner.intake) {
            (QpType::Ud, Intake::Datagrams(feeder)) => feeder.pool.room(),
            _ => self.inner.receives.slots.room(),
        }
    }

    /// Posts one receive. On failure the error holds its buffers.
    #[inline(always)]
    #[doc(alias = "ibv_post_recv")]
    pub fn post_recv(&mut self, request: impl Into<RecvRequest>) -> Posted {
        self.post_recvs(only(request.into()))
    }

    /// Posts a batch of receives. If one is bad or there is no [room](Self::recv_room), none is
    /// posted. The error holds the buffers of those that were not.
    #[inline(always)]
    pub fn post_recvs<I>(&mut self, requests: I) -> Posted
    where
        I: IntoIterator<Item: Into<RecvRequest>, IntoIter: ExactSizeIterator>,
    {
        let Inner { raw, poster, receives, receive_parts, intake, rules, capacity, .. } =
            &mut *self.inner;
        if let (QpType::Ud, Intake::Datagrams(feeder)) = (T::TYPE, &mut *intake) {
            // SAFETY: the pool was made for this queue pair.
            return unsafe { feeder.post(raw, requests) };
        }
        let mut requests = requests.into_iter().map(Into::<RecvRequest>::into);
        let count @ 1.. = requests.len() else { return Ok(()) };
        let (error, mut unposted) = 'refused: {
            let Some(mut staging) = receives.slots.stage(count) else {
                break 'refused (
                    no_room(intake, &receives.slots, count, capacity.max_recv_wr),
                    Vec::new(),
                );
            };
            let mut batch = poster.receives(count, raw.cap.max_recv_sge);
            for _ in 0..count {
                let Some(RecvRequest { part, held, user_data }) = requests.next() else {
                    break 'refused flawed(RECEIVE, SHORT.into(), staging.abandon(), Held::Nothing);
                };
                let (data, _) =
                    match rules.list(&held, part, Buffer::room, (LIMIT, capacity.max_recv_sge)) {
                        Ok(checked) => checked,
                        Err(flaw) => break 'refused flawed(RECEIVE, flaw, staging.abandon(), held),
                    };
                let wr_id = staging.wr_id();
                if let (QpType::Rc, Held::Loan(_)) = (T::TYPE, &held) {
                    receive_parts[wr_id.place(receive_parts.len())] = part;
                }
                // SAFETY: the request fits the queue pair and the batch, and its slot has its
                // memory before the device can.
                unsafe {
                    staging.push(Slot::new(Operation::Receive, user_data, held));
                    batch.add(wr_id, data);
                }
            }
            staging.publish();
            let Err((accepted, error)) = batch.submit(raw) else { return Ok(()) };
            let Some(accepted) = accepted else {
                break 'refused (seal(raw, &mut receives.slots, error), Vec::new());
            };
            // SAFETY: the device says how many of the batch it accepted.
            (error, unsafe { receives.slots.retract(count - accepted) })
        };
        for request in requests {
            salvage(request.held, &mut unposted);
        }
        Err(Refused::new(error, unposted))
    }
}

#[cold]
fn no_room(intake: &Intake, slots: &Producer, count: usize, depth: u32) -> Error {
    match intake {
        Intake::Shared => {
            Error::invalid(RECEIVE, "the queue pair has a shared receive queue; post to that")
        }
        _ if slots.is_sealed() => Error::invalid(RECEIVE, SEALED),
        _ => full(RECEIVE, "max_recv_wr", count, depth),
    }
}
