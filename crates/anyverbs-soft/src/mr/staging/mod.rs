//! Moving a message to and from memory that only copies reach, such as a GPU's.
//!
//! A copy costs microseconds whatever its length, and a message comes in fragments and packets. So
//! these are gathered in batches, and one batch is copied while the next is filled or emptied.

use std::ops::Range;
use std::sync::Arc;
use std::{io, mem};

use crate::error::announce;
use crate::extensions::Copier;
use crate::os::{Span, StagingBuffer};
use crate::types::AccessError;

/// The most that one copy moves. It is a multiple of every fragment's and packet's length.
const BATCH: usize = 256 << 10;

/// Whose message it is. A QP has at most one read and one write in progress in each role.
#[derive(Clone, Copy)]
pub(super) enum Role {
    Requester,
    Responder,
}

/// What is left of a message's bytes in one region.
pub(super) struct StagedRange {
    pub(super) key: u32,
    pub(super) copier: Arc<dyn Copier>,
    /// By the copier's offsets.
    pub(super) rest: Range<usize>,
}

impl StagedRange {
    fn batch_at(&self, start: usize) -> Range<usize> {
        start..self.rest.end.min(start + BATCH)
    }

    fn buffer(&self) -> io::Result<StagingBuffer> {
        StagingBuffer::new(&self.copier, self.rest.len().min(BATCH))
    }

    fn is_continued_by(&self, next: &Self) -> bool {
        self.key == next.key && self.rest == next.rest
    }
}

/// The copying of one [`StagedRange`].
struct Transfer {
    staged: StagedRange,
    /// The bytes that `buffer` has, or is to get.
    batch: Range<usize>,
    buffer: StagingBuffer,
    /// It reads the next batch, or writes the one before.
    other: Option<StagingBuffer>,
}

impl Transfer {
    fn new(staged: StagedRange) -> io::Result<Box<Self>> {
        let (batch, buffer) = (staged.batch_at(staged.rest.start), staged.buffer()?);
        Ok(Box::new(Self { staged, batch, buffer, other: None }))
    }

    fn other(&mut self) -> io::Result<&mut StagingBuffer> {
        let other = self.other.take().map_or_else(|| self.staged.buffer(), Ok)?;
        Ok(self.other.insert(other))
    }

    /// Goes on to the next batch, in the other buffer.
    fn swap_buffers(&mut self) -> io::Result<()> {
        self.other()?;
        self.other.iter_mut().for_each(|other| mem::swap(other, &mut self.buffer));
        self.batch = self.staged.batch_at(self.batch.end);
        Ok(())
    }

    fn read_ahead(&mut self) -> io::Result<()> {
        match self.staged.batch_at(self.batch.end) {
            next if next.is_empty() => Ok(()),
            next => self.other()?.start_read(next),
        }
    }

    /// The next bytes, as far as `limit` and the batch reach.
    fn next(&mut self, limit: usize) -> io::Result<Span<'_>> {
        let start = self.staged.rest.start;
        self.buffer.get(start - self.batch.start, limit.min(self.batch.end - start))
    }

    /// Ends the transfer: writes what has been gathered, and waits for all copies.
    fn flush(&mut self) -> io::Result<()> {
        let gathered = self.batch.start..self.staged.rest.start;
        // Two copies may run in either order, and programs poll a message's end.
        self.other.iter_mut().try_for_each(StagingBuffer::wait)?;
        if !gathered.is_empty() {
            self.buffer.start_write(gathered)?;
        }
        self.buffer.wait()
    }
}

/// A QP's transfers. None outlasts its message, so nothing stale is ever read.
#[derive(Default)]
pub(super) struct Staging {
    reads: [Option<Box<Transfer>>; 2],
    writes: [Option<Box<Transfer>>; 2],
    /// A write that was cut short could not be flushed, and so its message must fail.
    errors: [Option<io::Error>; 2],
}

#[cold]
pub(super) fn failed(error: io::Error) -> AccessError {
    announce(format_args!("cannot copy registered memory: {error}"));
    AccessError::Copy
}

impl Staging {
    /// Gives `work` the first bytes of `staged`: `limit`, unless a batch ends sooner. `is_first`
    /// says that they begin a message.
    pub(super) fn read<T>(
        &mut self,
        role: Role,
        staged: StagedRange,
        (limit, is_first): (usize, bool),
        work: impl FnOnce(Span) -> T,
    ) -> io::Result<T> {
        let slot = &mut self.reads[role as usize];
        let earlier = slot.take().filter(|it| !is_first && it.staged.is_continued_by(&staged));
        let mut transfer = match earlier {
            Some(transfer) => transfer,
            None => {
                let mut transfer = Transfer::new(staged)?;
                transfer.buffer.start_read(transfer.batch.clone())?;
                transfer.read_ahead().map(|()| transfer)?
            }
        };
        if transfer.staged.rest.start == transfer.batch.end {
            transfer.swap_buffers()?;
            transfer.read_ahead()?;
        }
        let span = transfer.next(limit)?;
        let (len, done) = (span.len(), work(span));
        transfer.staged.rest.start += len;
        *slot = Some(transfer).filter(|transfer| !transfer.staged.rest.is_empty());
        Ok(done)
    }

    /// Has `fill` give the first `len` bytes of `staged`, in parts whose offsets it is told. If
    /// they end the range or are `is_last`, all are in the memory on return.
    pub(super) fn write<E>(
        &mut self,
        role: Role,
        staged: StagedRange,
        (len, is_last): (usize, bool),
        mut fill: impl FnMut(Span, u32) -> Result<(), E>,
    ) -> io::Result<Result<(), E>> {
        self.errors[role as usize].take().map_or(Ok(()), Err)?;
        let slot = &mut self.writes[role as usize];
        let mut transfer = match slot.take() {
            Some(transfer) if transfer.staged.is_continued_by(&staged) => transfer,
            Some(mut earlier) => earlier.flush().and_then(|()| Transfer::new(staged))?,
            None => Transfer::new(staged)?,
        };
        let mut done = 0;
        while done < len {
            let span = transfer.next(len - done)?;
            let (len, filled) = (span.len(), fill(span, done as u32));
            if filled.is_err() {
                return transfer.flush().map(|()| filled);
            }
            (transfer.staged.rest.start, done) = (transfer.staged.rest.start + len, done + len);
            if transfer.staged.rest.is_empty() {
                break;
            }
            if transfer.staged.rest.start == transfer.batch.end {
                transfer.buffer.start_write(transfer.batch.clone())?;
                transfer.swap_buffers()?;
            }
        }
        if is_last || transfer.staged.rest.is_empty() {
            return transfer.flush().map(Ok);
        }
        *slot = Some(transfer);
        Ok(Ok(()))
    }

    pub(super) fn flush(&mut self, role: Role) -> io::Result<()> {
        self.errors[role as usize].take().map_or(Ok(()), Err)?;
        self.writes[role as usize].take().map_or(Ok(()), |mut transfer| transfer.flush())
    }

    /// Ends every copy to and from the region `key`. A message that goes on starts a new transfer.
    pub(super) fn leave(&mut self, key: u32) {
        let is_inside = |transfer: &mut Box<Transfer>| transfer.staged.key == key;
        self.reads.iter_mut().for_each(|transfer| drop(transfer.take_if(is_inside)));
        for (transfer, slot) in self.writes.iter_mut().zip(&mut self.errors) {
            if let Some(Err(error)) =
                transfer.take_if(is_inside).map(|mut transfer| transfer.flush())
            {
                *slot = Some(error);
            }
        }
    }
}

/// Gives `work` a word, and writes it back if that changes it.
pub(super) fn update<T>(word: StagedRange, work: impl FnOnce(Span) -> T) -> io::Result<T> {
    let (mut buffer, value) = (word.buffer()?, [0.into()]);
    let copy = Span::of_words(&value);
    buffer.start_read(word.rest.clone())?;
    copy.copy_from(buffer.get(0, 8)?);
    let load = || value[0].load(std::sync::atomic::Ordering::Relaxed);
    let (before, done) = (load(), work(copy));
    if load() != before {
        buffer.get(0, 8)?.copy_from(copy);
        buffer.start_write(word.rest)?;
    }
    buffer.wait().map(|()| done)
}

#[cfg(test)]
mod tests;
