//! Whether a layout has a byte twice.

use std::ops::Range;

use super::{Axis, Layout};

/// The most pieces that are listed one by one, where the strides prove nothing.
const MAX_LISTED: usize = 1 << 22;

pub(super) fn check(layout: &Layout) -> Result<(), String> {
    if is_nested(layout) {
        return Ok(());
    }
    let mut ranges = layout.ranges();
    match first_overlap(ranges.by_ref().take(MAX_LISTED).collect()) {
        Some(offset) => Err(format!("the layout is a target, but has byte {offset} twice")),
        None if ranges.next().is_none() => Ok(()),
        None => Err(format!(
            "the layout is a target whose axes interleave, so it can have at most {MAX_LISTED} pieces"
        )),
    }
}

/// Whether each axis steps over all that the finer ones span, as in any view of a tensor.
fn is_nested(layout: &Layout) -> bool {
    let pieces = layout.pieces.iter().map(|piece| piece.offset..piece.offset + piece.len);
    let start = pieces.clone().map(|piece| piece.start).min().unwrap_or(0);
    let mut span = pieces.clone().map(|piece| piece.end).max().unwrap_or(0) - start;
    let mut axes = Vec::from_iter(layout.axes.iter().map(least_step_and_span));
    axes.sort_unstable();
    (layout.pieces.len() == 1 || first_overlap(pieces.collect()).is_none())
        && axes.into_iter().all(|(step, its_span)| {
            let clears = step >= span;
            span += its_span;
            clears
        })
}

fn least_step_and_span(axis: &Axis) -> (usize, usize) {
    match axis {
        Axis::Repeat { stride, .. } => (*stride, axis.highest_offset()),
        Axis::Gather { stride, indices } => {
            let mut sorted = indices.to_vec();
            sorted.sort_unstable();
            let least = sorted.windows(2).map(|pair| pair[1] - pair[0]).min().unwrap_or(0);
            (least * stride, (sorted[sorted.len() - 1] - sorted[0]) * stride)
        }
    }
}

fn first_overlap(mut ranges: Vec<Range<usize>>) -> Option<usize> {
    ranges.sort_unstable_by_key(|range| range.start);
    ranges.windows(2).find(|pair| pair[1].start < pair[0].end).map(|pair| pair[1].start)
}
