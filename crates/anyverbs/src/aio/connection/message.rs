//! A received message, whose buffer goes back to its connection.

use std::fmt;
use std::ops::Deref;
use std::sync::{Arc, Weak};

use anyverbs_proto::limits::Checker;

use super::Messages;
use crate::aio::driver::Driver;
use crate::{Buffer, Completion, Error, Operation, Refused, Result, SharedBuffer};

/// From this length on, sending a message from where it is costs less than a copy.
const SHORTEST_LENT: usize = 2048;

/// The bytes of a message, in one of its connection's receive buffers.
///
/// Dropping it posts the buffer again. While the program holds
/// [all of them](crate::aio::Connector::max_recv_wr), the peer's sends wait.
pub struct Message {
    /// Absent only while it is lent or dropped.
    buffer: Option<Buffer>,
    imm: Option<u32>,
    written: Option<usize>,
    recv_size: usize,
    driver: Weak<Driver<Messages>>,
}

impl Message {
    pub(super) fn new(
        driver: &Arc<Driver<Messages>>,
        completion: Completion,
        recv_size: usize,
    ) -> Result<Self> {
        let transfer = completion.result()?;
        Ok(Self {
            imm: transfer.imm,
            written: (completion.operation() == Operation::ReceiveWrite).then_some(transfer.len),
            buffer: Some(completion.into_buffer()?),
            recv_size,
            driver: Arc::downgrade(driver),
        })
    }

    pub(super) fn is_worth_lending(&self, sender: &Driver<Messages>) -> bool {
        let pd = || Arc::as_ptr(&sender.lock().core.staging.pd.raw).addr();
        self.buffer
            .as_ref()
            .is_some_and(|it| it.len() >= SHORTEST_LENT && it.piece().key.pd == pd())
    }

    /// Its bytes for a request, and what posts the buffer again once that has let go of them.
    pub(super) fn lend(mut self) -> (SharedBuffer, Lent) {
        let bytes = self.buffer.take().expect("only the end takes it").share();
        (bytes.clone(), Lent(self, Some(bytes)))
    }

    /// The immediate that it carried.
    pub fn imm(&self) -> Option<u32> {
        self.imm
    }

    /// If it stands for the peer's [WRITE with immediate](super::Connection::write_with_imm), how
    /// many bytes that wrote. The message itself is then empty.
    pub fn written(&self) -> Option<usize> {
        self.written
    }

    /// Takes the message's buffer for good, without a copy, and gives the connection `spare` in its
    /// place. That must be of the same protection domain, and hold the
    /// [receive size](crate::aio::Connector::recv_size).
    ///
    /// ```
    /// # async fn store(peer: anyverbs::aio::Connection, pd: anyverbs::ProtectionDomain)
    /// # -> anyverbs::Result<()> {
    /// let mut values = Vec::new();
    /// for spare in pd.alloc(100 * 4096)?.into_chunks(4096) {
    ///     values.push(peer.recv().await?.exchange(spare)?);
    /// }
    /// # Ok(())
    /// # }
    /// ```
    pub fn exchange(mut self, spare: Buffer) -> Result<Buffer, Refused<(Self, Buffer)>> {
        let pd = |buffer: &Buffer| buffer.piece().key.pd;
        let sizes = self.recv_size as u64..=1 << 31;
        let reason =
            match Checker("a receive").within("the spare's capacity", spare.capacity(), sizes) {
                Err(reason) => reason.to_string(),
                Ok(()) => match &mut self.buffer {
                    Some(own) if pd(own) == pd(&spare) => return Ok(std::mem::replace(own, spare)),
                    _ => "the spare is from another protection domain".into(),
                },
            };
        Err(Refused::new(Error::invalid("exchange a message's buffer", reason), (self, spare)))
    }
}

impl Deref for Message {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        self.buffer.as_deref().unwrap_or_default()
    }
}

impl AsRef<[u8]> for Message {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl Drop for Message {
    fn drop(&mut self) {
        let Some((buffer, driver)) = self.buffer.take().zip(self.driver.upgrade()) else { return };
        driver.with(|state| state.core.repost(buffer));
    }
}

/// A message that is being sent on.
pub(super) struct Lent(Message, Option<SharedBuffer>);

impl Drop for Lent {
    fn drop(&mut self) {
        self.0.buffer = self.1.take().and_then(|bytes| bytes.unshare().ok());
    }
}

impl fmt::Debug for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Message")
            .field("len", &self.len())
            .field("imm", &self.imm)
            .finish_non_exhaustive()
    }
}
