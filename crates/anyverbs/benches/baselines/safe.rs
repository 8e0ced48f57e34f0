//! Posting and polling through the safe API.

use anyverbs::{Buffer, SendRequest};

use crate::Result;
use crate::rate::{Connection, LIST, Op, RECV_DEPTH, SLOT, Verbs};

pub(crate) struct Safe {
    connection: Connection,
    spare: Vec<Buffer>,
}

impl Verbs for Safe {
    fn new(connection: Connection, slots: Buffer) -> Self {
        let mut spare = slots.into_chunks(SLOT);
        spare.truncate(RECV_DEPTH);
        Self { connection, spare }
    }

    #[inline(always)]
    fn post_sends(&mut self, op: Op, message: &[u8; 8]) -> Result<()> {
        let (qp, remote, message) = (&mut self.connection.qp, self.connection.remote, &message[..]);
        Ok(match op {
            Op::Send => {
                qp.post_sends((0..LIST).map(|at| SendRequest::send(message).quiet(at < LIST - 1)))
            }
            Op::Write => qp.post_sends(
                (0..LIST).map(|at| SendRequest::write(message, remote).quiet(at < LIST - 1)),
            ),
        }?)
    }

    #[inline(always)]
    fn post_receives(&mut self) -> Result<()> {
        Ok(self.connection.qp.post_recvs(self.spare.drain(self.spare.len() - LIST..))?)
    }

    #[inline(always)]
    fn poll_sends(&mut self) -> Result<u64> {
        let Some(completion) = self.connection.cq.poll()? else { return Ok(0) };
        completion.result()?;
        Ok(LIST as u64)
    }

    #[inline(always)]
    fn poll_receives(&mut self) -> Result<u64> {
        let Some(completion) = self.connection.cq.poll()? else { return Ok(0) };
        self.spare.push(completion.into_buffer()?);
        Ok(1)
    }

    fn all_slots_hold(&self, message: &[u8; 8]) -> bool {
        self.spare.len() == RECV_DEPTH && self.spare.iter().all(|slot| slot[..] == message[..])
    }
}
