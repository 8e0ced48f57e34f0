//! The packets that a requester has sent and not seen delivered, and which of them are lost.
//!
//! A position is that of a packet of a SEND or a WRITE, or else of a response that has been asked
//! for. Positions count from the start of the connection, and so never wrap.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Duration;

/// Consecutive positions of one request.
#[derive(Clone, Copy)]
pub(super) struct Run {
    pub(super) start: u64,
    pub(super) end: u64,
    /// The request's number in the connection, and its first position.
    pub(super) request: u64,
    pub(super) first: u64,
    /// Whether they are responses. Such runs are never joined: a card remembers where each READ
    /// ends.
    pub(super) is_fetch: bool,
}

impl Run {
    pub(super) fn len(&self) -> u64 {
        self.end - self.start
    }
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Sent,
    Lost,
    /// Sent again at that time, just before the position `mark` was first sent.
    Resent {
        mark: u64,
        at: Duration,
    },
}

/// What a delivery has changed.
#[derive(Default)]
pub(super) struct Delivered {
    pub(super) packets: u64,
    /// The latest time at which any of them was sent again, or `MAX` if one was about to be.
    pub(super) resent: Option<Duration>,
}

#[derive(Default)]
pub(super) struct Scoreboard {
    /// In the order of their positions.
    runs: VecDeque<(Run, State)>,
    /// How many positions they have, and how many of those are lost.
    total: u64,
    lost: u64,
    /// No position before this is lost.
    lost_from: u64,
}

impl Scoreboard {
    pub(super) fn in_flight(&self) -> u64 {
        self.total - self.lost
    }

    /// Adds positions beyond all others.
    pub(super) fn push(&mut self, run: Run) {
        self.total += run.len();
        match self.runs.back_mut() {
            Some((last, State::Sent))
                if !run.is_fetch && (last.request, last.end) == (run.request, run.start) =>
            {
                last.end = run.end;
            }
            _ => self.runs.push_back((run, State::Sent)),
        }
    }

    /// Adds the oldest position, unless it is here. A responder may have kept that packet, reported
    /// it, and then found no receive for it.
    pub(super) fn restore(&mut self, oldest: Run) {
        if self.runs.front().is_none_or(|(first, _)| first.start > oldest.start) {
            self.total += oldest.len();
            self.runs.push_front((oldest, State::Sent));
        }
    }

    /// The index of the run that has `position`, or else of the next.
    fn find(&self, position: u64) -> usize {
        match self.runs.front() {
            Some((first, _)) if first.end > position => 0,
            _ => self.runs.partition_point(|(run, _)| run.end <= position),
        }
    }

    pub(super) fn get(&self, position: u64) -> Option<Run> {
        self.runs.get(self.find(position)).map(|(run, _)| *run).filter(|run| run.start <= position)
    }

    pub(super) fn last(&self) -> Option<u64> {
        self.runs.back().map(|(run, _)| run.end - 1)
    }

    /// Takes `part` out of the run at `index`. Returns the index of what follows it.
    fn cut(&mut self, index: usize, part: Range<u64>) -> usize {
        let (run, state) = self.runs[index];
        self.total -= part.end - part.start;
        self.lost -= if state == State::Lost { part.end - part.start } else { 0 };
        match (run.start < part.start, part.end < run.end) {
            (false, false) => drop(self.runs.remove(index)),
            (false, true) => self.runs[index].0.start = part.end,
            (true, has_rest) => {
                self.runs[index].0.end = part.start;
                if has_rest {
                    self.runs.insert(index + 1, (Run { start: part.end, ..run }, state));
                }
            }
        }
        index + usize::from(run.start < part.start)
    }

    /// Removes the responses among `positions`, or else the other packets.
    pub(super) fn deliver(&mut self, positions: Range<u64>, is_fetch: bool, sum: &mut Delivered) {
        let mut index = self.find(positions.start);
        while let Some(&(run, state)) = self.runs.get(index) {
            let part = run.start.max(positions.start)..run.end.min(positions.end);
            if part.is_empty() {
                break;
            } else if run.is_fetch != is_fetch {
                index += 1;
                continue;
            }
            sum.packets += part.end - part.start;
            sum.resent = sum.resent.max(match state {
                State::Sent => None,
                State::Lost => Some(Duration::MAX),
                State::Resent { at, .. } => Some(at),
            });
            index = self.cut(index, part);
        }
    }

    /// Takes for lost all that was last sent before the position `evidence` was first sent. Returns
    /// how many packets are newly lost.
    pub(super) fn lose_before(&mut self, evidence: u64) -> u64 {
        let before = self.lost;
        for (run, state) in self.runs.iter_mut().take_while(|(run, _)| run.end <= evidence) {
            match *state {
                State::Resent { mark, .. } if mark > evidence => {}
                State::Lost => {}
                _ => {
                    (*state, self.lost) = (State::Lost, self.lost + run.len());
                    self.lost_from = self.lost_from.min(run.start);
                }
            }
        }
        self.lost - before
    }

    /// Has the packets that were sent again judged by their positions, as no newer ones will follow.
    pub(super) fn forget_resends(&mut self) {
        for (_, state) in self.runs.iter_mut().filter(|(_, state)| *state != State::Lost) {
            *state = State::Sent;
        }
    }

    pub(super) fn first_lost(&mut self) -> Option<Run> {
        if self.lost == 0 {
            return None;
        }
        let mut later = self.runs.range(self.find(self.lost_from)..);
        let (run, _) = *later.find(|(_, state)| *state == State::Lost)?;
        self.lost_from = run.start;
        Some(run)
    }

    /// Notes that `part` of a run has been sent again, while `mark` is the first position never sent.
    pub(super) fn resend(&mut self, part: Run, mark: u64, at: Duration) {
        let index = self.find(part.start);
        let state = match self.runs[index].1 {
            State::Sent => State::Sent,
            _ => State::Resent { mark, at },
        };
        let index = self.cut(index, part.start..part.end);
        self.total += part.len();
        match index.checked_sub(1).map(|before| &mut self.runs[before]) {
            Some((before, its_state))
                if !part.is_fetch
                    && (before.request, before.end, *its_state)
                        == (part.request, part.start, state) =>
            {
                before.end = part.end;
            }
            _ => self.runs.insert(index, (part, state)),
        }
    }
}
