//! What a program can wait for on a lease.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use anyverbs::Access;
use event_listener::Event;
use parking_lot::Mutex;

use super::coverage::Coverage;
use crate::control::message::{Direction, MAX_UNREAD_NOTICES, Refusal};
use crate::{Error, Pending, Result};

/// For how many holders a lease remembers the last notice.
const MAX_SENDERS: usize = 4096;

pub(crate) struct Status {
    pub(super) len: usize,
    pub(super) access: Access,
    pub(super) wants_reports: bool,
    state: Mutex<State>,
    event: Event,
}

#[derive(Default)]
struct State {
    /// By direction.
    moved: [Coverage; 2],
    /// Why written bytes may not be visible to a GPU's kernels.
    flush_failure: Option<Error>,
    notices: VecDeque<Vec<u8>>,
    /// Each holder with the number of its last notice, the latest last.
    senders: VecDeque<(u64, u64)>,
    /// Set once the revocation has ended.
    revoked: Option<Result<()>>,
}

impl Status {
    pub(super) fn new(len: usize, access: Access, wants_reports: bool) -> Self {
        Self { len, access, wants_reports, state: Mutex::default(), event: Event::new() }
    }

    /// Ends the waits that the changes since the last call have satisfied.
    pub(super) fn notify(&self) {
        self.event.notify(usize::MAX);
    }

    /// `flush` is called before anyone learns that all bytes have been written.
    pub(super) fn add_moved(
        &self,
        direction: Direction,
        ranges: Vec<Range<usize>>,
        flush: impl FnOnce() -> Result<()>,
    ) {
        let mut state = self.state.lock();
        let moved = &mut state.moved[direction as usize];
        ranges.into_iter().for_each(|range| moved.add(range));
        if direction == Direction::Write && moved.covers(self.len) {
            state.flush_failure = flush().err();
        }
    }

    /// A holder sends a notice again if its answer was lost. Its numbers for one lease ascend.
    pub(super) fn add_notice(
        &self,
        holder: u64,
        number: u64,
        notice: Vec<u8>,
    ) -> Result<(), Refusal> {
        let State { notices, senders, .. } = &mut *self.state.lock();
        let known = senders.iter().rposition(|&(sender, _)| sender == holder);
        if known.is_some_and(|index| senders[index].1 >= number) {
            return Ok(());
        } else if notices.len() == MAX_UNREAD_NOTICES {
            return Err(Refusal::Full);
        }
        known.or((senders.len() == MAX_SENDERS).then_some(0)).map(|index| senders.remove(index));
        senders.push_back((holder, number));
        notices.push_back(notice);
        Ok(())
    }

    pub(super) fn set_revoked(&self, result: Result<()>) {
        self.state.lock().revoked = Some(result);
    }

    fn until<T>(
        self: &Arc<Self>,
        check: impl Fn(&mut State) -> Option<T> + Send + Sync + 'static,
    ) -> Pending<T> {
        Pending::new(self, move |status| check(&mut status.state.lock()))
    }

    pub(crate) fn moved(self: &Arc<Self>, direction: Direction) -> Pending<Result<()>> {
        let (len, wants_reports) = (self.len, self.wants_reports);
        let is_allowed = self.access.contains(direction.access());
        self.until(move |state| {
            let failure = match direction {
                _ if !wants_reports => {
                    Some(Error::invalid("it is shared, so nobody reports its transfers"))
                }
                Direction::Write if !is_allowed => Some(Error::invalid("it is not for writing")),
                Direction::Read if !is_allowed => Some(Error::invalid("it is not for reading")),
                _ if state.moved[direction as usize].covers(len) => state.flush_failure.clone(),
                _ => state.revoked.as_ref().map(|_| Some(Refusal::Revoked.into()))?,
            };
            Some(failure.map_or(Ok(()), |error| Err(error.during("wait for a lease's bytes"))))
        })
    }

    pub(crate) fn notice(self: &Arc<Self>) -> Pending<Result<Vec<u8>>> {
        self.until(|state| {
            let ended = |_| Err(Error::from(Refusal::Revoked).during("wait for a notice"));
            state.notices.pop_front().map(Ok).or_else(|| state.revoked.as_ref().map(ended))
        })
    }

    pub(crate) fn revoked(self: &Arc<Self>) -> Pending<Result<()>> {
        self.until(|state| state.revoked.clone())
    }
}

impl AsRef<Event> for Status {
    fn as_ref(&self) -> &Event {
        &self.event
    }
}
