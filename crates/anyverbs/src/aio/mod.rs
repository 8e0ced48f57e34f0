//! Reliable connections for tokio, made by IP address.
//!
//! ```
//! use anyverbs::Device;
//! use anyverbs::aio::Connector;
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> anyverbs::Result<()> {
//! let connector = Connector::new(&Device::open("soft0")?.alloc_pd()?)?;
//! let listener = connector.listen("127.0.0.1:0").await?;
//! let (client, server) =
//!     tokio::try_join!(connector.connect(listener.local_addr()), listener.accept())?;
//!
//! client.send(b"hello").await?;
//! assert_eq!(&server.recv().await?[..], b"hello");
//! # Ok(())
//! # }
//! ```
//!
//! The peer can be any program that uses the connection manager: nothing is added to its messages.
//!
//! # Cancellation
//!
//! Every future is `Send`, does nothing until it is polled, and can be dropped at any time.
//!
//! | Dropping | Has this effect |
//! |---|---|
//! | [`accept`](Listener::accept), [`next_request`](Listener::next_request) | None: the request goes to the next call |
//! | [`connect`](Connector::connect) | The attempt is withdrawn |
//! | [`recv`](Connection::recv) | None: the message goes to the next call |
//! | A send, write, read or atomic that waits for room | It never happens |
//! | One that is in flight | It goes on, and its memory is dropped when it is done |
//! | [`transfer_pages`](Connection::transfer_pages) | The pages in flight go on, and no other starts |
//!
//! # Waiting
//!
//! A future polls the device for up to 50 µs, and lets other tasks run meanwhile. Then it sleeps,
//! so an idle connection uses no CPU between its [probes](Connector::keepalive). A connection takes
//! no file descriptor, and an operation on one buffer allocates nothing.

#[cfg(test)]
mod card_tests;
mod connection;
mod connector;
mod driver;
mod keepalive;
mod message;
mod op_slab;
mod pages;
mod payload;
mod reactor;
mod waiting;

pub use connection::Connection;
pub use connector::{Connector, Listener};
pub use message::Message;
pub use payload::Payload;
