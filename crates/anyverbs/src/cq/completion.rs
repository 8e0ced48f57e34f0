//! What became of a request.

use std::fmt;
use std::mem::{self, ManuallyDrop};
use std::time::Duration;

use anyverbs_proto::Cause;

use crate::memory::Held;
use crate::raw::Report;
use crate::slots::Slot;
use crate::sys::*;
use crate::{Buffer, Device, Error, ErrorKind, Refused, Result};

/// A finished request, with the buffers that it was given.
#[derive(Debug)]
#[must_use = "the request may have failed"]
#[doc(alias = "ibv_wc")]
pub struct Completion {
    tag: u64,
    held: Carried,
    qp_num: u32,
    operation: Operation,
    status: ibv_wc_status,
    /// The length on success, and the vendor's code on failure.
    detail: u32,
    /// Whether that code is a [`Cause`].
    has_cause: bool,
    imm: Option<u32>,
    nanoseconds: Option<u64>,
}

/// Drops what it holds by value, which lets a completion stay in registers.
#[derive(Debug)]
struct Carried(ManuallyDrop<Held>);

impl Carried {
    #[inline(always)]
    fn take(&mut self) -> Held {
        mem::replace(&mut self.0, Held::Nothing)
    }
}

impl Drop for Carried {
    #[inline(always)]
    fn drop(&mut self) {
        self.take().release();
    }
}

/// What a request that succeeded did. A failed one has no valid length or immediate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Transfer {
    /// The bytes that were moved. For [`Operation::ReceiveWrite`], those of the peer's WRITE.
    pub len: usize,
    /// The immediate that a received message carried.
    pub imm: Option<u32>,
    /// When the request completed, by [`Device::now`]'s clock. It is present if the queue has
    /// [timestamps](crate::CqBuilder::timestamps), and the request was a receive or signaled.
    pub timestamp: Option<Duration>,
}

impl Completion {
    #[inline(always)]
    pub(super) fn new(slot: Slot, wc: Report, qp_num: u32, device: &Device) -> Self {
        let Slot { tag, mut held, mut len, mut operation, .. } = slot;
        if operation == Operation::Receive {
            len = wc.byte_len;
            held.fill(if wc.is_write { 0 } else { len as usize });
            if wc.is_write {
                operation = Operation::ReceiveWrite;
            }
        }
        let has_failed = wc.status != IBV_WC_SUCCESS;
        Self {
            tag,
            held: Carried(ManuallyDrop::new(held)),
            qp_num,
            operation,
            status: wc.status,
            detail: if has_failed { wc.vendor_err } else { len },
            has_cause: has_failed && device.0.context.provider.extensions.reports_causes,
            imm: wc.imm,
            nanoseconds: wc.ticks.map(|ticks| device.nanoseconds_of(ticks)),
        }
    }

    /// The tag that the request was given, or 0.
    #[inline]
    #[doc(alias = "wr_id")]
    pub fn tag(&self) -> u64 {
        self.tag
    }

    /// The number of the request's queue pair.
    #[inline]
    pub fn qp_num(&self) -> u32 {
        self.qp_num
    }

    /// What the request was for. This is known even if it failed.
    #[inline]
    pub fn operation(&self) -> Operation {
        self.operation
    }

    /// How the request ended.
    #[inline]
    pub fn status(&self) -> Status {
        Status::from_raw(self.status)
    }

    /// What the request did, or an error that says why it failed.
    #[inline]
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
        let timestamp = self.nanoseconds.map(Duration::from_nanos);
        Ok(Transfer { len: self.detail as usize, imm: self.imm, timestamp })
    }

    /// The [`Buffer`] of a request that succeeded and was given one. After a receive, its length
    /// is the message's.
    ///
    /// If the request failed, the error holds its buffers.
    #[inline]
    pub fn into_buffer(mut self) -> Result<Buffer, Refused<Vec<Buffer>>> {
        match (self.result().err(), self.held.take()) {
            (None, Held::Buffer(buffer)) => Ok(buffer),
            (failure, held) => Err(no_buffer(failure, held)),
        }
    }

    /// All the [`Buffer`]s that the request was given, whether it succeeded or not.
    pub fn into_buffers(mut self) -> Vec<Buffer> {
        self.held.take().into_buffers()
    }
}

#[cold]
fn no_buffer(failure: Option<Error>, held: Held) -> Refused<Vec<Buffer>> {
    let misuse =
        || Error::invalid("take a completion's buffer", "its request was not given one `Buffer`");
    Refused::new(failure.unwrap_or_else(misuse), held.into_buffers())
}

#[cold]
fn failure(
    operation: Operation,
    qp_num: u32,
    status: ibv_wc_status,
    vendor_err: u32,
    has_cause: bool,
) -> Error {
    let status = Status::from_raw(status);
    let reason = match (Cause::from_code(vendor_err).filter(|_| has_cause), vendor_err) {
        (Some(cause), _) => format!("{status}: {cause}"),
        (None, 0) => format!("{status}: {}", status.usual_cause()),
        (None, _) => format!("{status} (vendor code {vendor_err:#x}): {}", status.usual_cause()),
    };
    let action = format_args!("complete {operation} on queue pair {qp_num:#x}");
    Error::new(ErrorKind::Completion(status), action, reason)
}

/// What a request was for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[doc(alias = "ibv_wc_opcode")]
pub enum Operation {
    /// A SEND, with or without an immediate.
    Send,
    /// A WRITE, with or without an immediate.
    Write,
    /// A READ.
    Read,
    /// A compare-and-swap.
    CompareSwap,
    /// A fetch-and-add.
    FetchAdd,
    /// A receive, for the peer's SEND.
    Receive,
    /// A receive that the peer's WRITE with immediate consumed. Its buffers hold nothing.
    ReceiveWrite,
}

impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Send => "SEND",
            Self::Write => "WRITE",
            Self::Read => "READ",
            Self::CompareSwap => "compare-and-swap",
            Self::FetchAdd => "fetch-and-add",
            Self::Receive | Self::ReceiveWrite => "a receive",
        })
    }
}

macro_rules! statuses {
    ($($name:ident = $raw:ident, $short:literal, $cause:literal;)*) => {
        /// How a request ended. After any failure its queue pair is in Error.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        #[doc(alias = "ibv_wc_status")]
        pub enum Status {
            $(#[doc = concat!("`", stringify!($raw), "`: ", $cause, ".")] $name,)*
        }

        impl Status {
            fn from_raw(raw: ibv_wc_status) -> Self {
                match raw {
                    $($raw => Self::$name,)*
                    _ => Self::GeneralError,
                }
            }

            fn usual_cause(self) -> &'static str {
                match self {
                    $(Self::$name => $cause,)*
                }
            }
        }

        impl fmt::Display for Status {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(match self {
                    $(Self::$name => $short,)*
                })
            }
        }
    };
}

statuses! {
    Success = IBV_WC_SUCCESS, "success", "it succeeded";
    Flushed = IBV_WC_WR_FLUSH_ERR, "flushed", "the queue pair is in the Error state";
    LocalLength = IBV_WC_LOC_LEN_ERR, "local length error", "the message is too long for the receive or the port";
    LocalOperation = IBV_WC_LOC_QP_OP_ERR, "local operation error", "the queue pair cannot carry out this request";
    LocalProtection = IBV_WC_LOC_PROT_ERR, "local protection error", "a local buffer's key does not allow this access";
    LocalAccess = IBV_WC_LOC_ACCESS_ERR, "local access error", "the peer's WRITE with immediate broke a region's rules";
    BadResponse = IBV_WC_BAD_RESP_ERR, "bad response", "the peer's answer does not fit the request";
    RemoteInvalidRequest = IBV_WC_REM_INV_REQ_ERR, "remote invalid request", "the peer's receive is too small, its queue pair forbids the operation, or an atomic is misaligned";
    RemoteAccess = IBV_WC_REM_ACCESS_ERR, "remote access error", "the rkey is revoked, or does not allow this range or operation";
    RemoteOperation = IBV_WC_REM_OP_ERR, "remote operation error", "the peer failed to carry out the request";
    RetryExceeded = IBV_WC_RETRY_EXC_ERR, "retries exceeded", "the peer is gone, unreachable or not connected";
    RnrRetryExceeded = IBV_WC_RNR_RETRY_EXC_ERR, "RNR retries exceeded", "the peer posted no receive in time";
    Fatal = IBV_WC_FATAL_ERR, "fatal error", "the device failed";
    GeneralError = IBV_WC_GENERAL_ERR, "general error", "the device reports some other failure";
}
