//! A queue pair's run-time states.

use super::marker::{Connected, Sends};
use super::{Inner, QpChange, QueuePair};
use crate::Result;
use crate::sys::*;

/// The state of a queue pair, which the device may change by itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[doc(alias = "ibv_qp_state")]
pub enum QpState {
    /// It holds no requests and takes none.
    Reset,
    /// It takes receives, and is not connected.
    Init,
    /// It receives, and does not send yet.
    ReadyToReceive,
    /// It is connected and working.
    ReadyToSend,
    /// Its sends are [paused](QueuePair::pause_sends).
    SendQueueDrain,
    /// A send request failed on an unreliable transport. It still receives, and flushes send
    /// requests until they are [resumed](QueuePair::resume_sends).
    SendQueueError,
    /// It has failed, and flushes every request.
    Error,
}

impl QpState {
    pub(super) fn from_raw(raw: ibv_qp_state) -> Self {
        STATES.into_iter().find(|(_, code)| *code == raw).map_or(Self::Error, |(state, _)| state)
    }

    pub(super) fn to_raw(self) -> ibv_qp_state {
        STATES.into_iter().find(|(state, _)| *state == self).map_or(IBV_QPS_ERR, |(_, code)| code)
    }
}

/// Any other is Error.
const STATES: [(QpState, ibv_qp_state); 6] = [
    (QpState::Reset, IBV_QPS_RESET),
    (QpState::Init, IBV_QPS_INIT),
    (QpState::ReadyToReceive, IBV_QPS_RTR),
    (QpState::ReadyToSend, IBV_QPS_RTS),
    (QpState::SendQueueDrain, IBV_QPS_SQD),
    (QpState::SendQueueError, IBV_QPS_SQE),
];

impl Inner {
    pub(super) fn move_to(&mut self, qp_state: ibv_qp_state) -> Result<()> {
        self.raw.modify(ibv_qp_attr { qp_state, ..Default::default() }, 0)
    }
}

impl<T, S> QueuePair<T, S> {
    /// Asks the device for the state.
    pub fn query_state(&mut self) -> Result<QpState> {
        self.inner.raw.state().map(QpState::from_raw)
    }

    /// Moves to Error. Every request in flight, and every later one, completes as
    /// [flushed](crate::Status::Flushed).
    pub fn set_error(&mut self) -> Result<()> {
        self.inner.move_to(IBV_QPS_ERR)
    }
}

impl<T: Sends> QueuePair<T, Connected> {
    /// Moves to SendQueueDrain: the send requests that have begun finish, and the others wait.
    /// [`SendQueueDrained`](crate::EventKind::SendQueueDrained) then comes.
    ///
    /// On `soft0` every request that was posted in ReadyToSend has begun, even if the peer is not
    /// connected, has no receive or is paused.
    pub fn pause_sends(&mut self) -> Result<()> {
        self.modify(&QpChange::new().state(QpState::SendQueueDrain).notify_drained(true))
    }

    /// Moves back to ReadyToSend, after a pause or from [`QpState::SendQueueError`].
    pub fn resume_sends(&mut self) -> Result<()> {
        self.inner.move_to(IBV_QPS_RTS)
    }
}
