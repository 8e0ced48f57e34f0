//! Polling for the timed loops.

use anyhow::{Result, ensure};
use anyverbs::{Completion, Operation};

use super::case::Op;
use super::rig::Rig;
use super::spin::Spin;

impl Rig {
    /// Polls once, and returns how many messages that brought. Of the round's last messages, which
    /// `left` counts down to, each is checked if it has a buffer of its own.
    #[inline(always)]
    pub(super) fn poll_messages(&mut self, left: u64) -> Result<u64> {
        let is_checked = left <= self.checked_messages;
        let mut batch = self.recv_cq.as_mut().unwrap_or(&mut self.cq).poll_batch()?;
        let mut count = 0;
        while let Some(completion) = batch.next() {
            completion.result()?;
            if completion.operation() == Operation::Receive {
                ensure!(
                    !is_checked || completion.bytes()? == self.message,
                    "a message arrived changed"
                );
                count += 1;
            }
        }
        Ok(count)
    }

    /// Polls once, while no message can come on the send requests' queue.
    #[inline(always)]
    pub(super) fn poll_sends(&mut self) -> Result<()> {
        match self.cq.poll()? {
            Some(completion) if self.case.op == Op::Atomic => {
                self.results.push(completion.into_buffer()?)
            }
            Some(completion) => drop(completion.result()?),
            None => {}
        }
        Ok(())
    }

    /// Polls until a queue pair has room for `count` send requests.
    #[inline(always)]
    pub(super) fn await_room(&mut self, index: usize, count: usize) -> Result<()> {
        let mut spin = Spin::default();
        while self.qps[index].send_room() < count {
            self.poll_sends()?;
            spin.again()?;
        }
        Ok(())
    }

    /// Polls until every send request has completed.
    pub(super) fn await_sends(&mut self) -> Result<()> {
        (0..self.qps.len()).try_for_each(|index| self.await_room(index, self.send_depth))
    }

    /// Spins until there is a completion.
    #[inline(always)]
    pub(super) fn next(&mut self) -> Result<Completion> {
        let mut spin = Spin::default();
        loop {
            if let Some(completion) = self.cq.poll()? {
                return Ok(completion);
            }
            spin.again()?;
        }
    }
}
