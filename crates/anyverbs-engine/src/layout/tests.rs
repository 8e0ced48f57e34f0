//! Layouts against a model that lists every byte.

use std::collections::HashSet;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::{EncodedLayout, Layout, Pairing};

/// A layout, and the offset of each of its bytes.
fn layouts() -> impl Strategy<Value = (Layout, Vec<usize>)> {
    let axis = (any::<bool>(), prop_oneof![0..8_usize, 0..300_usize], vec(0..6_usize, 0..4));
    let parts = (vec((0..24_usize, 0..6_usize), 0..4), vec(axis, 0..4), 0..9_usize);
    parts.prop_map(|(pieces, axes, offset)| {
        let mut bytes = Vec::from_iter(pieces.iter().flat_map(|&(start, len)| start..start + len));
        let mut layout = Layout::pieces(pieces);
        for (repeats, stride, mut indices) in axes {
            layout = if repeats {
                indices = (0..indices.len()).collect();
                layout.repeat(indices.len(), stride)
            } else {
                layout.gather(stride, indices.clone())
            };
            let at = |index| bytes.iter().map(move |byte| byte + index * stride);
            bytes = indices.into_iter().flat_map(at).collect();
        }
        (layout.offset(offset), bytes.into_iter().map(|byte| byte + offset).collect())
    })
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 2000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    })]

    #[test]
    fn layout_has_the_models_bytes_also_once_encoded((layout, bytes) in layouts()) {
        for layout in [EncodedLayout::from(&layout).into(), layout] {
            prop_assert_eq!(&Vec::from_iter(layout.ranges().flatten()), &bytes);
            prop_assert_eq!(layout.len(), bytes.len());
            prop_assert_eq!(layout.end, bytes.iter().max().map_or(0, |last| last + 1));
        }
    }

    #[test]
    fn overlap_is_found_exactly((layout, bytes) in layouts()) {
        let is_disjoint = HashSet::<_>::from_iter(&bytes).len() == bytes.len();
        prop_assert_eq!(layout.check_disjoint().is_ok(), is_disjoint);
    }

    #[test]
    fn segments_pair_the_bytes_in_order_and_are_as_long_as_they_can_be(
        (local, ours) in layouts(),
        (remote, theirs) in layouts(),
        picks in vec(any::<prop::sample::Index>(), 40),
        (shifts, limit, slice) in ([1..8_u32, 1..8], 1..5_usize, 1..50_usize),
    ) {
        // The part takes runs of the remote bytes, until it is as long as the local layout.
        let runs = picks.iter().cycle().map(|pick| pick.index(theirs.len().max(1)));
        let positions = runs.flat_map(|start| (start..theirs.len().max(1)).take(7));
        let positions = Vec::from_iter(positions.take(if theirs.is_empty() { 0 } else { ours.len() }));
        let part = Layout::pieces(positions.iter().map(|&position| (position, 1)));
        let pairing = Pairing { local: &local, remote: &remote, part: Some(&part) };

        let (mut pairs, mut segments, boundaries) = (Vec::new(), Vec::new(), shifts.map(|it| 1 << it));
        while pairs.len() < positions.len() {
            let range = pairs.len()..positions.len().min(pairs.len() + slice);
            let end = pairing.walk(range, boundaries, limit, &mut segments);
            prop_assert!((1..=limit).contains(&segments.len()));
            for (index, it) in segments.iter().enumerate() {
                let sides = [(it.local, boundaries[0]), (it.remote, boundaries[1])];
                prop_assert!(sides.iter().all(|(at, size)| at / size == (at + it.len - 1) / size));
                let follows = pairs.last().is_some_and(|&(a, b)| (a + 1, b + 1) == (it.local, it.remote));
                prop_assert!(index == 0 || !follows || sides.iter().any(|(at, size)| at % size == 0));
                pairs.extend((it.local..it.local + it.len).zip(it.remote..));
            }
            prop_assert_eq!(end, pairs.len());
        }
        let expected = ours.iter().zip(&positions).map(|(&ours, &at)| (ours, theirs[at]));
        prop_assert_eq!(pairs, Vec::from_iter(expected));
    }
}
