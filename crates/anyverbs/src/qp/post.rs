//! Posting: checking requests, and moving their memory into slots before the device gets them.
#![allow(unsafe_code)]

use std::mem::ManuallyDrop;
use std::sync::Arc;

use anyverbs_proto::limits::Checker;

use super::marker::{Connected, Rc};
use super::request::{Part, Payload};
use super::{Inner, QueuePair, RecvRequest, SendRequest};
use crate::memory::{Held, Piece};
use crate::raw::Data;
use crate::slots::Slot;
use crate::sys::{IBV_SEND_SIGNALED, ibv_sge};
use crate::{Buffer, Capacity, Error, ErrorKind, Operation, ProtectionDomain, Refused, Result};

/// The error holds the buffers of the requests that were not posted.
type Posted = Result<(), Refused<Vec<Buffer>>>;

const SEND: &str = "post a send request";
const RECEIVE: &str = "post a receive request";
const LIMIT: Checker = Checker("the queue pair");

/// Why a request may not be posted.
type Flaw = Box<dyn std::error::Error>;

impl QueuePair<Rc, Connected> {
    /// Posts one request. On failure the error holds its buffers.
    #[inline(always)]
    #[doc(alias = "ibv_post_send")]
    pub fn post_send(&mut self, request: SendRequest<'_>) -> Posted {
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
    #[inline(always)]
    pub fn post_sends<'a, I>(&mut self, requests: I) -> Posted
    where
        I: IntoIterator<Item = SendRequest<'a>, IntoIter: ExactSizeIterator>,
    {
        let Inner { raw, poster, sends, rules, capacity, unsignaled, .. } = &mut *self.inner;
        let mut requests = requests.into_iter();
        let count @ 1.. = requests.len() else { return Ok(()) };
        let (error, mut unposted) = 'refused: {
            let Some(mut staging) = sends.slots.stage(count) else {
                break 'refused (
                    full(SEND, "max_send_wr", count, capacity.max_send_wr),
                    Vec::new(),
                );
            };
            let (mut batch, mut quiet_run) = (poster.sends(raw, count), 0);
            for left in (0..count).rev() {
                let Some(SendRequest {
                    mut work,
                    operation,
                    remote_len,
                    payload,
                    held,
                    tag,
                    is_quiet,
                }) = requests.next()
                else {
                    break 'refused flawed(SEND, SHORT.into(), staging.abandon(), Held::Nothing);
                };
                let is_quiet = is_quiet && matches!(held, Held::Nothing);
                quiet_run = if is_quiet { quiet_run + 1 } else { 0 };
                if left == 0 {
                    *unsignaled += count;
                    if quiet_run < count || *unsignaled > capacity.max_send_wr as usize / 2 {
                        work.flags |= IBV_SEND_SIGNALED;
                        *unsignaled = 0;
                    }
                }
                let (data, len) =
                    match rules.check_send(operation, remote_len, payload, &held, capacity) {
                        Ok(checked) => checked,
                        Err(flaw) => break 'refused flawed(SEND, flaw, staging.abandon(), held),
                    };
                // SAFETY: the request fits the queue pair and the batch, and its slot has its
                // memory before the device can.
                unsafe {
                    let wr_id = staging.wr_id();
                    staging.push(Slot {
                        tag,
                        len,
                        operation,
                        held,
                        quiet_run: quiet_run.min(u16::MAX.into()) as u16,
                    });
                    batch.add(wr_id, work, data);
                }
            }

            staging.publish();
            let Err((accepted, error)) = batch.submit() else { return Ok(()) };
            // SAFETY: the device says how many of the batch it accepted.
            (error, unsafe { sends.slots.retract(count - accepted) })
        };
        // The signal that reset the count may not have been posted, so the next batch gets one.
        *unsignaled = capacity.max_send_wr as usize;
        for request in requests {
            salvage(request.held, &mut unposted);
        }
        Err(Refused::new(error, unposted))
    }
}

impl<S> QueuePair<Rc, S> {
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
        let Inner { raw, poster, receives, rules, capacity, .. } = &mut *self.inner;
        let mut requests = requests.into_iter().map(Into::<RecvRequest>::into);
        let count @ 1.. = requests.len() else { return Ok(()) };
        let (error, mut unposted) = 'refused: {
            let Some(mut staging) = receives.slots.stage(count) else {
                break 'refused (
                    full(RECEIVE, "max_recv_wr", count, capacity.max_recv_wr),
                    Vec::new(),
                );
            };
            let mut batch = poster.receives(raw, count);
            for _ in 0..count {
                let Some(RecvRequest { part, held, tag }) = requests.next() else {
                    break 'refused flawed(RECEIVE, SHORT.into(), staging.abandon(), Held::Nothing);
                };
                let (data, _) = match rules.list(&held, part, Buffer::room, capacity.max_recv_sge) {
                    Ok(checked) => checked,
                    Err(flaw) => break 'refused flawed(RECEIVE, flaw, staging.abandon(), held),
                };
                // SAFETY: as for a send request.
                unsafe {
                    let wr_id = staging.wr_id();
                    staging.push(Slot {
                        tag,
                        held,
                        len: 0,
                        operation: Operation::Receive,
                        quiet_run: 0,
                    });
                    batch.add(wr_id, data);
                }
            }
            staging.publish();
            let Err((accepted, error)) = batch.submit() else { return Ok(()) };
            // SAFETY: the device says how many of the batch it accepted.
            (error, unsafe { receives.slots.retract(count - accepted) })
        };
        for request in requests {
            salvage(request.held, &mut unposted);
        }
        Err(Refused::new(error, unposted))
    }
}

/// Like `iter::once`, whose destructor would force the request out of its registers. Posting
/// always takes the request, and if a panic comes first it leaks.
#[inline(always)]
fn only<T>(request: T) -> impl ExactSizeIterator<Item = T> {
    let mut request = ManuallyDrop::new(request);
    // SAFETY: the range yields once.
    (0..1_usize).map(move |_| unsafe { ManuallyDrop::take(&mut request) })
}

const SHORT: &str = "the iterator ended before the length that it stated";

#[cold]
fn full(action: &str, field: &str, count: usize, depth: u32) -> Error {
    let reason = format!("{count} more would exceed {field}, which is {depth}; poll first");
    Error::new(ErrorKind::QueueFull, action, reason)
}

/// The cold paths take single values, so that a request never has to leave its registers.
#[cold]
fn flawed(action: &str, flaw: Flaw, mut unposted: Vec<Buffer>, held: Held) -> (Error, Vec<Buffer>) {
    salvage(held, &mut unposted);
    (Error::invalid(action, flaw), unposted)
}

#[cold]
fn salvage(held: Held, unposted: &mut Vec<Buffer>) {
    unposted.extend(held.into_buffers());
}

/// What a request must obey, besides the queue pair's sizes.
pub(super) struct Rules {
    /// The address of the protection domain, which the queue pair keeps alive.
    pd: usize,
    max_message: u32,
    atomics: bool,
    /// Room for the entries of a request that has several buffers.
    list: Vec<ibv_sge>,
}

impl Rules {
    pub(super) fn new(pd: &ProtectionDomain) -> Self {
        let (max_message, atomics) =
            (pd.device.port().max_message_size, pd.device.limits().atomics);
        Self { pd: Arc::as_ptr(&pd.raw).addr(), max_message, atomics, list: Vec::new() }
    }

    /// Returns the request's data and its length.
    #[inline(always)]
    fn check_send<'batch, 'now>(
        &'now mut self,
        operation: Operation,
        remote_len: u64,
        payload: Payload<'batch>,
        held: &Held,
        capacity: &Capacity,
    ) -> Result<(Data<'batch, 'now>, u32), Flaw> {
        let inline = |len: usize| {
            LIMIT.at_most("the inline length", len, capacity.max_inline_data).map(|()| len as u64)
        };
        let (max_message, atomics) = (self.max_message, self.atomics);
        let (data, len) = match payload {
            Payload::Borrowed(bytes) => (Data::Borrowed(bytes), inline(bytes.len())?),
            Payload::Small(bytes, len) => (Data::Small(bytes, len.into()), inline(len.into())?),
            Payload::Held(part) => {
                let (data, len) = self.list(held, part, Buffer::piece, capacity.max_send_sge)?;
                Checker("the port").at_most("the message's length", len, max_message)?;
                (data, len)
            }
        };
        Checker("the remote memory").at_most("the message's length", len, remote_len)?;
        if matches!(operation, Operation::CompareSwap | Operation::FetchAdd) {
            if !atomics {
                return Err("the device has no atomics".into());
            }
            Checker("an atomic").within("the target's length", len, 8..=8)?;
        }
        Ok((data, len as u32))
    }

    /// Returns the entries for `held`, and the sum of their lengths.
    #[inline(always)]
    fn list<'batch>(
        &mut self,
        held: &Held,
        (start, end): Part,
        piece_of: impl Fn(&Buffer) -> Piece,
        max_sge: u32,
    ) -> Result<(Data<'batch, '_>, u64), Flaw> {
        let sge = match held {
            Held::Nothing => ibv_sge::default(),
            Held::Buffer(buffer) => entry(self.pd, piece_of(buffer))?,
            Held::Loan(buffer) => entry(self.pd, buffer.piece().part(&(start..end)))?,
            Held::Buffers(buffers) => {
                return self.long_list(buffers.iter().map(piece_of), max_sge);
            }
            Held::Loans(loans) => {
                return self.long_list(loans.iter().map(|loan| loan.piece()), max_sge);
            }
        };
        LIMIT.at_most("the number of buffers", u32::from(sge.length > 0), max_sge)?;
        Ok((Data::One(sge), sge.length.into()))
    }

    #[inline(never)]
    fn long_list<'batch>(
        &mut self,
        pieces: impl ExactSizeIterator<Item = Piece>,
        max_sge: u32,
    ) -> Result<(Data<'batch, '_>, u64), Flaw> {
        LIMIT.at_most("the number of buffers", pieces.len(), max_sge)?;
        self.list.clear();
        for piece in pieces.filter(|piece| piece.len > 0) {
            self.list.push(entry(self.pd, piece)?);
        }
        Ok((Data::List(&self.list), self.list.iter().map(|sge| u64::from(sge.length)).sum()))
    }
}

#[inline(always)]
fn entry(pd: usize, piece: Piece) -> Result<ibv_sge, Flaw> {
    if piece.key.pd != pd {
        return Err("a buffer is from another protection domain than the queue pair".into());
    }
    Checker("a request").at_most("a buffer's length", piece.len, 1_u32 << 31)?;
    Ok(ibv_sge {
        addr: piece.start.expose_provenance().get() as u64,
        length: piece.len as u32,
        lkey: piece.key.lkey,
    })
}
