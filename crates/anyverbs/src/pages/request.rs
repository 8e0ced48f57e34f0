//! What a paged transfer is to do, and the send requests that do it.

use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Duration;

use super::PagedMemory;
use super::plan::{self, Run};
use crate::memory::Loan;
use crate::{
    Buffer, Device, Error, ErrorKind, ExposedRange, Refused, RemoteMemory, Result, SendRequest,
    Target,
};

/// A list of pages, of any length, to write or read between local and remote memory.
///
/// Both memories are taken as arrays of pages of one size, and each pair of the list gives a
/// page's index in the local one and in the remote one. Pairs that follow each other on both sides,
/// upwards or downwards, travel as one message. The whole list is checked before anything moves.
///
/// The list is not sorted. Up to `max_send_wr` messages are in flight, so raise that on a card.
///
/// After a failure any of the pages may have been written. The receiver can use them again once it
/// has deregistered them or reset its queue pair.
///
/// ```
/// # use anyverbs::*;
/// # let device = Device::open_best()?;
/// # let pd = device.alloc_pd()?;
/// # let (mut our_cq, mut their_cq) = (device.create_cq(64)?, device.create_cq(64)?);
/// # let (ours, theirs) = (pd.create_qp(&our_cq)?, pd.create_qp(&their_cq)?);
/// # let (to_us, to_them) = (ours.endpoint(), theirs.endpoint());
/// # let (mut ours, mut theirs) = (ours.connect(&to_them)?, theirs.connect(&to_us)?);
/// let cache = pd.alloc(16 * 4096)?.expose(Access::WRITE)?;
/// theirs.post_recv(RecvRequest::empty())?;
///
/// let mut pages = pd.alloc(4 * 4096)?;
/// pages[3 * 4096] = 7;
/// let request = PagedRequest::write(pages, cache.remote(), 4096, [(0, 9), (1, 10), (3, 2)]);
/// let pages = ours.transfer_pages(request.notify(42), &mut our_cq, drop)?;
///
/// assert_eq!(their_cq.wait()?.result()?.imm, Some(42));
/// assert_eq!(cache.revoke()?[2 * 4096], 7);
/// # Ok::<(), Error>(())
/// ```
#[derive(Debug)]
#[must_use = "a request does nothing until it is transferred"]
#[doc(alias("kv_cache", "scatter"))]
pub struct PagedRequest<M> {
    local: Loan,
    remote: RemoteMemory,
    page_size: usize,
    runs: Vec<Run>,
    reads: bool,
    imm: Option<u32>,
    pub(crate) timeout: Option<Duration>,
    memory: PhantomData<fn() -> M>,
}

impl<M: PagedMemory> PagedRequest<M> {
    /// Writes `pages`, which are pairs of a local and a remote index. If two have one target, the
    /// later is written later.
    pub fn write(
        local: M,
        remote: RemoteMemory,
        page_size: usize,
        pages: impl IntoIterator<Item = (usize, usize)>,
    ) -> Self {
        Self {
            local: local.lend(),
            remote,
            page_size,
            runs: plan::merge(pages),
            reads: false,
            imm: None,
            timeout: None,
            memory: PhantomData,
        }
    }

    /// Reads `pages`, which here too are pairs of a local and a remote index.
    pub fn read(
        local: M,
        remote: RemoteMemory,
        page_size: usize,
        pages: impl IntoIterator<Item = (usize, usize)>,
    ) -> Self
    where
        M: Into<Target>,
    {
        Self { reads: true, ..Self::write(local, remote, page_size, pages) }
    }

    /// Tells the peer once every page has landed, or has been read, and never if one fails. It gets
    /// an empty [WRITE with immediate](SendRequest::write_with_imm), which takes a receive.
    pub fn notify(self, imm: u32) -> Self {
        Self { imm: Some(imm), ..self }
    }

    /// Ends the connection, and with it the transfer, if that takes longer than this. By default
    /// it waits as long as the connection's retries do.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    pub(crate) fn action(&self) -> &'static str {
        if self.reads { "read pages" } else { "write pages" }
    }

    pub(crate) fn timed_out(&self) -> Error {
        let reason = format!("they took longer than {:?}", self.timeout.unwrap_or_default());
        Error::new(ErrorKind::TimedOut, self.action(), reason)
    }

    /// Checks the pages, and gives the requests in their order.
    pub(crate) fn requests(
        &self,
        device: &Device,
    ) -> Result<impl ExactSizeIterator<Item = SendRequest<'static>> + Send + use<'_, M>> {
        let longest = device.port().max_message_size.clamp(1, 1 << 30) as usize;
        let lens = (self.local.range.len(), self.remote.len());
        let messages = plan::messages(&self.runs, self.page_size, lens, longest);
        let messages = messages.map_err(|reason| Error::invalid(self.action(), reason))?;
        let Self { ref local, remote, reads, imm, .. } = *self;
        Ok((0..messages.len() + usize::from(imm.is_some())).map(move |index| {
            let Some(message) = messages.get(index) else {
                let notice =
                    SendRequest::write_with_imm(b"", remote, imm.unwrap_or(0)).solicited(true);
                return notice.fenced(reads);
            };
            let start = local.range.start + message.local;
            let range = start..start + message.len;
            // Nothing can name a `Buffer` meanwhile, and a `SharedBuffer` is no target.
            let local = ExposedRange(Loan { buffer: Arc::clone(&local.buffer), range });
            let addr = remote.addr().wrapping_add(message.remote as u64);
            let remote = RemoteMemory::new(addr, message.len as u64, remote.rkey());
            if reads { SendRequest::read(local, remote) } else { SendRequest::write(local, remote) }
        }))
    }

    /// Gives the memory back, unless it is a [`Buffer`] that a request still holds.
    pub(crate) fn finish(self, outcome: Result<()>) -> Result<M, Refused<Vec<Buffer>>> {
        let action = self.action();
        match (outcome, M::reclaim(self.local)) {
            (Ok(()), Some(memory)) => Ok(memory),
            (outcome, memory) => {
                let held =
                    || Error::new(ErrorKind::Busy, action, "the device still has the memory");
                let buffers = memory.and_then(M::into_buffer).into_iter().collect();
                Err(Refused::new(outcome.err().unwrap_or_else(held), buffers))
            }
        }
    }
}
