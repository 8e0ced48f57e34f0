//! A connection's operations.

mod message;
mod messages;
mod operation;
mod pages;
mod payload;
mod sends;

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;

pub use message::Message;
pub(super) use messages::Messages;
use operation::{Done, Operation};
pub use payload::Payload;
use payload::Returned;
use sends::Owner;

use super::Counters;
use super::driver::{Handle, State};
use crate::memory::Held;
use crate::{Buffer, Error, Refused, RemoteMemory, Result, SendRequest, Target};

/// A reliable connection that any number of tasks can use at once. Clones share it, and dropping
/// the last one [disconnects](Self::disconnect). To end it with nothing lost, [close](Self::close) it.
///
/// Operations go out in the order in which their futures are first polled, and wait in that order if
/// the send queue is full. One is done when the peer's device has acknowledged it. More than 32 KiB of
/// bytes that are not registered may take several polls to copy, and later operations wait for that.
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
pub struct Connection(pub(super) Arc<Handle<Messages>>);

impl Connection {
    /// Sends any [bytes](Payload) as one message, which must fit the peer's
    /// [receive size](super::Connector::recv_size). A [`Buffer`] comes back as the result.
    #[doc(alias("IBV_WR_SEND", "ibv_post_send", "rdma_post_send"))]
    pub fn send<S: Payload>(
        &self,
        source: S,
    ) -> impl Future<Output = Result<S::Returned, Refused<Vec<Buffer>>>> + Send {
        self.run("send", SendRequest::send([]), source)
    }

    /// Sends a message, and a number that the peer finds in [`Message::imm`].
    pub fn send_with_imm<S: Payload>(
        &self,
        source: S,
        imm: u32,
    ) -> impl Future<Output = Result<S::Returned, Refused<Vec<Buffer>>>> + Send {
        self.run("send", SendRequest::send_with_imm([], imm), source)
    }

    /// Waits for the next message. Each goes to one caller, in order, and those that came before
    /// the connection ended come before its error.
    #[doc(alias("ibv_post_recv", "rdma_post_recv", "rdma_get_recv_comp"))]
    pub async fn recv(&self) -> Result<Message> {
        let look = |State { core, protocol, .. }: &mut State<Messages>| {
            let message = protocol.received.pop_front().map(|it| (it, protocol.recv_size));
            (message.is_some() || !core.life.is_receiving()).then_some(message)
        };
        match self.0.wait(|state| &mut state.protocol.receivers, look).await {
            Some((completion, recv_size)) => Message::new(&self.0, completion, recv_size),
            None => Err(self.0.error("receive")),
        }
    }

    /// Writes to the start of the peer's memory, without its program knowing.
    #[doc(alias("IBV_WR_RDMA_WRITE", "rdma_post_write"))]
    pub fn write<S: Payload>(
        &self,
        source: S,
        remote: RemoteMemory,
    ) -> impl Future<Output = Result<S::Returned, Refused<Vec<Buffer>>>> + Send {
        self.run("write", SendRequest::write([], remote), source)
    }

    /// Writes to the peer's memory, and then gives it an empty [`Message`] with `imm`.
    pub fn write_with_imm<S: Payload>(
        &self,
        source: S,
        remote: RemoteMemory,
        imm: u32,
    ) -> impl Future<Output = Result<S::Returned, Refused<Vec<Buffer>>>> + Send {
        self.run("write", SendRequest::write_with_imm([], remote, imm), source)
    }

    /// Fills `target`'s length from the start of the peer's memory.
    ///
    /// If the future is dropped, as by a timeout, the bytes may still land. [Settle](Self::settle)
    /// before you use an [`ExposedRange`](crate::ExposedRange)'s memory for something else.
    #[doc(alias("IBV_WR_RDMA_READ", "rdma_post_read"))]
    pub fn read<T: Payload + Into<Target>>(
        &self,
        target: T,
        remote: RemoteMemory,
    ) -> impl Future<Output = Result<T::Returned, Refused<Vec<Buffer>>>> + Send {
        let request = SendRequest::read(target, remote);
        async move {
            let operation = Operation::start(&self.0, "read", request, Owner::Program);
            Returned::from_success(operation.wait().await?)
        }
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

    /// Waits until every operation whose future has been dropped by now is done. None of them then
    /// touches our memory, or holds a buffer or a range. A write has landed, unless the connection
    /// has ended first.
    ///
    /// This takes as long as the peer does. After a [disconnection](Self::disconnect) it is quick.
    /// The [module](super#timeouts) shows the pattern.
    #[doc(alias("cancel", "drain", "quiesce"))]
    pub async fn settle(&self) {
        let last = self.0.lock().protocol.sends.last_cancelled;
        let look = |State { core, .. }: &mut State<Messages>| {
            (core.queues.completed >= last || core.is_over()).then_some(())
        };
        self.0.wait(|state| &mut state.protocol.sends.settlers, look).await;
    }

    /// Ends the connection for every clone and for the peer, once the operations that have begun
    /// are done. New ones fail from its first poll on.
    ///
    /// When it returns, nothing of the peer's can land any more, and the messages that have arrived
    /// can still be received. The peer's operations that were carried out succeed, even if their
    /// acknowledgements were lost at first.
    ///
    /// It fails if an operation did, and so succeeds only if all that was sent has been
    /// acknowledged. A send waits for as long as the peer posts no receive. To give up, use a
    /// timeout and then [`disconnect`](Self::disconnect).
    #[doc(alias("shutdown", "finish"))]
    pub async fn close(&self) -> Result<()> {
        self.0.with(|state| state.core.life.close());
        self.0.wait_for_end().await;
        let has_lost = self.0.lock().core.life.has_lost;
        if has_lost { Err(self.0.error("close the connection")) } else { Ok(()) }
    }

    /// Waits until the connection has ended and nothing can land any more, and says why it has.
    #[doc(alias = "RDMA_CM_EVENT_DISCONNECTED")]
    pub async fn closed(&self) -> Error {
        self.0.wait_for_end().await;
        self.0.error("use the connection")
    }

    /// Ends the connection at once, for every clone and for the peer. Operations in flight fail.
    #[doc(alias("rdma_disconnect", "abort"))]
    pub fn disconnect(&self) {
        self.0.disconnect();
    }

    /// Our own IP address and port.
    pub fn local_addr(&self) -> SocketAddr {
        self.0.link.local
    }

    /// The peer's IP address and port.
    pub fn peer_addr(&self) -> SocketAddr {
        self.0.link.peer
    }

    /// The peer's [private data](crate::ConnectOptions::private_data), which zeros may follow.
    pub fn private_data(&self) -> &[u8] {
        &self.0.link.private_data
    }

    /// What it has sent and received so far.
    ///
    /// A card gives these counters too, but without retransmissions and RNRs.
    pub fn counters(&self) -> Counters {
        self.0.counters()
    }

    fn run<S: Payload>(
        &self,
        action: &'static str,
        work: SendRequest<'static>,
        source: S,
    ) -> impl Future<Output = Done<S::Returned>> + Send {
        let payload = source.into_outgoing();
        async move {
            let started = Operation::start_with(&self.0, action, work, payload).await;
            let operation = started
                .map_err(|error| Refused::new(error.naming(self.peer_addr()), Vec::new()))?;
            Returned::from_success(operation.wait().await?)
        }
    }

    async fn atomic(
        &self,
        action: &'static str,
        request: impl FnOnce(Buffer) -> SendRequest<'static>,
    ) -> Result<u64> {
        let mut value = [0; 8];
        let mut word = self.0.with(|state| state.core.staging.take(value.len()))?;
        word.set_len(value.len());
        let operation = Operation::start(&self.0, action, request(word), Owner::Program);
        let word = operation.wait().await?.into_buffer()?;
        value.copy_from_slice(&word);
        self.0.with(|state| state.core.unstage(Held::Buffer(word)));
        Ok(u64::from_ne_bytes(value))
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Connection").field(&self.peer_addr()).finish()
    }
}
