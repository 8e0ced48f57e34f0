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

    DatagramTooLong = 25, IBV_WC_LOC_LEN_ERR, "a datagram is longer than the port's MTU";
    NoAddress = 26, IBV_WC_LOC_QP_OP_ERR, "a datagram was given no address";
    AddressPort = 27, IBV_WC_LOC_QP_OP_ERR, "the address handle is for another port than the queue pair's";
    FrameLength = 28, IBV_WC_LOC_LEN_ERR, "an Ethernet frame must have from 14 to 9,216 bytes";
    LocalCopy = 29, IBV_WC_LOC_PROT_ERR, "the local region's GPU or file has failed a copy";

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
    RemoteWindowElsewhere = 45, IBV_WC_REM_ACCESS_ERR, "the remote window was bound through another queue pair";
    RemoteInvalidation = 46, IBV_WC_REM_ACCESS_ERR, "the peer's queue pair has no type 2 window with the rkey to invalidate";
    RemoteSrq = 47, IBV_WC_REM_INV_REQ_ERR, "the peer's XRC domain has no shared receive queue with this number";

    NoReceive = 48, IBV_WC_RNR_RETRY_EXC_ERR, "the peer posted no receive in time";
    PeerUnreachable = 49, IBV_WC_RETRY_EXC_ERR, "no process of this user on this host owns the peer's address and queue pair number; to reach another host, name an interface in ANYVERBS_NETDEV";
    PeerGone = 50, IBV_WC_RETRY_EXC_ERR, "the peer's process ended or closed its device";
    PeerNotReady = 51, IBV_WC_RETRY_EXC_ERR, "the peer's queue pair is not ready to receive, or has failed";
    PeerConnectedElsewhere = 52, IBV_WC_RETRY_EXC_ERR, "the peer's queue pair is connected to another one";
    PsnMismatch = 53, IBV_WC_RETRY_EXC_ERR, "sq_psn is not the peer's rq_psn";
    PeerSilent = 54, IBV_WC_RETRY_EXC_ERR, "the peer's process does not answer; it may be stopped";
    PeerOtherType = 55, IBV_WC_RETRY_EXC_ERR, "the peer's queue pair is of another type";

    NoAnswer = 56, IBV_WC_RETRY_EXC_ERR, "no answer came over the network; check the peer, the link, and that firewalls pass the UDP port";
    NoRoute = 57, IBV_WC_RETRY_EXC_ERR, "this host has no route from the source GID to the peer; check ANYVERBS_NETDEV and the GID index";
    PathTooNarrow = 58, IBV_WC_RETRY_EXC_ERR, "packets of path_mtu do not fit the route to the peer; lower it";

    PeerOtherPort = 59, IBV_WC_RETRY_EXC_ERR, "the address of one end's path is not that of the other end's port";
    PeerOtherPartition = 60, IBV_WC_RETRY_EXC_ERR, "the peer's P_Key is of another partition, or both are limited members";
    PeerOtherLink = 61, IBV_WC_RETRY_EXC_ERR, "one end is on InfiniBand and the other on Ethernet";
    PortDown = 62, IBV_WC_RETRY_EXC_ERR, "the port at one end is down";
    PeerOldLayout = 63, IBV_WC_RETRY_EXC_ERR, "the peer's soft0 has an older shared-memory layout, and cannot fall back to UDP; build both with the same release";

    WindowGone = 64, IBV_WC_MW_BIND_ERR, "the window no longer exists";
    WindowDomain = 65, IBV_WC_MW_BIND_ERR, "the window, its region and the queue pair are not all in one protection domain";
    WindowBound = 66, IBV_WC_MW_BIND_ERR, "a type 2 window must be invalidated before it is bound again";
    WindowRegion = 67, IBV_WC_MW_BIND_ERR, "the region is gone, is zero-based, or was not registered for binding windows";
    WindowAccess = 68, IBV_WC_MW_BIND_ERR, "a window can allow writes and atomics only if its region allows local writes";
    WindowBounds = 69, IBV_WC_MW_BIND_ERR, "the window's range leaves its region";
    WindowEmpty = 70, IBV_WC_MW_BIND_ERR, "a type 2 window cannot be bound to no bytes; invalidate it instead";
    WindowZeroBased = 71, IBV_WC_MW_BIND_ERR, "only a type 2 window can be zero-based";
    WindowKey = 72, IBV_WC_MW_BIND_ERR, "the queue pair can invalidate no type 2 window with this rkey";

    DeniedByPeer = 80, IBV_WC_REM_ACCESS_ERR, "the rkey is revoked, or does not allow this range or operation";
    InvalidToPeer = 81, IBV_WC_REM_INV_REQ_ERR, "the peer's receive is too small, its queue pair forbids the operation, or an atomic is misaligned";
    FailedAtPeer = 82, IBV_WC_REM_OP_ERR, "the peer failed to carry out the request";
    MtuMismatch = 83, IBV_WC_REM_INV_REQ_ERR, "the two ends' path_mtu differ, and the message is longer than the smaller";
    RemoteCopy = 84, IBV_WC_REM_ACCESS_ERR, "the remote region's GPU or file has failed a copy";
    PeerOtherLayout = 85, IBV_WC_RETRY_EXC_ERR, "the peer's soft0 has another shared-memory layout, and UDP cannot be used instead; build both with the same release";
    PeerFellSilent = 86, IBV_WC_RETRY_EXC_ERR, "the peer had been answering and has stopped; its process or host has died, or the link is cut or overloaded";

    TagGone = 96, IBV_WC_TM_ERR, "the tag is not in the list; a message has matched it, or it was deleted";
    RendezvousLeft = 97, IBV_WC_TM_RNDV_INCOMPLETE, "the buffer is too small or the queue pair cannot read, so it holds the rendezvous request instead";

    InjectedLocalLength = 112, IBV_WC_LOC_LEN_ERR, "a fault asked for it";
    InjectedLocalOperation = 113, IBV_WC_LOC_QP_OP_ERR, "a fault asked for it";
    InjectedLocalProtection = 114, IBV_WC_LOC_PROT_ERR, "a fault asked for it";
    InjectedBind = 115, IBV_WC_MW_BIND_ERR, "a fault asked for it";
    InjectedBadResponse = 116, IBV_WC_BAD_RESP_ERR, "a fault asked for it";
    InjectedLocalAccess = 117, IBV_WC_LOC_ACCESS_ERR, "a fault asked for it";
    InjectedInvalidRequest = 118, IBV_WC_REM_INV_REQ_ERR, "a fault asked for it";
    InjectedRemoteAccess = 119, IBV_WC_REM_ACCESS_ERR, "a fault asked for it";
    InjectedRemoteOperation = 120, IBV_WC_REM_OP_ERR, "a fault asked for it";
    InjectedRetry = 121, IBV_WC_RETRY_EXC_ERR, "a fault asked for it";
    InjectedRnrRetry = 122, IBV_WC_RNR_RETRY_EXC_ERR, "a fault asked for it";
    InjectedFatal = 123, IBV_WC_FATAL_ERR, "a fault asked for it";
    InjectedGeneral = 124, IBV_WC_GENERAL_ERR, "a fault asked for it";
}
