//! The protocol of a [`Connection`](super::Connection): each request and each message is the program's.

use std::collections::VecDeque;

use super::sends::Sends;
use crate::Completion;
use crate::aio::driver::{Core, Protocol, Sleepers};

pub(in crate::aio) struct Messages {
    pub(super) sends: Sends,
    pub(super) received: VecDeque<Completion>,
    pub(super) receivers: Sleepers,
    pub(super) recv_size: usize,
}

impl Messages {
    pub(in crate::aio) fn new(max_recv_wr: u32, recv_size: usize) -> Self {
        let received = VecDeque::with_capacity(max_recv_wr as usize);
        Self { sends: Sends::default(), received, receivers: Sleepers::default(), recv_size }
    }
}

impl Protocol for Messages {
    const LINGERS: bool = false;

    #[inline]
    fn complete(&mut self, core: &mut Core, completion: Completion) {
        self.sends.complete(core, completion);
    }

    #[inline]
    fn receive(&mut self, _: &mut Core, completion: Completion) {
        self.received.push_back(completion);
    }

    #[inline]
    fn resume(&mut self, core: &mut Core) {
        self.sends.resume(core);
        let count = if core.life.is_receiving() { self.received.len() } else { usize::MAX };
        self.receivers.wake(count, &mut core.later);
    }

    fn has_unsent(&self) -> bool {
        self.sends.has_backlog()
    }

    #[inline]
    fn has_sleepers(&self) -> bool {
        self.sends.has_sleepers() || !self.receivers.is_empty()
    }
}
