//! The writing half of a stream.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};

use tokio::io::AsyncWrite;

use super::Transport;
use crate::aio::driver::{Handle, State};
use crate::aio::spin::Spin;
use crate::{Error, ErrorKind};

const WRITE: &str = "write to the stream";

/// The writing half of a [`Stream`](super::Stream), from [`into_split`](super::Stream::into_split).
/// Dropping it shuts this direction down.
pub struct OwnedWriteHalf {
    spin: Spin,
    pub(super) driver: Arc<Handle<Transport>>,
}

impl OwnedWriteHalf {
    pub(super) fn new(driver: Arc<Handle<Transport>>) -> Self {
        Self { spin: Spin::default(), driver }
    }

    /// Why bytes cannot be sent, or have not arrived.
    #[cold]
    fn error(&self, action: &str) -> io::Error {
        match self.driver.error(action) {
            error if error.io_kind() == io::ErrorKind::ConnectionReset => {
                error.like_socket(libc::EPIPE)
            }
            error => error,
        }
        .into()
    }
}

fn sleep(state: &mut State<Transport>, waker: &Waker) {
    state.protocol.writer = Some(waker.clone());
}

#[cold]
fn after_shutdown() -> Error {
    Error::new(ErrorKind::Disconnected, WRITE, "it has been shut down").like_socket(libc::EPIPE)
}

impl AsyncWrite for OwnedWriteHalf {
    #[inline]
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let this = self.get_mut();
        let len = slices.iter().fold(0_usize, |len, slice| len.saturating_add(slice.len()));
        let look = |State { core, protocol, .. }: &mut State<Transport>| match len {
            _ if protocol.is_shut_down() => Some(Err(Some(after_shutdown()))),
            _ if !core.life.takes_requests() => Some(Err(None)),
            0 => Some(Ok(0)),
            _ => {
                protocol.is_writable(core).then(|| protocol.write(core, slices, len).map_err(Some))
            }
        };
        this.driver.poll_until(context, &mut this.spin, look, sleep).map_err(|own| match own {
            Some(error) => error.naming(this.driver.link.peer).into(),
            None => this.error(WRITE),
        })
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    /// A write leaves nothing behind to flush.
    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        let look = |State { core, protocol, .. }: &mut State<Transport>| {
            protocol.shut_down();
            let is_unknown = core.life.is_abandoned && core.queues.is_in_flight();
            protocol.is_writable(core).then_some(core.life.has_lost || is_unknown)
        };
        let has_lost = ready!(this.driver.poll_until(context, &mut this.spin, look, sleep));
        Poll::Ready(if has_lost { Err(this.error("shut the stream down")) } else { Ok(()) })
    }
}

impl Drop for OwnedWriteHalf {
    fn drop(&mut self) {
        self.driver.with(|state| {
            state.protocol.shut_down();
            state.protocol.writer = None;
        });
    }
}
