//! Taking the peer's requests from the inbox, in order, and acknowledging or refusing them.

use std::sync::atomic::Ordering::{Acquire, Relaxed};

use anyverbs_proto::Cause;
use anyverbs_sys::*;

use super::stopwatch::Stopwatch;
use super::{Engine, Kind};
use crate::memory::Denial;
use crate::shm::{Receipt, Ticket};

/// How much one call may do, in bytes, and what a slot counts as besides its data.
pub(super) const BUDGET: u32 = 256 << 10;
const SLOT_COST: u32 = BUDGET / 64;

#[derive(Clone, Copy, Default)]
pub(super) struct Responder {
    /// Our progress, as the peer is to learn it.
    pub(super) receipt: Receipt,
    /// The position of the next response in the inbox.
    pub(super) responses_taken: u32,
    /// How many bytes of the present READ are answered.
    pub(super) answered: u32,
    /// How many bytes of the present message are in place.
    pub(super) placed: u32,
    /// How many bytes of the present fragment have come through the hatch, and the offer of more.
    pub(super) handed: (u32, Option<Ticket>),
    /// How many messages have been received since one was dropped.
    pub(super) unbroken: u32,
    /// For how long the present request has found no receive.
    pub(super) not_ready: Option<NotReady>,
    /// Whether any request has come.
    pub(super) established: bool,
}

#[derive(Clone, Copy)]
pub(super) enum NotReady {
    Timed(Stopwatch),
    /// No clock is read: the sender retries for ever, or has been refused already.
    Indefinitely,
}

/// Why a request was not carried out. An unreliable responder drops it for a refusal or a
/// violation.
#[derive(Clone, Copy)]
pub(super) enum Halt {
    /// It can be later.
    Wait,
    /// It is the sender's problem alone.
    Refuse(Cause),
    /// It breaks the connection, and raises an event.
    Violation(Cause),
    /// It breaks the connection through the oldest receive, which fails with this cause.
    BadReceive(Cause),
}

impl Halt {
    /// What the requester is to learn.
    pub(super) fn refusal(self) -> Option<Cause> {
        Some(match self {
            Self::Wait => return None,
            Self::Refuse(cause) | Self::Violation(cause) => cause,
            Self::BadReceive(Cause::ReceiveTooSmall) => Cause::RemoteReceiveTooSmall,
            Self::BadReceive(Cause::WindowKey) => Cause::RemoteInvalidation,
            Self::BadReceive(_) => Cause::RemoteReceiveUnusable,
        })
    }
}

pub(super) const MALFORMED: Halt = Halt::Violation(Cause::BadRequest);

pub(super) fn violation(denial: Denial) -> Halt {
    Halt::Violation(denial.remote())
}

pub(super) fn bad_receive(denial: Denial) -> Halt {
    Halt::BadReceive(denial.local())
}

impl Engine<'_> {
    /// Carries out the requests in the inbox, as far as the budget goes. Returns whether it ran
    /// out.
    #[inline(always)]
    pub(super) fn respond(&mut self) -> bool {
        let inbox = &*self.qp.inbox;
        if !self.qp.has_mail() {
            return false;
        }
        let is_linked = self.is_linked_to_claimant()
            || match self.ensure_link() {
                // The handshake is under way, and nothing could be acknowledged or answered.
                Err(Cause::PeerSilent) if self.state.peer.is_none() => return false,
                linked => linked.is_ok() && self.is_linked_to_claimant(),
            };
        let is_reliable = self.qp.kind.is_reliable();
        // A request that has found no receive arrives only by a retry, which takes a sender.
        if is_reliable
            && self.state.responder.not_ready.is_some()
            && self.state.link.as_ref().is_some_and(|link| !link.is_up())
        {
            self.stop(Halt::Refuse(Cause::NoReceive));
            return false;
        }
        let before = self.state.responder.receipt;
        let (mut spent, mut halt) = (0, None);
        while spent < BUDGET
            && let Some((slot, acknowledgement)) =
                inbox.requests.peek(self.state.responder.receipt.requests())
        {
            if is_linked {
                self.acknowledge(acknowledgement);
            }
            if self.state.attr.qp_state != IBV_QPS_RTS && !self.accept_outside_rts() {
                return false;
            }
            match self.execute(slot) {
                Ok(len) => spent = spent.saturating_add(len + SLOT_COST),
                Err(Halt::Refuse(_) | Halt::Violation(_)) if !is_reliable => {
                    (self.state.responder.placed, self.state.responder.unbroken) = (0, 0);
                    self.state.counters.drops += 1;
                    spent += SLOT_COST;
                }
                Err(reason) => {
                    halt = Some(reason);
                    break;
                }
            }
            let responder = &mut self.state.responder;
            responder.receipt = responder.receipt.next();
            responder.not_ready = None;
        }
        self.qp.hints.cursor.store(self.state.responder.receipt.requests(), Relaxed);
        if let Some(link) = &mut self.state.link {
            link.leave_lane();
        }
        if let Some(refusal) = halt.and_then(Halt::refusal).filter(|_| is_reliable) {
            self.state.responder.receipt.refuse(refusal as u8);
        }
        if self.state.responder.receipt != before {
            self.moved = true;
            if let Some(link) = self.state.link.as_ref().filter(|_| is_linked) {
                link.announce_receipt(self.state.responder.receipt);
            } else if self.qp.kind == Kind::UdAnnex {
                inbox.publish_receipt(self.state.responder.receipt);
            }
        }
        if let Some(halt) = halt {
            self.stop(halt);
        }
        spent >= BUDGET
    }

    /// Whether our link leads to whoever wrote to the inbox. If that queue pair is gone, its last
    /// messages are still delivered.
    #[inline(always)]
    pub(super) fn is_linked_to_claimant(&self) -> bool {
        let claimant = self.qp.inbox.claim.claimant.load(Acquire);
        self.state.link.as_ref().is_some_and(|link| link.id == claimant)
    }

    #[cold]
    pub(super) fn accept_outside_rts(&mut self) -> bool {
        if self.state.attr.qp_state == IBV_QPS_RTR && !self.state.responder.established {
            self.state.responder.established = true;
            self.publish_terms();
            self.raise(IBV_EVENT_COMM_EST);
        }
        self.state.attr.qp_state != IBV_QPS_ERR
    }

    #[cold]
    fn stop(&mut self, halt: Halt) {
        match halt {
            Halt::Wait => {}
            Halt::Refuse(_) => {
                self.state.responder.not_ready = Some(NotReady::Indefinitely);
                self.qp.hints.halted.store(true, Relaxed);
            }
            Halt::Violation(cause) => self.fail_of_violation(cause),
            Halt::BadReceive(cause) => self.fail_as_responder(Some(cause)),
        }
    }

    pub(super) fn fail_of_violation(&mut self, cause: Cause) {
        self.state.counters.last_error = cause as u32;
        let is_access = cause.status() == IBV_WC_REM_ACCESS_ERR;
        // The cause comes before the event that says that the last receive is taken.
        self.raise(if is_access { IBV_EVENT_QP_ACCESS_ERR } else { IBV_EVENT_QP_REQ_ERR });
        self.fail_as_responder(None);
    }

    fn fail_as_responder(&mut self, receive: Option<Cause>) {
        // What the peer has acknowledged did succeed, and must not be flushed.
        self.read_receipt();
        self.enter_error(None, receive);
    }
}
