//! When a receiver of UC or UD gives its senders a credit.
//!
//! A card's program keeps up with its receives, but here it may be waiting for a core while the
//! service thread delivers. So a credit is withheld until the packets that it lets go will find
//! receives, or the program has seen every completion and so has posted all that it is going to.

use anyverbs_proto::transport::Credits;

use crate::qp::QpCore;

/// Why a QP is asked for the answers that it has to send.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Occasion {
    /// A poll has just given it packets, and the program may be about to reply.
    PolledPackets,
    /// A poll is beginning, so the program has taken the completions of the last one.
    Poll,
    Other,
}

pub(super) fn is_allowed(core: &QpCore, occasion: Occasion) -> bool {
    let cq = &core.config.recv_cq;
    let receives = core.config.srq.as_ref().map_or(core.rq.len(), |srq| srq.len());
    receives >= Credits::MAX_WINDOW
        || (!cq.has_queued() && (occasion == Occasion::Poll || cq.is_armed()))
}
