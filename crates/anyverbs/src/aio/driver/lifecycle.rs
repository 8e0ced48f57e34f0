//! How far a connection has come, from its handshake to its end.
//!
//! A message's ACK can be lost. If its receiver then moved to Error at once, or its sender did so at
//! the DREQ, a message that was delivered would count as failed. So both wait for a *grace* period.

use std::time::{Duration, Instant};

use super::deferred::{Action, Deferred, Sleepers};
use crate::{Error, ErrorKind, Status};

#[derive(Clone, Copy, Default, PartialEq)]
enum Phase {
    /// The peer has yet to confirm our acceptance.
    #[default]
    Connecting,
    Open,
    /// Our DREQ has left. The QP goes on acknowledging until the DREP, or this time.
    AwaitingDrep(Instant),
    /// The peer's DREQ has come. Our requests in flight have until this time.
    AwaitingAcks(Instant),
    /// The QP is being moved to Error.
    Disconnecting,
    /// It is there, and all that came before has been polled.
    Ended,
}

#[derive(Default)]
pub(in crate::aio) struct Lifecycle {
    phase: Phase,
    /// Whether it is to end once its requests are done.
    is_closing: bool,
    /// Whether nothing can wake its futures any more.
    pub(in crate::aio) is_abandoned: bool,
    /// Whether one of the program's requests has failed, or was never posted, because it ended.
    pub(in crate::aio) has_lost: bool,
    /// The first failure, unless a disconnection came before it.
    pub(super) cause: Option<Error>,
    /// The futures that wait for the end.
    pub(super) sleepers: Sleepers,
}

fn is_flush(error: &Error) -> bool {
    error.kind() == ErrorKind::Completion(Status::Flushed)
}

impl Lifecycle {
    #[inline]
    pub(super) fn is_open(&self) -> bool {
        self.phase == Phase::Open
    }

    /// Whether the requests that wait can still be posted.
    #[inline]
    pub(in crate::aio) fn is_sending(&self) -> bool {
        matches!(self.phase, Phase::Connecting | Phase::Open)
    }

    #[inline]
    pub(in crate::aio) fn takes_requests(&self) -> bool {
        self.is_sending() && !self.is_closing && !self.is_abandoned
    }

    /// Whether more messages may be polled.
    #[inline]
    pub(in crate::aio) fn is_receiving(&self) -> bool {
        !self.has_ended() && !self.is_abandoned
    }

    #[inline]
    pub(in crate::aio) fn has_ended(&self) -> bool {
        self.phase == Phase::Ended
    }

    /// Whether it has ended, and no future is to wait for the requests in flight.
    #[inline]
    pub(in crate::aio) fn has_given_up(&self) -> bool {
        self.is_abandoned && self.has_ended()
    }

    /// Whether it is on its way to the end, or there.
    #[inline]
    pub(super) fn is_ending(&self) -> bool {
        self.is_closing || !self.is_sending()
    }

    #[inline]
    pub(super) fn has_deadline(&self) -> bool {
        matches!(self.phase, Phase::AwaitingDrep(_) | Phase::AwaitingAcks(_))
    }

    pub(super) fn establish(&mut self) {
        if self.phase == Phase::Connecting {
            self.phase = Phase::Open;
        }
    }

    pub(in crate::aio) fn close(&mut self) {
        self.is_closing = true;
    }

    /// Keeps the first error, but replaces a flush: that can be polled before its cause.
    pub(super) fn record(&mut self, error: Error) {
        // The peer's DREQ can overtake the NAK for which it left.
        let is_nak = matches!(
            error.kind(),
            ErrorKind::Completion(
                Status::RemoteAccess | Status::RemoteInvalidRequest | Status::RemoteOperation
            )
        );
        if self.cause.as_ref().map_or(self.is_sending() || is_nak, is_flush) {
            self.cause = Some(error);
        }
    }

    /// `was_over` says that the connection manager ended it first, which explains a flush.
    pub(super) fn begin_disconnect(&mut self, was_over: bool) {
        if self.phase != Phase::Ended {
            self.phase = Phase::Disconnecting;
            self.cause.take_if(|cause| was_over && is_flush(cause));
        }
    }

    pub(super) fn disconnect(&mut self, later: &mut Deferred) {
        if !matches!(self.phase, Phase::Disconnecting | Phase::Ended) {
            self.phase = Phase::Disconnecting;
            later.0.push(Action::Disconnect);
        }
    }

    /// The connection manager says that the connection is over.
    pub(super) fn follow_peer(&mut self, grace: impl FnOnce() -> Duration, later: &mut Deferred) {
        match self.phase {
            Phase::Open => self.phase = Phase::AwaitingAcks(Instant::now() + grace()),
            Phase::AwaitingAcks(_) => {}
            _ => self.disconnect(later),
        }
    }

    /// Returns false if it had ended already.
    pub(super) fn end(&mut self) -> bool {
        std::mem::replace(&mut self.phase, Phase::Ended) != Phase::Ended
    }

    /// Takes the next step towards the end, if it is due.
    #[cold]
    pub(super) fn advance(
        &mut self,
        (is_in_flight, has_unsent): (bool, bool),
        grace: impl FnOnce() -> Duration,
        later: &mut Deferred,
    ) {
        match self.phase {
            Phase::Connecting | Phase::Open if is_in_flight || has_unsent || !self.is_closing => {}
            Phase::Open => match grace() {
                Duration::ZERO => self.disconnect(later),
                grace => {
                    self.phase = Phase::AwaitingDrep(Instant::now() + grace);
                    later.0.push(Action::SendDreq);
                }
            },
            Phase::AwaitingDrep(deadline) if Instant::now() < deadline => {}
            Phase::AwaitingAcks(deadline) if is_in_flight && Instant::now() < deadline => {}
            Phase::Ended if is_in_flight && !self.is_abandoned => {}
            Phase::Ended => self.sleepers.wake_all(later),
            _ => self.disconnect(later),
        }
    }
}
