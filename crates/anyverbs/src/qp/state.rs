//! A queue pair's run-time states, and getting its buffers back.

use std::sync::Arc;
use std::time::Duration;

use super::builder::random_psn;
use super::marker::{Connected, Pending};
use super::{Inner, QueuePair};
use crate::sys::*;
use crate::{Completion, CompletionQueue, Error, Refused, Result};

/// How long a device gets to flush a work queue. The rest is then flushed by the library.
const FLUSH_PATIENCE: Duration = Duration::from_secs(1);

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
    /// A send failed on an unreliable transport.
    SendQueueError,
    /// It has failed, and flushes every request.
    Error,
}

impl Inner {
    fn move_to(&mut self, qp_state: ibv_qp_state) -> Result<()> {
        self.raw.modify(ibv_qp_attr { qp_state, ..Default::default() }, 0)
    }

    fn drain(&mut self, cqs: &mut [&mut CompletionQueue]) -> Result<Vec<Completion>> {
        let mut rings = Vec::new();
        for (queue, name) in [(&self.sends, "send"), (&self.receives, "receive")] {
            let cq = cqs.iter().position(|cq| Arc::ptr_eq(&cq.registry, &queue.registry));
            let missing = || {
                Error::invalid(
                    "drain queue pair",
                    format_args!("its {name} completion queue was not given"),
                )
            };
            rings.push((cq.ok_or_else(missing)?, queue.slots.index()));
        }
        // A reset forgets completions, so the true ones are gathered first.
        let mut completions = [Vec::new(), Vec::new()];
        let patience =
            if self.move_to(IBV_QPS_ERR).is_ok() { FLUSH_PATIENCE } else { Duration::ZERO };
        for (&(cq, ring), into) in rings.iter().zip(&mut completions) {
            cqs[cq].collect(ring, patience, into);
        }
        self.move_to(IBV_QPS_RESET)?;
        for (&(cq, ring), into) in rings.iter().zip(&mut completions) {
            cqs[cq].flush(ring, into);
        }
        (self.psn, self.unsignaled) = (random_psn(), 0);
        self.init()?;
        Ok(completions.into_iter().flatten().collect())
    }
}

impl<T, S> QueuePair<T, S> {
    /// Asks the device for the state.
    #[doc(alias = "ibv_query_qp")]
    pub fn query_state(&mut self) -> Result<QpState> {
        Ok(match self.inner.raw.state()? {
            IBV_QPS_RESET => QpState::Reset,
            IBV_QPS_INIT => QpState::Init,
            IBV_QPS_RTR => QpState::ReadyToReceive,
            IBV_QPS_RTS => QpState::ReadyToSend,
            IBV_QPS_SQD => QpState::SendQueueDrain,
            IBV_QPS_SQE => QpState::SendQueueError,
            _ => QpState::Error,
        })
    }

    /// Moves to Error. Every request in flight, and every later one, completes as
    /// [flushed](crate::Status::Flushed).
    pub fn set_error(&mut self) -> Result<()> {
        self.inner.move_to(IBV_QPS_ERR)
    }

    /// Ends the connection, and returns the completion of every request that has not been polled:
    /// the sends, of which quiet ones may be left out, and then the receives. The queue pair can
    /// then be connected again.
    ///
    /// `cqs` holds its one or two completion queues. This works even after they have overrun, and
    /// leaves other queue pairs' completions to be polled.
    #[allow(clippy::type_complexity)]
    pub fn drain<const N: usize>(
        mut self,
        mut cqs: [&mut CompletionQueue; N],
    ) -> Result<(QueuePair<T, Pending>, Vec<Completion>), Refused<Self>> {
        match self.inner.drain(&mut cqs) {
            Ok(completions) => Ok((self.into_stage(), completions)),
            Err(error) => Err(Refused::new(error, self)),
        }
    }
}

impl<T> QueuePair<T, Connected> {
    /// Moves to SendQueueDrain: the send requests that have begun finish, and the others wait.
    /// [`SendQueueDrained`](crate::EventKind::SendQueueDrained) then comes.
    pub fn pause_sends(&mut self) -> Result<()> {
        let attr =
            ibv_qp_attr { qp_state: IBV_QPS_SQD, en_sqd_async_notify: 1, ..Default::default() };
        self.inner.raw.modify(attr, IBV_QP_EN_SQD_ASYNC_NOTIFY)
    }

    /// Moves back to ReadyToSend.
    pub fn resume_sends(&mut self) -> Result<()> {
        self.inner.move_to(IBV_QPS_RTS)
    }
}
