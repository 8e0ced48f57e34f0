//! Walking layouts from any position, without expanding them.

use std::iter;
use std::ops::Range;

use super::Layout;

/// A position among the bytes of a layout that does not overflow.
struct Cursor<'a> {
    layout: &'a Layout,
    position: usize,
    /// Where that byte lies in the memory, and how many of its piece are left.
    offset: usize,
    left: usize,
    piece: usize,
    /// On the innermost axis.
    step: usize,
    /// What the layout's offset and its other axes add.
    outer: usize,
}

impl<'a> Cursor<'a> {
    fn new(layout: &'a Layout, position: usize) -> Self {
        let mut cursor = Self { layout, position, offset: 0, left: 0, piece: 0, step: 0, outer: 0 };
        let Some(last) = layout.pieces.last().filter(|_| position < layout.len) else {
            return cursor;
        };
        let period = last.position + last.len;
        let (mut repetition, within) = (position / period, position % period);
        cursor.outer = layout.offset;
        for (index, axis) in layout.axes.iter().enumerate() {
            let step = repetition % axis.count();
            repetition /= axis.count();
            match index {
                0 => cursor.step = step,
                _ => cursor.outer += axis.offset(step),
            }
        }
        cursor.piece = layout.pieces.partition_point(|piece| piece.position <= within) - 1;
        cursor.enter_piece(within - layout.pieces[cursor.piece].position);
        cursor
    }

    #[inline]
    fn enter_piece(&mut self, skipped: usize) {
        let piece = self.layout.pieces[self.piece];
        let inner = self.layout.axes.first().map_or(0, |axis| axis.offset(self.step));
        (self.offset, self.left) =
            (self.outer + inner + piece.offset + skipped, piece.len - skipped);
    }

    /// `len` is at most what is left of the piece.
    #[inline]
    fn advance(&mut self, len: usize) {
        self.position += len;
        if len < self.left {
            (self.offset, self.left) = (self.offset + len, self.left - len);
        } else if self.piece + 1 < self.layout.pieces.len() {
            self.piece += 1;
            self.enter_piece(0);
        } else if self.layout.axes.first().is_some_and(|axis| self.step + 1 < axis.count()) {
            (self.piece, self.step) = (0, self.step + 1);
            self.enter_piece(0);
        } else {
            *self = Self::new(self.layout, self.position);
        }
    }
}

pub(super) fn ranges(layout: &Layout) -> impl Iterator<Item = Range<usize>> + '_ {
    let mut cursor = Cursor::new(layout, if layout.overflows() { usize::MAX } else { 0 });
    iter::from_fn(move || {
        let range = cursor.offset..cursor.offset + cursor.left;
        (!range.is_empty()).then(|| cursor.advance(range.len())).map(|()| range)
    })
}

/// Bytes that are contiguous on both sides of a transfer.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Segment {
    pub(crate) local: usize,
    pub(crate) remote: usize,
    pub(crate) len: usize,
}

/// The two sides of a transfer, which have been checked and are of one length.
#[derive(Clone, Copy)]
pub(crate) struct Pairing<'a> {
    pub(crate) local: &'a Layout,
    pub(crate) remote: &'a Layout,
    /// Which of the bytes of `remote` take part, if not all do.
    pub(crate) part: Option<&'a Layout>,
}

impl Pairing<'_> {
    /// Replaces `segments` with at most `limit` for the start of `range`, and returns where they end.
    ///
    /// None crosses a multiple of its side's entry in `boundaries`, which are powers of two.
    pub(crate) fn walk(
        self,
        range: Range<usize>,
        boundaries: [usize; 2],
        limit: usize,
        segments: &mut Vec<Segment>,
    ) -> usize {
        segments.clear();
        let mut ours = Cursor::new(self.local, range.start);
        let mut part = self.part.map(|part| Cursor::new(part, range.start));
        let mut theirs = Cursor::new(self.remote, range.start);
        while ours.position < range.end {
            let mut len = (range.end - ours.position).min(ours.left);
            if let Some(part) = &part {
                if theirs.position != part.offset {
                    theirs = Cursor::new(self.remote, part.offset);
                }
                len = len.min(part.left);
            }
            let (local, remote) = (ours.offset, theirs.offset);
            let past = [local & (boundaries[0] - 1), remote & (boundaries[1] - 1)];
            len = len.min(theirs.left).min(boundaries[0] - past[0]).min(boundaries[1] - past[1]);
            let follows = |last: &&mut Segment| {
                last.local + last.len == local
                    && last.remote + last.len == remote
                    && !past.contains(&0)
            };
            if let Some(last) = segments.last_mut().filter(follows) {
                last.len += len;
            } else if segments.len() < limit {
                segments.push(Segment { local, remote, len });
            } else {
                break;
            }
            ours.advance(len);
            theirs.advance(len);
            part.iter_mut().for_each(|part| part.advance(len));
        }
        ours.position
    }
}
