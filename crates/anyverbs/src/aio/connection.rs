//! A connection's operations.

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;

use super::driver::Driver;
use super::op_slab::Outcome;
use super::payload::Returned;
use super::waiting::Done;
use super::{Message, Payload};
use crate::{Buffer, Refused, RemoteMemory, Result, SendRequest, Source, Target};

/// A reliable connection that any number of tasks can use at once. Clones share it, and dropping
/// the last one disconnects.
///
/// An operation is done when the peer's device has acknowledged it. If the send queue is full,
/// operations wait for room in the order in which they came. Those that run concurrently reach the
/// peer in no set order.
///
/// # Errors
///
/// An operation that is refused before it is posted, as for a bad length, harms nothing. Any other
/// failure ends the connection. From then on every operation, waiting or new, fails with that
/// failure's kind, or with [`Disconnected`](crate::ErrorKind::Disconnected) if a side just left.
/// The error holds the operation's buffers.
///
/// A peer that vanishes is noticed by the next operation that needs its answer, or by the next
/// [probe](super::Connector::keepalive).
#[derive(Clone)]
pub struct Connection(pub(super) Arc<Driver>);

impl Connection {
    /// Sends a message, which must fit the peer's [receive size](super::Connector::recv_size).
    ///
    /// `source` is a few inline bytes or registered memory, as in [`Source`]. A [`Buffer`] comes
    /// back as the result.
    #[doc(alias("IBV_WR_SEND", "ibv_post_send", "rdma_post_send"))]
    pub fn send<'a, S: Payload + Into<Source<'a>>>(
        &'a self,
        source: S,
    ) -> impl Future<Output = Result<S::Returned, Refused<Vec<Buffer>>>> + Send {
        self.run("send", SendRequest::send(source))
    }

    /// Sends a message, and a number that the peer finds in [`Message::imm`].
    pub fn send_with_imm<'a, S: Payload + Into<Source<'a>>>(
        &'a self,
        source: S,
        imm: u32,
    ) -> impl Future<Output = Result<S::Returned, Refused<Vec<Buffer>>>> + Send {
        self.run("send", SendRequest::send_with_imm(source, imm))
    }

    /// Waits for the next message. Each goes to one caller, in order, and those that came before
    /// the connection ended come before its error.
    #[doc(alias("ibv_post_recv", "rdma_post_recv", "rdma_get_recv_comp"))]
    pub async fn recv(&self) -> Result<Message> {
        Message::new(&self.0, self.0.next_message().await?)
    }

    /// Writes to the start of the peer's memory, without its program knowing.
    #[doc(alias("IBV_WR_RDMA_WRITE", "rdma_post_write"))]
    pub fn write<'a, S: Payload + Into<Source<'a>>>(
        &'a self,
        source: S,
        remote: RemoteMemory,
    ) -> impl Future<Output = Result<S::Returned, Refused<Vec<Buffer>>>> + Send {
        self.run("write", SendRequest::write(source, remote))
    }

    /// Writes to the peer's memory, and then gives it an empty [`Message`] with `imm`.
    pub fn write_with_imm<'a, S: Payload + Into<Source<'a>>>(
        &'a self,
        source: S,
        remote: RemoteMemory,
        imm: u32,
    ) -> impl Future<Output = Result<S::Returned, Refused<Vec<Buffer>>>> + Send {
        self.run("write", SendRequest::write_with_imm(source, remote, imm))
    }

    /// Fills `target`'s length from the start of the peer's memory.
    #[doc(alias("IBV_WR_RDMA_READ", "rdma_post_read"))]
    pub fn read<T: Payload + Into<Target>>(
        &self,
        target: T,
        remote: RemoteMemory,
    ) -> impl Future<Output = Result<T::Returned, Refused<Vec<Buffer>>>> + Send {
        self.run("read", SendRequest::read(target, remote))
    }

    /// Adds to the peer's aligned word, wrapping, and returns its earlier value.
    #[doc(alias = "IBV_WR_ATOMIC_FETCH_AND_ADD")]
    pub async fn fetch_add(&self, remote: RemoteMemory, add: u64) -> Result<u64> {
        self.atomic("fetch and add", |word| SendRequest::fetch_add(word, remote, add)).await
    }

    /// Replaces the peer's aligned word with `new` if it equals `expected`, and returns its earlier
    /// value.
    #[doc(alias = "IBV_WR_ATOMIC_CMP_AND_SWP")]
    pub async fn compare_swap(&self, remote: RemoteMemory, expected: u64, new: u64) -> Result<u64> {
        let request = |word| SendRequest::compare_swap(word, remote, expected, new);
        self.atomic("compare and swap", request).await
    }

    /// Ends the connection for every clone and for the peer. Operations in flight fail.
    #[doc(alias("rdma_disconnect", "close", "shutdown"))]
    pub fn disconnect(&self) {
        self.0.link.disconnect();
    }

    /// The peer's IP address and port.
    pub fn peer_addr(&self) -> SocketAddr {
        self.0.link.peer
    }

    /// The peer's [private data](crate::ConnectOptions::private_data), which zeros may follow.
    pub fn private_data(&self) -> &[u8] {
        &self.0.link.private_data
    }

    async fn run<R: Returned>(&self, action: &'static str, request: SendRequest<'_>) -> Done<R> {
        let mut permit = self.0.send_permit().await;
        match self.0.post(action, &mut permit, request)?.wait().await? {
            Outcome::Completed(completion) => R::from_success(completion),
            _ => Err(Refused::new(self.0.error(action), Vec::new())),
        }
    }

    async fn atomic(
        &self,
        action: &'static str,
        request: impl FnOnce(Buffer) -> SendRequest<'static>,
    ) -> Result<u64> {
        let driver = &*self.0;
        let mut permit = driver.send_permit().await;
        let word = permit.as_ref().and_then(|_| driver.state().words.pop());
        let request = request(word.ok_or_else(|| driver.error(action))?);
        let op = driver.post(action, &mut permit, request).map_err(|refused| {
            let (error, word) = refused.into_parts();
            driver.state().words.extend(word);
            error
        })?;
        match op.wait().await? {
            Outcome::Word(value) => Ok(value),
            _ => Err(driver.error(action)),
        }
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Connection").field(&self.peer_addr()).finish()
    }
}
