//! Who does a session's work: a caller that starts a transfer or waits for one, or else a task.
//!
//! Work is done in *turns*, each of which polls and then posts one slice. The task leaves them to a
//! caller that waits, and helps only where the device copies as it posts.

use std::future::pending;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::task::yield_now;
use tokio::time::sleep_until;

use super::Context;
use super::dial::Dialer;
use super::job::{Outcome, Work};
use super::session::{Session, Started};
use crate::control::Wire;
use crate::control::message::JobId;
use crate::{Error, PeerReport, Ticket};

/// The most bytes that the call which starts a transfer posts.
const FIRST_SLICE: usize = 128 << 10;
/// How long turns go on without progress before their thread sleeps.
const SPIN: Duration = Duration::from_micros(300);
/// While turns make progress, one in so many reads the control connection.
const READ_EVERY: u32 = 16;

pub(crate) struct Peer {
    name: u64,
    /// Absent once it is retired.
    state: Mutex<Option<State>>,
    task: Arc<Notify>,
}

struct State {
    session: Session,
    /// Whether a caller is taking turns.
    is_driven: bool,
    /// Whether the task has left something to that caller.
    is_task_due: bool,
}

impl Peer {
    pub(super) fn new(context: &Arc<Context>, name: u64, address: SocketAddr) -> Self {
        let task = Arc::default();
        let state = State {
            session: Session::new(context, &task, address),
            is_driven: false,
            is_task_due: false,
        };
        Self { name, state: Mutex::new(Some(state)), task }
    }

    /// Wakers run once the lock has been released.
    fn with<T>(&self, change: impl FnOnce(&mut State) -> T) -> Option<T> {
        let mut guard = self.state.lock();
        let state = guard.as_mut()?;
        let (result, ended) = (change(state), state.session.take_ended());
        drop(guard);
        ended.into_iter().for_each(|(outcome, result)| outcome.set(result));
        Some(result)
    }

    /// The same for a caller, who leaves the rest to the task.
    fn hand_over(&self, change: impl FnOnce(&mut State)) {
        let is_task_due = |state: &mut State| {
            change(state);
            let has_work = state.session.is_busy() || !state.session.is_connected();
            std::mem::take(&mut state.is_task_due) || has_work
        };
        if self.with(is_task_due) == Some(true) {
            self.task.notify_one();
        }
    }

    /// Starts the work, which a small transfer in shared memory thereby finishes.
    pub(super) fn submit(
        &self,
        ticket: &Ticket,
        work: Work,
        outcome: &Arc<Outcome>,
    ) -> Result<JobId, Work> {
        let mut work = Some(work);
        let started = self.with(|State { session, .. }| {
            Some((session.submit(ticket, work.take()?, outcome), session.next_slice(FIRST_SLICE)))
        });
        let (id, slice) =
            started.flatten().ok_or_else(|| work.expect("only a session takes the work"))?;
        slice.post();
        self.hand_over(|state| _ = state.session.poll(false));
        Ok(id)
    }

    pub(crate) fn set_deadline(&self, id: JobId, deadline: Option<Instant>) {
        self.hand_over(|state| state.session.set_deadline(id, deadline));
    }

    pub(crate) fn stop(&self, id: JobId, error: Error) {
        self.hand_over(|state| state.session.stop(id, error));
    }

    /// Takes turns until `outcome` is set, `deadline` passes or nothing happens, unless another
    /// caller does.
    pub(crate) fn drive(&self, outcome: &Outcome, deadline: Option<Instant>) {
        if outcome.has_stalled.load(Relaxed)
            || self.with(|state| std::mem::replace(&mut state.is_driven, true)) != Some(false)
        {
            return;
        }
        let (mut turns, mut is_helped) = (Turns::new(), false);
        while outcome.result.get().is_none()
            && !turns.have_stalled()
            && deadline.is_none_or(|deadline| Instant::now() < deadline)
            && let Some((slice, wants_help)) =
                self.with(|it| (turns.take(&mut it.session), it.session.wants_help()))
        {
            if wants_help && !is_helped {
                self.task.notify_one();
            }
            is_helped = wants_help;
            slice.post();
            if turns.is_idle() {
                thread::yield_now();
            }
        }
        outcome.has_stalled.store(turns.have_stalled(), Relaxed);
        self.hand_over(|state| state.is_driven = false);
    }

    /// The task's work, through one attempt to connect and the connection that it makes.
    pub(super) async fn connect_and_work(&self, dialer: &mut Dialer<'_>) {
        let dialed = tokio::select! {
            dialed = dialer.dial() => dialed,
            () = self.work(None) => return,
        };
        match dialed {
            Ok((wire, address)) => {
                let wire = Arc::new(wire);
                self.with(|state| state.session.connect(&wire, self.name, address));
                tokio::select! {
                    () = self.work(Some(&wire)) => {}
                    () = wire.send_backlog() => {}
                }
            }
            Err(failure) => {
                _ = self.with(|state| state.session.disconnect(failure.error, failure.is_final))
            }
        }
    }

    /// Returns when the connection has ended, or without one when no job is left.
    async fn work(&self, wire: Option<&Wire>) {
        let is_over =
            |it: &Session| if wire.is_some() { !it.is_connected() } else { !it.has_jobs() };
        let mut turns = Turns::new();
        loop {
            let step = |state: &mut State| match turns.take_as_task(state) {
                _ if is_over(&state.session) => None,
                next => Some(next),
            };
            let sleep = match self.with(step).flatten() {
                None => return,
                Some(Next::Sleep(until)) => Some(until),
                Some(Next::Turn(slice)) => {
                    slice.post();
                    None
                }
            };
            match sleep {
                Some(until) => self.sleep(wire, until).await,
                None => yield_now().await,
            }
            turns.is_armed &= sleep.is_none();
        }
    }

    async fn sleep(&self, wire: Option<&Wire>, until: Option<Instant>) {
        let input = async {
            match wire {
                Some(wire) => wire.readable().await,
                None => pending().await,
            }
        };
        tokio::select! {
            () = self.task.notified() => {}
            () = input => {}
            () = sleep_until(until.unwrap_or_else(Instant::now).into()), if until.is_some() => {}
        }
    }

    /// Takes no more work, unless it has some.
    pub(super) fn retire(&self) -> bool {
        let mut state = self.state.lock();
        state.take_if(|state| !state.session.has_jobs());
        state.is_none()
    }

    pub(super) fn close(&self) {
        let Some(State { mut session, .. }) = self.state.lock().take() else { return };
        session.disconnect(Error::closed(), true);
        session.take_ended().into_iter().for_each(|(outcome, result)| outcome.set(result));
    }

    pub(super) fn explain(&self) -> Option<PeerReport> {
        self.state.lock().as_ref().map(|state| state.session.report())
    }
}

/// One thread's turns.
struct Turns {
    /// Those in a row that have made progress.
    streak: u32,
    progress_at: Instant,
    is_armed: bool,
}

enum Next {
    Turn(Started),
    Sleep(Option<Instant>),
}

impl Turns {
    fn new() -> Self {
        Self { streak: 0, progress_at: Instant::now(), is_armed: false }
    }

    fn is_idle(&self) -> bool {
        self.streak == 0
    }

    fn have_stalled(&self) -> bool {
        self.is_idle() && self.progress_at.elapsed() >= SPIN
    }

    /// Returns what is to be posted once the lock has been released.
    fn take(&mut self, session: &mut Session) -> Started {
        let reads = self.streak.is_multiple_of(READ_EVERY);
        let (has_input, slice) = (session.poll(reads), session.next_slice(usize::MAX));
        if has_input || !matches!(slice, Started::Nothing) {
            *self = Self { streak: self.streak % READ_EVERY + 1, ..Self::new() };
        } else {
            // A turn is idle only if it has read.
            self.streak = if reads { 0 } else { READ_EVERY };
        }
        slice
    }

    fn take_as_task(&mut self, State { session, is_driven, is_task_due }: &mut State) -> Next {
        if *is_driven && !session.wants_help() {
            *is_task_due = true;
            return Next::Sleep(None);
        }
        let slice = self.take(session);
        if self.is_idle() {
            if self.is_armed || !session.is_busy() {
                return Next::Sleep(session.next_timer());
            } else if !session.has_slices() || self.have_stalled() {
                // A completion from before this raises no event, so another turn comes first.
                session.arm();
                self.is_armed = true;
            }
        }
        Next::Turn(slice)
    }
}
