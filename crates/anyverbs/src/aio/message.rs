//! A received message, whose buffer goes back to its connection.

use std::fmt;
use std::ops::Deref;
use std::sync::{Arc, Weak};

use anyverbs_proto::limits::Checker;

use super::driver::Driver;
use crate::{Buffer, Completion, Error, Operation, Refused, Result};

/// The bytes of a message, in one of its connection's receive buffers.
///
/// Dropping it posts the buffer again. While the program holds
/// [all of them](super::Connector::max_recv_wr), the peer's sends wait.
pub struct Message {
    /// Absent only while it is dropped.
    buffer: Option<Buffer>,
    imm: Option<u32>,
    written: Option<usize>,
    recv_size: usize,
    driver: Weak<Driver>,
}

impl Message {
    pub(super) fn new(driver: &Arc<Driver>, completion: Completion) -> Result<Self> {
        let transfer = completion.result()?;
        Ok(Self {
            imm: transfer.imm,
            written: (completion.operation() == Operation::ReceiveWrite).then_some(transfer.len),
            buffer: Some(completion.into_buffer()?),
            recv_size: driver.recv_size,
            driver: Arc::downgrade(driver),
        })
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
    /// [receive size](super::Connector::recv_size).
    ///
    /// ```
    /// # async fn echo(peer: anyverbs::aio::Connection, mut spare: anyverbs::Buffer)
    /// # -> anyverbs::Result<()> {
    /// loop {
    ///     let message = peer.recv().await?.exchange(spare)?;
    ///     spare = peer.send(message).await?;
    /// }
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
        let posted = driver.state().qp.post_recv(buffer);
        if let (Err(refused), false) = (posted, driver.send_permits.is_closed()) {
            driver.fail(refused.into());
        }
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
