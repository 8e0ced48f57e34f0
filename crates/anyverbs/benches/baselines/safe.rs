//! Posting and polling through the safe API.

use anyverbs::{Buffer, RemoteMemory, SendList, SendRequest};

use crate::Result;
use crate::rate::{Connection, LIST, Op, POLL, RECV_DEPTH, SLOT, Verbs};

/// With `REUSES` it posts one `SendList` again and again, and otherwise builds each request anew.
pub(crate) struct Safe<const REUSES: bool> {
    connection: Connection,
    spare: Vec<Buffer>,
    list: Option<SendList>,
}

#[inline(always)]
fn requests(
    op: Op,
    message: &[u8],
    remote: RemoteMemory,
) -> impl ExactSizeIterator<Item = SendRequest<'_>> {
    (0..LIST).map(move |at| {
        let request = match op {
            Op::Send => SendRequest::send(message),
            Op::Write => SendRequest::write(message, remote),
        };
        request.quiet(at < LIST - 1)
    })
}

impl<const REUSES: bool> Safe<REUSES> {
    /// Takes out the buffers that are not to be reposted, so that they can be checked.
    #[inline(never)]
    fn poll_last_receives(&mut self, reposted: u64) -> Result<u64> {
        let (mut batch, mut count) = (self.connection.cq.poll_batch()?, 0);
        while let Some(completion) = batch.next() {
            completion.result()?;
            count += 1;
            if count > reposted {
                self.spare.push(completion.into_owned().into_buffer()?);
            }
        }
        Ok(count)
    }
}

impl<const REUSES: bool> Verbs for Safe<REUSES> {
    fn new(connection: Connection, slots: Buffer) -> Self {
        let mut spare = slots.into_chunks(SLOT);
        spare.truncate(RECV_DEPTH);
        Self { connection, spare, list: None }
    }

    fn prepare_sends(&mut self, op: Op, message: &[u8; 8]) -> Result<()> {
        self.list = Some(SendList::new(requests(op, message, self.connection.remote))?);
        Ok(())
    }

    #[inline(always)]
    fn post_sends(&mut self, op: Op, message: &[u8; 8]) -> Result<()> {
        let (qp, remote) = (&mut self.connection.qp, self.connection.remote);
        match op {
            _ if REUSES => qp.post_list(self.list.as_mut().ok_or("no list is prepared")?)?,
            // Apart, so that each loop knows its operation.
            Op::Send => qp.post_sends(requests(Op::Send, message, remote))?,
            Op::Write => qp.post_sends(requests(Op::Write, message, remote))?,
        }
        Ok(())
    }

    fn post_all_receives(&mut self) -> Result<()> {
        Ok(self.connection.qp.post_recvs(self.spare.drain(..))?)
    }

    #[inline(always)]
    fn repost_receives(&mut self) -> Result<u64> {
        Ok(self.connection.qp.repost_recvs()? as u64)
    }

    #[inline(always)]
    fn poll_sends(&mut self) -> Result<u64> {
        let Some(completion) = self.connection.cq.poll()? else { return Ok(0) };
        completion.result()?;
        Ok(LIST as u64)
    }

    #[inline(always)]
    fn poll_receives(&mut self, reposted: u64) -> Result<u64> {
        if reposted < POLL as u64 {
            return self.poll_last_receives(reposted);
        }
        let (mut batch, mut count) = (self.connection.cq.poll_batch()?, 0);
        while let Some(completion) = batch.next() {
            completion.result()?;
            count += 1;
        }
        Ok(count)
    }

    fn all_slots_hold(&self, message: &[u8; 8]) -> bool {
        self.spare.len() == RECV_DEPTH && self.spare.iter().all(|slot| slot[..] == message[..])
    }
}
