//! What a driver's lock guards, and the passing of completions to the protocol.

use super::deferred::{Action, Deferred};
use super::lifecycle::Lifecycle;
use super::queues::{PROBE, Queues};
use super::staging::Staging;
use super::upkeep::Activity;
use crate::memory::Held;
use crate::{Buffer, Completion, Error, Operation, Status};

/// What a connection's messages mean: operations of the program's, or a stream's bytes.
pub(in crate::aio) trait Protocol: Send + 'static {
    /// Whether what it has sent is to arrive even if nobody waits for that.
    const LINGERS: bool;

    /// Takes the completion of a send request, whether or not that succeeded.
    fn complete(&mut self, core: &mut Core, completion: Completion);

    /// Takes a message.
    fn receive(&mut self, core: &mut Core, completion: Completion);

    /// Posts what has waited, and wakes the futures that can go on. This follows every change.
    fn resume(&mut self, core: &mut Core);

    /// Whether something is still to be posted.
    fn has_unsent(&self) -> bool;

    /// Whether a future sleeps until a completion.
    fn has_sleepers(&self) -> bool;

    /// Frees what an idle connection does not need.
    fn trim(&mut self, _: &mut Core) {}
}

/// What a connection has under any protocol.
pub(in crate::aio) struct Core {
    pub(in crate::aio) queues: Queues,
    pub(in crate::aio) life: Lifecycle,
    pub(in crate::aio) staging: Staging,
    pub(in crate::aio) later: Deferred,
}

impl Core {
    #[inline]
    pub(in crate::aio) fn can_post(&self) -> bool {
        self.life.is_open() && self.queues.has_room()
    }

    /// Ends the connection for this reason.
    #[cold]
    pub(in crate::aio) fn fail(&mut self, error: Error) {
        self.life.record(error);
        self.life.disconnect(&mut self.later);
    }

    /// Also gives up on the completions that are still to come.
    #[cold]
    pub(super) fn abandon(&mut self, error: Error) {
        self.fail(error);
        self.life.is_abandoned = true;
    }

    /// Posts a receive buffer again.
    #[inline]
    pub(in crate::aio) fn repost(&mut self, buffer: Buffer) {
        if self.life.has_ended() {
            self.later.release(Held::Buffer(buffer));
        } else if let Err(refused) = self.queues.qp.post_recv(buffer) {
            self.fail(refused.into());
        }
    }

    /// Takes back what came from [`Staging`].
    #[inline]
    pub(in crate::aio) fn unstage(&mut self, held: Held) {
        match self.staging.give_back(held) {
            Held::Nothing => {}
            held => self.later.release(held),
        }
    }

    /// Whether the connection has ended, and no completion is still to come.
    pub(in crate::aio) fn is_over(&self) -> bool {
        self.life.has_ended() && (!self.queues.is_in_flight() || self.life.is_abandoned)
    }
}

pub(in crate::aio) struct State<P> {
    pub(in crate::aio) core: Core,
    pub(in crate::aio) protocol: P,
    pub(super) activity: Activity,
    pub(super) is_armed: bool,
}

impl<P: Protocol> State<P> {
    /// Delivers one completion, and says whether there was one.
    pub(super) fn step(&mut self) -> bool {
        let Self { core, protocol, .. } = self;
        let mut completion = match core.queues.cq.poll() {
            Ok(Some(completion)) => completion,
            Ok(None) => return false,
            Err(error) => {
                core.abandon(error);
                return false;
            }
        };
        let is_success = completion.status() == Status::Success;
        if !is_success && let Err(error) = completion.result() {
            core.fail(error);
        }
        let is_receive =
            matches!(completion.operation(), Operation::Receive | Operation::ReceiveWrite);
        // A driver may complete a request that it seemed to refuse. No other can follow that one.
        if !is_receive && core.queues.is_in_flight() {
            core.queues.count_send(&completion, is_success);
            if completion.user_data() != PROBE {
                protocol.complete(core, completion);
            }
        } else if is_receive && is_success {
            core.queues.count_receive(&completion);
            protocol.receive(core, completion);
        } else {
            core.later.release(completion.take_held());
        }
        true
    }

    /// Delivers at least the completions that there are now. A busy peer cannot prolong this.
    pub(in crate::aio) fn drain(&mut self) {
        for _ in 0..self.core.queues.cq.capacity() {
            if !self.step() {
                break;
            }
        }
    }

    /// Acts on any change, before the lock is released.
    #[inline]
    pub(super) fn follow_up(&mut self) {
        self.resume();
        if !self.is_armed && self.needs_event() {
            self.arm();
        }
        if self.activity.starts_upkeep(self.core.life.has_deadline()) {
            self.core.later.0.push(Action::StartUpkeep);
        }
    }

    #[inline]
    fn resume(&mut self) {
        self.protocol.resume(&mut self.core);
        let Core { queues, life, later, .. } = &mut self.core;
        if life.is_ending() {
            let work = (queues.is_in_flight(), self.protocol.has_unsent());
            life.advance(work, || queues.grace(), later);
        }
    }

    /// An armed CQ costs the peer a wake-up for each message, so it is armed only if nobody polls.
    #[inline]
    fn needs_event(&self) -> bool {
        let Core { queues, life, .. } = &self.core;
        self.protocol.has_sleepers()
            || self.activity.is_unattended()
            || (life.is_ending() && queues.is_in_flight())
    }

    #[inline(never)]
    fn arm(&mut self) {
        self.is_armed = true;
        if let Err(error) = self.core.queues.cq.arm() {
            self.core.abandon(error);
        }
        // A completion from before this raises no event.
        self.drain();
        self.resume();
    }
}
