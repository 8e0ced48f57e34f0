//! A byte stream on a reliable connection.

mod credits;
mod handshake;
mod read;
mod transport;
mod write;

use std::fmt;
use std::io::{self, IoSlice};
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

pub(super) use credits::SPARE_RECEIVES;
pub(super) use handshake::{Offer, WINDOWS};
pub use read::OwnedReadHalf;
use tokio::io::{AsyncBufRead, AsyncRead, AsyncWrite, ReadBuf};
pub(super) use transport::Transport;
pub use write::OwnedWriteHalf;

use super::Counters;
use super::driver::Handle;

/// A stream of bytes in each direction, like a `TcpStream` with `TCP_NODELAY`. Both ends must be
/// streams. They come from [`connect_stream`](super::Connector::connect_stream) and
/// [`accept_stream`](super::Listener::accept_stream), and either may speak first.
///
/// | When | Then |
/// |---|---|
/// | The reader is slow | The writer waits. At most the [window](super::Connector::stream_window) is unread |
/// | A write returns | The device has the bytes, so `flush` does nothing |
/// | `shutdown` returns | The peer's device has acknowledged every byte. The peer reads the end, and can go on writing |
/// | The stream is dropped | The bytes that were written still arrive, and then the end. The runtime's shutdown waits up to 30 s for that, but `process::exit` does not |
/// | The peer has dropped it | Reads give the rest, and then the end. Writes fail with `BrokenPipe` |
/// | The peer dies | Reads give what had arrived, and then `ConnectionReset`, or `TimedOut` if only a [probe](super::Connector::keepalive) shows it |
/// | The peer breaks the protocol | The same, with `InvalidData` |
///
/// Each [`io::Error`] holds an [`Error`](crate::Error). The peer can reach none of our memory.
pub struct Stream {
    reader: OwnedReadHalf,
    writer: OwnedWriteHalf,
}

impl Stream {
    pub(super) fn new(driver: Handle<Transport>) -> Self {
        let driver = Arc::new(driver);
        Self {
            reader: OwnedReadHalf::new(Arc::clone(&driver)),
            writer: OwnedWriteHalf::new(driver),
        }
    }

    /// Splits it into halves that different tasks can own. It ends when both are dropped.
    pub fn into_split(self) -> (OwnedReadHalf, OwnedWriteHalf) {
        (self.reader, self.writer)
    }

    /// Splits it into halves that borrow it.
    pub fn split(&mut self) -> (&mut OwnedReadHalf, &mut OwnedWriteHalf) {
        (&mut self.reader, &mut self.writer)
    }
}

macro_rules! accessors {
    ($($name:ident: $($field:ident).+;)*) => {$(
        impl $name {
            /// Our own IP address and port.
            pub fn local_addr(&self) -> SocketAddr {
                self.$($field).+.link.local
            }

            /// The peer's IP address and port.
            pub fn peer_addr(&self) -> SocketAddr {
                self.$($field).+.link.peer
            }

            /// What the stream has sent and received so far.
            pub fn counters(&self) -> Counters {
                self.$($field).+.counters()
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_tuple(stringify!($name)).field(&self.peer_addr()).finish()
            }
        }
    )*};
}

accessors! {
    Stream: reader.driver;
    OwnedReadHalf: driver;
    OwnedWriteHalf: driver;
}

impl AsyncRead for Stream {
    #[inline]
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        target: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.reader).poll_read(context, target)
    }
}

/// The bytes are those of a receive buffer, so this saves a copy.
impl AsyncBufRead for Stream {
    #[inline]
    fn poll_fill_buf(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<&[u8]>> {
        Pin::new(&mut self.get_mut().reader).poll_fill_buf(context)
    }

    #[inline]
    fn consume(mut self: Pin<&mut Self>, len: usize) {
        Pin::new(&mut self.reader).consume(len);
    }
}

impl AsyncWrite for Stream {
    #[inline]
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.writer).poll_write(context, bytes)
    }

    #[inline]
    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.writer).poll_write_vectored(context, slices)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.writer).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.writer).poll_shutdown(context)
    }
}
