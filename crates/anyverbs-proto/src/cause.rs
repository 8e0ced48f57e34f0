//! The exact causes of failed completions.

use std::fmt;

use anyverbs_sys::*;

macro_rules! causes {
    ($($name:ident = $code:literal, $status:ident, $sentence:literal;)*) => {
        /// Why a request failed. `soft0` puts the code in a completion's `vendor_err`.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        #[repr(u8)]
        pub enum Cause {
            $(#[doc = $sentence] $name = $code,)*
        }

        impl Cause {
            /// The cause that has this code.
            pub fn from_code(code: u32) -> Option<Self> {
                match code {
                    $($code => Some(Self::$name),)*
                    _ => None,
                }
            }

            /// The status of a completion with this cause.
            pub fn status(self) -> ibv_wc_status {
                match self {
                    $(Self::$name => $status,)*
                }
            }
        }

        impl fmt::Display for Cause {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(match self {
                    $(Self::$name => $sentence,)*
                })
            }
        }
    };
}

causes! {
    Flushed = 1, IBV_WC_WR_FLUSH_ERR, "the queue pair is in the Error state";

    LocalKey = 16, IBV_WC_LOC_PROT_ERR, "no region has this lkey";
    LocalDomain = 17, IBV_WC_LOC_PROT_ERR, "the local region is in another protection domain";
    LocalBounds = 18, IBV_WC_LOC_PROT_ERR, "the local range leaves its region";
    LocalAccess = 19, IBV_WC_LOC_PROT_ERR, "the local region does not allow local writes";
    LocalUnmapped = 20, IBV_WC_LOC_PROT_ERR, "the local region's memory is no longer mapped";
    MessageTooLong = 21, IBV_WC_LOC_LEN_ERR, "the message is longer than 2 GiB";
    AtomicLength = 22, IBV_WC_LOC_LEN_ERR, "an atomic's result needs exactly 8 bytes";
    ReceiveTooSmall = 23, IBV_WC_LOC_LEN_ERR, "the message is longer than this receive";
    NoInitiatorDepth = 24, IBV_WC_LOC_QP_OP_ERR, "max_rd_atomic is 0, which allows no read or atomic";

    RemoteKey = 32, IBV_WC_REM_ACCESS_ERR, "the peer has no region with this rkey";
    RemoteDomain = 33, IBV_WC_REM_ACCESS_ERR, "the remote region is in another protection domain than the peer's queue pair";
    RemoteBounds = 34, IBV_WC_REM_ACCESS_ERR, "the remote range leaves its region";
    RemoteAccess = 35, IBV_WC_REM_ACCESS_ERR, "the remote region does not allow this operation";
    RemoteUnmapped = 36, IBV_WC_REM_ACCESS_ERR, "the remote region's memory is no longer mapped";
    RemoteQpAccess = 37, IBV_WC_REM_INV_REQ_ERR, "the peer's qp_access_flags do not allow this operation";
    NoResponderResources = 38, IBV_WC_REM_INV_REQ_ERR, "the peer's max_dest_rd_atomic is 0, which allows no read or atomic";
    Misaligned = 39, IBV_WC_REM_INV_REQ_ERR, "an atomic's target must be aligned to 8 bytes";
    RemoteReceiveTooSmall = 40, IBV_WC_REM_INV_REQ_ERR, "the message is longer than the peer's receive";
    RemoteReceiveUnusable = 41, IBV_WC_REM_OP_ERR, "the peer's receive names memory that it may not write";
    RemoteFailure = 42, IBV_WC_REM_OP_ERR, "the peer's memory could not be reached";
    BadRequest = 43, IBV_WC_REM_INV_REQ_ERR, "the peer found the request malformed";
    BadResponse = 44, IBV_WC_BAD_RESP_ERR, "the peer's response is malformed";

    NoReceive = 48, IBV_WC_RNR_RETRY_EXC_ERR, "the peer posted no receive in time";
    PeerUnreachable = 49, IBV_WC_RETRY_EXC_ERR, "no process of this user on this host owns the peer's address and queue pair number";
    PeerGone = 50, IBV_WC_RETRY_EXC_ERR, "the peer's process ended or closed its device";
    PeerNotReady = 51, IBV_WC_RETRY_EXC_ERR, "the peer's queue pair is not ready to receive, or has failed";
    PeerConnectedElsewhere = 52, IBV_WC_RETRY_EXC_ERR, "the peer's queue pair is connected to another one";
    PsnMismatch = 53, IBV_WC_RETRY_EXC_ERR, "sq_psn is not the peer's rq_psn";
    PeerSilent = 54, IBV_WC_RETRY_EXC_ERR, "the peer's process does not answer; it may be stopped";
}
