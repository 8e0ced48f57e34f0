//! RDMA for tokio: byte streams and reliable connections that are made by IP address, and a
//! completion queue to await.
//!
//! | For | Use |
//! |---|---|
//! | Code that is written for sockets, such as hyper or a codec | [`Stream`] |
//! | Messages, one-sided operations, or a peer in C | [`Connection`] |
//! | Queue pairs of your own, of any type | [`CompletionQueue`] |
//!
//! ```
//! use anyverbs::Device;
//! use anyverbs::aio::Connector;
//! use tokio::io::{AsyncReadExt, AsyncWriteExt};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> std::io::Result<()> {
//! let connector = Connector::new(&Device::open("soft0")?.alloc_pd()?)?;
//! let listener = connector.listen("127.0.0.1:0").await?;
//! let address = listener.local_addr();
//!
//! let (mut client, mut server) =
//!     tokio::try_join!(connector.connect_stream(address), listener.accept_stream())?;
//! client.write_all(b"some bytes").await?;
//! client.shutdown().await?;
//! let mut text = String::new();
//! server.read_to_string(&mut text).await?;
//! assert_eq!(text, "some bytes");
//!
//! let (client, server) = tokio::try_join!(connector.connect(address), listener.accept())?;
//! client.send("a message").await?;
//! client.close().await?;
//! assert_eq!(&server.recv().await?[..], b"a message");
//! # Ok(())
//! # }
//! ```
//!
//! A connection's peer can be any program that uses the connection manager: nothing is added to its
//! messages.
//!
//! # Cancellation
//!
//! Every future is `Send`, does nothing until it is polled, and can be dropped at any time.
//!
//! | Dropping | Has this effect |
//! |---|---|
//! | [`accept`](Listener::accept), [`next_request`](Listener::next_request) | None: the request goes to the next such call |
//! | [`connect`](Connector::connect) | The attempt is withdrawn |
//! | [`recv`](Connection::recv) | None: the message goes to the next call |
//! | A send, write, read or atomic that waits for its turn | It never happens |
//! | One that is in flight | It goes on, and its memory is dropped when it is done |
//! | [`transfer_pages`](Connection::transfer_pages) | The pages in flight go on, and no other starts |
//! | [`close`](Connection::close) | The closing goes on |
//!
//! # Timeouts
//!
//! A device cannot take a request back. So a READ that has timed out may still fill its target, and
//! a WRITE may still read its source. That harms nothing if the request owns a
//! [`Buffer`](crate::Buffer). If it has a range of memory that you keep,
//! [`settle`](Connection::settle) before you use that again:
//!
//! ```
//! # use {anyverbs::{ExposedRange, RemoteMemory, Result, aio::Connection}, std::time::Duration};
//! use tokio::time::timeout;
//!
//! /// Says whether the page was filled in time. Either way, it is free to use afterwards.
//! async fn fetch(peer: &Connection, page: ExposedRange, from: RemoteMemory) -> Result<bool> {
//!     if let Ok(read) = timeout(Duration::from_millis(10), peer.read(page, from)).await {
//!         read?;
//!         return Ok(true);
//!     }
//!     if timeout(Duration::from_secs(1), peer.settle()).await.is_err() {
//!         peer.disconnect(); // the peer is stuck, and this flushes the request
//!         peer.settle().await;
//!     }
//!     Ok(false)
//! }
//! ```
//!
//! # Waiting
//!
//! A future polls the device for about 50 µs, and lets other tasks run meanwhile. Then it sleeps,
//! so an idle connection uses no CPU between its [probes](Connector::keepalive). A connection takes
//! no file descriptor, and an operation on one buffer or on short bytes allocates nothing.
//!
//! Long copies are made in parts. Creating and destroying queue pairs, and freeing a cancelled
//! request's memory, is left to the runtime's blocking threads.
//!
//! # Disconnection
//!
//! A message can arrive while its ACK is lost. If the receiver then disconnects, a plain queue pair
//! reports that message as flushed. A connection or a stream does not:
//!
//! | Side | Does this |
//! |---|---|
//! | The one that is told of the disconnection | Gives its requests in flight a *grace* period: none in shared memory, and otherwise 1.25 times its `timeout`, from 1 to 5 s. The default gives 2.7 s. A request whose ACK is later still fails, though it may have arrived |
//! | The one that calls [`close`](Connection::close), or drops a stream | Sends the DREQ, and goes on acknowledging until the DREP or the end of the grace period |
//! | The one that calls [`disconnect`](Connection::disconnect), or drops a connection | Moves to Error at once. `soft0` still repeats its last ACK there. A card does not, so use `close` on a lossy network |

#[cfg(test)]
mod card_tests;
mod connection;
mod connector;
mod cq;
mod driver;
mod listener;
mod reactor;
mod reaper;
mod spin;
mod stream;

pub use connection::{Connection, Message, Payload};
pub use connector::Connector;
pub use cq::CompletionQueue;
pub use driver::Counters;
pub use listener::Listener;
pub use stream::{OwnedReadHalf, OwnedWriteHalf, Stream};
