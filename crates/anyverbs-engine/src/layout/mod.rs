//! Layouts: which bytes of a memory take part, and in which order.

mod cursor;
mod overlap;
#[cfg(test)]
mod tests;

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

pub(crate) use cursor::{Pairing, Segment};
use serde::{Deserialize, Serialize};

use crate::{Error, Result};

const MAX_AXES: usize = 64;

/// A sequence of bytes in a memory: some pieces, repeated along up to 64 axes.
///
/// A transfer copies the first byte of one layout to the first byte of another, and so on. The two
/// need only have the same [length](Self::len).
///
/// A layout stays symbolic, so its size is that of its lists and not that of what it describes. It
/// is checked when it is used.
///
/// ```
/// use anyverbs_engine::Layout;
///
/// // In a cache of [layer][block][token][head], heads 2 and 3 of three blocks, in all 32 layers.
/// let (head, tokens, blocks) = (256, 16, 1000);
/// let (token, block) = (8 * head, tokens * 8 * head);
/// let layout = Layout::range(2 * head..4 * head)
///     .repeat(tokens, token)
///     .gather(block, [7, 900, 12])
///     .repeat(32, blocks * block);
/// assert_eq!(layout.len(), 32 * 3 * tokens * 2 * head);
/// ```
#[derive(Clone)]
#[must_use]
pub struct Layout {
    offset: usize,
    /// None is empty.
    pieces: Arc<[Piece]>,
    /// The innermost first. Each has at least two steps.
    axes: Vec<Axis>,
    /// This and `end` saturate.
    len: usize,
    /// The offset after the highest byte.
    end: usize,
}

#[derive(Clone, Copy)]
struct Piece {
    offset: usize,
    len: usize,
    /// The total length of the pieces before it.
    position: usize,
}

#[derive(Clone, Serialize, Deserialize)]
enum Axis {
    Repeat { count: usize, stride: usize },
    Gather { stride: usize, indices: Arc<[usize]> },
}

impl Axis {
    fn count(&self) -> usize {
        match self {
            Self::Repeat { count, .. } => *count,
            Self::Gather { indices, .. } => indices.len(),
        }
    }

    #[inline]
    fn offset(&self, step: usize) -> usize {
        match self {
            Self::Repeat { stride, .. } => step.saturating_mul(*stride),
            Self::Gather { stride, indices } => indices[step].saturating_mul(*stride),
        }
    }

    fn highest_offset(&self) -> usize {
        match self {
            Self::Repeat { count, .. } => self.offset(count - 1),
            Self::Gather { stride, indices } => {
                indices.iter().max().map_or(0, |index| index.saturating_mul(*stride))
            }
        }
    }
}

impl Layout {
    /// One range of bytes.
    pub fn range(range: Range<usize>) -> Self {
        Self::pieces([(range.start, range.end.checked_sub(range.start).unwrap_or(usize::MAX))])
    }

    /// Pieces, each given as its offset and its length.
    pub fn pieces(pieces: impl IntoIterator<Item = (usize, usize)>) -> Self {
        let (mut merged, mut total, mut end) = (Vec::<Piece>::new(), 0_usize, 0);
        for (offset, len) in pieces.into_iter().filter(|&(_, len)| len > 0) {
            match merged.last_mut() {
                Some(last) if last.offset.checked_add(last.len) == Some(offset) => {
                    last.len = last.len.saturating_add(len);
                }
                _ => merged.push(Piece { offset, len, position: total }),
            }
            (total, end) = (total.saturating_add(len), offset.saturating_add(len).max(end));
        }
        Self { offset: 0, pieces: merged.into(), axes: Vec::new(), len: total, end }
    }

    /// Pages of `size` bytes, by their indices.
    pub fn pages(size: usize, indices: impl IntoIterator<Item = usize>) -> Self {
        Self::range(0..size).gather(size, indices)
    }

    /// This layout `count` times, each `stride` bytes after the last.
    pub fn repeat(self, count: usize, stride: usize) -> Self {
        self.along(Axis::Repeat { count, stride })
    }

    /// This layout once for each index, at that many times `stride` bytes.
    pub fn gather(self, stride: usize, indices: impl IntoIterator<Item = usize>) -> Self {
        self.along(Axis::Gather { stride, indices: indices.into_iter().collect() })
    }

    /// This layout, `bytes` further on.
    pub fn offset(mut self, bytes: usize) -> Self {
        if !self.is_empty() {
            self.offset = self.offset.saturating_add(bytes);
            self.end = self.end.saturating_add(bytes);
        }
        self
    }

    /// How many bytes it has.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Its ranges, in order. Neighbours may be joined.
    pub fn ranges(&self) -> impl Iterator<Item = Range<usize>> + '_ {
        cursor::ranges(self)
    }

    fn along(mut self, axis: Axis) -> Self {
        let len = self.len.saturating_mul(axis.count());
        match (&axis, &self.pieces[..], &self.axes[..]) {
            _ if len == 0 => Self::pieces([]),
            _ if axis.count() == 1 => self.offset(axis.offset(0)),
            (&Axis::Repeat { stride, .. }, [piece], []) if stride == piece.len => {
                Self::pieces([(piece.offset, len)]).offset(self.offset)
            }
            _ => {
                (self.len, self.end) = (len, self.end.saturating_add(axis.highest_offset()));
                self.axes.push(axis);
                self
            }
        }
    }

    fn overflows(&self) -> bool {
        self.len.max(self.end) > isize::MAX as usize
    }

    /// Checks that it lies within the `limit` bytes of `what`.
    pub(crate) fn check_within(&self, limit: usize, what: &str) -> Result<()> {
        let (end, axes) = (self.end, self.axes.len());
        let reason = if self.overflows() {
            format!(
                "the layout overflows {} bytes, or has a range that ends before it starts",
                isize::MAX
            )
        } else if end > limit {
            format!("the layout ends at byte {end}, but {what} has {limit}")
        } else if axes > MAX_AXES {
            format!("the layout has {axes} axes, but can have at most {MAX_AXES}")
        } else {
            return Ok(());
        };
        Err(Error::invalid(reason))
    }

    /// Checks that it has no byte twice, as a target must.
    pub(crate) fn check_disjoint(&self) -> Result<()> {
        overlap::check(self).map_err(Error::invalid)
    }
}

impl From<Range<usize>> for Layout {
    fn from(range: Range<usize>) -> Self {
        Self::range(range)
    }
}

impl fmt::Debug for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Layout")
            .field("len", &self.len)
            .field("end", &self.end)
            .field("pieces", &self.pieces.len())
            .field("axes", &Vec::from_iter(self.axes.iter().map(Axis::count)))
            .finish()
    }
}

/// A layout in a ticket. `docs/formats.md` describes it, and it must not change.
#[derive(Serialize, Deserialize)]
pub(crate) struct EncodedLayout {
    offset: usize,
    pieces: Vec<(usize, usize)>,
    axes: Vec<Axis>,
}

impl From<&Layout> for EncodedLayout {
    fn from(layout: &Layout) -> Self {
        let pieces = layout.pieces.iter().map(|piece| (piece.offset, piece.len)).collect();
        Self { offset: layout.offset, pieces, axes: layout.axes.clone() }
    }
}

impl From<EncodedLayout> for Layout {
    fn from(EncodedLayout { offset, pieces, axes }: EncodedLayout) -> Self {
        axes.into_iter().fold(Self::pieces(pieces), Self::along).offset(offset)
    }
}
