//! What became of a request.

use std::mem::{self, ManuallyDrop};
use std::time::{Duration, SystemTime};

use anyverbs_proto::Cause;
use anyverbs_proto::completion::describe_qp;

use super::{DatagramInfo, FrameInfo, Metadata, Operation, RecvInfo, TagInfo};
use crate::memory::{Binds, Held};
use crate::raw::Report;
use crate::slots::Slot;
use crate::sys::*;
use crate::{Address, Buffer, Device, Error, ErrorKind, Refused, Result, Status};

/// A finished request, with the buffers that it was given.
#[derive(Debug)]
#[must_use = "the request may have failed"]
#[doc(alias = "ibv_wc")]
pub struct Completion {
    user_data: u64,
    held: HeldByValue,
    qp_num: u32,
    operation: Operation,
    status: ibv_wc_status,
    /// The length on success, and the vendor's code on failure.
    detail: u32,
    /// Whether that code is a [`Cause`].
    has_cause: bool,
    imm: Option<u32>,
    invalidated: Option<u32>,
    metadata: Metadata,
}

// One that is kept is copied whole, so its size is a cost to every message.
const _: () = assert!(size_of::<Completion>() <= 104);

/// Drops what it holds by value, which lets a completion stay in registers.
#[derive(Debug)]
struct HeldByValue(ManuallyDrop<Held>);

impl HeldByValue {
    #[inline(always)]
    fn take(&mut self) -> Held {
        mem::replace(&mut self.0, Held::Nothing)
    }
}

impl Drop for HeldByValue {
    #[inline(always)]
    fn drop(&mut self) {
        self.take().release();
    }
}

/// What a request that succeeded did. A failed one has no valid length or immediate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[doc(alias = "ibv_wc_read_wc_flags")]
pub struct Transfer {
    /// The bytes that were moved. For [`Operation::ReceiveWrite`], those of the peer's WRITE.
    #[doc(alias("byte_len", "ibv_wc_read_byte_len"))]
    pub len: usize,
    /// The immediate that a received message carried.
    #[doc(alias("imm_data", "ibv_wc_read_imm_data"))]
    pub imm: Option<u32>,
    /// The key of the window that a received message
    /// [invalidated](crate::SendRequest::send_with_invalidate).
    #[doc(alias("invalidated_rkey", "ibv_wc_read_invalidated_rkey"))]
    pub invalidated: Option<u32>,
    /// Who sent a received datagram. A datagram does not say which Q_Key its sender accepts, so
    /// this has [`Address::OWN_QKEY`].
    #[doc(alias("ibv_grh", "src_qp", "slid", "ibv_wc_read_src_qp", "ibv_wc_read_slid"))]
    pub sender: Option<Address>,
}

impl Completion {
    #[inline(always)]
    pub(crate) fn new(slot: Slot, wc: Report, qp_num: u32, device: &Device) -> Self {
        let slot = ManuallyDrop::new(slot);
        if let Some(rkey) = wc.invalidated {
            Binds::invalidated(device, rkey);
        }
        Self::describe(ManuallyDrop::into_inner(slot), wc, qp_num, device)
    }

    /// Like `new`, but leaves it to the caller to close a window that a receive invalidated.
    #[inline(always)]
    pub(super) fn describe(slot: Slot, wc: Report, qp_num: u32, device: &Device) -> Self {
        let Slot { user_data, held, mut len, mut operation, .. } = slot;
        // A destructor would keep it on the stack. If a window's memory panics below, it leaks.
        let held = ManuallyDrop::new(held);
        let has_failed = wc.status != IBV_WC_SUCCESS;
        if operation == Operation::Receive {
            len = wc.byte_len;
            if wc.is_write {
                operation = Operation::ReceiveWrite;
            }
        } else if matches!(operation, Operation::Bind | Operation::Invalidate) {
            if let Held::Binding(binding) = &*held {
                binding.complete(qp_num, wc.status);
            } else if !has_failed {
                Binds::invalidated(device, len);
            }
            len = 0;
        }
        Self {
            user_data,
            held: HeldByValue(held),
            qp_num,
            operation,
            status: wc.status,
            detail: if has_failed { wc.vendor_err } else { len },
            has_cause: has_failed && device.0.context.provider.extensions.is_some(),
            imm: wc.imm,
            invalidated: wc.invalidated,
            metadata: Metadata::default(),
        }
    }

    #[inline(always)]
    pub(super) fn with(self, metadata: Metadata) -> Self {
        Self { metadata, ..self }
    }

    #[inline(always)]
    pub(super) fn held(&self) -> &Held {
        &self.held.0
    }

    #[cfg(feature = "tokio")]
    pub(crate) fn take_held(&mut self) -> Held {
        self.held.take()
    }

    /// The bytes that the request moved, which is zero if it failed.
    #[cfg(feature = "tokio")]
    #[inline]
    pub(crate) fn moved(&self) -> usize {
        if self.status == IBV_WC_SUCCESS { self.detail as usize } else { 0 }
    }

    /// Replaces a view's copy of its slot's memory with the original.
    #[inline(always)]
    pub(super) fn adopt(&mut self, held: Held) {
        self.held.0 = ManuallyDrop::new(held);
    }

    /// How many bytes an ordinary receive put in its buffers. Their lengths are set only when they
    /// are handed out, so that a view writes nothing.
    #[inline(always)]
    fn received(&self) -> Option<usize> {
        match self.operation {
            Operation::Receive if self.status == IBV_WC_SUCCESS => Some(self.detail as usize),
            Operation::Receive | Operation::ReceiveWrite => Some(0),
            _ => None,
        }
    }

    /// The number that the request was [given](crate::SendRequest::user_data), or 0.
    #[inline]
    #[doc(alias = "wr_id")]
    pub fn user_data(&self) -> u64 {
        self.user_data
    }

    /// The number of the request's queue pair. For a shared receive, that of the one that took it,
    /// or 0 if none did.
    #[inline]
    #[doc(alias = "ibv_wc_read_qp_num")]
    pub fn qp_num(&self) -> u32 {
        self.qp_num
    }

    /// What the request was for. This is known even if it failed.
    #[inline]
    #[doc(alias = "ibv_wc_read_opcode")]
    pub fn operation(&self) -> Operation {
        self.operation
    }

    /// How the request ended.
    #[inline]
    pub fn status(&self) -> Status {
        Status::from_raw(self.status)
    }

    /// What the request did, or an error that says why it failed.
    #[inline(always)]
    pub fn result(&self) -> Result<Transfer> {
        if self.status != IBV_WC_SUCCESS {
            return Err(failure(
                self.operation,
                self.qp_num,
                self.status,
                self.detail,
                self.has_cause,
            ));
        }
        let sender = match self.metadata.recv_info {
            RecvInfo::Datagram(header_fields) => Some(header_fields.sender()),
            _ => None,
        };
        let Self { imm, invalidated, .. } = *self;
        Ok(Transfer { len: self.detail as usize, imm, invalidated, sender })
    }

    /// The device's own code for a failure. `soft0`'s is the exact cause, which
    /// [`result`](Self::result) puts into words.
    ///
    #[doc = include_str!("vendor_err.md")]
    #[doc(alias = "ibv_wc_read_vendor_err")]
    pub fn vendor_err(&self) -> Option<u32> {
        (self.status != IBV_WC_SUCCESS).then_some(self.detail)
    }

    /// When the request succeeded, by [`Device::now`]'s clock. It is present if the queue has
    /// [timestamps](crate::CqBuilder::timestamps), and the request was a receive or signaled.
    #[inline]
    #[doc(alias("completion_ts", "ibv_wc_read_completion_ts"))]
    pub fn timestamp(&self) -> Option<Duration> {
        self.metadata.timestamp.map(|nanoseconds| Duration::from_nanos(nanoseconds.get()))
    }

    /// The same as a time of day, if the queue has the [wall clock](crate::CqBuilder::wallclock).
    #[inline]
    #[doc(alias("completion_wallclock_ns", "ibv_wc_read_completion_wallclock_ns"))]
    pub fn wallclock(&self) -> Option<SystemTime> {
        SystemTime::UNIX_EPOCH.checked_add(Duration::from_nanos(self.metadata.wallclock?.get()))
    }

    /// What the headers said, if a datagram was received.
    pub fn datagram_info(&self) -> Option<DatagramInfo> {
        let RecvInfo::Datagram(header_fields) = self.metadata.recv_info else { return None };
        Some(header_fields.info())
    }

    /// What the device noted, if a frame was received and the queue
    /// [asks](crate::CqBuilder::frame_info).
    #[inline]
    pub fn frame_info(&self) -> Option<FrameInfo> {
        let RecvInfo::Frame(info) = self.metadata.recv_info else { return None };
        Some(info)
    }

    /// What the header said, if a message matched this [tagged receive](Operation::TaggedReceive).
    #[inline]
    #[doc(alias = "tm_info")]
    pub fn tag_info(&self) -> Option<TagInfo> {
        let RecvInfo::Tagged(info) = self.metadata.recv_info else { return None };
        Some(info)
    }

    /// The [`Buffer`] of a request that succeeded and was given one. After a receive, its length
    /// is the message's.
    ///
    /// If the request failed, the error holds its buffers.
    #[inline(always)]
    pub fn into_buffer(mut self) -> Result<Buffer, Refused<Vec<Buffer>>> {
        let len = self.received();
        match self.held.take() {
            Held::Buffer(mut buffer) if self.status == IBV_WC_SUCCESS => {
                if let Some(len) = len {
                    buffer.set_len(len.min(buffer.capacity()));
                }
                Ok(buffer)
            }
            held => Err(no_buffer(self.result().err(), held, len)),
        }
    }

    /// The bytes of the [`Buffer`] of a request that succeeded and was given one. After a receive,
    /// they are the message.
    #[inline(always)]
    pub fn bytes(&self) -> Result<&[u8]> {
        self.result()?;
        let Held::Buffer(buffer) = &*self.held.0 else { return Err(not_one_buffer("read")) };
        Ok(self.received().map_or(buffer, |len| buffer.prefix(len)))
    }

    /// All the [`Buffer`]s that the request was given, whether it succeeded or not. This allocates,
    /// which [`into_buffer`](Self::into_buffer) and [`bytes`](Self::bytes) do not.
    pub fn into_buffers(mut self) -> Vec<Buffer> {
        let mut held = self.held.take();
        self.received().into_iter().for_each(|len| held.fill(len));
        held.into_buffers()
    }
}

#[cold]
fn not_one_buffer(verb: &str) -> Error {
    let action = format_args!("{verb} a completion's buffer");
    Error::invalid(action, "its request was not given one `Buffer`")
}

#[cold]
fn no_buffer(failure: Option<Error>, mut held: Held, len: Option<usize>) -> Refused<Vec<Buffer>> {
    len.into_iter().for_each(|len| held.fill(len));
    Refused::new(failure.unwrap_or_else(|| not_one_buffer("take")), held.into_buffers())
}

/// It is `extern` so that it cannot unwind, which would keep a caller's completion on the stack.
#[cold]
#[allow(improper_ctypes_definitions)]
extern "C" fn failure(
    operation: Operation,
    qp_num: u32,
    status: ibv_wc_status,
    vendor_err: u32,
    has_cause: bool,
) -> Error {
    let status = Status::from_raw(status);
    let cause = Cause::from_code(vendor_err).filter(|_| has_cause);
    let reason = match (cause, vendor_err) {
        (Some(cause), _) => format!("{status}: {cause}"),
        (None, 0) => format!("{status}: {}", status.usual_cause()),
        (None, _) => format!("{status} (vendor code {vendor_err:#x}): {}", status.usual_cause()),
    };
    // A completion has no room for the address, and only `soft0` gives causes.
    let peer = has_cause.then(|| (anyverbs_soft::EXTENSIONS.remote_peer)(qp_num)).flatten();
    let action = format_args!("complete {operation} on {}", describe_qp(qp_num, peer));
    let error = Error::new(ErrorKind::Completion(status), action, reason);
    if cause == Some(Cause::PeerGone) { error.like_socket(libc::ECONNRESET) } else { error }
}
