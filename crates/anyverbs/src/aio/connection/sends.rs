//! A connection's send requests, from their first poll to their outcome. They are posted in that
//! order, and a request's `user_data` is its index here.

use std::collections::VecDeque;
use std::mem;
use std::task::Waker;

use slab::Slab;

use super::message::Lent;
use crate::aio::driver::{Core, Sleepers};
use crate::memory::Held;
use crate::{Buffer, Completion, Refused, SendRequest, Status};

/// The bytes after which one turn posts no more of the backlog, since `soft0` copies as it posts.
const TURN: usize = 1 << 20;

pub(super) enum Outcome {
    Completed(Completion),
    Refused(Refused<Vec<Buffer>>),
    /// The connection ended before the request was posted, or its completion will never be polled.
    Lost(Held),
}

/// Whose memory a request sends.
#[derive(Default)]
pub(super) enum Owner {
    #[default]
    Program,
    Staging,
    Message(Lent),
}

enum Stage {
    /// It has its place in the backlog, and its bytes are being copied.
    Copying,
    Queued(SendRequest<'static>),
    /// With the count of posted requests up to this one.
    Posted(u64),
    /// It is posted, and its future has been dropped.
    Cancelled,
    Done(Outcome),
}

struct Op {
    stage: Stage,
    owner: Owner,
    /// Present while its future sleeps.
    waker: Option<Waker>,
}

#[derive(Default)]
pub(super) struct Sends {
    ops: Slab<Op>,
    /// Those that wait for their turn, or for room in the send queue.
    backlog: VecDeque<usize>,
    /// Keeps the next turn from posting, for a task that has used up its budget.
    pub(super) skips_turn: bool,
    /// How many have a waker.
    sleeping: usize,
    /// The count of posted requests up to the last that was cancelled.
    pub(super) last_cancelled: u64,
    /// The futures that wait for cancelled requests.
    pub(super) settlers: Sleepers,
}

impl Sends {
    /// Whether a new request would be posted at once.
    #[inline]
    pub(super) fn is_clear(&self, core: &Core) -> bool {
        self.backlog.is_empty() && core.can_post() && core.life.takes_requests()
    }

    pub(super) fn has_backlog(&self) -> bool {
        !self.backlog.is_empty()
    }

    #[inline]
    pub(super) fn has_sleepers(&self) -> bool {
        self.sleeping > 0 || !self.settlers.is_empty()
    }

    /// Posts a request while the way [is clear](Self::is_clear), and returns its index.
    #[inline]
    pub(super) fn post(
        &mut self,
        core: &mut Core,
        request: SendRequest<'_>,
        owner: Owner,
    ) -> usize {
        let stage = post(core, self.ops.vacant_key(), request);
        self.ops.insert(Op { stage, owner, waker: None })
    }

    /// Takes a place in the backlog, for a request that is [submitted](Self::submit) later.
    pub(super) fn reserve(&mut self, core: &Core) -> usize {
        let is_taken = core.life.takes_requests();
        let stage =
            if is_taken { Stage::Copying } else { Stage::Done(Outcome::Lost(Held::Nothing)) };
        let index = self.ops.insert(Op { stage, owner: Owner::Program, waker: None });
        self.backlog.extend(is_taken.then_some(index));
        index
    }

    pub(super) fn submit(&mut self, index: usize, request: SendRequest<'static>, owner: Owner) {
        let op = &mut self.ops[index];
        op.owner = owner;
        op.stage = match op.stage {
            Stage::Copying => Stage::Queued(request),
            _ => Stage::Done(Outcome::Lost(request.into_held())),
        };
    }

    /// Posts from the backlog, or fails all of it if the connection has ended.
    #[inline]
    pub(super) fn resume(&mut self, core: &mut Core) {
        if !mem::take(&mut self.skips_turn) && self.has_backlog() {
            self.post_backlog(core);
        }
        if core.life.has_given_up() {
            self.lose_all(core);
        }
    }

    fn post_backlog(&mut self, core: &mut Core) {
        let mut len = 0;
        while let Some(&index) = self.backlog.front() {
            let is_sending = core.life.is_sending();
            let stage = &mut self.ops[index].stage;
            if is_sending && (matches!(stage, Stage::Copying) || !core.can_post() || len >= TURN) {
                break;
            }
            core.life.has_lost |= !is_sending;
            *stage = match mem::replace(stage, Stage::Copying) {
                Stage::Queued(request) if is_sending => {
                    len += request.len();
                    post(core, index, request)
                }
                Stage::Queued(request) => Stage::Done(Outcome::Lost(request.into_held())),
                _ => Stage::Done(Outcome::Lost(Held::Nothing)),
            };
            if matches!(stage, Stage::Done(_)) {
                self.wake(core, index);
            }
            self.backlog.pop_front();
        }
    }

    /// Gives up on the requests in flight, whose memory stays with the queue pair.
    #[cold]
    fn lose_all(&mut self, core: &mut Core) {
        for (_, op) in &mut self.ops {
            core.life.has_lost |= matches!(op.stage, Stage::Posted(_) | Stage::Cancelled);
            core.later.wake(op.waker.take());
        }
        self.sleeping = 0;
        self.settlers.wake_all(&mut core.later);
    }

    #[inline]
    fn wake(&mut self, core: &mut Core, index: usize) {
        if let Some(waker) = self.ops[index].waker.take() {
            self.sleeping -= 1;
            core.later.wake(Some(waker));
        }
    }

    #[inline]
    pub(super) fn complete(&mut self, core: &mut Core, completion: Completion) {
        let index = completion.user_data() as usize;
        core.life.has_lost |= completion.status() != Status::Success;
        let before =
            mem::replace(&mut self.ops[index].stage, Stage::Done(Outcome::Completed(completion)));
        if matches!(before, Stage::Cancelled) {
            self.cancel(core, index);
            self.settlers.wake_all(&mut core.later);
        } else {
            self.wake(core, index);
        }
    }

    pub(super) fn is_posted(&self, index: usize) -> bool {
        matches!(self.ops[index].stage, Stage::Posted(_) | Stage::Done(Outcome::Completed(_)))
    }

    pub(super) fn sleep(&mut self, index: usize, waker: &Waker) {
        self.sleeping += usize::from(self.ops[index].waker.replace(waker.clone()).is_none());
    }

    /// Takes the outcome, if there is one, and frees the index. It holds only the program's memory.
    #[inline]
    pub(super) fn take(&mut self, core: &mut Core, index: usize) -> Option<Outcome> {
        if !matches!(self.ops[index].stage, Stage::Done(_)) {
            return core.life.has_given_up().then(|| {
                self.cancel(core, index);
                Outcome::Lost(Held::Nothing)
            });
        }
        let Op { stage: Stage::Done(outcome), owner, .. } = self.ops.remove(index) else {
            return None;
        };
        Some(match owner {
            Owner::Program => outcome,
            owner => take_back(core, outcome, owner),
        })
    }

    /// Withdraws a request that has not been posted, and leaves any other to complete unseen.
    #[cold]
    pub(super) fn cancel(&mut self, core: &mut Core, index: usize) {
        let op = &mut self.ops[index];
        self.sleeping -= usize::from(op.waker.take().is_some());
        let outcome = match mem::replace(&mut op.stage, Stage::Cancelled) {
            Stage::Posted(count) => return self.last_cancelled = self.last_cancelled.max(count),
            Stage::Done(outcome) => outcome,
            unposted => {
                self.backlog.iter().position(|&it| it == index).map(|at| self.backlog.remove(at));
                let Stage::Queued(request) = unposted else { return drop(self.ops.remove(index)) };
                Outcome::Lost(request.into_held())
            }
        };
        take_back(core, outcome, self.ops.remove(index).owner);
    }
}

#[inline]
fn post(core: &mut Core, index: usize, request: SendRequest<'_>) -> Stage {
    match core.queues.post(request.user_data(index as u64)) {
        Ok(()) => Stage::Posted(core.queues.posted),
        Err(refused) => Stage::Done(Outcome::Refused(refused)),
    }
}

/// Takes the memory out of an outcome, and returns it to its owner or lets go of it.
fn take_back(core: &mut Core, outcome: Outcome, owner: Owner) -> Outcome {
    let (held, outcome) = match outcome {
        Outcome::Completed(mut completion) => {
            (completion.take_held(), Outcome::Completed(completion))
        }
        Outcome::Lost(held) => (held, Outcome::Lost(Held::Nothing)),
        Outcome::Refused(refused) => {
            let (error, buffers) = refused.into_parts();
            (Held::Buffers(buffers.into()), Outcome::Refused(Refused::new(error, Vec::new())))
        }
    };
    match owner {
        Owner::Staging => core.unstage(held),
        Owner::Program => core.later.release(held),
        Owner::Message(lent) => {
            core.later.release(held);
            core.later.drop(lent);
        }
    }
    outcome
}
