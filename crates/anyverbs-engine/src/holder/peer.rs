//! Who does a session's work: a caller that starts a transfer or waits for one, or else a task.

use std::future::pending;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::task::yield_now;
use tokio::time::sleep_until;

use super::Context;
use super::dial::Dialer;
use super::job::{Outcome, Work};
use super::session::Session;
use crate::control::Wire;
use crate::control::message::JobId;
use crate::{Error, PeerReport, Ticket};

/// A software device copies as it posts, so these bound how long the lock is held.
const TURN: usize = 2 << 20;
const FIRST_TURN: usize = 128 << 10;
/// How long turns go on without progress before their thread sleeps.
const SPIN: Duration = Duration::from_micros(300);

pub(crate) struct Peer {
    name: u64,
    /// Absent once it is retired.
    session: Mutex<Option<Session>>,
    task: Arc<Notify>,
    /// Whether a caller is taking turns, so that the task takes none.
    is_driven: AtomicBool,
    /// Whether the task was woken meanwhile.
    is_task_due: AtomicBool,
}

impl Peer {
    pub(super) fn new(context: &Arc<Context>, name: u64, address: SocketAddr) -> Self {
        let task = Arc::default();
        let session = Mutex::new(Some(Session::new(context, &task, address)));
        Self { name, session, task, is_driven: false.into(), is_task_due: false.into() }
    }

    /// Wakers run once the lock has been released.
    fn with<T>(&self, change: impl FnOnce(&mut Session) -> T) -> Option<T> {
        let mut guard = self.session.lock();
        let session = guard.as_mut()?;
        let (result, ended) = (change(session), session.take_ended());
        drop(guard);
        ended.into_iter().for_each(|(outcome, result)| outcome.set(result));
        Some(result)
    }

    /// The same for a caller, who leaves the rest to the task.
    fn hand_over<T>(&self, change: impl FnOnce(&mut Session) -> T) -> Option<T> {
        let (result, is_busy) = self.with(|session| (change(session), session.is_busy()))?;
        if is_busy {
            self.task.notify_one();
        }
        Some(result)
    }

    /// Starts the work, which a small transfer in shared memory thereby finishes.
    pub(super) fn submit(
        &self,
        ticket: &Ticket,
        work: Work,
        outcome: &Arc<Outcome>,
    ) -> Result<JobId, Work> {
        let mut work = Some(work);
        let id = self.hand_over(|session| {
            let id = session.submit(ticket, work.take()?, outcome);
            session.turn(FIRST_TURN, false);
            Some(id)
        });
        id.flatten().ok_or_else(|| work.expect("only a session takes the work"))
    }

    pub(crate) fn set_deadline(&self, id: JobId, deadline: Option<Instant>) {
        self.hand_over(|session| session.set_deadline(id, deadline));
    }

    pub(crate) fn stop(&self, id: JobId, error: Error) {
        self.hand_over(|session| session.stop(id, error));
    }

    /// Takes turns until `outcome` is set, `deadline` passes or nothing happens, unless another
    /// caller does.
    pub(crate) fn drive(&self, outcome: &Outcome, deadline: Option<Instant>) {
        if self.is_driven.swap(true, SeqCst) {
            return;
        }
        let (mut progress_at, mut is_busy) = (Instant::now(), true);
        while outcome.result.get().is_none()
            && let Some((has_progressed, state)) =
                self.with(|it| (it.turn(TURN, true), it.is_busy() || !it.is_connected()))
        {
            let now = Instant::now();
            is_busy = state;
            if deadline.is_some_and(|deadline| now >= deadline)
                || !has_progressed && now > progress_at + SPIN
            {
                break;
            } else if has_progressed {
                progress_at = now;
            } else {
                thread::yield_now();
            }
        }
        self.is_driven.store(false, SeqCst);
        if self.is_task_due.swap(false, SeqCst) || is_busy {
            self.task.notify_one();
        }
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
                self.with(|session| session.connect(&wire, self.name, address));
                tokio::select! {
                    () = self.work(Some(&wire)) => {}
                    () = wire.send_backlog() => {}
                }
            }
            Err(failure) => {
                _ = self.with(|session| session.disconnect(failure.error, failure.is_final))
            }
        }
    }

    /// Returns when the connection has ended, or without one when no job is left.
    async fn work(&self, wire: Option<&Wire>) {
        let is_over =
            |it: &Session| if wire.is_some() { !it.is_connected() } else { !it.has_jobs() };
        let mut spin = Spin::new();
        loop {
            self.is_task_due.store(true, SeqCst);
            let next = if self.is_driven.load(SeqCst) {
                Some(Next::Sleep(None))
            } else {
                self.is_task_due.store(false, SeqCst);
                self.with(|session| Some(spin.turn(session)).filter(|_| !is_over(session)))
                    .flatten()
            };
            match next {
                None => return,
                Some(Next::Turn) => yield_now().await,
                Some(Next::Sleep(until)) => {
                    self.sleep(wire, until).await;
                    spin.is_armed = false;
                }
            }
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
        let mut session = self.session.lock();
        session.take_if(|session| !session.has_jobs());
        session.is_none()
    }

    pub(super) fn close(&self) {
        let Some(mut session) = self.session.lock().take() else { return };
        session.disconnect(Error::closed(), true);
        session.take_ended().into_iter().for_each(|(outcome, result)| outcome.set(result));
    }

    pub(super) fn explain(&self) -> Option<PeerReport> {
        self.session.lock().as_ref().map(Session::report)
    }
}

/// The task's way from taking turns to sleeping.
struct Spin {
    progress_at: Instant,
    is_armed: bool,
}

enum Next {
    Turn,
    Sleep(Option<Instant>),
}

impl Spin {
    fn new() -> Self {
        Self { progress_at: Instant::now(), is_armed: false }
    }

    fn turn(&mut self, session: &mut Session) -> Next {
        if session.turn(TURN, true) {
            *self = Self::new();
        } else if self.is_armed || !session.is_busy() {
            return Next::Sleep(session.next_timer());
        } else if !session.has_slices() || self.progress_at.elapsed() >= SPIN {
            // A completion from before this raises no event, so another turn comes first.
            session.arm();
            self.is_armed = true;
        }
        Next::Turn
    }
}
