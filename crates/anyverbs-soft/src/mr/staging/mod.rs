//! Moving a message to and from memory that only copies reach, such as a GPU's.
//!
//! A copy costs microseconds whatever its length, and a message comes in fragments and packets. So
//! these are gathered in batches, and one batch is copied while the next is filled or emptied.

use std::ops::Range;
use std::sync::Arc;
use std::{io, mem};

use crate::error::announce;
use crate::extensions::Copier;
use crate::os::{Span, Tray};
use crate::types::AccessError;

/// The most that one copy moves. It is a multiple of every fragment's and packet's length.
const BATCH: usize = 256 << 10;

/// Whose message it is. A queue pair has one of each under way in each direction.
#[derive(Clone, Copy)]
pub(super) enum Role {
    Requester,
    Responder,
}

/// What is left of a message's bytes in one region.
pub(super) struct Stretch {
    pub(super) key: u32,
    pub(super) copier: Arc<dyn Copier>,
    /// By the copier's offsets.
    pub(super) rest: Range<usize>,
}

impl Stretch {
    fn batch_at(&self, start: usize) -> Range<usize> {
        start..self.rest.end.min(start + BATCH)
    }

    fn tray(&self) -> io::Result<Tray> {
        Tray::new(&self.copier, self.rest.len().min(BATCH))
    }

    fn is_continued_by(&self, next: &Self) -> bool {
        self.key == next.key && self.rest == next.rest
    }
}

/// A stretch that is on its way.
struct Flow {
    stretch: Stretch,
    /// The bytes that `tray` has, or is to get.
    batch: Range<usize>,
    tray: Tray,
    /// It reads the next batch, or writes the one before.
    other: Option<Tray>,
}

impl Flow {
    fn new(stretch: Stretch) -> io::Result<Box<Self>> {
        let (batch, tray) = (stretch.batch_at(stretch.rest.start), stretch.tray()?);
        Ok(Box::new(Self { stretch, batch, tray, other: None }))
    }

    fn other(&mut self) -> io::Result<&mut Tray> {
        let other = self.other.take().map_or_else(|| self.stretch.tray(), Ok)?;
        Ok(self.other.insert(other))
    }

    /// Goes on to the next batch, in the other tray.
    fn turn(&mut self) -> io::Result<()> {
        self.other()?;
        self.other.iter_mut().for_each(|other| mem::swap(other, &mut self.tray));
        self.batch = self.stretch.batch_at(self.batch.end);
        Ok(())
    }

    fn read_ahead(&mut self) -> io::Result<()> {
        match self.stretch.batch_at(self.batch.end) {
            next if next.is_empty() => Ok(()),
            next => self.other()?.start_read(next),
        }
    }

    /// The next bytes, as far as `limit` and the batch reach.
    fn next(&mut self, limit: usize) -> io::Result<Span<'_>> {
        let start = self.stretch.rest.start;
        self.tray.get(start - self.batch.start, limit.min(self.batch.end - start))
    }

    /// Ends the flow: writes what has been gathered, and waits for all copies.
    fn land(&mut self) -> io::Result<()> {
        let gathered = self.batch.start..self.stretch.rest.start;
        // Two copies may run in either order, and programs poll a message's end.
        self.other.iter_mut().try_for_each(Tray::wait)?;
        if !gathered.is_empty() {
            self.tray.start_write(gathered)?;
        }
        self.tray.wait()
    }
}

/// A queue pair's flows. None outlasts its message, so nothing stale is ever read.
#[derive(Default)]
pub(super) struct Staging {
    reads: [Option<Box<Flow>>; 2],
    writes: [Option<Box<Flow>>; 2],
    /// A write that was cut short could not land, and so its message must fail.
    losses: [Option<io::Error>; 2],
}

#[cold]
pub(super) fn failed(error: io::Error) -> AccessError {
    announce(format_args!("cannot copy registered memory: {error}"));
    AccessError::Copy
}

impl Staging {
    /// Lends `work` the first bytes of `stretch`: `limit`, unless a batch ends sooner. `is_first`
    /// says that they begin a message.
    pub(super) fn read<T>(
        &mut self,
        role: Role,
        stretch: Stretch,
        (limit, is_first): (usize, bool),
        work: impl FnOnce(Span) -> T,
    ) -> io::Result<T> {
        let slot = &mut self.reads[role as usize];
        let earlier = slot.take().filter(|it| !is_first && it.stretch.is_continued_by(&stretch));
        let mut flow = match earlier {
            Some(flow) => flow,
            None => {
                let mut flow = Flow::new(stretch)?;
                flow.tray.start_read(flow.batch.clone())?;
                flow.read_ahead().map(|()| flow)?
            }
        };
        if flow.stretch.rest.start == flow.batch.end {
            flow.turn()?;
            flow.read_ahead()?;
        }
        let span = flow.next(limit)?;
        let (len, done) = (span.len(), work(span));
        flow.stretch.rest.start += len;
        *slot = Some(flow).filter(|flow| !flow.stretch.rest.is_empty());
        Ok(done)
    }

    /// Has `fill` give the first `len` bytes of `stretch`, in parts whose offsets it is told. If
    /// they end the stretch or are `is_last`, all have landed on return.
    pub(super) fn write<E>(
        &mut self,
        role: Role,
        stretch: Stretch,
        (len, is_last): (usize, bool),
        mut fill: impl FnMut(Span, u32) -> Result<(), E>,
    ) -> io::Result<Result<(), E>> {
        self.losses[role as usize].take().map_or(Ok(()), Err)?;
        let slot = &mut self.writes[role as usize];
        let mut flow = match slot.take() {
            Some(flow) if flow.stretch.is_continued_by(&stretch) => flow,
            Some(mut earlier) => earlier.land().and_then(|()| Flow::new(stretch))?,
            None => Flow::new(stretch)?,
        };
        let mut done = 0;
        while done < len {
            let span = flow.next(len - done)?;
            let (len, filled) = (span.len(), fill(span, done as u32));
            if filled.is_err() {
                return flow.land().map(|()| filled);
            }
            (flow.stretch.rest.start, done) = (flow.stretch.rest.start + len, done + len);
            if flow.stretch.rest.is_empty() {
                break;
            }
            if flow.stretch.rest.start == flow.batch.end {
                flow.tray.start_write(flow.batch.clone())?;
                flow.turn()?;
            }
        }
        if is_last || flow.stretch.rest.is_empty() {
            return flow.land().map(Ok);
        }
        *slot = Some(flow);
        Ok(Ok(()))
    }

    pub(super) fn land(&mut self, role: Role) -> io::Result<()> {
        self.losses[role as usize].take().map_or(Ok(()), Err)?;
        self.writes[role as usize].take().map_or(Ok(()), |mut flow| flow.land())
    }

    /// Ends every copy to and from the region `key`. A message that goes on starts a new flow.
    pub(super) fn leave(&mut self, key: u32) {
        let is_inside = |flow: &mut Box<Flow>| flow.stretch.key == key;
        self.reads.iter_mut().for_each(|flow| drop(flow.take_if(is_inside)));
        for (flow, loss) in self.writes.iter_mut().zip(&mut self.losses) {
            if let Some(Err(error)) = flow.take_if(is_inside).map(|mut flow| flow.land()) {
                *loss = Some(error);
            }
        }
    }
}

/// Lends `work` a word, and writes it back if that changes it.
pub(super) fn update<T>(word: Stretch, work: impl FnOnce(Span) -> T) -> io::Result<T> {
    let (mut tray, value) = (word.tray()?, [0.into()]);
    let copy = Span::of_words(&value);
    tray.start_read(word.rest.clone())?;
    copy.copy_from(tray.get(0, 8)?);
    let load = || value[0].load(std::sync::atomic::Ordering::Relaxed);
    let (before, done) = (load(), work(copy));
    if load() != before {
        tray.get(0, 8)?.copy_from(copy);
        tray.start_write(word.rest)?;
    }
    tray.wait().map(|()| done)
}

#[cfg(test)]
mod tests;
