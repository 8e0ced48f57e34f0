//! How a request ended.

use std::fmt;

use crate::sys::*;

macro_rules! statuses {
    ($($name:ident = $raw:ident, $cause:literal;)*) => {
        /// How a request ended. After a failure its queue pair is in Error, or on an unreliable
        /// transport in [SendQueueError](crate::QpState::SendQueueError) if it was a send request.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        #[doc(alias("ibv_wc_status", "ibv_wc_status_str"))]
        pub enum Status {
            $(#[doc = concat!("`", stringify!($raw), "`: ", $cause, ".")] $name,)*
        }

        impl Status {
            pub(crate) fn from_raw(raw: ibv_wc_status) -> Self {
                match raw {
                    $($raw => Self::$name,)*
                    _ => Self::GeneralError,
                }
            }

            pub(super) fn usual_cause(self) -> &'static str {
                match self {
                    $(Self::$name => $cause,)*
                }
            }
        }

        impl fmt::Display for Status {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(anyverbs_proto::completion::status_name(match self {
                    $(Self::$name => $raw,)*
                }))
            }
        }
    };
}

statuses! {
    Success = IBV_WC_SUCCESS, "it succeeded";
    Flushed = IBV_WC_WR_FLUSH_ERR, "the queue pair is in the Error state";
    LocalLength = IBV_WC_LOC_LEN_ERR, "the message is too long for the receive or the port";
    LocalOperation = IBV_WC_LOC_QP_OP_ERR, "the queue pair cannot carry out this request";
    LocalProtection = IBV_WC_LOC_PROT_ERR, "a local buffer's key does not allow this access";
    LocalAccess = IBV_WC_LOC_ACCESS_ERR, "the peer's WRITE with immediate broke a region's rules";
    BindFailed = IBV_WC_MW_BIND_ERR, "the window is still bound, or cannot have this range or access";
    BadResponse = IBV_WC_BAD_RESP_ERR, "the peer's answer does not fit the request";
    RemoteInvalidRequest = IBV_WC_REM_INV_REQ_ERR, "the peer's receive is too small, its queue pair forbids the operation, or an atomic is misaligned";
    RemoteAccess = IBV_WC_REM_ACCESS_ERR, "the rkey is revoked, or does not allow this range or operation";
    RemoteOperation = IBV_WC_REM_OP_ERR, "the peer failed to carry out the request";
    RetryExceeded = IBV_WC_RETRY_EXC_ERR, "the peer is gone, unreachable or not connected";
    RnrRetryExceeded = IBV_WC_RNR_RETRY_EXC_ERR, "the peer posted no receive in time";
    RendezvousIncomplete = IBV_WC_TM_RNDV_INCOMPLETE, "the device did not fetch the payload, so the receive holds the request and the program must";
    Fatal = IBV_WC_FATAL_ERR, "the device failed";
    GeneralError = IBV_WC_GENERAL_ERR, "the device reports some other failure";
}
