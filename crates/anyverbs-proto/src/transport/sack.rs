//! The payload of a selective acknowledgement (SACK).
//!
//! A SACK is a sequence NAK for the first packet that is missing. Its payload lists the later
//! packets that have come, as pairs of big-endian 16-bit offsets from that one: where a range
//! starts, and where it ends. The ranges are in order, and whatever lies between them is missing.

use std::ops::Range;

/// How far ahead a packet can be, and still be listed.
pub(super) const MAX_AHEAD: u32 = u16::MAX as u32 - 1;
/// As many as fit the least MTU. The others are listed once the first gaps are filled.
const MAX_RANGES: usize = 64;

pub(super) fn encode(missing: u64, kept: impl Iterator<Item = Range<u64>>) -> Vec<u8> {
    let mut offsets: Vec<[u8; 2]> = Vec::new();
    for range in kept {
        let [start, end] = [range.start, range.end].map(|it| ((it - missing) as u16).to_be_bytes());
        let is_full = offsets.len() == 2 * MAX_RANGES;
        match offsets.last_mut() {
            Some(last) if *last == start => *last = end,
            _ if is_full => break,
            _ => offsets.extend([start, end]),
        }
    }
    offsets.into_flattened()
}

/// Leaves out `missing` itself, and the positions from `sent` on.
pub(super) fn decode(
    missing: u64,
    sent: u64,
    payload: &[u8],
) -> impl DoubleEndedIterator<Item = Range<u64>> {
    let position = move |bytes| missing + u64::from(u16::from_be_bytes(bytes));
    let range = move |&[a, b, c, d]: &[u8; 4]| {
        position([a, b]).max(missing + 1)..position([c, d]).min(sent)
    };
    payload.as_chunks().0.iter().take(MAX_RANGES).map(range).filter(|range| !range.is_empty())
}

/// The position of the packet that is `nth` from the end of `ranges`, counting from 1.
pub(super) fn nth_last(
    ranges: impl DoubleEndedIterator<Item = Range<u64>>,
    nth: u64,
) -> Option<u64> {
    ranges.rev().flat_map(Iterator::rev).nth(nth as usize - 1)
}
