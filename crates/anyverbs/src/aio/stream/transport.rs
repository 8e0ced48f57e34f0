//! The protocol of a [`Stream`](super::Stream): bytes in SENDs, as far as credits allow.

use std::collections::VecDeque;
use std::io::IoSlice;
use std::task::Waker;

use super::Offer;
use super::credits::Credits;
use crate::aio::driver::{Core, Protocol};
use crate::{Buffer, Completion, Error, ErrorKind, Operation, Result, SendRequest, Status};

/// The `user_data` of a message with bytes.
const DATA: u64 = 1;

#[derive(Clone, Copy, PartialEq)]
enum Fin {
    No,
    Due,
    /// With the count of posted requests up to it.
    Posted(u64),
}

pub(in crate::aio) struct Transport {
    credits: Credits,
    message_size: usize,
    /// The receive buffers that hold unread bytes, in order.
    pub(super) unread: VecDeque<Buffer>,
    /// Whether the peer has broken the protocol, after which its messages are ignored.
    is_broken: bool,
    fin: Fin,
    pub(super) reader: Option<Waker>,
    pub(super) writer: Option<Waker>,
}

impl Transport {
    pub(in crate::aio) fn new(Offer { message_size, credits }: Offer) -> Self {
        Self {
            credits: Credits::new(credits),
            message_size: message_size as usize,
            unread: VecDeque::with_capacity(credits.into()),
            is_broken: false,
            fin: Fin::No,
            reader: None,
            writer: None,
        }
    }

    /// Whether a read would not wait.
    #[inline]
    pub(super) fn is_readable(&self, core: &Core) -> bool {
        !self.unread.is_empty() || self.has_received_fin() || !core.life.is_receiving()
    }

    pub(super) fn has_received_fin(&self) -> bool {
        self.credits.has_received_fin
    }

    /// Gives back a buffer whose bytes have been read.
    #[inline]
    pub(super) fn release(&mut self, core: &mut Core, buffer: Buffer) {
        core.repost(buffer);
        self.credits.release();
    }

    pub(super) fn is_shut_down(&self) -> bool {
        self.fin != Fin::No
    }

    pub(super) fn shut_down(&mut self) {
        if self.fin == Fin::No {
            self.fin = Fin::Due;
        }
    }

    /// Whether a write would not wait, or else the shutdown that has begun.
    #[inline]
    pub(super) fn is_writable(&self, core: &Core) -> bool {
        match self.fin {
            Fin::No => (self.credits.can_send() && core.can_post()) || !core.life.takes_requests(),
            Fin::Posted(count) if core.queues.completed >= count => true,
            _ => core.is_over() || core.life.is_abandoned,
        }
    }

    /// Sends the first of the `len` bytes of `slices`, and returns their number. It is writable.
    #[inline]
    pub(super) fn write(
        &mut self,
        core: &mut Core,
        slices: &[IoSlice],
        len: usize,
    ) -> Result<usize> {
        let len = len.min(self.message_size);
        let request = match slices {
            [only] if len <= core.queues.qp.capacity().max_inline_data as usize => {
                SendRequest::send_with_imm(&only[..len], self.credits.send())
            }
            _ => {
                let mut staged = core.staging.take(len)?;
                for slice in slices {
                    staged.append(&slice[..slice.len().min(len - staged.len())]);
                }
                SendRequest::send_with_imm(staged, self.credits.send())
            }
        };
        post(core, request.user_data(DATA)).map(|()| len)
    }

    /// Checks a message, and keeps its bytes.
    #[inline]
    fn accept(&mut self, core: &mut Core, completion: Completion) -> Result<(), &'static str> {
        let imm = completion.result().ok().and_then(|transfer| transfer.imm);
        let imm = imm.filter(|_| completion.operation() == Operation::Receive);
        let (imm, buffer) = imm
            .zip(completion.into_buffer().ok())
            .ok_or("a message is not a SEND with immediate")?;
        self.credits.receive(imm, buffer.len())?;
        match self.unread.back_mut() {
            _ if buffer.is_empty() => core.repost(buffer),
            // Otherwise a few short writes would use up the window.
            Some(last) if buffer.len() <= last.capacity() - last.len() => {
                last.append(&buffer);
                self.release(core, buffer);
            }
            _ => self.unread.push_back(buffer),
        }
        Ok(())
    }
}

/// A refused message has used its credits, so the stream cannot go on.
#[inline]
fn post(core: &mut Core, request: SendRequest<'_>) -> Result<()> {
    core.queues.post(request).map_err(Error::from).inspect_err(|error| core.fail(error.clone()))
}

impl Protocol for Transport {
    const LINGERS: bool = true;

    #[inline]
    fn complete(&mut self, core: &mut Core, mut completion: Completion) {
        core.life.has_lost |=
            completion.status() != Status::Success && completion.user_data() == DATA;
        core.unstage(completion.take_held());
    }

    #[inline]
    fn receive(&mut self, core: &mut Core, completion: Completion) {
        if !self.is_broken
            && let Err(rule) = self.accept(core, completion)
        {
            self.is_broken = true;
            let reason = format_args!("the peer broke the protocol: {rule}");
            core.fail(Error::new(ErrorKind::Protocol, "follow the stream", reason));
        }
    }

    #[inline]
    fn resume(&mut self, core: &mut Core) {
        if self.fin == Fin::Due && core.can_post() {
            let _ = post(core, SendRequest::send_with_imm([], self.credits.fin()));
            self.fin = Fin::Posted(core.queues.posted);
        } else if self.credits.is_update_due() && core.can_post() && core.life.takes_requests() {
            let _ = post(core, SendRequest::send_with_imm([], self.credits.update()));
        }
        if self.reader.is_some() && self.is_readable(core) {
            core.later.wake(self.reader.take());
        }
        if self.writer.is_some() && self.is_writable(core) {
            core.later.wake(self.writer.take());
        }
    }

    fn has_unsent(&self) -> bool {
        self.fin == Fin::Due
    }

    #[inline]
    fn has_sleepers(&self) -> bool {
        self.reader.is_some() || self.writer.is_some()
    }

    fn trim(&mut self, core: &mut Core) {
        core.queues.qp.raw_mut().trim_receives();
    }
}
