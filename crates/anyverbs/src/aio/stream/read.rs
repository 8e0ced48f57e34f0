//! The reading half of a stream.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncBufRead, AsyncRead, ReadBuf};

use super::Transport;
use crate::Buffer;
use crate::aio::driver::{Handle, State};
use crate::aio::spin::Spin;

/// The reading half of a [`Stream`](super::Stream), from [`into_split`](super::Stream::into_split).
pub struct OwnedReadHalf {
    /// The receive buffer that is being read, and how much of it has been. Some is always left.
    current: Option<Buffer>,
    consumed: usize,
    spin: Spin,
    pub(super) driver: Arc<Handle<Transport>>,
}

impl OwnedReadHalf {
    pub(super) fn new(driver: Arc<Handle<Transport>>) -> Self {
        Self { current: None, consumed: 0, spin: Spin::default(), driver }
    }

    #[inline]
    fn unread(&self) -> &[u8] {
        self.current.as_ref().map_or(&[], |buffer| &buffer[self.consumed..])
    }

    /// Waits until there are unread bytes, or the stream's clean end.
    #[inline]
    fn poll_fill(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.current.is_none() {
            let look = |State { core, protocol, .. }: &mut State<Transport>| {
                protocol
                    .is_readable(core)
                    .then(|| (protocol.unread.pop_front(), protocol.has_received_fin()))
            };
            let sleep = |state: &mut State<Transport>, waker: &_| {
                state.protocol.reader = Some(Clone::clone(waker))
            };
            match ready!(self.driver.poll_until(context, &mut self.spin, look, sleep)) {
                (None, false) => {
                    return Poll::Ready(Err(self.driver.error("read from the stream").into()));
                }
                (buffer, _) => self.current = buffer,
            }
        }
        Poll::Ready(Ok(()))
    }

    /// Marks bytes as read. With `goes_on`, it takes the next buffer too if one is there.
    #[inline]
    fn advance(&mut self, len: usize, goes_on: bool) {
        self.consumed += len.min(self.unread().len());
        if let Some(buffer) = self.current.take_if(|buffer| self.consumed == buffer.len()) {
            self.current = self.driver.with(|State { core, protocol, .. }| {
                protocol.release(core, buffer);
                goes_on.then(|| protocol.unread.pop_front()).flatten()
            });
            self.consumed = 0;
        }
    }
}

impl AsyncRead for OwnedReadHalf {
    #[inline]
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        target: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        if target.remaining() > 0 {
            ready!(this.poll_fill(context))?;
        }
        while let len @ 1.. = this.unread().len().min(target.remaining()) {
            target.put_slice(&this.unread()[..len]);
            this.advance(len, target.remaining() > 0);
        }
        Poll::Ready(Ok(()))
    }
}

/// The bytes are those of a receive buffer, so this saves a copy.
impl AsyncBufRead for OwnedReadHalf {
    #[inline]
    fn poll_fill_buf(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<&[u8]>> {
        let this = self.get_mut();
        this.poll_fill(context).map_ok(|()| this.unread())
    }

    #[inline]
    fn consume(self: Pin<&mut Self>, len: usize) {
        self.get_mut().advance(len, false);
    }
}

impl Drop for OwnedReadHalf {
    fn drop(&mut self) {
        self.advance(usize::MAX, false);
        self.driver.with(|state| state.protocol.reader = None);
    }
}
