//! Lists of inline send requests that are checked and built once, and posted many times.
#![allow(unsafe_code)]

use std::fmt;
use std::marker::PhantomData;

use anyverbs_proto::limits::Checker;

use super::marker::{Connected, PointToPoint, Rc};
use super::payload::Payload;
use super::post::no_room;
use super::rules::{LIMIT, SEND, collect_buffers, seal};
use super::{Inner, QueuePair, SendRequest};
use crate::error::Flaw;
use crate::raw::{PostFailure, SendWrs, Work};
use crate::slots::Template;
use crate::sys::*;
use crate::{Buffer, Error, Operation, Refused, RemoteMemory, Result};

const BUILD: &str = "build a list of send requests";
const REMOTE: Checker = Checker("the remote memory");

/// Inline SENDs and WRITEs that are built once, and [posted](QueuePair::post_list) any number of
/// times, on any queue pair. It is the cheapest way to send small messages.
///
/// The list has its own copy of each request's bytes. They can be changed as soon as a post
/// returns.
///
/// ```
/// # use anyverbs::*;
/// # let device = Device::open_best()?;
/// # let pd = device.alloc_pd()?;
/// # let (mut cq, peer_cq) = (device.create_cq(32)?, device.create_cq(32)?);
/// # let (qp, peer) = (pd.create_qp(&cq)?, pd.create_qp(&peer_cq)?);
/// # let (to_us, to_peer) = (qp.endpoint(), peer.endpoint());
/// # let (mut qp, mut peer) = (qp.connect(&to_peer)?, peer.connect(&to_us)?);
/// # peer.post_recvs(pd.alloc(16 * 8)?.into_chunks(8))?;
/// // Only the last of the four is reported.
/// let mut list = SendList::new((0..4).map(|at| SendRequest::send([0; 8]).quiet(at < 3)))?;
/// for round in 0..3 {
///     for at in 0..list.len() {
///         list.bytes_mut(at).copy_from_slice(&u64::to_le_bytes(4 * round + at as u64));
///     }
///     qp.post_list(&mut list)?;
///     cq.wait()?.result()?;
/// }
/// # Ok::<(), Error>(())
/// ```
pub struct SendList<T = Rc> {
    wrs: SendWrs,
    slots: Template,
    /// The same requests, for a queue pair that posts with `ibv_wr_*`.
    requests: Vec<Listed>,
    longest: u32,
    transport: PhantomData<T>,
}

#[derive(Clone, Copy)]
struct Listed {
    work: Work,
    operation: Operation,
    user_data: u64,
    is_quiet: bool,
}

impl<T: PointToPoint> SendList<T> {
    /// Takes at least one request. Each is a SEND or a WRITE, with or without an immediate, whose
    /// data is [inline](crate::Source). On failure the error holds the requests' buffers.
    pub fn new<'a>(
        requests: impl IntoIterator<Item = SendRequest<'a, T>>,
    ) -> Result<Self, Refused<Vec<Buffer>>> {
        let requests = Vec::from_iter(requests);
        Self::build(&requests).map_err(|flaw| {
            let mut buffers = Vec::new();
            requests.into_iter().for_each(|request| collect_buffers(request.held, &mut buffers));
            Refused::new(Error::invalid(BUILD, flaw), buffers)
        })
    }

    fn build(requests: &[SendRequest<T>]) -> Result<Self, Flaw> {
        let (mut listed, mut wrs, mut bytes) = (Vec::new(), Vec::new(), Vec::new());
        let mut slots = Template::default();
        for request in requests {
            let SendRequest { work, operation, user_data, is_quiet, .. } = *request;
            let own = match &request.payload {
                _ if matches!(work.opcode, IBV_WR_SEND_WITH_INV | IBV_WR_LOCAL_INV) => {
                    return Err("a request invalidates a key; post that with `post_send`".into());
                }
                Payload::Borrowed(own) => own,
                Payload::Small(own, len) => &own[..usize::from(*len)],
                Payload::Held(_) => {
                    return Err("a request has a buffer, but its data must be inline".into());
                }
            };
            Checker("a request").at_most("the inline length", own.len(), u32::MAX)?;
            REMOTE.at_most("the message's length", own.len(), request.remote_len)?;
            bytes.extend_from_slice(own);
            wrs.push((work, own.len() as u32));
            slots.push(operation, user_data, own.len() as u32, is_quiet);
            listed.push(Listed { work, operation, user_data, is_quiet });
        }
        let longest = wrs.iter().map(|(_, len)| *len).max().ok_or("there is no request")?;
        Ok(Self {
            wrs: SendWrs::new(&wrs, bytes),
            slots,
            requests: listed,
            longest,
            transport: PhantomData,
        })
    }

    /// The number of requests, which is at least 1.
    #[inline]
    #[allow(clippy::len_without_is_empty)]
    pub fn len(&self) -> usize {
        self.requests.len()
    }

    /// The bytes that the request at `index` carries.
    ///
    /// # Panics
    /// If there is no such request.
    #[inline]
    #[track_caller]
    pub fn bytes_mut(&mut self, index: usize) -> &mut [u8] {
        self.wrs.bytes_mut(index)
    }

    /// Has the WRITE at `index` go to the start of `remote`, which must be long enough.
    ///
    /// # Panics
    /// If there is no such request.
    #[inline]
    #[track_caller]
    pub fn set_remote(&mut self, index: usize, remote: RemoteMemory) -> Result<()> {
        const ACTION: &str = "set a request's remote memory";
        let Listed { work, operation, .. } = &mut self.requests[index];
        if *operation != Operation::Write {
            return Err(Error::invalid(ACTION, "it is a SEND"));
        }
        let checked =
            REMOTE.at_most("the message's length", self.wrs.bytes(index).len(), remote.len());
        checked.map_err(|flaw| Error::invalid(ACTION, flaw))?;
        (work.remote_addr, work.rkey) = (remote.addr(), remote.rkey());
        self.wrs.set_remote(index, remote.addr(), remote.rkey());
        Ok(())
    }
}

impl<T> fmt::Debug for SendList<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SendList").field("len", &self.requests.len()).finish_non_exhaustive()
    }
}

impl<T: PointToPoint> QueuePair<T, Connected> {
    /// Posts a list's requests, with the same effect as [`post_sends`](Self::post_sends).
    #[inline(always)]
    #[doc(alias = "ibv_post_send")]
    pub fn post_list(&mut self, list: &mut SendList<T>) -> Result<()> {
        let Inner { raw, sends, capacity, budget, .. } = &mut *self.inner;
        if raw.is_extended() {
            return self.post_list_extended(list);
        }
        let checked = LIMIT.at_most("the inline length", list.longest, capacity.max_inline_data);
        checked.map_err(|flaw| Error::invalid(SEND, flaw))?;
        sends.slots.reclaim();
        let (count, room) = (list.slots.len(), budget.room(sends.slots.in_use()));
        let Some(first) = (if count <= room { sends.slots.put_all(&list.slots) } else { None })
        else {
            return Err(no_room(&sends.slots, SEND, count, capacity));
        };
        let is_signaled = !(list.slots.is_all_quiet() && budget.can_skip_signal(count));
        let flags =
            list.requests[count - 1].work.flags | if is_signaled { IBV_SEND_SIGNALED } else { 0 };
        // SAFETY: both transports have SENDs and WRITEs, and the lengths and the room were checked.
        match unsafe { list.wrs.submit(raw, first, flags) } {
            Ok(()) => budget.spend(room, count, is_signaled),
            Err(failure) => {
                // SAFETY: the failure is that of the newest `count` slots.
                return Err(unsafe { self.inner.take_back_list(room, count, failure) });
            }
        }
        Ok(())
    }

    /// `ibv_wr_*` has no list to keep, so each request is built anew.
    #[inline(never)]
    fn post_list_extended(&mut self, list: &SendList<T>) -> Result<()> {
        let requests = list.requests.iter().enumerate().map(|(index, listed)| {
            let request = SendRequest::<T>::send(list.wrs.bytes(index));
            request
                .doing(listed.operation, listed.work)
                .user_data(listed.user_data)
                .quiet(listed.is_quiet)
        });
        Ok(self.post_sends(requests)?)
    }
}

impl Inner {
    /// Takes back the requests that the device did not accept.
    ///
    /// # Safety
    /// The newest `count` slots were just posted, with this outcome.
    #[cold]
    unsafe fn take_back_list(
        &mut self,
        room: usize,
        count: usize,
        (accepted, error): PostFailure,
    ) -> Error {
        let Some(accepted) = accepted else {
            return seal(&mut self.raw, &mut self.sends.slots, error);
        };
        self.budget.spend(room, accepted, false);
        // SAFETY: the device says how many of them it accepted.
        unsafe { self.sends.slots.retract(count - accepted) };
        error
    }
}
