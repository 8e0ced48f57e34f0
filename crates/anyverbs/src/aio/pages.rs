//! A paged transfer on a connection.

use std::collections::VecDeque;
use std::pin::pin;

use tokio::task::coop;

use super::Connection;
use super::driver::Driver;
use super::op_slab::Outcome;
use super::waiting::InFlight;
use crate::{Buffer, PagedMemory, PagedRequest, Refused, Result, SendRequest};

impl Connection {
    /// Carries out a paged transfer, and returns its local memory once all of it is done. It keeps
    /// up to [`max_send_wr`](super::Connector::max_send_wr) messages in flight, and shares that
    /// room with other operations.
    ///
    /// An error comes once the device has let go of every page, and holds a [`Buffer`] that was
    /// given. If the future is dropped, no further page starts. Those in flight keep their memory
    /// from being freed, [revoked](crate::ExposedBuffer::revoke) or
    /// [deregistered](crate::pools::Registration::deregister) until they are done.
    #[doc(alias("write_pages", "read_pages"))]
    pub async fn transfer_pages<M: PagedMemory>(
        &self,
        request: PagedRequest<M>,
    ) -> Result<M, Refused<Vec<Buffer>>> {
        let outcome = self.0.transfer(&request).await;
        request.finish(outcome)
    }
}

impl Driver {
    async fn transfer<M: PagedMemory>(&self, request: &PagedRequest<M>) -> Result<()> {
        let requests = request.requests(self.state().qp.device())?;
        let mut posting = pin!(self.post_all(request.action(), requests));
        let Some(timeout) = request.timeout else { return posting.await };
        if let Ok(outcome) = tokio::time::timeout(timeout, &mut posting).await {
            return outcome;
        }
        self.fail(request.timed_out());
        let _flushed = posting.await;
        Err(request.timed_out())
    }

    /// Returns only once none of the requests is in flight.
    async fn post_all(
        &self,
        action: &'static str,
        requests: impl Iterator<Item = SendRequest<'static>>,
    ) -> Result<()> {
        let depth = self.state().qp.capacity().max_send_wr as usize;
        let mut in_flight = VecDeque::with_capacity(depth);
        let mut outcome = async {
            for request in requests {
                // This wait polls the CQ, which is faster than sleeping for a permit.
                while (in_flight.len() == depth || self.send_permits.available_permits() == 0)
                    && let Some(oldest) = in_flight.pop_front()
                {
                    self.wait_for(action, oldest).await?;
                }
                in_flight.push_back(self.post(action, &mut self.send_permit().await, request)?);
            }
            Ok(())
        }
        .await;
        for op in in_flight {
            coop::consume_budget().await;
            outcome = outcome.and(self.wait_for(action, op).await);
        }
        outcome
    }

    async fn wait_for(&self, action: &str, op: InFlight<'_>) -> Result<()> {
        match op.wait().await? {
            Outcome::Completed(_) => Ok(()),
            _ => Err(self.error(action)),
        }
    }
}
