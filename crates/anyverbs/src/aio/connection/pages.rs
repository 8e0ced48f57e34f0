//! A paged transfer on a connection.

use std::collections::VecDeque;
use std::pin::pin;

use super::Connection;
use super::operation::Operation;
use super::sends::Owner;
use crate::{Buffer, PagedMemory, PagedRequest, Refused, Result, SendRequest};

impl Connection {
    /// Carries out a paged transfer, and returns its local memory once all of it is done. It keeps
    /// up to [`max_send_wr`](crate::aio::Connector::max_send_wr) messages in flight, and shares that
    /// room with other operations, which can pass its later pages.
    ///
    /// An error comes once the device has let go of every page, and holds a [`Buffer`] that was
    /// given. If the future is dropped, no further page starts. Those in flight keep their memory
    /// from being freed, [revoked](crate::ExposedBuffer::revoke) or
    /// [deregistered](crate::pools::Registration::deregister) until they are
    /// [done](Self::settle).
    #[doc(alias("write_pages", "read_pages"))]
    pub async fn transfer_pages<M: PagedMemory>(
        &self,
        request: PagedRequest<M>,
    ) -> Result<M, Refused<Vec<Buffer>>> {
        let outcome = self.transfer(&request).await;
        request.finish(outcome.map_err(|error| error.naming(self.peer_addr())))
    }

    async fn transfer<M: PagedMemory>(&self, request: &PagedRequest<M>) -> Result<()> {
        let device = self.0.lock().core.queues.qp.device().clone();
        let mut posting = pin!(self.post_all(request.action(), request.requests(&device)?));
        let Some(timeout) = request.timeout else { return posting.await };
        if let Ok(outcome) = tokio::time::timeout(timeout, &mut posting).await {
            return outcome;
        }
        self.0.with(|state| state.core.fail(request.timed_out()));
        let _flushed = posting.await;
        Err(request.timed_out())
    }

    /// Returns only once none of the requests is in flight.
    async fn post_all(
        &self,
        action: &'static str,
        requests: impl Iterator<Item = SendRequest<'static>>,
    ) -> Result<()> {
        let depth = self.0.lock().core.queues.qp.capacity().max_send_wr as usize;
        let mut started = VecDeque::<Operation>::with_capacity(depth);
        let mut outcome = async {
            for request in requests {
                // A page that fails once it is posted stops the notice, but one that is refused would not.
                let is_notice = request.len() == 0;
                while (started.len() == depth
                    || (is_notice && !started.iter().all(Operation::is_posted)))
                    && let Some(oldest) = started.pop_front()
                {
                    drop(oldest.wait().await?);
                }
                started.push_back(Operation::start(&self.0, action, request, Owner::Program));
            }
            Ok(())
        }
        .await;
        for operation in started {
            outcome = outcome.and(operation.wait().await.map(drop));
        }
        Ok(outcome?)
    }
}
